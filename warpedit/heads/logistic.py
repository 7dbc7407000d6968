"""The whitened head, with its rows corrected by logistic regression on the examples that it is unsure of.

A mean fits a class that is one cluster. An intent is several ways of saying a thing, and some of them lie nearer
to another intent's mean.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from warpedit.heads.whitened import WhitenedHead

# `recipes/measure/text/sessions.py choose` compares other values of these three, on held-out training sentences.
_SHRINKAGE = 0.7
_SHARPNESS = 10.0  # the factor on the whitened cosines that the regression starts from
_RIDGE = 0.1
_MOST_POINTS = 128  # of one class
_MOST_LOGITS = 2**22  # points × classes; past this the rows are left uncorrected
_MOST_STEPS = 200
_DOUBTFUL = 32


class _Correction(NamedTuple):
    rows: Tensor  # (classes, width), to add to the whitened head's
    radius: float  # the points' mean length in the whitened space
    weights: Tensor  # (classes,): of one point


@dataclass(frozen=True, eq=False)
class LogisticHead(WhitenedHead):
    """With z a whitened point over the radius, and W₀ the whitened head's rows, D minimises

    Σ cross-entropy((sharpness × W₀ + D) z) + ridge × ‖D‖² / 2, where every class weighs the same.
    """

    points: Tensor  # (count, width): the plain inputs' features
    owners: Tensor  # (count,): their rows

    @classmethod
    def _empty(cls, width: int) -> Self:
        state = WhitenedHead._empty(width).state() | {"shrinkage": torch.tensor(_SHRINKAGE, dtype=torch.float64)}
        return cls(**state, points=torch.zeros(0, width), owners=torch.zeros(0, dtype=torch.long))

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor, **options: Any) -> Self:
        return cls.of(features, labels, None, labels >= 0)

    def updated(self, features: Tensor, labels: Tensor) -> Self:
        points, owners = torch.cat([self.points, features[:, 0].float()]), torch.cat([self.owners, labels])
        return replace(super().updated(features, labels), **_thinned(points, owners))

    def regrouped(self, rows: Tensor, classes: int) -> Self:
        kept = rows[self.owners] >= 0
        return replace(super().regrouped(rows, classes), **_thinned(self.points[kept], rows[self.owners[kept]]))

    def left_out(self, features: Tensor, labels: Tensor, base: bool = False) -> Tensor:
        """Exact in the whitened rows. The correction takes one Newton step back, class by class, on the curvature
        of that class's most doubtful points."""
        rows, radius, weights = self._correction
        if not weights.any():
            return super().left_out(features, labels, base)
        centre, precision = self._geometry.centre, self._geometry.precision
        given, points = ((one.double() - centre) / radius for one in (features[:, 0], self.points))
        odds, their_odds = ((_SHARPNESS * one @ self._rows.T).softmax(1) for one in (given, points))
        bends, doubtful = (weights[self.owners, None] * their_odds * (1 - their_odds)).T.topk(
            min(_DOUBTFUL, len(points))
        )
        pulled, roots = precision(points), (bends / _RIDGE).sqrt()[..., None]
        system = roots * (pulled[doubtful] @ points[doubtful].mT) * roots.mT + torch.eye(roots.shape[1])
        links = roots * (pulled @ given.T)[doubtful]  # (classes, doubtful, examples)
        reach = (precision(given) * given).sum(1) - (links * torch.linalg.solve(system, links)).sum(1)
        reach = reach.T * weights[labels, None] / _RIDGE
        own = (F.one_hot(labels, len(self)) - odds) * reach / (1 - reach * odds * (1 - odds)).clamp(min=0.1)
        change = self.scale * radius * (given @ rows.T - own / _SHARPNESS)
        return super().left_out(features, labels, base) + change.float()

    @property
    def _rows(self) -> Tensor:
        return super()._rows + self._correction.rows

    @cached_property
    def _correction(self) -> _Correction:
        start = super()._rows
        nothing = _Correction(0 * start, 1.0, start.new_zeros(len(self)))
        if len(self.points) * len(self) > _MOST_LOGITS:
            return nothing
        centred = self.points.double() - self._geometry.centre
        pulled = self._geometry.precision(centred)
        radius = float((pulled * centred).sum(1).clamp(min=0).sqrt().mean())
        if not radius > 1e-9:
            return nothing
        weights = len(centred) / len(self) / self.owners.bincount(minlength=len(self)).double()
        pulled *= weights[self.owners, None] / (_RIDGE * radius)
        problem = _SHARPNESS * start, centred / radius, pulled, F.one_hot(self.owners, len(self))
        return _Correction(_descended(*(part.float() for part in problem)).double() / _SHARPNESS, radius, weights)


def _descended(start: Tensor, points: Tensor, pulled: Tensor, targets: Tensor) -> Tensor:
    """The D at which D = (targets − softmax(points (start + D)ᵀ))ᵀ pulled, by Nesterov's method."""
    direction = _arbitrary(points.shape[1]).float()
    for _ in range(20):  # power iteration
        direction = pulled.T @ (points @ F.normalize(direction, dim=0))
    condition = 1 + float(direction.norm()) / 2  # a softmax bends by a half at most
    momentum = (condition**0.5 - 1) / (condition**0.5 + 1)
    rows = velocity = torch.zeros_like(start)
    for _ in range(min(_MOST_STEPS, math.ceil(6 * condition**0.5))):
        ahead = rows + momentum * velocity
        errors = targets - (points @ (start + ahead).T).softmax(1)
        velocity = momentum * velocity + (errors.T @ pulled - ahead) / condition
        rows = rows + velocity
    return rows


def _thinned(points: Tensor, owners: Tensor) -> dict[str, Tensor]:
    """At most `_MOST_POINTS` of each class, by a hash that ignores their order, and seldom feels rounding."""
    order = (10 * F.normalize(points.double(), dim=1) @ _arbitrary(points.shape[1])).remainder(1).argsort()
    order = order[owners[order].argsort(stable=True)]
    ranks = torch.arange(len(order)) - torch.searchsorted(owners[order], owners[order])
    kept = order[ranks < _MOST_POINTS]
    return {"points": points[kept], "owners": owners[kept]}


def _arbitrary(width: int) -> Tensor:
    return torch.randn(width, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
