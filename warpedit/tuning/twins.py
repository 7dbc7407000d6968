"""Modules of one's own over shared tensors, so that learning never touches what a reader can see."""

import copy
from collections.abc import Mapping
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from warpedit.rotation.views import Layer, as_layer

M = TypeVar("M", bound=nn.Module)
_STRUCTURE = (nn.Module, dict, list, set, tuple, MethodType)  # what may lead back to a module


def twin(model: M, weights: Mapping[str, Tensor] | None = None) -> M:
    """A float32 copy in eval mode that shares the memory of `model`, except that the named layers get `weights`."""
    tensors: dict[int, Any] = {id(one): _as_float32(one) for one in model.buffers()}
    tensors |= {id(one): nn.Parameter(_as_float32(one), requires_grad=False) for one in model.parameters()}
    for name, weight in (weights or {}).items():
        old = layer_in(model, name).weight
        same_layout = torch.empty_like(old, dtype=torch.float32).copy_(weight.detach())
        tensors[id(old)] = nn.Parameter(same_layout, requires_grad=False)
    try:
        return copy.deepcopy(model, dict(tensors)).eval()
    except (TypeError, RuntimeError):  # a user's module may hold a lock, a file or a computed tensor
        held = (value for module in model.modules() for value in vars(module).values())
        return copy.deepcopy(model, {id(one): one for one in held if not isinstance(one, _STRUCTURE)} | tensors).eval()


def layer_in(model: nn.Module, name: str) -> Layer:
    return as_layer(name, model.get_submodule(name))


def _as_float32(tensor: Tensor) -> Tensor:
    return tensor.detach().float() if tensor.is_floating_point() else tensor.detach()
