"""How many strangers a classifier of 57 of BANKING77's intents rejects: the other 20 intents, and Wikipedia.

python -m recipes.measure.unknown.intents --data DATA

It is calibrated to reject 5% of known sentences, on 8 more training sentences an intent or on its own examples.
No stranger is seen before the test. DATA/wikitext2/test.txt is WikiText-2's test part.
"""

import argparse
import copy
import json
import random
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from recipes.measure.text.banking import MODEL, SHOTS, flat, read, shuffled
from warpedit import Editor

STRANGERS = 20


def wikipedia(data: Path, count: int = 500) -> list[str]:
    """Sentences of 5 to 30 words, so that neither their length nor the data set's markup gives them away."""
    lines = (data / "wikitext2" / "test.txt").read_text(encoding="utf-8").splitlines()
    found = {one.strip() for line in lines if not line.startswith(" =") for one in re.split(r"(?<= \.) ", line)}
    plain = sorted(re.sub(r" ([.,;:']\w?)", r"\1", one) for one in found if not re.search("<unk>|@", one))
    return sorted(random.Random(0).sample([one for one in plain if 5 <= len(one.split()) <= 30], count), key=len)


def measure(data: Path, draws: int) -> dict[str, str]:
    train, (texts, names), articles = read(data, "train"), flat(read(data, "test")), wikipedia(data)
    # Without an add the encoder is never tuned, so these are the features that `predict` would compute.
    features = torch.from_numpy(Editor.create(MODEL, empty=True, device="cpu").embed([*texts, *articles]))
    shares = defaultdict(list)
    for draw in range(draws):
        strangers = random.Random(draw).sample(list(train), STRANGERS)
        known = {name: found for name, found in shuffled(train, draw).items() if name not in strangers}
        groups = np.array([*("intents" if name in strangers else "known" for name in names), *["wiki"] * len(articles)])
        start = Editor.create(MODEL, base={name: found[:SHOTS] for name, found in known.items()}, device="cpu")
        held_out = {name: found[SHOTS : 2 * SHOTS] for name, found in known.items()}
        rejected = {}
        for way, given in (("on examples", None), ("on held-out sentences", held_out)):
            editor = copy.copy(start)
            editor.calibrate(given, reject_rate=0.05)
            outputs = editor._version.snapshot.classifier.from_features(features)
            rejected[way] = ~outputs.known.numpy()
        familiarity = outputs.familiarity.numpy()
        rejected["at exactly 5%"] = familiarity < np.quantile(familiarity[groups == "known"], 0.05)
        for way, group in ((way, group) for way in rejected for group in ("known", "intents", "wiki")):
            shares[f"{way}: {group}"].append(100 * rejected[way][groups == group].mean())
    return {name: f"{np.mean(found):.1f} ({min(found):.1f} to {max(found):.1f})" for name, found in shares.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--draws", type=int, default=5)
    arguments = parser.parse_args()
    print(json.dumps(measure(arguments.data, arguments.draws), indent=1))
