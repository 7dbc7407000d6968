"""Class means and cosine similarity: the WaRP paper's head."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from warpedit.catalogue.heads.head import COSINE_SCALE, MOST_LEFT_OUT, Head, Objective, Readout
from warpedit.catalogue.heads.statistics import (
    Array,
    class_sums,
    fit_scale,
    grown,
    normalized,
    summed_into,
    validation_split,
)


@dataclass(frozen=True, eq=False)
class PrototypeHead(Head):
    """A linear layer cannot divide by the length of its input, so `scale` stands in for a typical length.

    That keeps the ranking of cosine similarity, and makes the predicted probabilities the exported ones.
    """

    views = 1
    base_views = 1

    sums: Array  # (classes, width)
    scale: float
    length: float  # of a typical example's vector

    @classmethod
    def fit(cls, vectors: Array, labels: Array, **options: Any) -> Self:
        kept, held = validation_split(vectors, labels)
        if not len(held):
            return super().fit(vectors, labels)
        trial = cls.of(vectors[kept], labels[kept])
        factor = fit_scale(trial.logits(vectors[held, 0]), labels[held])
        return replace(cls.of(vectors, labels), scale=trial.scale * factor)

    @classmethod
    def of(cls, vectors: Array, labels: Array) -> Self:
        length = _mean_length(vectors)
        return cls(np.zeros((0, vectors.shape[-1])), COSINE_SCALE / length, length).updated(vectors, labels)

    def updated(self, vectors: Array, labels: Array) -> Self:
        classes = max(len(self), int(labels.max()) + 1)
        return replace(self, sums=grown(self.sums, classes) + class_sums(vectors, labels, classes)[0])

    def regrouped(self, rows: Array, classes: int) -> Self:
        return replace(self, sums=summed_into(rows, classes, self.sums))

    def rescaled(self, vectors: Array, labels: Array, alone: bool = False) -> Self:
        return replace(super().rescaled(vectors, labels, alone), length=_mean_length(vectors[:MOST_LEFT_OUT]))

    def left_out(self, vectors: Array, labels: Array, base: bool = False) -> Array:
        others = normalized(self.sums[labels] - vectors.mean(1, dtype=np.float64))
        logits = self.logits(vectors[:, 0])
        logits[np.arange(len(labels)), labels] = self.scale * (others * vectors[:, 0]).sum(1)
        return logits

    def landmarks(self) -> Array:
        return normalized(self.sums).astype(np.float32)

    @property
    def width(self) -> int:
        return self.sums.shape[1]

    def __len__(self) -> int:
        return len(self.sums)

    def build(self) -> Readout:
        return Readout.linear(self.scale * normalized(self.sums), np.zeros(len(self)))

    def objective(self, scale: float | None = None) -> Objective:
        # Uncentred cosines lie close together. At the papers' factor the loss never falls, and tuning keeps
        # pulling on photos that are already right, so use the factor that calibrates the base photos.
        factor = scale or max(COSINE_SCALE, float(self.scale * self.length))
        bias = np.zeros(len(self), np.float32)
        return Objective(factor * self.landmarks(), bias, np.zeros(self.width, np.float32), None, cosine=True)


def _mean_length(vectors: Array) -> float:
    return max(float(np.linalg.norm(vectors[:, 0], axis=1).sum()) / max(1, len(vectors)), 1e-12)
