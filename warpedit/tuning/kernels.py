"""Two operations for which torch's own CPU kernel is the slower way to the same result."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_LONG_SEQUENCE = 128  # tokens; attention over fewer costs too little to matter
_SMALL_MAP = 16  # output positions


def fast_attention(device: torch.device, bf16: bool) -> AbstractContextManager[Any]:
    """Attention in float32 under bf16 autocast, except with AMX, which has a bf16 kernel of its own."""
    slow = bf16 and device.type == "cpu" and not torch.cpu._is_amx_tile_supported()
    return _Float32Attention() if slow else nullcontext()


def fast_convolutions(device: torch.device, bf16: bool) -> AbstractContextManager[Any]:
    """Convolutions of small feature maps as one matrix product. oneDNN spends most of those on reordering weights.

    Enter it before anything that watches the layers' calls, which then still sees convolutions.
    """
    return _ConvolutionAsProduct() if device.type == "cpu" and not bf16 else nullcontext()


class _Float32Attention(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.scaled_dot_product_attention or not args or args[0].shape[-2] < _LONG_SEQUENCE:
            return func(*args, **kwargs)
        with torch.autocast("cpu", enabled=False):
            found = func(*map(_widened, args), **{key: _widened(value) for key, value in kwargs.items()})
        return found.bfloat16()


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


class _ConvolutionAsProduct(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv2d and len(args) == 7 and _suits_a_product(*args):
            return _convolved(*args[:5])
        return func(*args, **(kwargs or {}))


def _suits_a_product(
    inputs: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> bool:
    pairs = all(isinstance(one, tuple) and len(one) == 2 for one in (stride, padding))
    plain = pairs and dilation == (1, 1) and groups == 1 and inputs.ndim == 4
    channels_last = weight.stride(1) == 1
    return plain and channels_last and math.prod(inputs.shape[2:]) <= _SMALL_MAP * math.prod(stride)


def _convolved(inputs: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any) -> Tensor:
    patches = F.pad(inputs.permute(0, 2, 3, 1), (0, 0, padding[1], padding[1], padding[0], padding[0]))
    patches = patches.unfold(1, weight.shape[2], stride[0]).unfold(2, weight.shape[3], stride[1])
    rows = patches.permute(0, 1, 2, 4, 5, 3).flatten(3)  # (batch, height, width, kernel × channels)
    return F.linear(rows, weight.permute(0, 2, 3, 1).flatten(1), bias).permute(0, 3, 1, 2)
