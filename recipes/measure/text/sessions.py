"""BANKING77 in sessions: the editor, frozen and with WaRP, beside each head on the frozen encoder.

python -m recipes.measure.text.sessions measure --data DATA    # on the test sentences
python -m recipes.measure.text.sessions choose --data DATA     # the defaults for text, on held-out training sentences
"""

import argparse
import json
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from recipes.measure.text.banking import BASE, MODEL, SHOTS, Sentences, flat, read, sessions, shots, shuffled
from warpedit import Editor
from warpedit.encoders.tokens import in_words
from warpedit.heads import HEADS, logistic, named

NEIGHBOURS = {
    logistic: {"_SHRINKAGE": (0.5, 0.85), "_SHARPNESS": (5.0, 20.0), "_RIDGE": (0.03, 0.3)},
    named: {"_LEAST_AGREEMENT": (0.1, 0.5)},
}


class Frozen:
    """The encoder's features of these sentences. A frozen head is the same however it was split into sessions."""

    def __init__(self, *given: Sentences) -> None:
        found = {one for sentences in given for name, some in sentences.items() for one in (*some, in_words(name))}
        texts = sorted(found, key=len)
        features = Editor.create(MODEL, empty=True, device="cpu").embed(texts)
        self.features = dict(zip(texts, torch.from_numpy(features), strict=True))

    def hits(self, head: str, taught: Sentences, test: Sentences, names: list[str] | None = None) -> list[float]:
        """The accuracy of each intent, with a head that reads `names` or none."""
        features = torch.cat([self._of(found) for found in taught.values()])
        labels = torch.tensor([row for row, found in enumerate(taught.values()) for _ in found])
        fitted = HEADS[head].of(features[:, None], labels, None, labels >= 0)
        if names and isinstance(fitted, logistic.LogisticHead):
            fitted = named.NamesAsExamples(fitted, self._of([in_words(name) for name in names]))
        answers = (fitted.logits(self._of(test[name])).argmax(1) for name in taught)
        return [float((found == row).double().mean()) for row, found in enumerate(answers)]

    def _of(self, texts: list[str]) -> Tensor:
        return torch.stack([self.features[one] for one in texts])


def in_sessions(taught: Sentences, test: Sentences, tune: str) -> list[float]:
    base, *later = sessions(taught)
    editor = Editor.create(MODEL, base=base, tune=tune, device="cpu")
    for session in later:
        editor.add(session)
    texts, names = flat(test)
    right = np.array([one["label"] for one in editor.predict(texts, top=1)]) == np.array(names)
    return [float(right[np.array(names) == name].mean()) for name in taught]


def summary(draws: list[list[float]]) -> str:
    hits = 100 * np.array(draws)
    each = hits.mean(1)
    spread = each.std(ddof=1) if len(each) > 1 else 0
    return f"{each.mean():.2f} ± {spread:.2f}; base {hits[:, :BASE].mean():.1f}, added {hits[:, BASE:].mean():.1f}"


def compared(frozen: Frozen, splits: list[tuple[Sentences, Sentences]]) -> dict[str, list[list[float]]]:
    found = {
        f"frozen, {head}, no names": [frozen.hits(head, *split) for split in splits]
        for head in ("prototype", "whitened", "logistic")
    }
    found |= {f"--tune {tune}": [in_sessions(*split, tune) for split in splits] for tune in ("none", "warp")}
    return found | {"WaRP adds": (np.array(found["--tune warp"]) - np.array(found["--tune none"])).tolist()}


def measure(data: Path, draws: int) -> dict[str, str]:
    train, test = read(data, "train"), read(data, "test")
    taught = [shots(train, draw) for draw in range(draws)]
    found = compared(Frozen(test, *taught), [(one, test) for one in taught])
    return {name: summary(hits) for name, hits in found.items()}


def choose(data: Path, draws: int) -> dict[str, str]:
    pool = {name: found[:48] for name, found in shuffled(read(data, "train"), 0).items()}
    frozen, orders, names = Frozen(pool), [shuffled(pool, -1 - draw).items() for draw in range(draws)], list(pool)
    splits = [({k: v[:SHOTS] for k, v in order}, {k: v[SHOTS:] for k, v in order}) for order in orders]
    found = compared(frozen, splits)
    found["another intent's name"] = [frozen.hits("logistic", *split, names[1:] + names[:1]) for split in splits]
    for module, constants in NEIGHBOURS.items():
        for name, value in ((name, value) for name, values in constants.items() for value in values):
            with mock.patch.object(module, name, value):
                found[f"{name} = {value}"] = [frozen.hits("logistic", *split, names) for split in splits]
    return {name: summary(hits) for name, hits in found.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=["measure", "choose"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--draws", type=int, default=5)
    arguments = parser.parse_args()
    job = measure if arguments.job == "measure" else choose
    print(json.dumps(job(arguments.data, arguments.draws), indent=1, ensure_ascii=False))
