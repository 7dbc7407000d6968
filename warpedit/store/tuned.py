"""What a workspace stores about tuning: the layers, their bases and masks, and each session's change.

It is imported only for a workspace whose sessions tune the backbone.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from warpedit.encoders.backbone import Backbone
from warpedit.errors import WarpeditError
from warpedit.rotation.subspace import Subspace, summarise
from warpedit.rotation.views import Layer, as_layer, weight_attribute
from warpedit.snapshot import Spaces
from warpedit.store.codec import Arrays, put_arrays, read_arrays, to_bytes
from warpedit.store.index import Index
from warpedit.store.manifest import FrozenShares, Setup, TunedLayer
from warpedit.store.workspace import Workspace
from warpedit.tuning.change import Change, differing, keyed_parameters
from warpedit.tuning.plan import Plan
from warpedit.tuning.processes import Processes
from warpedit.tuning.protection import with_mask
from warpedit.tuning.weights import with_parameters

if TYPE_CHECKING:
    from warpedit.store.origin import Origin


class TunedLayers:
    """The tuned layers of one setup, and how their states are stored.

    Args:
        plan: It names at least one layer.
        start: The backbone as it was before any session.
        bases: Those of the layers, if they are at hand. Whatever masks they have mean nothing.
    """

    def __init__(self, plan: Plan, start: Backbone, bases: Spaces | None = None) -> None:
        self.plan = plan
        self.start = start
        self._bases = bases

    @classmethod
    def read(cls, setup: Setup, start: Backbone, device: torch.device) -> "TunedLayers":
        names = [_find_layer(start, one) for one in setup.layers]
        processes = Processes(device=device)
        return cls(
            Plan.make(start, start.probe(1), setup.spec, setup.tune, setup.tuning, processes, layers=names), start
        )

    def described(self) -> list[TunedLayer]:
        layers = self.plan.layers_in(self.start)
        return [TunedLayer(name=_shown(layer.name), fingerprint=_fingerprint(layer)) for layer in layers]

    def put_bases(self, workspace: Workspace) -> str | None:
        return put_arrays(workspace, "bases", basis_arrays(self._bases)) if self._bases else None

    def put_masks(self, workspace: Workspace, spaces: Spaces) -> str | None:
        return put_arrays(workspace, "masks", mask_arrays(spaces)) if spaces else None

    def put_change(self, workspace: Workspace, change: Change) -> tuple[str, str | None]:
        """The names of the change, and of the masks that held while it was made."""
        return put_arrays(workspace, "change", _arrays(change.tensors)), self.put_masks(workspace, change.spaces)

    def put_whole(self, workspace: Workspace, backbone: Backbone) -> str:
        return workspace.files.put("tuned", "safetensors", self.whole(backbone)).name

    def whole(self, backbone: Backbone) -> bytes:
        """The tuned layers of `backbone`, and whatever else a first session changed, as a safetensors file."""
        changed = differing(self.start, backbone, self.plan.layers)
        return to_bytes(_arrays({old.key: new for old, new in changed}))

    @property
    def size(self) -> int:
        """Of the tuned layers, in bytes."""
        return sum(weight.nbytes for weight in self.plan.weights_in(self.start).values())

    def frozen_shares(self, spaces: Spaces) -> FrozenShares:
        return frozen_shares(spaces)

    def read_spaces(self, workspace: Workspace, setup: Setup, masks: str | None) -> Spaces:
        if not masks or not setup.bases:
            return {}
        if self._bases is None:
            self._bases = bases_from(read_arrays(workspace, setup.bases.name), self.plan.layers_in(self.start))
        return masked(self._bases, read_arrays(workspace, masks))

    def read_backbone(
        self, workspace: Workspace, index: Index, origin: "Origin", near: tuple[Index, Backbone] | None = None
    ) -> Backbone:
        """The starting backbone with the changes that led to `index`. `near` is another state, which may save work."""
        if near and (near[0].tuned, near[0].changes) == (index.tuned, index.changes):
            return near[1]
        if not index.tuned and not index.changes:
            return self.start
        if kept := workspace.files.local.weights(index.lineage(origin.setup)):
            return self._from_whole(safetensors.numpy.load(kept))
        backbone = self.start
        done = 0
        if near and near[0].tuned == index.tuned and near[0].changes == index.changes[: len(near[0].changes)]:
            backbone = near[1]
            done = len(near[0].changes)
        elif index.tuned:
            backbone = self._from_whole(read_arrays(workspace, index.tuned))
        for name, masks in index.changes[done:]:
            tensors = {key: torch.from_numpy(array) for key, array in read_arrays(workspace, name).items()}
            change = Change(tensors, self.read_spaces(workspace, origin.setup, masks))
            backbone = change.applied_to(backbone, self.plan.layers)
        return backbone

    def _from_whole(self, arrays: Arrays) -> Backbone:
        values = {
            one.parameter: torch.from_numpy(arrays[one.key]).reshape(one.parameter.shape)
            for one in keyed_parameters(self.start, self.plan.layers)
            if one.layer or one.key in arrays
        }
        return with_parameters(self.start, values)


def frozen_shares(spaces: Spaces) -> FrozenShares:
    if not spaces:
        return FrozenShares()
    summary = summarise(spaces, {})
    by_layer = {_shown(layer.name): layer.frozen_share for layer in summary.layers}
    return FrozenShares(summary.frozen_share, summary.frozen_of_freezable, by_layer)


def layer_arrays(weights: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    """Keyed by the layer's position, as bases and masks are, since libraries rename their modules."""
    return _arrays({str(position): weight for position, weight in enumerate(weights.values())})


