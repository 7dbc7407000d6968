"""Cosine similarity to centred class means, in the space where variation within a class is white."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from warpedit.catalogue.heads.head import COSINE_SCALE, Head, Objective, Readout
from warpedit.catalogue.heads.statistics import (
    Array,
    Precision,
    chunks,
    class_sums,
    first_as_good,
    fit_scale,
    grown,
    summed_into,
    trace,
    validation_split,
    with_rows,
)

_SHRINKAGES = (0.2, 0.1, 0.4, 0.7)  # the usual one first
# A mean of n photos is longer than the true mean by its sampling noise, which holds few-shot classes back.
# Taking all of that off would overshoot, because their direction is noisier too.
_NOISE_CORRECTION = 0.35
_MOST_NOISE = 0.8  # the share of a mean's square that may be put down to noise
_RIVALS = 64  # for each example that is left out, the classes whose logits are computed again


class _Geometry(NamedTuple):
    centre: Array  # g
    precision: Precision  # P
    weight: float  # of the scatter in the covariance that P inverts
    pulled: Array  # P(μ_c − g): (classes, width)
    squares: Array  # (μ_c − g)ᵀ P (μ_c − g)
    noise: float  # the square that one example's deviation has on average


@dataclass(frozen=True, eq=False)
class WhitenedHead(Head):
    """Row c is P(μ_c − g) / √((μ_c − g)ᵀ P (μ_c − g)).

    g is the mean of the class means, and P inverts the pooled within-class covariance after shrinking it
    toward a multiple of the identity.
    """

    reads_names: ClassVar[str | None] = "tower"

    sums: Array  # (classes, width)
    counts: Array  # (classes,)
    scatter: Array  # within classes, as statistics.py keeps one
    photos: float  # how many examples went into `scatter`
    shrinkage: float
    scale: float

    @classmethod
    def empty(cls, width: int) -> Self:
        """A head with no classes, for vectors of this width."""
        return cls(np.zeros((0, width)), np.zeros(0), np.zeros((0, width)), 0.0, _SHRINKAGES[0], 1.0)

    @classmethod
    def fit(cls, vectors: Array, labels: Array, **options: Any) -> Self:
        kept, held = validation_split(vectors, labels)
        if not len(held):
            return super().fit(vectors, labels)
        trial = cls.of(vectors[kept], labels[kept])
        logits = {one: replace(trial, shrinkage=one).logits(vectors[held, 0]) for one in _SHRINKAGES}
        tried = [(one, float((logits[one].argmax(1) == labels[held]).mean())) for one in _SHRINKAGES]
        shrinkage = first_as_good(tried, len(held))
        chosen = replace(trial, shrinkage=shrinkage, scale=fit_scale(logits[shrinkage], labels[held]))
        return chosen.updated(vectors[~kept], labels[~kept])

    @classmethod
    def of(cls, vectors: Array, labels: Array) -> Self:
        return cls.empty(vectors.shape[-1]).updated(vectors, labels)

    def updated(self, vectors: Array, labels: Array) -> Self:
        classes = max(len(self), int(labels.max()) + 1)
        present, places = np.unique(labels, return_inverse=True)
        new_sums, new_counts = class_sums(vectors, places, len(present))
        means = new_sums / new_counts[:, None]
        sums = grown(self.sums, classes)
        counts = grown(self.counts, classes)

        # Where a class is topped up, the gap between its old and new means is scatter too.
        topped = counts[present] > 0
        old_counts = counts[present[topped]]
        gaps = means[topped] - sums[present[topped]] / old_counts[:, None]
        gaps *= np.sqrt(old_counts * new_counts[topped] / (old_counts + new_counts[topped]))[:, None]
        scatter = with_rows(self.scatter, gaps)
        for part in chunks(len(labels)):
            deviations = (vectors[part] - means[places[part], None]).reshape(-1, self.width)
            scatter = with_rows(scatter, deviations / math.sqrt(vectors.shape[1]))

        sums[present] += new_sums
        counts[present] += new_counts
        return replace(self, sums=sums, counts=counts, scatter=scatter, photos=float(self.photos) + len(labels))

    def regrouped(self, rows: Array, classes: int) -> Self:
        """A dropped class's share of the scatter stays, since a pool cannot tell it from the rest."""
        sums = summed_into(rows, classes, self.sums)
        counts = summed_into(rows, classes, self.counts)
        kept = np.flatnonzero((rows >= 0) & (self.counts > 0))
        merged = kept[counts[rows[kept]] > self.counts[kept]]
        gaps = self.sums[merged] / self.counts[merged, None] - sums[rows[merged]] / counts[rows[merged], None]
        scatter = with_rows(self.scatter, gaps * np.sqrt(self.counts[merged, None]))
        return replace(self, sums=sums, counts=counts, scatter=scatter)

    def left_out(self, vectors: Array, labels: Array, base: bool = False) -> Array:
        """Each example leaves its class's mean, the centre and the scatter, the last by Woodbury's identity.

        Classes that are far from winning it keep their logits.
        """
        centre, precision, weight, pulled, squares, noise = self._geometry
        vectors = vectors.astype(np.float64)
        counts = self.counts[labels, None]
        middle = vectors.mean(1)
        gap = middle - self.sums[labels] / counts
        shift = gap / (counts - 1)  # the class's mean loses this
        share = 1 / len(self) if len(self) > 1 else 0  # and the centre loses this share of it
        within = (vectors - middle[:, None]) / math.sqrt(vectors.shape[1])
        between = gap * np.sqrt(counts / (counts - 1))
        removed = math.sqrt(weight) * np.concatenate([within, between[:, None]], axis=1)
        query = vectors[:, 0] - centre + share * shift

        logits = (vectors[:, 0] - centre).astype(np.float32) @ self._whitened_rows.T
        np.put_along_axis(logits, labels[:, None], np.inf, axis=1)
        rivals = np.argpartition(logits, max(0, len(self) - _RIVALS), axis=1)[:, -_RIVALS:]
        own = (rivals == labels[:, None]).astype(np.float64)

        stack = np.concatenate([query[:, None], shift[:, None], removed], axis=1)  # (examples, k, width)
        gram = precision(stack) @ stack.swapaxes(1, 2)  # (examples, k, k)
        toward = stack @ pulled[rivals].swapaxes(1, 2)  # (examples, k, rivals)
        moved = share - own  # class c's direction gains moved[c] × shift
        seen = toward + gram[:, :, 1:2] * moved[:, None]
        back = np.linalg.inv(np.eye(removed.shape[1]) - gram[:, 2:, 2:]) @ seen[:, 2:]
        products = seen[:, 0] + (gram[:, 2:, :1] * back).sum(1)
        lengths = squares[rivals] + moved * (toward[:, 1] + seen[:, 1]) + (seen[:, 2:] * back).sum(1)
        lengths = _corrected_length(lengths, noise / (self.counts[rivals] - own))
        np.put_along_axis(logits, rivals, products / lengths, axis=1)
        return np.float32(self.scale) * logits

    def landmarks(self) -> Array:
        means = np.empty(self.sums.shape, np.float32)
        return np.divide(self.sums, self.counts[:, None], out=means, casting="same_kind")

    @property
    def width(self) -> int:
        return self.sums.shape[1]

    def __len__(self) -> int:
        return len(self.sums)

    def build(self) -> Readout:
        weight = np.float32(self.scale) * self._rows
        return Readout.linear(weight, -(weight @ self._geometry.centre))

    def objective(self, scale: float | None = None) -> Objective:
        weight = np.float32(scale or COSINE_SCALE) * self._rows
        precision = self._geometry.precision(np.eye(self.width)).astype(np.float32)
        return Objective(weight, np.zeros(len(self), np.float32), self._geometry.centre, precision, cosine=True)

    def whitening(self) -> dict[str, Array]:
        """All that the readout needs beside the class means, the counts and the scale. A store may keep just these."""
        centre, precision, _, _, _, noise = self._geometry
        settings = np.array([precision.ridge, noise, _NOISE_CORRECTION, _MOST_NOISE])
        return {"centre": centre, "precision": precision.matrix.astype(np.float32), "settings": settings}

    @property
    def _rows(self) -> Array:
        return self._whitened_rows

    @cached_property
    def _whitened_rows(self) -> Array:
        geometry = self._geometry
        lengths = _corrected_length(geometry.squares, geometry.noise / self.counts)
        return geometry.pulled / lengths[:, None].astype(np.float32)

    @cached_property
    def _geometry(self) -> _Geometry:
        offsets = self.landmarks()
        shrinkage = float(self.shrinkage)
        photos = float(self.photos)
        centre = (1 / self.counts @ self.sums / len(self) * (len(self) > 1)).astype(np.float32)
        # The floor keeps the inverse finite when all examples of each class are alike.
        floor = 1e-6 * float(np.vdot(offsets, offsets)) / offsets.size + 1e-30
        level = max(trace(self.scatter) / photos / self.width, floor)
        weight = (1 - shrinkage) / photos
        precision = Precision.of(self.scatter, weight, shrinkage * level)
        offsets -= centre
        pulled = precision(offsets)
        squares = np.einsum("ij,ij->i", pulled, offsets)
        return _Geometry(centre, precision, weight, pulled, squares, precision.freedom() / (1 - shrinkage))


def _corrected_length(squares: Array, noise: Array) -> Array:
    squares = squares.clip(min=1e-30)
    return np.sqrt(squares * (1 - _NOISE_CORRECTION * (noise / squares).clip(max=_MOST_NOISE)))
