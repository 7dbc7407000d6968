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
_NEIGHBOURHOOD = 100  # classes in one regression, at most, so that the cost is linear in the classes
_MOST_STEPS = 200
_DOUBTFUL = 32


class _Regression(NamedTuple):
    """The problem of one neighbourhood of classes. Points are centred, and divided by the radius."""

    classes: Array  # the head's rows that it corrects, in ascending order
    points: Array  # (count, width)
    pulled: Array  # the points times the precision
    owners: Array  # (count,): places in `classes`
    weights: Array  # (classes,): of one point


class _Correction(NamedTuple):
    rows: Array  # (classes, width), to add to the whitened head's
    radius: float  # the points' mean length in the whitened space
    regressions: list[_Regression]


@dataclass(frozen=True, eq=False)
class LogisticHead(WhitenedHead):
    """With z a whitened point over the radius, and W₀ the whitened head's rows, D minimises

    Σ cross-entropy((sharpness × W₀ + D) z) + ridge × ‖D‖² / 2, where every class weighs the same. The sum runs over
    one neighbourhood of similar classes at a time. Up to 100 classes are all one neighbourhood.
    """

    reads_names = "sentences"

    points: Array  # (count, width): the plain inputs' vectors
    owners: Array  # (count,): their rows

    @classmethod
    def empty(cls, width: int) -> Self:
        whitened: dict[str, Any] = vars(WhitenedHead.empty(width)) | {"shrinkage": _SHRINKAGE}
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
        """Exact in the whitened rows, and one Newton step back in the correction."""
        rows, radius, regressions = self._correction
        given = ((vectors[:, 0] - self._geometry.centre) / radius).astype(np.float32)
        change = given @ rows.T
        for regression in regressions:
            its = np.flatnonzero(np.isin(labels, regression.classes))
            if len(its):
                owners = np.searchsorted(regression.classes, labels[its])
                change[np.ix_(its, regression.classes)] -= self._own_pull(regression, given[its], owners) / _SHARPNESS
        return super().left_out(vectors, labels, base) + np.float32(self.scale * radius) * change

    def _own_pull(self, regression: _Regression, given: Array, owners: Array) -> Array:
        """What each of these points adds to its own logits, on the curvature of each class's most doubtful points."""
        classes, points, pulled, their_owners, weights = regression
        rows = _SHARPNESS * self._rows[classes]
        odds = softmax(given @ rows.T, axis=1)
        their_odds = softmax(points @ rows.T, axis=1)
        bends = (weights[their_owners, None] * their_odds * (1 - their_odds)).T
        count = min(_DOUBTFUL, len(points))
        doubtful = np.argpartition(-bends, count - 1, axis=1)[:, :count]
        roots = np.sqrt(np.take_along_axis(bends, doubtful, 1) / _RIDGE)[..., None]
        system = roots * (pulled[doubtful] @ points[doubtful].swapaxes(1, 2)) * roots.swapaxes(1, 2) + np.eye(count)
        links = roots * (pulled @ given.T)[doubtful]  # (classes, doubtful, examples)
        reach = (self._geometry.precision(given) * given).sum(1) - (links * np.linalg.solve(system, links)).sum(1)
        reach = reach.T * weights[owners, None] / _RIDGE
        return (one_hot(owners, len(classes)) - odds) * reach / (1 - reach * odds * (1 - odds)).clip(min=0.1)

    def _with_points(self, points: Array, owners: Array) -> Self:
        """With at most `_MOST_POINTS` of each class, by a hash that ignores their order and seldom feels rounding."""
        keys = (10 * normalized(points.astype(np.float64)) @ _arbitrary(self.width)) % 1
        ranks = ranks_in_class(owners, keys)
        order = np.lexsort([ranks, owners])
        kept = order[ranks[order] < _MOST_POINTS]
        return replace(self, points=points[kept], owners=owners[kept])

    @cached_property
    def _rows(self) -> Array:
        return self._whitened_rows + self._correction.rows

    @cached_property
    def _correction(self) -> _Correction:
        start = self._whitened_rows
        rows = np.zeros_like(start)
        centred = (self.points - self._geometry.centre).astype(np.float32)
        pulled = self._geometry.precision(centred)
        radius = float(np.sqrt((pulled * centred).sum(1).clip(min=0)).mean())
        if not radius > 1e-9:
            return _Correction(rows, 1.0, [])
        sizes = np.bincount(self.owners, minlength=len(self))
        weights = (sizes.mean() / sizes).astype(np.float32)
        directions = normalized(self.landmarks() - self._geometry.centre)
        regressions = []
        for classes in _neighbourhoods(directions, math.ceil(len(self) / _NEIGHBOURHOOD)):
            its = np.flatnonzero(np.isin(self.owners, classes))
            owners = np.searchsorted(classes, self.owners[its])
            regression = _Regression(classes, centred[its] / radius, pulled[its] / radius, owners, weights[classes])
            rows[classes] = _descended(_SHARPNESS * start[classes], regression) / _SHARPNESS
            regressions.append(regression)
        return _Correction(rows, radius, regressions)


def _neighbourhoods(directions: Array, count: int) -> list[Array]:
    """The rows of `directions` (classes, width) in `count` groups of equal size, by cutting across the main axis."""
    if count == 1:
        return [np.arange(len(directions))]
    centred = directions - directions.mean(0)
    axis = _main_axis(centred, centred)
    order = np.argsort(centred @ axis, kind="stable")
    counts = count // 2, count - count // 2
    halves = map(np.sort, np.split(order, [len(order) * counts[0] // count]))
    return [
        half[group]
        for half, groups in zip(halves, counts, strict=True)
        for group in _neighbourhoods(directions[half], groups)
    ]


def _descended(start: Array, regression: _Regression) -> Array:
    """The D at which D = (targets − softmax(points (start + D)ᵀ))ᵀ pulls, by Nesterov's method."""
    classes, points, pulled, owners, weights = regression
    pulls = pulled * (weights[owners, None] / _RIDGE)
    targets = one_hot(owners, len(classes))
    condition = 1 + float(np.linalg.norm(_main_axis(pulls, points))) / 2  # a softmax bends by a half at most
    momentum = (condition**0.5 - 1) / (condition**0.5 + 1)
    rows = np.zeros_like(start)
    velocity = np.zeros_like(start)
    for _ in range(min(_MOST_STEPS, math.ceil(6 * condition**0.5))):
        ahead = rows + momentum * velocity
        errors = targets - softmax(points @ (start + ahead).T, axis=1)
        velocity = momentum * velocity + (errors.T @ pulls - ahead) / condition
        rows = rows + velocity
    return rows


def _main_axis(left: Array, right: Array) -> Array:
    """The leading eigenvector of leftᵀ right, times its eigenvalue. Power iteration gives it a repeatable sign."""
    axis = _arbitrary(right.shape[1]).astype(right.dtype)
    for _ in range(20):
        axis = left.T @ (right @ normalized(axis))
    return axis


def _arbitrary(width: int) -> Array:
    return np.random.RandomState(0).standard_normal(width)  # NumPy promises never to change this stream
