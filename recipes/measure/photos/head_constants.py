"""The choice of the whitened head's constants, on training photos of three domains and with two backbones.

python -m recipes.measure.photos.head_constants choose --data DATA --cache CACHE

Each domain has ten classes, taught from five photos each, or with half of them from twenty as a base set
would be. Points are the accuracy on other training photos.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple
from unittest.mock import patch

from recipes.measure.choosing import SECOND_MODEL, accuracy, arguments, choose, draws
from recipes.measure.features import TENS, Features, read_split
from warpedit.catalogue.heads import whitened
from warpedit.catalogue.heads.statistics import Array

POOL = 30
MORE = 15


@dataclass(frozen=True)
class Constants:
    shrinkage: float = whitened._SHRINKAGES[0]
    noise_correction: float = whitened._NOISE_CORRECTION


class Episode(NamedTuple):
    sessions: list[tuple[Array, Array]]
    vectors: Array
    labels: Array

    def accuracy(self) -> float:
        head = whitened.WhitenedHead.empty(self.vectors.shape[-1])
        for session in self.sessions:
            head = head.updated(*session)
        return accuracy(head.logits(self.vectors[:, 0]), self.labels)


def episodes(data: Path, features: Features, domain: str) -> Iterator[Episode]:
    train = read_split(data, domain, "train")
    names = TENS[domain].split()
    for draw in draws(final=False):
        shots = [train.shots(name, draw) for name in names]
        rest = [
            [row for row in train.shots(name, 0, POOL) if row not in taken]
            for name, taken in zip(names, shots, strict=True)
        ]
        first = features.labelled(train, shots, 6)
        yield Episode([first], *features.labelled(train, rest))
        for half in (0, 1):
            more = [rows[: min(MORE, len(rows) - 5) * (place % 2 == half)] for place, rows in enumerate(rest)]
            asked = [rows[len(taken) :] for rows, taken in zip(rest, more, strict=True)]
            yield Episode([first, features.labelled(train, more)], *features.labelled(train, asked))


def points(found: dict[str, list[Episode]], constants: Constants) -> dict[str, float]:
    with patch.multiple(whitened, _SHRINKAGES=(constants.shrinkage,), _NOISE_CORRECTION=constants.noise_correction):
        return {domain: fmean(one.accuracy() for one in some) for domain, some in found.items()}


def choose_constants(data: Path, models: Sequence[Features]) -> None:
    drawn = {domain: [one for features in models for one in episodes(data, features, domain)] for domain in TENS}
    choose(Constants(), lambda constants: points(drawn, constants))


if __name__ == "__main__":
    options = arguments(__doc__, ["choose"]).parse_args()
    choose_constants(options.data, [Features(model, options.cache) for model in (options.model, SECOND_MODEL)])