def weights_from(arrays: Arrays, layers: Sequence[Layer]) -> dict[str, Tensor]:
    return {
        layer.name: torch.from_numpy(arrays[str(position)]).reshape(layer.view.shape).to(layer.weight.device)
        for position, layer in enumerate(layers)
    }


def basis_arrays(spaces: Spaces) -> dict[str, np.ndarray]:
    sides = ((position, side, space) for position, space in enumerate(spaces.values()) for side in "UV")
    bases = {f"{position}.{side}": getattr(space, side) for position, side, space in sides}
    return _arrays({key: basis for key, basis in bases.items() if basis is not None})


def bases_from(arrays: Arrays, layers: Sequence[Layer]) -> Spaces:
    """With nothing frozen."""
    tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
    spaces = {}
    for position, layer in enumerate(layers):
        view = layer.view
        U = tensors.get(f"{position}.U")
        if U is not None and not (U.ndim == 3 and U.shape[:2] == (view.groups, view.d) and U.shape[2] <= view.d):
            raise WarpeditError(f"The stored basis of {layer.name} does not fit that layer.")
        device = layer.weight.device
        spaces[layer.name] = Subspace(view, U, tensors.get(f"{position}.V"), device).to(device)
    return spaces


def mask_arrays(spaces: Spaces) -> dict[str, np.ndarray]:
    """Eight coordinates to the byte."""
    return {str(position): np.packbits(space.mask.cpu().numpy()) for position, space in enumerate(spaces.values())}


def masked(bases: Spaces, arrays: Arrays) -> Spaces:
    spaces = {}
    for position, (name, space) in enumerate(bases.items()):
        bits = np.unpackbits(arrays.get(str(position), np.zeros(0)).astype(np.uint8))
        size = space.mask.numel()
        if not 0 <= len(bits) - size < 8:
            raise WarpeditError(f"The stored mask of {name} does not fit that layer.")
        spaces[name] = with_mask(space, torch.from_numpy(bits[:size]).bool().view_as(space.mask))
    return spaces


def _arrays(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {key: tensor.detach().cpu().numpy() for key, tensor in tensors.items()}


def _shown(name: str) -> str:
    """A layer's name in the user's model, which the backbone wraps."""
    return name.removeprefix("model.")


def _fingerprint(layer: Layer) -> str:
    return hashlib.sha256(layer.weight.detach().cpu().contiguous().numpy().data).hexdigest()[:16]


def _find_layer(backbone: Backbone, wanted: TunedLayer) -> str:
    layers = [as_layer(name, module) for name, module in backbone.named_modules() if weight_attribute(module)]
    for layer in sorted(layers, key=lambda layer: _shown(layer.name) != wanted.name):
        if _fingerprint(layer) == wanted.fingerprint:
            return layer.name
    raise WarpeditError(f"The stored model has no layer like {wanted.name}. Check its library's version.")
