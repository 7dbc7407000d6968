"""The protocol that every head follows.

Features come as (photos, views, width), where view 0 is the plain photo, and labels are row numbers. A head
is immutable and lives on the CPU. What it predicts depends on the set of photos that it has seen, not on
their order or on how they were split into sessions.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

COSINE_SCALE = 16.0  # the papers' fixed factor


@dataclass(frozen=True, eq=False)
class Head(ABC):
    """Subclasses hold tensors only, which are the stored state."""

    views: ClassVar[int] = 6  # of each new photo
    base_views: ClassVar[int] = 3  # of each base photo, at most

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor) -> Self:
        """A head for the base classes, with its settings chosen from their photos."""
        raise NotImplementedError

    @abstractmethod
    def updated(self, features: Tensor, labels: Tensor) -> Self:
        """With these photos counted. Labels past the last row are new classes."""

    @abstractmethod
    def without(self, row: int) -> Self:
        """With one class gone; later rows move up."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def build(self) -> nn.Module:
        """The float32 module that predicts: an `nn.Linear` wherever the head is linear."""

    @cached_property
    def module(self) -> nn.Module:
        return self.build().requires_grad_(False)

    def tempered(self, temperature: float) -> nn.Module:
        """A module whose logits are those of `module` over `temperature`."""
        module = self.build().requires_grad_(False)
        for name, parameter in list(module.named_parameters()):
            if name in ("weight", "bias"):
                setattr(module, name, nn.Parameter(parameter / temperature, requires_grad=False))
        return module

    def logits(self, features: Tensor) -> Tensor:
        """(photos, width) to (photos, classes)."""
        return self.module(features.float().cpu())

    def training_logits(self, device: torch.device, scale: float | None = None) -> Callable[[Tensor], Tensor]:
        """The logits to tune and score against. They rank as `logits` does; `scale` multiplies cosines."""
        return self.build().requires_grad_(False).to(device)

    def state(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.weight, layer.bias = nn.Parameter(weight.float()), nn.Parameter(bias.float())
    return layer


def drop_row(tensor: Tensor, row: int) -> Tensor:
    return torch.cat([tensor[:row], tensor[row + 1 :]])
