"""BANKING77 with 8 sentences an intent, under each head on the frozen encoder.

python -m recipes.measure.text.sessions measure --data DATA --cache CACHE    # on the test sentences
python -m recipes.measure.text.sessions choose --data DATA --cache CACHE     # on other training sentences

A frozen head is the same however it was split into sessions, so each catalogue here learns all 77 intents at once.
With --warp, an editor also takes them as 37 base intents and 8 tuned sessions of 5.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

from recipes.measure.choosing import arguments, over_draws
from recipes.measure.features import Features, read_split
from recipes.measure.text.banking import BASE, MODEL, SHOTS, Sentences, flat, read, sessions, shots, shuffled
from warpedit import Catalogue, Editor
from warpedit.catalogue.heads import logistic, named
from warpedit.catalogue.heads.statistics import Array

NEIGHBOURS = {
    logistic: {"_SHRINKAGE": (0.5, 0.85), "_SHARPNESS": (5.0, 20.0), "_RIDGE": (0.03, 0.3)},
    named: {"_LEAST_AGREEMENT": (0.1, 0.5)},
}
POOL = 48  # training sentences of each intent that `choose` reads

Hits = list[list[float]]  # for each draw, each intent's accuracy


@dataclass(frozen=True)
class Draws:
    vectors: Mapping[str, Array]  # by sentence
    splits: list[tuple[Sentences, Sentences]]  # for each draw, what is taught and what is scored

    def frozen(self, head: str, name_vectors: Mapping[str, Array] | None = None) -> Hits:
        found = []
        for taught, scored in self.splits:
            catalogue = Catalogue(head)
            labels = [name for name, sentences in taught.items() for _ in sentences]
            vectors = np.concatenate([self._of(sentences) for sentences in taught.values()])
            catalogue.add(vectors, labels, name_vectors=name_vectors)
            answers = [catalogue.probabilities(self._of(scored[name])).argmax(1) for name in taught]
            found.append([float((its == row).mean()) for row, its in enumerate(answers)])
        return found

    def tuned(self, model: str) -> Hits:
        found = []
        for taught, scored in self.splits:
            base, *later = sessions(taught)
            editor = Editor.create(model, base=base, tune="warp", device="cpu")
            for session in later:
                editor.add(session)
            texts, names = flat(scored)
            right = np.array([one["label"] for one in editor.predict(texts, top=1)]) == np.array(names)
            found.append([float(right[np.array(names) == name].mean()) for name in taught])
        return found

    def _of(self, sentences: list[str]) -> Array:
        return np.stack([self.vectors[one.strip()] for one in sentences])


def sentence_vectors(data: Path, features: Features, *splits: str) -> dict[str, Array]:
    found: dict[str, Array] = {}
    for split in (read_split(data, "banking77", name) for name in splits):
        vectors = features.of(split, range(len(split.items)))[:, 0]
        found.update(zip((item.open().strip() for item in split.items), vectors, strict=True))
    return found


def compared(draws: Draws, features: Features, warp: bool) -> dict[str, Hits]:
    found = {f"{head}, no names": draws.frozen(head) for head in ("prototype", "whitened", "logistic")}
    found["default"] = draws.frozen("logistic", features.name_vectors(list(draws.splits[0][0])))
    if warp:
        found["--tune warp"] = draws.tuned(features.model)
    return found


def measure(data: Path, features: Features, count: int, warp: bool) -> dict[str, Hits]:
    train = read(data, "train")
    test = read(data, "test")
    splits = [(shots(train, draw), test) for draw in range(count)]
    return compared(Draws(sentence_vectors(data, features, "train", "test"), splits), features, warp)


def choose(data: Path, features: Features, count: int, warp: bool) -> dict[str, Hits]:
    pool = {name: sentences[:POOL] for name, sentences in shuffled(read(data, "train"), 0).items()}
    splits = []
    for draw in range(count):
        order = shuffled(pool, -1 - draw)
        splits.append(({name: order[name][:SHOTS] for name in pool}, {name: order[name][SHOTS:] for name in pool}))
    draws = Draws(sentence_vectors(data, features, "train"), splits)
    found = compared(draws, features, warp)
    name_vectors = features.name_vectors(list(pool)) or {}
    others = np.roll(list(name_vectors.values()), 1, axis=0)
    found["another intent's name"] = draws.frozen("logistic", dict(zip(pool, others, strict=True)))
    for module, constants in NEIGHBOURS.items():
        for name, value in ((name, value) for name, values in constants.items() for value in values):
            with mock.patch.object(module, name, value):
                found[f"{name} = {value}"] = draws.frozen("logistic", name_vectors)
    return found


def table(found: Mapping[str, Hits]) -> list[str]:
    """The lines of a Markdown table."""
    lines = ["| Head | All | Base | Added |", "|---" * 4 + "|"]
    for name, hits in found.items():
        figures = [[one.mean(), one[:BASE].mean(), one[BASE:].mean()] for one in 100 * np.array(hits)]
        lines.append(f"| {name} | {over_draws(figures)} |")
    return lines


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.set_defaults(model=MODEL)
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--warp", action="store_true")
    options = parser.parse_args()
    task = measure if options.task == "measure" else choose
    print(*table(task(options.data, Features(options.model, options.cache), options.draws, options.warp)), sep="\n")
