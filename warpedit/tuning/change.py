"""What one session did to the weights, in the form that is stored. The weights in use are what that form gives."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from warpedit.rotation.views import View
from warpedit.snapshot import Spaces
from warpedit.tuning.weights import M, layer_in, with_parameters

_RANK = 112  # holds about 95% of the energy of a few shots' change to ResNet-18's last stage
_SMALL_LAYER = 2**16  # weights; such a layer's change is kept whole
_LEAST_SCALING = 0.02  # training alone scales a weight by less


class Keyed(NamedTuple):
    key: str  # "I" for the I-th tuned layer's weight, or "pN" for the model's N-th parameter
    layer: str | None  # the tuned layer's name
    parameter: Tensor
    view: View


def keyed_parameters(model: nn.Module, layers: Sequence[str]) -> Iterator[Keyed]:
    """All parameters, keyed by position, since libraries rename their modules."""
    tuned = [layer_in(model, name) for name in layers]
    for position, layer in enumerate(tuned):
        yield Keyed(str(position), layer.name, layer.weight, layer.view)
    taken = {id(layer.weight) for layer in tuned}
    for position, parameter in enumerate(model.parameters()):
        if id(parameter) not in taken:
            yield Keyed(f"p{position}", None, parameter, View(tuple(parameter.shape) or (1,)))


def differing(before: nn.Module, after: nn.Module, layers: Sequence[str]) -> Iterator[tuple[Keyed, Tensor]]:
    """The tuned layers of `before` and whichever other parameters `after` does not share, with their new values."""
    for old, new in zip(keyed_parameters(before, layers), keyed_parameters(after, layers), strict=True):
        if old.layer or old.parameter.data_ptr() != new.parameter.data_ptr():
            yield old, new.parameter.detach()


@dataclass(frozen=True)
class Change:
    """The parameter with the key K is multiplied by `K.factor`, if there is one, and then a matrix is added.

    That is `K.whole`, as (groups, out, d), or else the product of two int8 factors: `K.left` is (groups, out, rank),
    `K.right` is (groups, rank, d), and `K.scale` (groups, 1, rank) goes between them. Cutting the rank would move
    frozen coordinates, so those are taken out again when the change is applied.
    """

    tensors: Mapping[str, Tensor]
    spaces: Spaces  # with the masks that held during the session

    @classmethod
    def between(cls, before: nn.Module, after: nn.Module, layers: Sequence[str], spaces: Spaces, compact: bool) -> Self:
        """From a model to a copy of it. With `compact`, the changes of large parameters are cut to a low rank."""
        tensors: dict[str, Tensor] = {}
        for (key, _, old, view), new in differing(before, after, layers):
            factor = (new * old).sum() / old.square().sum()
            if not spaces and abs(factor - 1) > _LEAST_SCALING:  # a faded branch
                tensors[f"{key}.factor"] = factor.reshape(1).cpu()
                old = factor * old
            matrix = view.matrix(new - old).detach().cpu().contiguous()
            parts = _low_rank(matrix) if compact and view.size > _SMALL_LAYER else {"whole": matrix}
            tensors |= {f"{key}.{part}": tensor for part, tensor in parts.items()}
        return cls(tensors, spaces)

    def applied_to(self, model: M, layers: Sequence[str]) -> M:
        """A copy of the model from before the session, with the weights from after it."""
        changed = {name.partition(".")[0] for name in self.tensors}
        values = {}
        for key, layer, old, view in keyed_parameters(model, layers):
            if key in changed:
                step = view.weight(self._matrix(key)).reshape(old.shape).to(old.device)
                if layer and self.spaces:
                    step = self.spaces[layer].free_part(step)
                factor = self.tensors.get(f"{key}.factor")
                values[old] = step + (old if factor is None else float(factor) * old)
        return with_parameters(model, values)

    def _matrix(self, key: str) -> Tensor:
        if (whole := self.tensors.get(f"{key}.whole")) is not None:
            return whole.clone()
        left, scale, right = (self.tensors[f"{key}.{part}"].float() for part in ("left", "scale", "right"))
        return (left * scale) @ right


def _low_rank(matrix: Tensor) -> dict[str, Tensor]:
    """The truncated SVD, from the Gram matrix of the shorter side."""
    tall = matrix.shape[1] > matrix.shape[2]
    wide = matrix.mT if tall else matrix
    directions = torch.linalg.eigh((wide @ wide.mT).double()).eigenvectors[..., -_RANK:].float()
    short, short_scale = _quantized(directions)
    long, long_scale = _quantized(wide.mT @ directions)
    left, right = (long, short) if tall else (short, long)
    return {"left": left.contiguous(), "scale": short_scale * long_scale, "right": right.mT.contiguous()}


def _quantized(columns: Tensor) -> tuple[Tensor, Tensor]:
    scale = columns.abs().amax(1, keepdim=True).clamp(min=1e-18) / 127
    return (columns / scale).round().to(torch.int8), scale
