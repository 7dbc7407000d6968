"""Checks on a model description that may come from a stranger's workspace."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from warpedit.errors import WarpeditError

_LARGEST_SETTING = 1_000_000


def check_numbers(settings: Any, most: float = _LARGEST_SETTING) -> None:
    """Refuse a size that would exhaust memory before any layer is built."""
    if isinstance(settings, (Mapping, list, tuple)):
        for value in settings.values() if isinstance(settings, Mapping) else settings:
            check_numbers(value, most)
    elif isinstance(settings, (int, float)) and not abs(settings) <= most:
        raise WarpeditError(f"The model's settings hold the size {settings}, past the limit of {most}.")


def check_size(build: Callable[[], nn.Module], weights: Mapping[str, Tensor]) -> None:
    """Build the model without memory, and stop as soon as it outgrows the weights that came with it."""
    # Libraries split and fuse tensors on loading, and rebuild index buffers, hence the slack.
    floats, modules = 4 * sum(tensor.numel() for tensor in weights.values()) + 10**8, 10 * len(weights) + 1000

    def count(_: nn.Module, __: str, value: Any) -> None:
        nonlocal floats, modules
        floats -= value.numel() if isinstance(value, Tensor) else 0
        modules -= isinstance(value, nn.Module)
        if min(floats, modules) < 0:
            raise WarpeditError("The model's settings describe a far larger model than its weights hold.")

    with (
        hooks.register_module_parameter_registration_hook(count),
        hooks.register_module_buffer_registration_hook(count),
        hooks.register_module_module_registration_hook(count),
        torch.device("meta"),
    ):
        build()
