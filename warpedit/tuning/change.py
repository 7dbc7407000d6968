"""What one session did to the tuned layers, in the form that is stored. The weights in use are what it gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from warpedit.rotation.views import Layer
from warpedit.snapshot import Spaces

_RANK = 112  # holds about 95% of the energy of a session's change to ResNet-18's last stage
_SMALL_LAYER = 2**16  # weights; such a layer's change is kept whole


@dataclass(frozen=True)
class Change:
    """For the I-th tuned layer, `I.whole` is the change as (groups, out, d), or else two int8 factors give it.

    `I.left` is (groups, out, rank), `I.right` is (groups, rank, d), and `I.scale` (groups, 1, rank) goes between
    them. Cutting the rank would move frozen coordinates, so those are taken out again when the change is applied.
    """

    tensors: Mapping[str, Tensor]
    spaces: Spaces  # with the masks that held during the session

    @classmethod
    def between(cls, before: Sequence[Layer], after: Sequence[Layer], spaces: Spaces, compact: bool) -> Self:
        tensors: dict[str, Tensor] = {}
        for index, (old, new) in enumerate(zip(before, after, strict=True)):
            matrix = old.view.matrix(new.weight.detach() - old.weight).cpu().contiguous()
            parts = _factors(matrix) if compact and old.view.size > _SMALL_LAYER else {"whole": matrix}
            tensors |= {f"{index}.{part}": tensor for part, tensor in parts.items()}
        return cls(tensors, spaces)

    def added_to(self, layers: Sequence[Layer], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """New weights by layer name, from the `weights` before the session."""
        moved = {}
        for index, layer in enumerate(layers):
            change = layer.view.weight(self._matrix(index)).to(layer.weight.device)
            moved[layer.name] = weights[layer.name] + (
                self.spaces[layer.name].free_part(change) if self.spaces else change
            )
        return moved

    def _matrix(self, index: int) -> Tensor:
        if (whole := self.tensors.get(f"{index}.whole")) is not None:
            return whole.clone()
        left, scale, right = (self.tensors[f"{index}.{part}"].float() for part in ("left", "scale", "right"))
        return (left * scale) @ right


def _factors(matrix: Tensor) -> dict[str, Tensor]:
    """The truncated SVD, from the Gram matrix of the shorter side."""
    tall = matrix.shape[1] > matrix.shape[2]
    wide = matrix.mT if tall else matrix
    directions = torch.linalg.eigh((wide @ wide.mT).double()).eigenvectors[..., -_RANK:].float()
    (first, first_scale), (second, second_scale) = _rounded(directions), _rounded(wide.mT @ directions)
    left, right = (second, first) if tall else (first, second)
    return {"left": left.contiguous(), "scale": first_scale * second_scale, "right": right.mT.contiguous()}


def _rounded(columns: Tensor) -> tuple[Tensor, Tensor]:
    scale = columns.abs().amax(1, keepdim=True).clamp(min=1e-18) / 127
    return (columns / scale).round().to(torch.int8), scale
