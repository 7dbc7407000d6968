"""Heads that learn from what their classes' names say, as well as from the examples."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from warpedit.catalogue.heads.head import Head, Objective, Readout
from warpedit.catalogue.heads.statistics import Array, normalized
from warpedit.catalogue.heads.whitened import WhitenedHead

_LEAST_AGREEMENT = 0.3  # a cosine; `recipes/measure/text/sessions.py choose` compares others


def with_names(head: Head, name_vectors: Array) -> Head:
    """`head`, helped by its classes' names if it is of a kind that reads them.

    Args:
        head: Any head. Names that it already has are replaced.
        name_vectors: (classes, width), from the encoder that `head.reads_names` asks for.
    """
    if isinstance(head, _WithNames):
        head = head.plain
    if not isinstance(head, WhitenedHead):
        return head
    kind = NamesAsExamples if head.reads_names == "sentences" else NamedHead
    return kind(head, name_vectors)


@dataclass(frozen=True)
class Prior:
    """`recipes/measure/photos/class_names.py choose` compares each with its neighbours."""

    weight: float = 5.0
    fade: float = 0.6


@dataclass(frozen=True, eq=False)
class _WithNames(Head):
    """Whatever changes the examples gives the plain head, to be named again."""

    plain: WhitenedHead
    names: Array  # (classes, width)

    def state(self) -> dict[str, Array]:
        return self.plain.state()

    def updated(self, vectors: Array, labels: Array) -> Any:
        return self.plain.updated(vectors, labels)

    def regrouped(self, rows: Array, classes: int) -> Any:
        return self.plain.regrouped(rows, classes)

    def rescaled(self, vectors: Array, labels: Array, alone: bool = False) -> Self:
        return replace(self, plain=self.plain.rescaled(vectors, labels, alone))

    def landmarks(self) -> Array:
        return self.plain.landmarks()

    @property
    def width(self) -> int:
        return self.plain.width

    def __len__(self) -> int:
        return len(self.plain)

    def objective(self, scale: float | None = None) -> Objective:
        """Tuning learns from the examples alone."""
        return self.plain.objective(scale)


@dataclass(frozen=True, eq=False)
class NamesAsExamples(_WithNames):
    """For an encoder of sentences, which reads a name as it does an example.

    A name counts as one more example of its class if, about the mean over classes, it points as the others do.
    """

    reads_names = "sentences"

    def left_out(self, vectors: Array, labels: Array, base: bool = False) -> Array:
        return self._counted.left_out(vectors, labels, base)

    def build(self) -> Readout:
        return self._counted.readout

    @cached_property
    def _counted(self) -> WhitenedHead:
        means = self.landmarks()
        centre = means.mean(0)
        agreement = (normalized(self.names - centre) * normalized(means - centre)).sum(1)
        rows = np.flatnonzero(agreement > _LEAST_AGREEMENT)
        return self.plain.updated(self.names[rows, None], rows) if len(rows) else self.plain


@dataclass(frozen=True, eq=False)
class NamedHead(_WithNames):
    """For a text tower's vectors, which lie apart from the photos'.

    Row c is (r + λ s v) / (1 + λρ), where λ = weight × max(0, ρ − 1/√width) / photos^fade.
    r is the row that the photos give, m their mean and v the name's unit vector, each less the mean over classes.
    s = r·m / |m|. ρ is the cosine of m and v, so a name counts only as far as its own photos bear it out, beyond
    chance. The divisor leaves m its logit, so that a class with a telling name takes nothing from one without.
    """

    reads_names = "tower"

    prior: Prior = Prior()

    def left_out(self, vectors: Array, labels: Array, base: bool = False) -> Array:
        """Each example leaves the photos' rows. The names keep their weights."""
        kept, added = self._parts
        return kept * self.plain.left_out(vectors, labels, base) + added(vectors[:, 0])

    def build(self) -> Readout:
        kept, added = self._parts
        plain = self.plain.readout
        return Readout.linear(kept[:, None] * plain.weight + added.weight, kept * plain.bias + added.bias)

    @cached_property
    def _parts(self) -> tuple[Array, Readout]:
        """The factor on each of the photos' logits, and the layer that gives the names' part."""
        means = self.landmarks()
        centre = means.mean(0)
        toward = normalized(means - centre)
        named = normalized(self.names - self.names.mean(0))
        agreement = (toward * named).sum(1)
        trust = (agreement - self.width**-0.5).clip(min=0)
        pull = self.prior.weight * trust / self.plain.counts**self.prior.fade
        kept = 1 / (1 + pull * agreement)
        strength = (self.plain.readout.weight * toward).sum(1)
        weight = (kept * pull * strength)[:, None] * named
        return kept.astype(np.float32), Readout.linear(weight, -weight @ centre)
