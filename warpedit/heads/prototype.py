"""Class means and cosine similarity: the WaRP paper's head."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpedit.heads.head import COSINE_SCALE, Head, linear, summed_into
from warpedit.heads.statistics import class_sums, fit_scale, grown, validation_split


@dataclass(frozen=True, eq=False)
class PrototypeHead(Head):
    """A Linear layer cannot divide by the length of its input, so `scale` stands in for a typical length.

    That keeps the ranking of cosine similarity, and makes the predicted probabilities the exported ones.
    """

    views = 1
    base_views = 1

    sums: Tensor  # (classes, width)
    scale: Tensor
    length: Tensor  # of a typical example's features

    @classmethod
    def _empty(cls, features: Tensor) -> Self:
        length = features[:, 0].norm(dim=1).mean().clamp(min=1e-12)
        return cls(torch.zeros(0, features.shape[-1], dtype=torch.float64), COSINE_SCALE / length, length)

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor, **options: Any) -> Self:
        empty, (kept, held) = cls._empty(features), validation_split(features, labels)
        if not len(held):
            return cls.of(features, labels, None, labels >= 0)
        logits = empty.updated(features[kept], labels[kept]).logits(features[held, 0])
        return replace(empty, scale=empty.scale * fit_scale(logits, labels[held])).updated(features, labels)

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, earlier: Self | None, fresh: Tensor) -> Self:
        head = cls._empty(features).updated(features, labels)
        return replace(head, scale=head.scale * head.fitting_factor(features, labels))

    def updated(self, features: Tensor, labels: Tensor) -> Self:
        classes = max(len(self), int(labels.max()) + 1)
        return replace(self, sums=grown(self.sums, classes) + class_sums(features, labels, classes)[0])

    def regrouped(self, rows: Tensor, classes: int) -> Self:
        return replace(self, sums=summed_into(rows, classes, self.sums))

    def left_out(self, features: Tensor, labels: Tensor, base: bool = False) -> Tensor:
        others = F.normalize(self.sums[labels] - features.double().mean(1), dim=1)
        own = (self.scale * (others * features[:, 0]).sum(1, keepdim=True)).float()
        return self.logits(features[:, 0]).scatter(1, labels[:, None], own)

    def landmarks(self) -> Tensor:
        return F.normalize(self.sums, dim=1).float()

    def __len__(self) -> int:
        return len(self.sums)

    def build(self) -> nn.Module:
        return linear(self.scale * F.normalize(self.sums, dim=1), torch.zeros(len(self)))

    def training_logits(self, scale: float | None = None) -> Callable[[Tensor], Tensor]:
        rows = self.landmarks()
        # Uncentred cosines lie close together. At the papers' factor the loss never falls, and tuning keeps
        # pulling on photos that are already right, so use the factor that calibrates the base photos.
        factor = scale or max(COSINE_SCALE, float(self.scale * self.length))
        return lambda features: factor * F.normalize(features.cpu(), dim=1) @ rows.T
