"""Class names as a prior: `choose` its constants on training photos, or `measure` it on the grocery test photos.

python -m recipes.measure.photos.class_names {choose,measure} --data DATA --cache DIR [--every 1]

`choose` draws shots from a pool of each class's training photos and asks about the rest of that pool. A domain's
points are the mean over CASES, where a loss to the photos alone counts three times.
"""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from recipes.measure.choosing import arguments, choose, over_draws
from recipes.measure.features import Split
from recipes.measure.photos.backbones import QuickFeatures, accuracy, asked, fitted
from warpedit.heads.named import NamedHead, Prior
from warpedit.heads.whitened import WhitenedHead

DOMAINS = {"grocery": 1, "ucmerced": 1, "cifar100": 4}  # one class in so many
DRAWS, EPISODES, POOL = 5, 12, 8


class Case(NamedTuple):
    shots: tuple[int, ...]  # the classes take these in turn
    idle: float = 0  # the share of names that mean nothing
    ways: int | None = None


CASES = [Case((1,)), Case((5,)), Case((1, 5)), Case((1,), 0.5), Case((1,), 1), Case((5,), 1), Case((2,), 0, 5)]


class Episode(NamedTuple):
    head: WhitenedHead
    names: Tensor
    features: Tensor
    labels: Tensor


def numbered(count: int) -> list[str]:
    return [f"class_{index:03}" for index in range(count)]


def stock_codes(count: int) -> list[str]:
    return [f"SKU-{random.Random(index).randrange(10**7):07}" for index in range(count)]


def episodes(store: QuickFeatures, train: Split, step: int, case: Case) -> Iterator[Episode]:
    for episode in range(EPISODES):
        dice, classes = random.Random(episode), train.names[::step]
        classes = dice.sample(classes, case.ways or len(classes))
        shots, rest = [], []
        for place, name in enumerate(classes):
            rows, count = pool(train, name), case.shots[place % len(case.shots)]
            dice.shuffle(rows)
            shots.append(rows[:count])
            rest.append(rows[count:])
        idle = round(case.idle * len(classes))
        names = [*numbered(idle), *classes[idle:]]
        head, (features, labels) = (
            fitted(*store.labelled(train, shots, store.views), names, {}),
            store.labelled(train, rest),
        )
        assert isinstance(head, WhitenedHead)
        yield Episode(head, torch.stack(list(store.names(names).values())), features[:, 0], labels)


def pool(train: Split, name: str) -> list[int]:
    """For the groceries, the photos that `measure` reads anyway."""
    if not train.key.startswith("grocery"):
        return train.shots(name, 0, POOL)
    return sorted({row for draw in range(DRAWS) for row in train.shots(name, draw)})


def gain(prior: Prior, some: Sequence[Episode]) -> float:
    pairs = ((NamedHead(one.head, one.names, prior), one.head, one[2:]) for one in some)
    return sum(accuracy(named, *rest) - accuracy(plain, *rest) for named, plain, rest in pairs) / len(some)


def choose_constants(store: QuickFeatures, splits: dict[str, Split]) -> None:
    drawn = {key: [list(episodes(store, splits[key], step, case)) for case in CASES] for key, step in DOMAINS.items()}

    def points(prior: Prior) -> dict[str, float]:
        gains = {domain: torch.tensor([gain(prior, some) for some in cases]) for domain, cases in drawn.items()}
        return {domain: float(its.where(its > 0, 3 * its).mean()) for domain, its in gains.items()}

    choose(Prior(), points)
    print("Gains as shipped:", *DOMAINS)
    for place, case in enumerate(CASES):
        print(case, *(f"{gain(Prior(), cases[place]):+.1f}" for cases in drawn.values()))


def measure(store: QuickFeatures, train: Split, test: Split, every: int) -> None:
    questions, count = asked(store, test, every), len(train.names)
    kinds = {"Real": train.names, "None": train.names, "Numbers": numbered(count), "Stock codes": stock_codes(count)}
    print("| Names | One photo | Five photos |\n|---|---|---|")
    for kind, names in kinds.items():
        vectors = {} if kind == "None" else store.names(names)
        figures = [
            [
                accuracy(fitted(*store.labelled(train, groups, store.views), names, vectors), *questions)
                for groups in ([train.shots(name, draw, shots) for name in train.names] for shots in (1, 5))
            ]
            for draw in range(DRAWS)
        ]
        print(f"| {kind} | {over_draws(figures)} |")
    print(f"On {len(questions[1])} test photos.")


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--every", type=int, default=1, help="take one test photo in so many")
    parser.set_defaults(model="google/siglip-base-patch16-224")
    options = parser.parse_args()
    features = QuickFeatures(options.model, options.cache)
    if options.task == "choose":
        choose_constants(features, {domain: Split(options.data, domain, "train") for domain in DOMAINS})
    else:
        measure(
            features, Split(options.data, "grocery", "train"), Split(options.data, "grocery", "test"), options.every
        )
