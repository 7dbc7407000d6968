"""Heads that learn from what their classes' names say, as well as from the examples."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from warpedit.heads.head import Head, linear
from warpedit.heads.whitened import WhitenedHead

_LEAST_AGREEMENT = 0.3  # a cosine; `recipes/measure/text/sessions.py choose` compares others


@dataclass(frozen=True)
class Prior:
    """`recipes/measure/photos/class_names.py choose` compares each with its neighbours."""

    weight: float = 5.0
    fade: float = 0.6


@dataclass(frozen=True, eq=False)
class _WithNames(Head):
    """Whatever changes the examples gives the plain head, to be named again."""

    plain: WhitenedHead
    names: Tensor  # (classes, width)

    def updated(self, features: Tensor, labels: Tensor) -> Any:
        return self.plain.updated(features, labels)

    def regrouped(self, rows: Tensor, classes: int) -> Any:
        return self.plain.regrouped(rows, classes)

    def landmarks(self) -> Tensor:
        return self.plain.landmarks()

    def __len__(self) -> int:
        return len(self.plain)

    def training_logits(self, scale: float | None = None) -> Callable[[Tensor], Tensor]:
        """Tuning learns from the examples alone."""
        return self.plain.training_logits(scale)

    def state(self) -> dict[str, Tensor]:
        return self.plain.state()


@dataclass(frozen=True, eq=False)
class NamesAsExamples(_WithNames):
    """For an encoder of sentences, which reads a name as it does an example.

    A name counts as one more example of its class if, about the mean over classes, it points as the others do.
    """

    def left_out(self, features: Tensor, labels: Tensor, base: bool = False) -> Tensor:
        return self._counted.left_out(features, labels, base)

    def build(self) -> nn.Module:
        return self._counted.module

    @cached_property
    def _counted(self) -> WhitenedHead:
        means = self.landmarks()
        centre = means.mean(0)
        rows = (F.cosine_similarity(self.names - centre, means - centre) > _LEAST_AGREEMENT).nonzero()[:, 0]
        return self.plain.updated(self.names[rows, None], rows) if len(rows) else self.plain


@dataclass(frozen=True, eq=False)
class NamedHead(_WithNames):
    """For a text tower's vectors, which lie apart from the photos'.

    Row c is (r + λ s v) / (1 + λρ), where λ = weight × max(0, ρ − 1/√width) / photos^fade.
    r is the row that the photos give, m their mean and v the name's unit vector, each less the mean over classes.
    s = r·m / |m|. ρ is the cosine of m and v, so a name counts only as far as its own photos bear it out, beyond
    chance. The divisor leaves m its logit, so that a class with a telling name takes nothing from one without.
    """

    prior: Prior = Prior()

    def left_out(self, features: Tensor, labels: Tensor, base: bool = False) -> Tensor:
        """Each example leaves the photos' rows. The names keep their weights."""
        kept, added = self._parts
        return kept * self.plain.left_out(features, labels, base) + added(features[:, 0].float())

    def build(self) -> nn.Module:
        (kept, added), plain = self._parts, self.plain.module.state_dict()
        return linear(kept[:, None] * plain["weight"] + added.weight, kept * plain["bias"] + added.bias)

    @cached_property
    def _parts(self) -> tuple[Tensor, nn.Linear]:
        """The factor on each of the photos' logits, and the layer that gives the names' part."""
        means, rows = self.landmarks(), self.plain.module.state_dict()["weight"]
        centre = means.mean(0)
        toward, named = F.normalize(means - centre, dim=1), F.normalize(self.names - self.names.mean(0), dim=1)
        agreement = (toward * named).sum(1)
        trust = (agreement - len(centre) ** -0.5).clamp(min=0)
        pull = self.prior.weight * trust / self.plain.counts.float() ** self.prior.fade
        kept = 1 / (1 + pull * agreement)
        weight = (kept * pull * (rows * toward).sum(1))[:, None] * named
        return kept, linear(weight, -weight @ centre)
