"""How a model is run: its mode, its device, its precision and its memory."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import nn

from warpedit.errors import WarpeditError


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


def too_small_for_bf16(inputs: torch.Tensor) -> bool:
    """A strided convolution over one pixel has garbage for its weight's gradient in oneDNN's bf16."""
    return inputs.ndim == 4 and min(inputs.shape[2:]) < 32


def choose_device(name: str | torch.device | None) -> torch.device:
    """CUDA where there is one, or else the CPU. Other accelerators lack operations, so they must be asked for."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.ones(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:  # each backend fails in its own way
        reason = str(error).strip().partition("\n")[0][:200]
        raise WarpeditError(f"The device {name!r} cannot be used: {reason}. Try cpu, cuda or cuda:1.") from error
    return torch.device(name)


class _ExactFlags:
    """The precision flags belong to the process, so the first thread in sets them and the last restores them.

    torch has an older and a newer set of flags, and its exporter raises if it finds that the two disagree.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._before: list[tuple[Any, str, Any]] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                flags = self._flags()
                self._before = [(owner, name, self._read(owner, name)) for owner, name, _ in flags]
                for flag in flags:
                    setattr(*flag)
            self._inside += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                for flag in self._before:
                    setattr(*flag)

    @staticmethod
    def _flags() -> list[tuple[Any, str, Any]]:
        """Each flag's owner, name and exact value. One that overwrites others comes before them."""
        cudnn = torch.backends.cudnn
        matmul = torch.backends.cuda.matmul
        if not hasattr(cudnn, "conv"):
            return [(cudnn, "allow_tf32", False), (matmul, "allow_tf32", False)]
        owners = (torch.backends, cudnn.conv, cudnn.rnn, matmul)
        return [(cudnn, "allow_tf32", False), *((owner, "fp32_precision", "ieee") for owner in owners)]

    @staticmethod
    def _read(owner: Any, name: str) -> Any:
        with suppress(RuntimeError):  # the program has set the newer flags, and left the older at its default
            return getattr(owner, name)
        return True


# The ONNX exporter saves and restores the flags too, so it holds this as well: then none changes under it.
EXACT_FLAGS = _ExactFlags()


def exact_float32(device: torch.device) -> AbstractContextManager[None]:
    """Stop CUDA from rounding products to TF32, which would set predictions apart from the export's."""
    return EXACT_FLAGS if device.type == "cuda" else nullcontext()


def full_precision(device: torch.device) -> torch.autocast:
    """A context that undoes any surrounding autocast."""
    return torch.autocast(device.type, enabled=False)


def return_freed_memory() -> None:
    """glibc keeps freed buffers that lie between small lasting ones, so a long-lived process would grow and grow."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
