"""Every supported layer seen in one shape, so that later code never asks which layer it has.

A weight is a stack of matrices (groups, out, d), and its inputs are rows (groups, n, d).
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class View:
    """Converts between a stored weight and its (groups, out, d) matrices."""

    shape: tuple[int, ...]
    groups: int = 1
    transposed: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def out(self) -> int:
        return self.shape[self.transposed] // self.groups

    @property
    def d(self) -> int:
        return self.size // (self.groups * self.out)

    def matrix(self, weight: Tensor) -> Tensor:
        return (weight.T if self.transposed else weight).reshape(self.groups, self.out, self.d)

    def weight(self, matrix: Tensor) -> Tensor:
        return matrix[0].T if self.transposed else matrix.reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Layer:
    """A weight that can be rotated, and the module that owns it."""

    name: str
    module: nn.Module
    attribute: str
    view: View

    @property
    def weight(self) -> Tensor:
        return getattr(self.module, self.attribute)


def weight_attribute(module: nn.Module) -> str | None:
    """The name of the weight that `module` applies as a linear map, or None if it has none."""
    if isinstance(module, nn.MultiheadAttention):
        return "in_proj_weight" if module.in_proj_weight is not None else None
    supported = isinstance(module, (nn.Linear, *CONVOLUTIONS)) or _is_transformers_conv1d(module)
    return "weight" if supported else None


def as_layer(name: str, module: nn.Module) -> Layer:
    attribute = weight_attribute(module) or "weight"
    groups = module.groups if isinstance(module, CONVOLUTIONS) else 1
    view = View(tuple(getattr(module, attribute).shape), groups, _is_transformers_conv1d(module))
    return Layer(name, module, attribute, view)


def _is_transformers_conv1d(module: nn.Module) -> bool:
    # Matched by name, so that the transform never imports transformers.
    return any(c.__name__ == "Conv1D" and c.__module__.startswith("transformers") for c in type(module).mro())


def patch_rows(x: Tensor, view: View, stride: Any, padding: Any, dilation: Any, most: int | None = None) -> Tensor:
    """The patches that a convolution call multiplies by its weight: (groups, batch × positions, d).

    With `most`, that many positions are taken from each image. They are the same for every image, so the
    result does not depend on how images are batched.
    """
    kernel = view.shape[2:]
    dims = len(kernel)
    if x.ndim == dims + 1:
        x = x.unsqueeze(0)
    stride = _per_dim(stride, dims)
    dilation = _per_dim(dilation, dims)
    spans = [gap * (k - 1) + 1 for k, gap in zip(kernel, dilation, strict=True)]
    if padding == "same":
        pads = [((span - 1) // 2, span // 2) for span in spans]
    else:
        pads = [(p, p) for p in _per_dim(0 if padding == "valid" else padding, dims)]
    x = F.pad(x, [p for pair in reversed(pads) for p in pair])
    for dim in range(dims):
        x = x.unfold(2 + dim, spans[dim], stride[dim])[..., :: dilation[dim]]
    x = x.movedim(1, 1 + dims)  # (batch, *positions, channels, *kernel)
    grid = x.shape[1 : 1 + dims]
    if most is not None and math.prod(grid) > most:
        chosen = torch.randperm(math.prod(grid), generator=torch.Generator().manual_seed(0))[:most]
        positions: Any = torch.unravel_index(chosen.to(x.device), grid)
        x = x[:, *positions]
    return x.reshape(-1, view.groups, view.d).transpose(0, 1)


def output_rows(y: Tensor, view: View) -> Tensor:
    """A layer's output, or its gradient, in the row order of its inputs: (groups, n, out)."""
    if len(view.shape) > 2:
        y = y.movedim(y.ndim - len(view.shape) + 1, -1)
    return y.reshape(-1, view.groups, view.out).transpose(0, 1)


def _per_dim(value: Any, dims: int) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * dims if len(values) == 1 else values
