"""From examples to the points and the metric that a `Detector` measures nearness with."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from warpedit.classifier.catalogue import Catalogue
from warpedit.classifier.detector import Detector, rooted
from warpedit.classifier.examples import GONE, Block, Examples
from warpedit.classifier.rounding import rounded

_MOST_ANCHORS = 512  # from the shots, and as many from a large base set; every class's mean is one too
_MOST_DEVIATIONS = 256
_MOST_AXES = 32  # they change with every session, and so are stored with each
_FOLDS = 5

_POINTS: WeakKeyDictionary[Block, Tensor] = WeakKeyDictionary()


@dataclass(frozen=True)
class Constants:
    """`recipes/measure/unknown/rejection.py choose` compares each with its neighbours."""

    pull: float = 0.48  # the centre is this far from the origin to the mean of the classes
    within: float = 0.8  # the weight of variation within a class, beside the identity
    slack: float = 0.4


class Known(NamedTuple):
    """One input of a known class."""

    views: Tensor  # (views, width), as the backbone gave them
    point: Tensor  # (width,): the mean of the rooted views
    row: int
    bulk: bool  # one of a large set, which a sample can stand for


def known_examples(examples: Examples, catalogue: Catalogue) -> list[Known]:
    """In the order of their hashes, so that no history shows in what is made from them."""
    found = []
    for position, block in enumerate(lazy() for lazy in examples.blocks):
        if block not in _POINTS:
            _POINTS[block] = torch.cat([rooted(part).mean(1) for part in block.features.split(256)])
        digests = block.digests or [""] * len(block.features)
        each = zip(digests, block.features, _POINTS[block], examples.class_ids(position), strict=True)
        found += [
            (digest, Known(views, point, catalogue.row_of[class_id], block.founding))
            for digest, views, point, class_id in each
            if class_id != GONE
        ]
    return [one for _, one in sorted(found, key=lambda pair: pair[0])]


def known_inputs(features: Tensor, rows: Tensor) -> list[Known]:
    """For plain features (inputs, width) that are not examples."""
    return [Known(*one, True) for one in zip(features[:, None], rooted(features), rows.tolist(), strict=True)]


@dataclass(frozen=True)
class Anchors:
    views: Sequence[Tensor]
    points: Tensor  # (inputs, width)
    rows: Tensor
    bulk: Tensor
    landmarks: Tensor  # (count, width), rooted; they stand for examples that are pooled
    negatives: Tensor  # (count, width), rooted
    constants: Constants

    @classmethod
    def of(cls, known: Sequence[Known], landmarks: Tensor, negatives: Tensor, constants: Constants) -> Self:
        points = torch.stack([one.point for one in known]) if known else negatives[:0]
        rows, bulk = torch.tensor([one.row for one in known]).long(), torch.tensor([one.bulk for one in known]).bool()
        return cls([one.views for one in known], points, rows, bulk, rooted(landmarks), rooted(negatives), constants)

    def detector(self) -> Detector:
        """One that takes every input for known, and whose thresholds are yet to be set."""
        _, places, counts = self.rows.unique(return_inverse=True, return_counts=True)
        means = torch.zeros(len(counts), self.points.shape[1]).index_add_(0, places, self.points) / counts[:, None]
        summaries = torch.cat([means, self.landmarks])
        centre = self.constants.pull * summaries.sum(0) / max(1, len(summaries))
        groups = [self._in_turn(self.bulk == bulk)[:_MOST_ANCHORS] for bulk in (False, True)]
        # A shot may be far from the mean of its views, and must be known once it is taught.
        plain = [rooted(self.views[index][:1]) for index in groups[0].sort().values.tolist() if self._several[index]]
        anchors = rounded(torch.cat([summaries, self.points[torch.cat(groups).sort().values], *plain]))
        axes = self._axes(means, places, counts)

        def lengths(points: Tensor) -> Tensor:
            offsets = points - centre
            return (offsets.square().sum(1) - (offsets @ axes.T).square().sum(1)).clamp(min=1e-12).sqrt()

        numbers = {"floor": 1e-3, "slack": self.constants.slack, "own": 0, "own_scale": 1.0, "own_reach": 10.0}
        pairs = {"thresholds": [0.0, 0.0], "spreads": [1.0, 1.0], "least": [0.0, 0.0]}
        return Detector(
            {"centre": centre, "axes": axes, "anchors": anchors, "anchor_lengths": lengths(anchors)}
            | {"negatives": self.negatives, "negative_lengths": lengths(self.negatives)}
            | {name: torch.tensor(value) for name, value in (numbers | pairs).items()}
        )

    def left_out(self, among: Tensor, wanted: int) -> Tensor:
        """The support of about `wanted` of the inputs in the mask `among`, each from anchors that lack it."""
        supports = [torch.zeros(0)]
        for held, gone in self._folds(among, wanted):
            kept = torch.ones_like(among).index_fill(0, gone, False).nonzero()[:, 0]
            views = [self.views[index] for index in kept.tolist()]
            rest = replace(self, views=views, points=self.points[kept], rows=self.rows[kept], bulk=self.bulk[kept])
            asked = torch.stack([self.views[index][0] for index in held.tolist()])
            supports.append(rest.detector().by_anchors(asked)[0])
        return torch.cat(supports)

    @cached_property
    def _several(self) -> Tensor:
        """Which inputs have more than one view."""
        return torch.tensor([len(views) > 1 for views in self.views]).bool()

    def _folds(self, among: Tensor, wanted: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Inputs to ask about, and those to leave out for it. No class is left empty."""
        order = self._in_turn(among & (self.rows.bincount()[self.rows] > 1))
        ranks = _ranks(self.rows)[order]
        for fold in range(_FOLDS):
            if len(held := order[ranks % _FOLDS == fold][:wanted]):
                yield held, held
                wanted -= len(held)

    def _in_turn(self, among: Tensor) -> Tensor:
        """The indices of the mask `among`: one of each class, then a second of each, and so on."""
        indices = among.nonzero()[:, 0]
        return indices[_ranks(self.rows[indices]).argsort(stable=True)]

    def _axes(self, means: Tensor, places: Tensor, counts: Tensor) -> Tensor:
        """A, such that I − AᵀA inverts I + within × covariance along the covariance's main axes."""
        order = self._in_turn(self._several | (counts[places] > 1))[:_MOST_DEVIATIONS].tolist()
        if not order:
            return self.points[:0]
        rounds = min(_MOST_DEVIATIONS // len(order), max(len(self.views[index]) for index in order))
        picks = [(index, place + turn) for turn in range(rounds) for place, index in enumerate(order)]
        sample = torch.stack([self.views[index][view % len(self.views[index])] for index, view in picks])
        deviations = rooted(sample) - means[places[order * rounds]]
        energy = float(deviations.square().sum()) + 1e-6 * len(deviations)  # identical inputs vary by rounding
        values, vectors = torch.linalg.eigh((deviations @ deviations.T).double())
        # Taking off the largest value that is dropped keeps the metric from jumping when two change places.
        dropped = values[-_MOST_AXES - 1].clamp(min=0) if len(values) > _MOST_AXES else 0
        values, vectors = values[-_MOST_AXES:].clamp(min=1e-6 * energy), vectors[:, -_MOST_AXES:]
        weights = (values - dropped).clamp(min=0) * (self.constants.within * deviations.shape[1] / energy)
        return (vectors * (weights / (1 + weights) / values).sqrt()).T.float() @ deviations


def _ranks(rows: Tensor) -> Tensor:
    """How many of its class come before each."""
    order, counts = rows.argsort(stable=True), rows.bincount()
    ranks = torch.empty_like(rows)
    ranks[order] = torch.arange(len(rows)) - (counts.cumsum(0) - counts)[rows[order]]
    return ranks
