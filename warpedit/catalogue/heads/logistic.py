"""The whitened head, with its rows corrected by logistic regression on the examples that it is unsure of.

A mean fits a class that is one cluster. An intent is several ways of saying a thing, and some of them lie nearer
to another intent's mean.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import softmax

from warpedit.catalogue.heads.statistics import Array, normalized, one_hot, ranks_in_class
from warpedit.catalogue.heads.whitened import WhitenedHead

# `recipes/measure/text/sessions.py choose` compares other values of these three, on held-out training sentences.
_SHRINKAGE = 0.7
_SHARPNESS = 10.0  # the factor on the whitened cosines that the regression starts from
_RIDGE = 0.1
_MOST_POINTS = 128  # of one class
_MOST_LOGITS = 2**22  # points × classes; past this the rows are left uncorrected
_MOST_STEPS = 200
_DOUBTFUL = 32


class _Correction(NamedTuple):
    rows: Array  # (classes, width), to add to the whitened head's
    radius: float  # the points' mean length in the whitened space
    weights: Array  # (classes,): of one point


@dataclass(frozen=True, eq=False)
class LogisticHead(WhitenedHead):
    """With z a whitened point over the radius, and W₀ the whitened head's rows, D minimises

    Σ cross-entropy((sharpness × W₀ + D) z) + ridge × ‖D‖² / 2, where every class weighs the same.
    """

    reads_names = "sentences"

    points: Array  # (count, width): the plain inputs' vectors
    owners: Array  # (count,): their rows

    @classmethod
    def empty(cls, width: int) -> Self:
        whitened = vars(WhitenedHead.empty(width)) | {"shrinkage": _SHRINKAGE}
        return cls(**whitened, points=np.zeros((0, width), np.float32), owners=np.zeros(0, np.int64))

    @classmethod
    def fit(cls, vectors: Array, labels: Array, **options: Any) -> Self:
        return cls.of(vectors, labels)._rescaled_on_all(vectors, labels)

    def updated(self, vectors: Array, labels: Array) -> Self:
        points = np.concatenate([self.points, vectors[:, 0]], dtype=np.float32)
        owners = np.concatenate([self.owners, labels])
        return super().updated(vectors, labels)._with_points(points, owners)

    def regrouped(self, rows: Array, classes: int) -> Self:
        kept = rows[self.owners] >= 0
        return super().regrouped(rows, classes)._with_points(self.points[kept], rows[self.owners[kept]])

    def left_out(self, vectors: Array, labels: Array, base: bool = False) -> Array:
        """Exact in the whitened rows. The correction takes one Newton step back, class by class, on the curvature
        of that class's most doubtful points."""
        rows, radius, weights = self._correction
        if not weights.any():
            return super().left_out(vectors, labels, base)
        precision = self._geometry.precision
        given = (vectors[:, 0] - self._geometry.centre) / radius
        points = (self.points - self._geometry.centre) / radius
        odds = softmax(_SHARPNESS * given @ self._rows.T, axis=1)
        their_odds = softmax(_SHARPNESS * points @ self._rows.T, axis=1)
        bends = (weights[self.owners, None] * their_odds * (1 - their_odds)).T
        count = min(_DOUBTFUL, len(points))
        doubtful = np.argpartition(-bends, count - 1, axis=1)[:, :count]
        roots = np.sqrt(np.take_along_axis(bends, doubtful, 1) / _RIDGE)[..., None]
        pulled = precision(points)
        system = roots * (pulled[doubtful] @ points[doubtful].swapaxes(1, 2)) * roots.swapaxes(1, 2) + np.eye(count)
        links = roots * (pulled @ given.T)[doubtful]  # (classes, doubtful, examples)
        reach = (precision(given) * given).sum(1) - (links * np.linalg.solve(system, links)).sum(1)
        reach = reach.T * weights[labels, None] / _RIDGE
        own = (one_hot(labels, len(self)) - odds) * reach / (1 - reach * odds * (1 - odds)).clip(min=0.1)
        change = self.scale * radius * (given @ rows.T - own / _SHARPNESS)
        return super().left_out(vectors, labels, base) + change.astype(np.float32)

    def _with_points(self, points: Array, owners: Array) -> Self:
        """With at most `_MOST_POINTS` of each class, by a hash that ignores their order and seldom feels rounding."""
        keys = (10 * normalized(points.astype(np.float64)) @ _arbitrary(self.width)) % 1
        ranks = ranks_in_class(owners, keys)
        order = np.lexsort([ranks, owners])
        kept = order[ranks[order] < _MOST_POINTS]
        return replace(self, points=points[kept], owners=owners[kept])

    @property
    def _rows(self) -> Array:
        return super()._rows + self._correction.rows

    @cached_property
    def _correction(self) -> _Correction:
        start = super()._rows
        nothing = _Correction(0 * start, 1.0, np.zeros(len(self)))
        if len(self.points) * len(self) > _MOST_LOGITS:
            return nothing
        centred = self.points - self._geometry.centre
        pulled = self._geometry.precision(centred)
        radius = float(np.sqrt((pulled * centred).sum(1).clip(min=0)).mean())
        if not radius > 1e-9:
            return nothing
        weights = len(centred) / len(self) / np.bincount(self.owners, minlength=len(self))
        pulled *= weights[self.owners, None] / (_RIDGE * radius)
        problem = _SHARPNESS * start, centred / radius, pulled, one_hot(self.owners, len(self))
        rows = _descended(*(part.astype(np.float32) for part in problem))
        return _Correction(rows.astype(np.float64) / _SHARPNESS, radius, weights)


def _descended(start: Array, points: Array, pulled: Array, targets: Array) -> Array:
    """The D at which D = (targets − softmax(points (start + D)ᵀ))ᵀ pulled, by Nesterov's method."""
    direction = _arbitrary(points.shape[1]).astype(np.float32)
    for _ in range(20):  # power iteration
        direction = pulled.T @ (points @ normalized(direction))
    condition = 1 + float(np.linalg.norm(direction)) / 2  # a softmax bends by a half at most
    momentum = (condition**0.5 - 1) / (condition**0.5 + 1)
    rows = velocity = np.zeros_like(start)
    for _ in range(min(_MOST_STEPS, math.ceil(6 * condition**0.5))):
        ahead = rows + momentum * velocity
        errors = targets - softmax(points @ (start + ahead).T, axis=1)
        velocity = momentum * velocity + (errors.T @ pulled - ahead) / condition
        rows = rows + velocity
    return rows


def _arbitrary(width: int) -> Array:
    return np.random.RandomState(0).standard_normal(width)  # NumPy promises never to change this stream
