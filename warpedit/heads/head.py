"""The protocol that every head follows.

Features come as (examples, views, width), where view 0 is the plain input, and labels are row numbers. A head is
immutable and lives on the CPU. It is a function of the examples that it counts: neither their order nor their
split into sessions changes what it predicts.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from warpedit.heads.statistics import fit_scale

COSINE_SCALE = 16.0  # the papers' fixed factor
_MOST_LEFT_OUT = 128  # enough to fit one number


@dataclass(frozen=True, eq=False)
class Head(ABC):
    """The fields are tensors, and are what is stored of examples that are pooled."""

    views: ClassVar[int] = 6  # of each photo
    base_views: ClassVar[int] = 3  # of each photo in a large base set, at most
    tunable: ClassVar[bool] = True  # whether sessions may tune the backbone under it

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor, **options: Any) -> Self:
        """A head for a large base set, which chooses its settings. They hold through `updated`."""
        raise NotImplementedError

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, earlier: Self | None, fresh: Tensor) -> Self:
        """A head for these examples alone, which come in the order of their hashes.

        `earlier` counts those that the mask `fresh` leaves out, and is there only to save work.
        """
        return cls.fit(features, labels)

    @abstractmethod
    def updated(self, features: Tensor, labels: Tensor) -> Self:
        """With these examples counted too. Labels past the last row are new classes."""

    @abstractmethod
    def regrouped(self, rows: Tensor, classes: int) -> Self:
        """With class i moved to `rows[i]` of `classes` rows. −1 drops a class, and equal rows merge.

        Rows that nothing moves to are empty until `updated` fills them.
        """

    @abstractmethod
    def left_out(self, features: Tensor, labels: Tensor, base: bool = False) -> Tensor:
        """The logits of counted examples, each as if it were not counted. None may be alone in its class.

        `base` says that they were given to `fit`.
        """

    @abstractmethod
    def landmarks(self) -> Tensor:
        """Points (count, width) whose directions stand for what the head has counted, such as class means."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def build(self) -> nn.Module:
        """The module that predicts: an `nn.Linear` wherever the head is linear."""

    @cached_property
    def module(self) -> nn.Module:
        return self.build()

    def logits(self, features: Tensor) -> Tensor:
        """(examples, width) to (examples, classes)."""
        return self.module(features.float().cpu())

    def training_logits(self, scale: float | None = None) -> Callable[[Tensor], Tensor]:
        """The logits to tune and score against, on the CPU. They rank as `logits` does; `scale` multiplies cosines."""
        return self.logits

    def state(self) -> dict[str, Tensor]:
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) is not None}

    def fitting_factor(self, features: Tensor, labels: Tensor) -> float:
        """The factor on the logits at which they are as sure as they are right, judged on counted examples."""
        several = (labels.bincount()[labels] > 1).nonzero()[:_MOST_LEFT_OUT, 0]
        if len(several):
            return fit_scale(self.left_out(features[several], labels[several]), labels[several])
        if len(self) < 2:
            return 1.0
        # With one example a class there is nothing to test on, so even those examples get a modest score.
        best = self.logits(features[:_MOST_LEFT_OUT, 0]).topk(2).values
        return (math.log(len(self)) + 0.5) / max(float((best[:, 0] - best[:, 1]).mean()), 1e-12)


def linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(1, 1, device="meta")
    layer.out_features, layer.in_features = weight.shape
    layer.weight, layer.bias = (nn.Parameter(tensor.float(), requires_grad=False) for tensor in (weight, bias))
    return layer


def summed_into(rows: Tensor, classes: int, tensor: Tensor) -> Tensor:
    """A tensor of one row a class, regrouped as `Head.regrouped` describes."""
    return tensor.new_zeros(classes, *tensor.shape[1:]).index_add_(0, rows[rows >= 0], tensor[rows >= 0])
