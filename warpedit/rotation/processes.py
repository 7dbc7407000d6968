"""Protection under torch.distributed: each process reads its own shard, and all end alike."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def process_index() -> int:
    return dist.get_rank() if _several() else 0


def summed(tensor: Tensor) -> Tensor:
    """The sum of `tensor` over all processes."""
    if not _several():
        return tensor
    # A model is often still on the CPU when it is rotated, and NCCL carries only CUDA tensors.
    device = torch.device("cuda") if dist.get_backend() == "nccl" and not tensor.is_cuda else tensor.device
    total = tensor.to(device, copy=True, memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total.to(tensor.device)


def from_first(tensor: Tensor) -> Tensor:
    """The first process's `tensor`."""
    return summed(torch.zeros_like(tensor) if process_index() else tensor)


def gathered(value: Any) -> list[Any]:
    """Each process's `value`, in order."""
    if not _several():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def whole(tensor: Any) -> Tensor:
    """All of a tensor that FSDP2 may have sharded."""
    return tensor.full_tensor() if hasattr(tensor, "device_mesh") else tensor


def local_part(tensor: Tensor, like: Any) -> Tensor:
    """The inverse of `whole`: `tensor`, which every process holds, sharded as `like` is."""
    if not hasattr(like, "device_mesh"):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.contiguous(), like.device_mesh, like.placements, src_data_rank=None)


def _several() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
