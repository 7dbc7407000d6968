"""The parts of a snapshot as named tensors, and back."""

from collections.abc import Mapping, Sequence

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from warpedit.classifier.examples import Block
from warpedit.classifier.rounding import narrowed
from warpedit.classifier.snapshot import Spaces
from warpedit.errors import WarpeditError
from warpedit.rotation.subspace import Subspace
from warpedit.rotation.views import Layer
from warpedit.store.workspace import Workspace
from warpedit.tuning.protection import with_mask

Tensors = Mapping[str, Tensor]


def to_bytes(tensors: Tensors, metadata: dict[str, str] | None = None) -> bytes:
    plain = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    memory = {tensor.untyped_storage().data_ptr() for tensor in plain.values()}
    shared = len(memory) < len(plain)  # which safetensors refuses
    return safetensors.torch.save({key: tensor.clone() for key, tensor in plain.items()} if shared else plain, metadata)


def put_tensors(workspace: Workspace, role: str, tensors: Tensors) -> str:
    return workspace.files.put(role, "safetensors", to_bytes(tensors)).name


def read_tensors(workspace: Workspace, name: str) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(workspace.files.read(workspace.stored(name)))
    except safetensors.SafetensorError as error:
        raise WarpeditError(f"{name} is not a safetensors file: {error}") from error


def block_tensors(block: Block) -> dict[str, Tensor]:
    digests = np.frombuffer(bytearray.fromhex("".join(block.digests)), np.uint8).reshape(len(block.digests), -1)
    return {
        "features": narrowed(block.features),
        "class_ids": torch.tensor(block.class_ids),
        "digests": torch.from_numpy(digests),
        "session": torch.tensor(block.session),
        "founding": torch.tensor(block.founding),
    }


def block_from(tensors: Tensors, sources: Sequence[str | None]) -> Block:
    features, class_ids, digests = tensors["features"], tensors["class_ids"].tolist(), tensors["digests"].numpy()
    if features.ndim != 3 or not len(features) == len(class_ids) == len(digests):
        raise ValueError("its examples do not line up")
    hashes = [row.tobytes().hex() for row in digests]
    return Block(features.float(), class_ids, hashes, sources, int(tensors["session"]), bool(tensors["founding"]))


def layer_tensors(weights: Tensors) -> dict[str, Tensor]:
    """Keyed by the layer's position, as bases and masks are, since libraries rename their modules."""
    return {str(index): weight for index, weight in enumerate(weights.values())}


def weights_from(tensors: Tensors, layers: Sequence[Layer]) -> dict[str, Tensor]:
    return {
        layer.name: tensors[str(index)].reshape(layer.view.shape).to(layer.weight.device)
        for index, layer in enumerate(layers)
    }


def basis_tensors(spaces: Spaces) -> dict[str, Tensor]:
    return {
        f"{index}.{side}": basis
        for index, space in enumerate(spaces.values())
        for side, basis in (("U", space.U), ("V", space.V))
        if basis is not None
    }


def bases_from(tensors: Tensors, layers: Sequence[Layer]) -> Spaces:
    """With nothing frozen."""
    spaces = {}
    for index, layer in enumerate(layers):
        view, device = layer.view, layer.weight.device
        U, V = tensors.get(f"{index}.U"), tensors.get(f"{index}.V")
        if U is not None and not (U.ndim == 3 and U.shape[:2] == (view.groups, view.d) and U.shape[2] <= view.d):
            raise WarpeditError(f"The stored basis of {layer.name} does not fit that layer.")
        spaces[layer.name] = Subspace(view, U, V, device).to(device)
    return spaces


def mask_tensors(spaces: Spaces) -> dict[str, Tensor]:
    """Eight coordinates to the byte."""
    packed = (np.packbits(space.mask.cpu().numpy()) for space in spaces.values())
    return {str(index): torch.from_numpy(bits) for index, bits in enumerate(packed)}


def masked(bases: Spaces, tensors: Tensors) -> Spaces:
    spaces = {}
    for index, (name, space) in enumerate(bases.items()):
        bits, size = np.unpackbits(tensors.get(str(index), torch.zeros(0)).byte().numpy()), space.mask.numel()
        if not 0 <= len(bits) - size < 8:
            raise WarpeditError(f"The stored mask of {name} does not fit that layer.")
        spaces[name] = with_mask(space, torch.from_numpy(bits[:size]).bool().view_as(space.mask))
    return spaces
