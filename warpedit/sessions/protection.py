"""The bases and masks of a session trainer, over plain weights."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from warpedit.errors import WarpeditError
from warpedit.records import Tuning
from warpedit.rotation.basis import Reduce
from warpedit.rotation.importance import Probe, gradient_scores
from warpedit.rotation.masks import top_masks
from warpedit.rotation.subspace import Subspace
from warpedit.rotation.views import Layer


class Protection:
    """Sessions use SGD, where removing the frozen part of each gradient holds those coordinates exactly.

    That takes half the products of a parametrization, and leaves the model plain at every moment.
    """

    def __init__(self, layers: Sequence[Layer], spaces: Mapping[str, Subspace]) -> None:
        self.layers = list(layers)
        self.spaces = {layer.name: spaces[layer.name] for layer in layers}

    def grow(self, model: nn.Module, probes: Iterable[Probe], tuning: Tuning, reduce: Reduce) -> None:
        """Score on `probes`, and add the top coordinates to the masks."""
        scores = {name: torch.ones_like(space.mask, dtype=torch.float32) for name, space in self.spaces.items()}
        if tuning.score != "weight":
            scores = gradient_scores(model, self.layers, self.spaces, probes, reduce)
        if tuning.score != "gradient":
            for layer in self.layers:
                weight = layer.view.matrix(layer.weight.detach())
                scores[layer.name] *= self.spaces[layer.name].coordinates(weight).abs()
        for name, mask in top_masks(scores, self.spaces, tuning.fraction, tuning.mask_shape).items():
            self.spaces[name].mask = self.spaces[name].mask | mask

    def bases(self) -> dict[str, Tensor]:
        """Keyed by the layer's position, since libraries rename their modules."""
        return {
            f"{index}.{side}": basis
            for index, space in enumerate(self.spaces.values())
            for side, basis in (("U", space.U), ("V", space.V))
            if basis is not None
        }

    def masks(self) -> dict[str, Tensor]:
        """Eight coordinates to the byte."""
        packed = (np.packbits(space.mask.cpu().numpy()) for space in self.spaces.values())
        return {str(index): torch.from_numpy(bits) for index, bits in enumerate(packed)}

    @classmethod
    def restore(cls, layers: Sequence[Layer], bases: Mapping[str, Tensor], masks: Mapping[str, Tensor]) -> Self:
        spaces = {}
        for index, layer in enumerate(layers):
            view, device = layer.view, layer.weight.device
            U, V = bases.get(f"{index}.U"), bases.get(f"{index}.V")
            fits = U is None or (U.ndim == 3 and U.shape[:2] == (view.groups, view.d) and U.shape[2] <= view.d)
            space = Subspace(view, U if fits else None, V, device).to(device)
            bits = np.unpackbits(masks.get(str(index), torch.zeros(0)).byte().numpy())
            if not fits or not 0 <= len(bits) - space.mask.numel() < 8:
                raise WarpeditError(f"The stored basis or mask of {layer.name} does not fit that layer.")
            space.mask = torch.from_numpy(bits[: space.mask.numel()]).bool().view_as(space.mask).to(device)
            spaces[layer.name] = space
        return cls(layers, spaces)
