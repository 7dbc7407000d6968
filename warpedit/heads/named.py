"""A whitened head whose rows lean toward what their classes' names describe."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from warpedit.heads.head import Head, linear
from warpedit.heads.whitened import WhitenedHead


@dataclass(frozen=True)
class Prior:
    """`recipes/class_names.py choose` compares each with its neighbours."""

    weight: float = 5.0
    fade: float = 0.6


@dataclass(frozen=True, eq=False)
class NamedHead(Head):
    """Row c is (r + λ s v) / (1 + λρ), where λ = weight × max(0, ρ − 1/√width) / photos^fade.

    r is the row that the photos give, m their mean and v the name's unit vector, each less the mean over classes.
    s = r·m / |m|. ρ is the cosine of m and v, so a name counts only as far as its own photos bear it out, beyond
    chance. The divisor leaves m its logit, so that a class with a telling name takes nothing from one without.

    Whatever changes the examples gives the plain head, to be named again.
    """

    photos: WhitenedHead
    names: Tensor  # (classes, width), from the backbone's text tower
    prior: Prior = Prior()

    def updated(self, features: Tensor, labels: Tensor) -> Any:
        return self.photos.updated(features, labels)

    def regrouped(self, rows: Tensor, classes: int) -> Any:
        return self.photos.regrouped(rows, classes)

    def left_out(self, features: Tensor, labels: Tensor, base: bool = False) -> Tensor:
        """Each example leaves the photos' rows. The names keep their weights."""
        kept, added = self._parts
        return kept * self.photos.left_out(features, labels, base) + added(features[:, 0].float())

    def landmarks(self) -> Tensor:
        return self.photos.landmarks()

    def __len__(self) -> int:
        return len(self.photos)

    def build(self) -> nn.Module:
        (kept, added), plain = self._parts, self.photos.module.state_dict()
        return linear(kept[:, None] * plain["weight"] + added.weight, kept * plain["bias"] + added.bias)

    def training_logits(self, scale: float | None = None) -> Callable[[Tensor], Tensor]:
        """Tuning learns from the photos alone."""
        return self.photos.training_logits(scale)

    def state(self) -> dict[str, Tensor]:
        return self.photos.state()

    @cached_property
    def _parts(self) -> tuple[Tensor, nn.Linear]:
        """The factor on each of the photos' logits, and the layer that gives the names' part."""
        means, rows = self.landmarks(), self.photos.module.state_dict()["weight"]
        centre = means.mean(0)
        toward, named = F.normalize(means - centre, dim=1), F.normalize(self.names - self.names.mean(0), dim=1)
        agreement = (toward * named).sum(1)
        trust = (agreement - len(centre) ** -0.5).clamp(min=0)
        pull = self.prior.weight * trust / self.photos.counts.float() ** self.prior.fade
        kept = 1 / (1 + pull * agreement)
        weight = (kept * pull * (rows * toward).sum(1))[:, None] * named
        return kept, linear(weight, -weight @ centre)
