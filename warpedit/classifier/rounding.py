"""Wide vectors are rounded to float16 as they are made, so that they can be stored in half the room unchanged."""

import torch
from torch import Tensor

_WIDE = 1024
_MOST_ERROR = 1e-3  # of a vector's length; one that is out of float16's range has more


def rounded(vectors: Tensor) -> Tensor:
    """Each is judged alone, so that it is the same in any company."""
    if vectors.shape[-1] <= _WIDE:
        return vectors
    short = vectors.half().float()
    close = (short - vectors).norm(dim=-1, keepdim=True) <= _MOST_ERROR * vectors.norm(dim=-1, keepdim=True)
    return torch.where(close, short, vectors)


def narrowed(tensor: Tensor) -> Tensor:
    """In float16, where that loses nothing."""
    return tensor.half() if tensor.dtype == torch.float32 and tensor.half().float().equal(tensor) else tensor


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float16 else tensor
