"""Attention in float32 under bf16 autocast, on CPUs whose bf16 kernel for it is the slower one."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_LONG = 128  # tokens; attention over fewer costs too little to matter


def quickest_attention(device: torch.device, bf16: bool) -> AbstractContextManager[Any]:
    """AMX has a bf16 kernel of its own."""
    return _Float32() if bf16 and device.type == "cpu" and not torch.cpu._is_amx_tile_supported() else nullcontext()


class _Float32(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.scaled_dot_product_attention or not args or args[0].shape[-2] < _LONG:
            return func(*args, **kwargs)
        with torch.autocast("cpu", enabled=False):
            found = func(*map(_widened, args), **{key: _widened(value) for key, value in kwargs.items()})
        return found.bfloat16()


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
