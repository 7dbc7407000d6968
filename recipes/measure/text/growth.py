"""How the cost of one more class grows under the logistic head, and what its neighbourhoods cost in accuracy.

python -m recipes.measure.text.growth --data DATA --cache CACHE

No data set at hand has thousands of intents. So each class here is a pair of BANKING77's intents, and each of its
inputs is the sum of the vectors of one training sentence of either. Times are CPU seconds on one thread.
"""

import argparse
import itertools
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from recipes.measure.choosing import accuracy
from recipes.measure.features import TEXT_MODEL, Features, read_split
from warpedit import Catalogue
from warpedit.catalogue.heads.statistics import Array, normalized

SHOTS = 5
_ADDS = 3


def paired_classes(data: Path, features: Features, count: int) -> Array:
    """(count, 2 × SHOTS, width): each class's shots, and then as many other inputs."""
    train = read_split(data, "banking77", "train")
    vectors = features.of(train, range(len(train.items)))[:, 0]
    dice = np.random.default_rng(0)
    pairs = dice.permutation(list(itertools.combinations(train.names, 2)))[:count]
    rows = np.array([[dice.choice(train.rows[name], 2 * SHOTS, replace=False) for name in pair] for pair in pairs])
    return normalized(vectors[rows].sum(1))


def measure(data: Path, features: Features, sizes: Sequence[int]) -> list[str]:
    """The lines of a Markdown table."""
    classes = paired_classes(data, features, max(sizes) + _ADDS)
    lines = ["| Classes | Head | Seconds to add one | Accuracy |", "|---" * 4 + "|"]
    for size, head in itertools.product(sizes, ("whitened", "logistic")):
        labels = np.arange(size).repeat(SHOTS)
        catalogue = Catalogue(head)
        catalogue.add(np.concatenate(classes[:size, :SHOTS]), labels)
        right = accuracy(catalogue.probabilities(np.concatenate(classes[:size, SHOTS:])), labels)
        seconds = []
        for label in range(size, size + _ADDS):
            started = time.process_time()
            catalogue.add(classes[label, :SHOTS], [label] * SHOTS)
            seconds.append(time.process_time() - started)
        lines.append(f"| {size} | {head} | {np.median(seconds):.2f} | {right:.1f} |")
    return lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--classes", type=int, nargs="+", default=[300, 900, 2700])
    options = parser.parse_args()
    print(*measure(options.data, Features(TEXT_MODEL, options.cache), options.classes), sep="\n")
