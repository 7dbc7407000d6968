"""The choice of how much a text tower's class names count, on training photos of three domains.

python -m recipes.measure.photos.class_names choose --data DATA --cache CACHE

Shots are drawn from a pool of each class's training photos, and the rest of that pool is scored. A domain's points
are the mean gain over CASES, where a loss to the photos alone counts three times.
"""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from recipes.measure.choosing import accuracy, arguments, choose
from recipes.measure.features import Split, read_split
from recipes.measure.photos.backbones import QuickFeatures
from warpedit.catalogue.heads.named import NamedHead, Prior
from warpedit.catalogue.heads.statistics import Array
from warpedit.catalogue.heads.whitened import WhitenedHead

DOMAINS = {"grocery": 1, "ucmerced": 1, "cifar100": 4}  # one class in so many
EPISODES = 12
POOL = 8


class Case(NamedTuple):
    shots: tuple[int, ...]  # the classes take these in turn
    idle: float = 0  # the share of names that mean nothing
    ways: int | None = None


CASES = [Case((1,)), Case((5,)), Case((1, 5)), Case((1,), 0.5), Case((1,), 1), Case((5,), 1), Case((2,), 0, 5)]


class Episode(NamedTuple):
    head: WhitenedHead
    name_vectors: Array
    vectors: Array
    labels: Array

    def gain(self, prior: Prior) -> float:
        named = NamedHead(self.head, self.name_vectors, prior)
        return accuracy(named.logits(self.vectors), self.labels) - accuracy(self.head.logits(self.vectors), self.labels)


def episodes(features: QuickFeatures, train: Split, names: Sequence[str], case: Case) -> Iterator[Episode]:
    codes = [f"class_{index:03}" for index in range(len(names))]
    read = features.name_vectors([*names, *codes])
    if read is None:
        raise SystemExit(f"{features.model} has no text tower. Give --model a whole SigLIP or CLIP model.")
    for episode in range(EPISODES):
        dice = random.Random(episode)
        classes = dice.sample(names, case.ways or len(names))
        shots = []
        rest = []
        for place, name in enumerate(classes):
            rows = train.shots(name, 0, POOL)
            dice.shuffle(rows)
            count = case.shots[place % len(case.shots)]
            shots.append(rows[:count])
            rest.append(rows[count:])
        idle = round(case.idle * len(classes))
        name_vectors = np.stack([read[name] for name in [*codes[:idle], *classes[idle:]]])
        head = WhitenedHead.of(*features.labelled(train, shots, features.views))
        vectors, labels = features.labelled(train, rest)
        yield Episode(head, name_vectors, vectors[:, 0], labels)


def choose_prior(data: Path, features: QuickFeatures) -> None:
    drawn = {}
    for domain, step in DOMAINS.items():
        train = read_split(data, domain, "train")
        drawn[domain] = [list(episodes(features, train, train.names[::step], case)) for case in CASES]

    def points(prior: Prior, cases: list[list[Episode]]) -> float:
        gains = [fmean(one.gain(prior) for one in some) for some in cases]
        return fmean(min(gain, 3 * gain) for gain in gains)

    choose(Prior(), lambda prior: {domain: points(prior, cases) for domain, cases in drawn.items()})


if __name__ == "__main__":
    parser = arguments(__doc__, ["choose"])
    parser.set_defaults(model="google/siglip-base-patch16-224")
    options = parser.parse_args()
    choose_prior(options.data, QuickFeatures(options.model, options.cache))
