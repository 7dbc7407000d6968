"""Cosine similarity to centred class means, in the space where variation within a class is white."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpedit.heads.head import COSINE_SCALE, Head, drop_row, linear
from warpedit.heads.statistics import class_sums, fit_scale, grown, scatter_about, validation_split, whitener

_SHRINKAGES = (0.2, 0.1, 0.4, 0.7)  # the usual one first
# A mean of n photos is longer than the true mean by its sampling noise, which holds few-shot classes back.
# Taking all of that off would overshoot, because their direction is noisier too.
_NOISE_CORRECTION = 0.35


@dataclass(frozen=True, eq=False)
class WhitenedHead(Head):
    """Row c is P(μ_c − g) / √((μ_c − g)ᵀ P (μ_c − g)).

    g is the mean of the class means, and P inverts the pooled within-class covariance after shrinking it
    toward a multiple of the identity.
    """

    sums: Tensor  # (classes, width)
    counts: Tensor  # (classes,)
    scatter: Tensor  # (width, width), pooled within classes; a removed class's share stays
    photos: Tensor  # how many went into `scatter`
    shrinkage: Tensor
    scale: Tensor

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor) -> Self:
        width, zeros = features.shape[-1], torch.zeros((), dtype=torch.float64).new_zeros
        empty = cls(zeros(0, width), zeros(0), zeros(width, width), zeros(()), zeros(()), torch.tensor(1.0))
        kept, held = validation_split(features, labels)
        trial = empty.updated(features[kept], labels[kept])

        def held_out_logits(shrinkage: float) -> Tensor:
            return replace(trial, shrinkage=torch.tensor(shrinkage)).logits(features[held, 0])

        shrinkage = _SHRINKAGES[0]
        if len(held):
            hits = {s: float((held_out_logits(s).argmax(1) == labels[held]).float().mean()) for s in _SHRINKAGES}
            # Held-out photos are few, and often near twins of the rest, so a small lead means nothing. Take
            # the first within one standard error of the best.
            best = max(hits.values())
            shrinkage = next(s for s in hits if hits[s] >= best - (best * (1 - best) / len(held)) ** 0.5)
        scale = fit_scale(held_out_logits(shrinkage), labels[held])
        chosen = replace(empty, shrinkage=torch.tensor(shrinkage), scale=torch.tensor(scale))
        return chosen.updated(features, labels)

    def updated(self, features: Tensor, labels: Tensor) -> Self:
        classes = max(len(self), int(labels.max()) + 1)
        old_sums, old_counts = grown(self.sums, classes), grown(self.counts, classes)
        sums, counts = class_sums(features, labels, classes)
        means = sums / counts.clamp(min=1)[:, None]
        # Where a class is topped up, the gap between its old and new means is scatter too.
        both = (old_counts * counts > 0).nonzero()[:, 0]
        gaps = means[both] - old_sums[both] / old_counts[both, None]
        gaps *= (old_counts * counts / (old_counts + counts))[both, None].sqrt()
        return replace(
            self,
            sums=old_sums + sums,
            counts=old_counts + counts,
            scatter=self.scatter + scatter_about(means, features, labels) + gaps.T @ gaps,
            photos=self.photos + len(labels),
        )

    def without(self, row: int) -> Self:
        return replace(self, sums=drop_row(self.sums, row), counts=drop_row(self.counts, row))

    def __len__(self) -> int:
        return len(self.sums)

    def build(self) -> nn.Module:
        centre, white, rows = self._geometry
        weight = self.scale * rows @ white.T
        return linear(weight, -weight @ centre)

    def training_logits(self, device: torch.device, scale: float | None = None) -> Callable[[Tensor], Tensor]:
        centre, white, rows = (tensor.float().to(device) for tensor in self._geometry)
        factor = scale or COSINE_SCALE
        return lambda features: factor * F.normalize((features - centre) @ white, dim=1) @ rows.T

    @cached_property
    def _geometry(self) -> tuple[Tensor, Tensor, Tensor]:
        """g, the whitening matrix, and the class directions in white space."""
        means = self.sums / self.counts[:, None]
        centre = means.mean(0) if len(self) > 1 else torch.zeros_like(means[0])
        covariance = self.scatter / self.photos
        # The floor keeps the inverse finite when all photos of each class are alike.
        level = covariance.diagonal().mean().clamp(min=1e-6 * float(means.square().mean()) + 1e-30)
        identity = torch.eye(len(covariance), dtype=torch.float64)
        white = whitener((1 - self.shrinkage) * covariance + self.shrinkage * level * identity)
        directions = (means - centre) @ white
        lengths = directions.square().sum(1).clamp(min=1e-30)
        noise = ((covariance @ white) * white).sum() / self.counts
        lengths *= 1 - _NOISE_CORRECTION * (noise / lengths).clamp(max=0.8)
        return centre, white, directions / lengths.sqrt()[:, None]
