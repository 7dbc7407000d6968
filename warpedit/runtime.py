"""How a model is run: its mode, its device and its precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode, then give every submodule its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside a `torch.compile` wrapper, or `model` itself."""
    return getattr(model, "_orig_mod", model)


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def has_native_bf16(device: torch.device) -> bool:
    """Whether bf16 is faster than float32 on `device`. Emulated bf16 is several times slower."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@contextmanager
def exact_float32() -> Iterator[None]:
    """Stop cuDNN from rounding convolutions to TF32, which would set predictions apart from the export's."""
    cudnn = torch.backends.cudnn
    with cudnn.flags(cudnn.enabled, benchmark=cudnn.benchmark, deterministic=cudnn.deterministic, allow_tf32=False):
        yield


def full_precision(device: torch.device) -> torch.autocast:
    """A context that undoes any surrounding autocast."""
    return torch.autocast(device.type, enabled=False)
