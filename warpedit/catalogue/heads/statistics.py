"""The arithmetic that heads share: class sums, scatters and their inverses, folds, and the scale of logits.

A scatter is a sum of outer products, kept as an array (rows, width). With fewer rows than columns it is a factor R
that stands for RᵀR, so that a small catalogue never holds a width × width matrix.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, optimize, sparse
from scipy.special import softmax

Array = NDArray[Any]
T = TypeVar("T")

CHUNK = 2048  # examples at a time, so that float64 copies stay small
_MOST_HELD_OUT_LOGITS = 20_000_000
_RANK_BINS = 512


def chunks(count: int, size: int = CHUNK) -> Iterator[slice]:
    """Slices that cover `count` items, `size` at a time."""
    return (slice(start, start + size) for start in range(0, count, size))


def normalized(vectors: Array) -> Array:
    """Vectors (..., width) scaled to length one. Zero stays zero."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)


def one_hot(labels: Array, classes: int) -> Array:
    """A float32 array (examples, classes) with a one at each example's label."""
    return (labels[:, None] == np.arange(classes)).astype(np.float32)


def grown(array: Array, rows: int) -> Array:
    """A copy of `array` with zero rows added to make `rows`."""
    return np.concatenate([array, np.zeros((rows - len(array), *array.shape[1:]), array.dtype)])


def summed_into(rows: Array, classes: int, array: Array) -> Array:
    """An array of `classes` rows, to whose row `rows[i]` each `array[i]` is added. A row of −1 is dropped."""
    kept = np.flatnonzero(rows >= 0)
    moves = sparse.csr_array((np.ones(len(kept), array.dtype), (rows[kept], kept)), shape=(classes, len(rows)))
    return moves @ array


def class_sums(vectors: Array, labels: Array, classes: int) -> tuple[Array, Array]:
    """Each class's sum of examples (classes, width) and their count (classes,), in float64.

    Args:
        vectors: (examples, views, width). An example is the mean of its views.
        labels: (examples,).
        classes: The number of rows.
    """
    sums = np.zeros((classes, vectors.shape[-1]))
    for part in chunks(len(labels)):
        present, places = np.unique(labels[part], return_inverse=True)
        sums[present] += summed_into(places, len(present), vectors[part].mean(1, dtype=np.float64))
    return sums, np.bincount(labels, minlength=classes).astype(np.float64)


def with_rows(scatter: Array, rows: Array) -> Array:
    """`scatter` plus rowsᵀ rows."""
    width = scatter.shape[1]
    if not len(rows):
        return scatter
    if len(scatter) == width:
        return scatter + rows.T @ rows
    factor = np.concatenate([scatter, rows])
    return factor if 2 * len(factor) < width else factor.T @ factor  # about where the two cost the same


def trace(scatter: Array) -> float:
    """The trace of the matrix that `scatter` stands for."""
    return float(scatter.trace() if len(scatter) == scatter.shape[1] else np.square(scatter).sum())


@dataclass(frozen=True)
class Precision:
    """Multiplies rows by (weight × scatter + ridge × I)⁻¹, in their own precision."""

    matrix: Array  # that inverse, or Q where the inverse is (I − QᵀQ) / ridge
    ridge: float

    @classmethod
    def of(cls, scatter: Array, weight: float, ridge: float) -> Self:
        whole = len(scatter) == scatter.shape[1]
        system = weight * (scatter if whole else scatter @ scatter.T)
        system[np.diag_indices_from(system)] += ridge
        if whole:
            return cls(inverse(system), ridge)
        factor = np.linalg.cholesky(system)
        return cls(linalg.solve_triangular(factor, weight**0.5 * scatter, lower=True), ridge)  # Woodbury's identity

    def __call__(self, rows: Array) -> Array:
        flat = rows.reshape(-1, rows.shape[-1])  # one large product is faster than a stack of small ones
        matrix = self.matrix.astype(rows.dtype, copy=False)
        if len(matrix) == matrix.shape[1]:
            return (flat @ matrix).reshape(rows.shape)
        return (flat - flat @ matrix.T @ matrix).reshape(rows.shape) / self.ridge

    def freedom(self) -> float:
        """The trace of weight × scatter × the inverse: how many directions the scatter fills."""
        if len(self.matrix) == self.matrix.shape[1]:
            return len(self.matrix) - self.ridge * float(self.matrix.trace())
        return float(np.square(self.matrix).sum())


