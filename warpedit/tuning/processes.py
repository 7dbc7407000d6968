"""Where the work runs, and how it is divided between processes."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpedit.runtime import choose_device


class Processes:
    """Accelerate's view of this process.

    Work is dealt as `items[rank::count]` and summed once. Accelerate's own loaders pad the last batch by
    repeating samples, which would count them twice in a mean or a covariance.
    """

    def __init__(self, accelerator: Any = None, device: str | torch.device | None = None) -> None:
        if accelerator is None and os.environ.get("WORLD_SIZE", "1") != "1":
            from accelerate import PartialState

            # Only under a launcher: Accelerate's state is global, and is the caller's to set up.
            accelerator = PartialState()
        self.device: torch.device = accelerator.device if accelerator and device is None else choose_device(device)
        self.rank: int = accelerator.process_index if accelerator else 0
        self.count: int = accelerator.num_processes if accelerator else 1

    def shard(self, items: Any) -> Any:
        """This process's share of `items`."""
        return items[self.rank :: self.count]

    def sum(self, tensor: Tensor) -> Tensor:
        if self.count == 1:
            return tensor
        from accelerate.utils import reduce

        return reduce(tensor.to(self.device).contiguous(), "sum").to(tensor.device)

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        """In place, since a fused optimizer needs each gradient to keep its parameter's memory layout."""
        for parameter in parameters:
            if parameter.grad is not None and self.count > 1:
                parameter.grad.copy_(self.sum(parameter.grad))

    def mean(self, tensor: Tensor) -> Tensor:
        return self.sum(tensor) / self.count

    def gather(self, rows: Tensor | None, total: int) -> Tensor:
        """Every process's `shard` rows back in their order. A process with none passes None."""
        if self.count == 1 and rows is not None:
            return rows
        from accelerate.utils import gather_object

        parts = gather_object([rows])
        joined = parts[0].new_empty(total, *parts[0].shape[1:])
        for rank, part in enumerate(parts):
            if part is not None:
                joined[rank :: self.count] = part
        return joined
