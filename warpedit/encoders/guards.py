"""Checks on a model description that may come from a stranger's workspace."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from warpedit.errors import WarpeditError

_LARGEST_SETTING = 1_000_000
_TOO_LARGE = "The model's settings describe a far larger model than its weights hold."


def check_numbers(settings: Any, most: float = _LARGEST_SETTING) -> None:
    """Refuse a size that would exhaust memory before any layer is built."""
    if isinstance(settings, (Mapping, list, tuple)):
        for value in settings.values() if isinstance(settings, Mapping) else settings:
            check_numbers(value, most)
    elif isinstance(settings, (int, float)) and not abs(settings) <= most:
        raise WarpeditError(f"The model's settings hold the size {settings}, past the limit of {most}.")


def check_size(build: Callable[[], nn.Module], weights: Mapping[str, Tensor]) -> None:
    """Build the model without memory, and refuse it if it outgrows the weights that came with it."""
    with torch.device("meta"), _AtMost(10 * len(weights) + 1000):
        model = build()
    check_floats(sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers())), weights)


def check_floats(floats: int, weights: Mapping[str, Tensor]) -> None:
    # Libraries split and fuse tensors on loading, and rebuild index buffers, hence the slack.
    if floats > 4 * sum(tensor.numel() for tensor in weights.values()) + 10**8:
        raise WarpeditError(_TOO_LARGE)


class _AtMost(TorchFunctionMode):
    """Stops this thread, and no other, when it has made too many tensors."""

    def __init__(self, tensors: int) -> None:
        super().__init__()
        self.left = tensors

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.left -= func in (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)
        if self.left < 0:
            raise WarpeditError(_TOO_LARGE)
        return func(*args, **(kwargs or {}))
