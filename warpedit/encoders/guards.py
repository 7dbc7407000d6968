"""Checks on a description that may be a stranger's, and that a stock model can stand in for a live one."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from warpedit.errors import WarpeditError

_LARGEST_SETTING = 1_000_000
_TOO_LARGE = "The model's settings describe a far larger model than its weights hold."
NO_REBUILD = (
    "It cannot be rebuilt from its architecture's name, so no export of it would load. For a model "
    "made with extra arguments, pass them as `model_args`"
)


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


def private_copy(model: nn.Module) -> Any:
    return copy.deepcopy(model).cpu().float().eval()


def close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a - b).abs().max() <= 1e-3 * b.abs().max())


@torch.no_grad()
def check_same(live: nn.Module, stock: nn.Module, *inputs: Any, **named: Any) -> None:
    """Refuse `live` unless it answers with the logits of `stock`, or with their softmax."""
    outputs = (model(*inputs, **named) for model in (private_copy(live), stock.eval()))
    theirs, ours = (getattr(output, "logits", output) for output in outputs)
    theirs = theirs[0] if isinstance(theirs, tuple) else theirs
    if any(close(one, theirs) for one in (ours, ours.log_softmax(1), ours.softmax(1))):
        return
    if close(ours.sigmoid(), theirs):
        raise WarpeditError("The model ends in a sigmoid, so it is multi-label. warpedit gives each input one class.")
    raise WarpeditError(f"{NO_REBUILD}.")
