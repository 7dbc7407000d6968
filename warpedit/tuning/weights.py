"""Copies of a model that share its tensors, so that learning never touches a model that someone else can see."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from warpedit.rotation.views import Layer, as_layer

M = TypeVar("M", bound=nn.Module)
_STRUCTURE = (nn.Module, dict, list, set, tuple, MethodType)  # what may lead back to a module


def shallow_copy(model: M, weights: Mapping[str, Tensor] | None = None) -> M:
    """New modules over the tensors of `model`, in float32 and in eval mode.

    Args:
        model: Any module. It is left as it is.
        weights: By layer name. Each of these layers gets a copy of this tensor in place of its weight.
    """
    return with_parameters(model, {layer_in(model, name).weight: value for name, value in (weights or {}).items()})


def with_parameters(model: M, values: Mapping[Tensor, Tensor]) -> M:
    """`shallow_copy`, where each parameter that is a key of `values` is replaced by a copy of its value."""
    tensors: dict[int, Any] = {id(buffer): _as_float32(buffer) for buffer in model.buffers()}
    for parameter in model.parameters():
        tensors[id(parameter)] = nn.Parameter(_as_float32(parameter), requires_grad=False)
    for old, value in values.items():
        same_layout = torch.empty_like(old, dtype=torch.float32).copy_(value.detach())
        tensors[id(old)] = nn.Parameter(same_layout, requires_grad=False)
    try:
        return copy.deepcopy(model, dict(tensors)).eval()
    except (TypeError, RuntimeError):  # a user's module may hold a lock, a file or a computed tensor
        attributes = (value for module in model.modules() for value in vars(module).values())
        shared = {id(value): value for value in attributes if not isinstance(value, _STRUCTURE)}
        return copy.deepcopy(model, shared | tensors).eval()


def layer_in(model: nn.Module, name: str) -> Layer:
    return as_layer(name, model.get_submodule(name))


@contextmanager
def trainable(model: nn.Module, weights: Sequence[Tensor]) -> Iterator[None]:
    """Only `weights` take gradients inside this context."""
    before = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    model.requires_grad_(False)
    try:
        for weight in weights:
            weight.requires_grad_(True)
        with torch.enable_grad():
            yield
    finally:
        for parameter, flag in before:
            parameter.requires_grad_(flag)


def _as_float32(tensor: Tensor) -> Tensor:
    return tensor.detach().float() if tensor.is_floating_point() else tensor.detach()
