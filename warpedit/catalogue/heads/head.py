"""The protocol that every head follows, and the readout that a head builds to predict with.

Vectors come as float32 arrays (examples, views, width), where view 0 is the plain input, and labels are row
numbers. A head is immutable. It is a function of the examples that it counts: neither their order nor their split
into sessions changes what it predicts.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from warpedit.catalogue.heads.statistics import Array, fit_scale

COSINE_SCALE = 16.0  # the papers' fixed factor
MOST_LEFT_OUT = 128  # examples that the scale is fitted on, which is enough for one number


@dataclass(frozen=True, eq=False)
class Readout:
    """All that is needed to predict: a linear layer, or a Gaussian kernel embedding and a layer without bias.

    Attributes:
        weight: (classes, width), or (classes, kernels) after an embedding.
        bias: (classes,), for a linear layer.
        centres: (kernels, width), for an embedding.
        beta: The embedding's sharpness, with no dimensions.
    """

    weight: Any
    bias: Any = None
    centres: Any = None
    beta: Any = None

    @classmethod
    def linear(cls, weight: Array, bias: Array) -> Self:
        """A linear layer in float32, from a weight (classes, width) and a bias (classes,)."""
        return cls(np.ascontiguousarray(weight, np.float32), np.ascontiguousarray(bias, np.float32))

    @property
    def is_linear(self) -> bool:
        return self.centres is None

    def __call__(self, vectors: Any, xp: Any = np) -> Any:
        """The logits (count, classes), in float32.

        Args:
            vectors: (count, width).
            xp: The library that the vectors and this readout's arrays belong to: `numpy` or `torch`.
        """
        if vectors.dtype != self.weight.dtype:
            vectors = xp.asarray(vectors, dtype=self.weight.dtype)
        if self.is_linear:
            return vectors @ self.weight.T + self.bias
        # The ridge weights are large and cancel, so they are kept and applied in float64.
        logits = embed(vectors, self.centres, self.beta, xp) @ self.weight.T
        return xp.asarray(logits, dtype=xp.float32)

    def tempered(self, temperature: float) -> Self:
        """This readout with its logits divided by `temperature`."""
        if temperature == 1:
            return self
        bias = None if self.bias is None else self.bias / float(temperature)
        return replace(self, weight=self.weight / float(temperature), bias=bias)

    def state(self) -> dict[str, Array]:
        """The arrays from which `Readout(**state)` makes this readout again."""
        return _arrays(self)


def embed(vectors: Any, centres: Any, beta: Any, xp: Any = np) -> Any:
    """φᵢ(f) = exp(−β‖f − cᵢ‖²) on unit-length vectors f, or those vectors themselves without centres."""
    lengths = xp.sqrt((vectors * vectors).sum(-1))
    unit = vectors / lengths.clip(min=1e-12)[..., None]
    return xp.exp(2 * beta * (unit @ centres.T - 1)) if centres.shape[0] else unit


class Objective(NamedTuple):
    """The logits to tune a backbone against: (x − centre) @ weight.T / length + bias.

    If `cosine`, length = √((x − centre) precision (x − centre)), and otherwise it is 1.
    """

    weight: Array  # (classes, width)
    bias: Array  # (classes,)
    centre: Array  # (width,)
    precision: Array | None  # (width, width), or None for the identity
    cosine: bool


@dataclass(frozen=True, eq=False)
class Head(ABC):
    """A head's fields are arrays and numbers, and are what is stored of examples that are pooled."""

    views: ClassVar[int] = 6  # of each photo
    base_views: ClassVar[int] = 3  # of each photo in a large base set, at most
    spares_views: ClassVar[bool] = True  # whether a costly encoder may give it fewer
    from_examples: ClassVar[bool] = True  # whether examples alone make one; if not, it grows from a model's own rows
    borrowed: ClassVar[tuple[str, ...]] = ()  # the keys in `state` of the model's own weight and bias
    tunable: ClassVar[bool] = True  # whether sessions may tune the backbone under it
    incremental: ClassVar[bool] = True  # whether `of(a).updated(b)` equals `of(a + b)`, once both are rescaled
    reads_names: ClassVar[str | None] = None  # which encoder of class names it learns from: "sentences" or "tower"

    @classmethod
    def fit(cls, vectors: Array, labels: Array, **options: Any) -> Self:
        """A head for a large base set, which chooses its settings and its scale. They hold through `updated`.

        Args:
            vectors: (examples, views, width).
            labels: (examples,), with every row from 0 to the last among them.
            **options: Settings that are not to be chosen. A head ignores those of other heads.
        """
        return cls.of(vectors, labels)._rescaled_on_all(vectors, labels)

    @classmethod
    def of(cls, vectors: Array, labels: Array) -> Self:
        """A head for these examples alone, with the usual settings. `rescaled` then fits its scale.

        Args:
            vectors: (examples, views, width), in an order that does not depend on how they came.
            labels: (examples,), with every row from 0 to the last among them.
        """
        raise NotImplementedError(f"{cls.__name__} cannot be made from examples alone")

    @classmethod
    def from_state(cls, state: Mapping[str, Array]) -> Self:
        """The head whose `state()` this is."""
        return cls(**state)

    def state(self) -> dict[str, Array]:
        """What is stored of this head."""
        return _arrays(self)

    @abstractmethod
    def updated(self, vectors: Array, labels: Array) -> Self:
        """This head with more examples counted.

        Args:
            vectors: (examples, views, width). The number of views may differ from call to call.
            labels: (examples,). Those past the last row are new classes.
        """

    @abstractmethod
    def regrouped(self, rows: Array, classes: int) -> Self:
        """This head with its classes moved, merged or dropped.

        Args:
            rows: (len(self),): the row that each class moves to. −1 drops a class, and equal rows merge.
            classes: The number of rows afterwards. Those that nothing moves to are empty until `updated` fills them.
        """

    def rescaled(self, vectors: Array, labels: Array, alone: bool = False) -> Self:
        """This head with the scale at which it is as sure as it is right, whatever scale it had.

        Args:
            vectors: (examples, views, width): a sample of counted examples, of which the first 128 are used.
            labels: (examples,). Unless `alone`, none may be the only example of its class.
            alone: Whether no class has two examples.
        """
        unit = self._with_scale(1.0)
        vectors = vectors[:MOST_LEFT_OUT]
        labels = labels[:MOST_LEFT_OUT]
        if len(self) < 2 or not len(labels):
            return unit
        if not alone:
            return unit._with_scale(fit_scale(unit.left_out(vectors, labels), labels))
        # With one example a class there is nothing to test on, so even those examples get a modest score.
        best = np.partition(unit.logits(vectors[:, 0]), -2, axis=1)
        lead = float((best[:, -1] - best[:, -2]).mean())
        return unit._with_scale((math.log(len(self)) + 0.5) / lead if lead > 1e-12 else 1.0)

    @abstractmethod
    def left_out(self, vectors: Array, labels: Array, base: bool = False) -> Array:
        """The logits (examples, classes) of counted examples, each as if it were not counted.

        Args:
            vectors: (examples, views, width).
            labels: (examples,). None may be the only example of its class.
            base: Whether they were given to `fit`.
        """

    @abstractmethod
    def landmarks(self) -> Array:
        """Points (count, width) whose directions stand for what the head has counted, such as class means."""

    @property
    def references(self) -> Array:
        """Unlabelled inputs (count, width) that the model must go on recognising. Most heads have none."""
        return np.zeros((0, self.width), np.float32)

    @property
    def own_lengths(self) -> Array:
        """The length of each row that came with the model. Those are the first rows, and most heads have none."""
        return np.zeros(0, np.float32)

    def reference_takers(self) -> Array:
        """For each reference, the added class that would take it had the head not been fitted on it, or −1."""
        return np.full(len(self.references), -1)

    @property
    @abstractmethod
    def width(self) -> int:
        """The length of one vector."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def build(self) -> Readout:
        """What predicts. `readout` keeps the result."""

    @cached_property
    def readout(self) -> Readout:
        return self.build()

    def logits(self, vectors: Array) -> Array:
        """The logits (count, classes) of vectors (count, width)."""
        return self.readout(vectors)

    def objective(self, scale: float | None = None) -> Objective:
        """The logits to tune and score against, which rank the classes as `logits` does.

        Args:
            scale: The factor on cosines, for a head whose objective is a cosine.
        """
        if not self.readout.is_linear:
            raise NotImplementedError(f"a backbone cannot be tuned under {type(self).__name__}")
        return Objective(self.readout.weight, self.readout.bias, np.zeros(self.width, np.float32), None, cosine=False)

    def _rescaled_on_all(self, vectors: Array, labels: Array) -> Self:
        """`rescaled`, given all the counted examples."""
        able = np.flatnonzero(np.bincount(labels)[labels] > 1)
        if not len(able):
            return self.rescaled(vectors, labels, alone=True)
        sample = able[:: math.ceil(len(able) / MOST_LEFT_OUT)]
        return self.rescaled(vectors[sample], labels[sample])

    def _with_scale(self, scale: float) -> Self:
        """With another `scale` field, which has no part in what is cached under a private name."""
        scaled = replace(self, scale=scale)  # type: ignore[call-arg]
        vars(scaled).update({name: value for name, value in vars(self).items() if name.startswith("_")})
        return scaled


def _arrays(record: Any) -> dict[str, Array]:
    """The fields of a dataclass that are not None."""
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    return {name: np.asarray(value, order="C") for name, value in values.items() if value is not None}