def inverse(matrix: Array) -> Array:
    """The inverse of a positive definite matrix, exactly symmetric."""
    factor = linalg.cholesky(matrix, lower=True)
    (invert,) = linalg.get_lapack_funcs(["potri"], [factor])
    lower = invert(factor, lower=True, overwrite_c=True)[0]
    return lower + np.tril(lower, -1).T


def ranks_in_class(labels: Array, keys: Array) -> Array:
    """Each example's place among those of its class, when they are sorted by `keys`."""
    order = np.lexsort([keys, labels])
    ranks = np.empty_like(labels)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def folds(vectors: Array, labels: Array, most: int) -> Iterator[Array]:
    """Masks of held-out examples. With at most `most` examples in a class, each is left out alone.

    A class's only example is never held out. Examples are dealt by the length of their vectors, which does not
    depend on the order in which they came.
    """
    ranks = ranks_in_class(labels, np.linalg.norm(vectors[:, 0], axis=1))
    able = np.bincount(labels)[labels] > 1
    for fold in range(most):
        held = (ranks % most == fold) & able
        if held.any():
            yield held


def validation_split(vectors: Array, labels: Array) -> tuple[Array, Array]:
    """A mask of examples to fit on, and the indices of about a third of the examples to choose settings on."""
    held = next(folds(vectors, labels, 3), np.zeros(len(labels), bool))
    chosen = np.flatnonzero(held)
    step = math.ceil(len(chosen) * (int(labels.max()) + 1) / _MOST_HELD_OUT_LOGITS)
    return ~held, chosen[:: max(1, step)]


def first_as_good(tried: Sequence[tuple[T, float]], count: int) -> T:
    """The first setting whose accuracy, on `count` held-out examples, is within one standard error of the best.

    Held-out examples are few, and often near twins of the rest, so a small lead means nothing.
    """
    best = max(accuracy for _, accuracy in tried)
    error = math.sqrt(best * (1 - best) / count)
    return next(setting for setting, accuracy in tried if accuracy >= best - error)


def fit_scale(logits: Array, labels: Array) -> float:
    """The factor on `logits` that minimises cross-entropy, or 1 where nothing can be learnt.

    The targets are smoothed by one example's worth, so that a perfect score does not send it to infinity.

    Args:
        logits: (examples, classes).
        labels: (examples,).
    """
    spread = float(logits.std(axis=1, ddof=1).mean()) if logits.shape[1] > 1 and len(logits) else 0.0
    if not spread > 0:
        return 1.0
    unit = logits / spread
    smoothing = 1 / (len(labels) + 2)
    target = (1 - smoothing) * unit[np.arange(len(labels)), labels].mean() + smoothing * unit.mean()
    # Among many classes, low logits of about the same rank count as so many copies of their mean.
    edges = np.unique(np.geomspace(1, unit.shape[1] + 1, _RANK_BINS).round().astype(int)) - 1
    sizes = np.diff(edges)
    binned = -np.add.reduceat(np.sort(-unit, axis=1), edges[:-1], axis=1) / sizes

    def slope(log_factor: float) -> float:
        """The loss is convex, and its slope is the expected logit less the target's."""
        chances = softmax(binned * math.exp(log_factor) + np.log(sizes), axis=1)
        return float((chances * binned).sum(1).mean() - target)

    low, high = math.log(0.05), math.log(50)
    if slope(low) >= 0:
        return math.exp(low) / spread
    if slope(high) <= 0:
        return math.exp(high) / spread
    return math.exp(optimize.brentq(slope, low, high, xtol=1e-6)) / spread
