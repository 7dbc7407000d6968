"""A rotation on disk: the change, bases and masks, with digests of the base model in place of its weights."""

import hashlib
import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor, nn

from warpedit.errors import WarpeditError, listing
from warpedit.limits import MAX_JSON_BYTES
from warpedit.locations import is_hub_id
from warpedit.rotation.coordinates import rotated_layers
from warpedit.rotation.selection import refuse, refused_by_inspection
from warpedit.rotation.subspace import Subspace
from warpedit.rotation.transform import Model, check_plain, install, rotation_summary
from warpedit.rotation.views import Layer, as_layer, weight_attribute
from warpedit.rotation.wrappers import changing_parameters, unsharded

MANIFEST = "rotation.json"


class _Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1]
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]  # of the tensors' file
    layers: Annotated[list[str], Field(min_length=1)]
    skipped: dict[str, str]
    trained: list[str]  # parameters that the user unfroze, stored whole
    base: dict[str, str]  # every other key of the stock state dict → its digest

    @property
    def tensors(self) -> str:
        return f"rotation-{self.sha256[:16]}.safetensors"


def save_rotation(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write each rotated layer's change, bases and mask to the folder `path`, without the base model.

    Other parameters that require gradients, such as a head that you unfroze, are stored whole. A save that
    fails leaves the folder's earlier rotation as it was.

    Args:
        model: A rotated model.
        path: The folder. It is made if need be.
    """
    plain = unsharded(model)
    folder = Path(path)
    skipped = rotation_summary(plain).skipped
    rotated = rotated_layers(plain)
    base = _state(plain)
    tensors: dict[str, Tensor] = {}
    for layer, change in rotated:
        stock = _key(layer.name, layer.attribute)
        chain = _key(layer.name, f"parametrizations.{layer.attribute}.")
        base[stock] = base[f"{chain}original"].detach()
        base = {key: tensor for key, tensor in base.items() if not key.startswith(chain)}
        tensors |= {f"{layer.name}/{key}": tensor for key, tensor in change.state_dict().items()}
    trained = [key for key, tensor in base.items() if tensor.requires_grad]
    tensors |= {key: base.pop(key).detach().clone() for key in trained}  # cloned, since some may be tied
    content = safetensors.torch.save({key: tensor.cpu().contiguous() for key, tensor in tensors.items()})
    manifest = _Manifest(
        format=1,
        sha256=hashlib.sha256(content).hexdigest(),
        layers=[layer.name for layer, _ in rotated],
        skipped=skipped,
        trained=trained,
        base={key: _digest(tensor) for key, tensor in base.items()},
    )
    earlier = None
    with suppress(OSError, WarpeditError):
        earlier = _read_manifest(folder / MANIFEST).tensors
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _write(folder / manifest.tensors, content)
        _write(folder / MANIFEST, manifest.model_dump_json(indent=1).encode())  # the moment of the save
        if earlier and earlier != manifest.tensors:
            (folder / earlier).unlink(missing_ok=True)
    except OSError as error:
        raise WarpeditError(f"Cannot save the rotation to {folder}: {error.strerror}.") from error


def load_rotation(model: Model, source: str | os.PathLike[str], *, revision: str | None = None) -> Model:
    """Give a stock `model` the rotation in a folder or Hub repo, in place, ready to train on or to fold.

    Args:
        model: It must hold the weights that the rotation was made on. A failed call leaves it as it was.
        source: A folder from `save_rotation`, or a Hub id.
        revision: The branch, tag or commit of a Hub repo.
    """
    plain = unsharded(model)
    check_plain(plain)
    fetch = _fetcher(source, revision)
    try:
        manifest = _read_manifest(fetch(MANIFEST))
        content = fetch(manifest.tensors).read_bytes()
    except OSError as error:
        raise WarpeditError(f"Cannot read a rotation from {source}: {error}") from error
    state = _state(plain)
    _check_base(manifest, state, source)
    modules = dict(plain.named_modules())
    damaged = WarpeditError(f"{manifest.tensors} in {source} is damaged, or does not belong to its {MANIFEST}.")
    if hashlib.sha256(content).hexdigest() != manifest.sha256:
        raise damaged
    try:
        tensors = safetensors.torch.load(content)
        chosen = {name: modules[name] for name in manifest.layers}
        if not all(map(weight_attribute, chosen.values())):
            raise damaged
        layers = [as_layer(name, module) for name, module in chosen.items()]
        spaces = {layer.name: _subspace(layer, tensors) for layer in layers}
        trained = {plain.get_parameter(key): tensors[key] for key in manifest.trained}
    except (AttributeError, KeyError, IndexError, ValueError, safetensors.SafetensorError) as error:
        raise damaged from error
    refuse(refused_by_inspection(plain, chosen))
    for key in manifest.trained:
        if state[key].shape != tensors[key].shape:
            raise WarpeditError(
                f"{key} is {tuple(tensors[key].shape)} in {source} and {tuple(state[key].shape)} in this model. "
                "Build the model as it was built for training."
            )

    with changing_parameters(model), torch.no_grad():
        install(plain, layers, spaces, manifest.skipped)
        for layer, change in rotated_layers(plain):
            change.delta.copy_(tensors[f"{layer.name}/delta"])
            change.kept.copy_(tensors[f"{layer.name}/kept"])
        for parameter, values in trained.items():
            parameter.requires_grad_(True).copy_(values)
    return model


def _subspace(layer: Layer, tensors: dict[str, Tensor]) -> Subspace:
    view = layer.view
    device = layer.weight.device
    rank = tensors[f"{layer.name}/space.U"].shape[-1]
    coordinates = (view.out, rank)
    shapes = {"delta": (view.out, view.d), "kept": coordinates, "space.mask": coordinates, "space.U": (view.d, rank)}
    if f"{layer.name}/space.V" in tensors:
        shapes["space.V"] = (view.out, view.out)
    if any(tensors[f"{layer.name}/{key}"].shape != (view.groups, *shape) for key, shape in shapes.items()):
        raise ValueError(f"a tensor of {layer.name} has the wrong shape")
    dtype = torch.promote_types(layer.weight.dtype, torch.float32)
    bases = {key: tensors[f"{layer.name}/{key}"].to(device, dtype) for key in shapes.keys() & {"space.U", "space.V"}}
    space = Subspace(view, bases["space.U"], bases.get("space.V"), device)
    space.mask.copy_(tensors[f"{layer.name}/space.mask"])
    return space


def _check_base(manifest: _Manifest, state: dict[str, Tensor], source: object) -> None:
    expected = {*manifest.base, *manifest.trained}
    faults = [f"{key}: this model lacks it" for key in sorted(expected - state.keys())]
    faults += [f"{key}: only this model has it" for key in state if key not in expected]
    faults = faults or [f"{key}: differs" for key, digest in manifest.base.items() if _digest(state[key]) != digest]
    if faults:
        raise WarpeditError(
            f"The rotation in {source} was made on another base model. Load the same checkpoint, in a dtype that "
            "does not round it. A parameter that is trained, or starts at random, is saved only while it requires "
            f"gradients.{listing(faults, 5)}"
        )


def _fetcher(source: str | os.PathLike[str], revision: str | None) -> Callable[[str], Path]:
    if Path(source).is_dir():
        if revision is not None:
            raise WarpeditError(f"revision is {revision!r}, but {source} is a folder. Leave revision out.")
        return Path(source).joinpath
    if not is_hub_id(source):
        raise WarpeditError(f"No such folder: {source}. Give a folder from save_rotation, or a Hub id owner/name.")

    def download(name: str) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(str(source), name, revision=revision))
        except Exception as error:  # the client raises its own errors, its HTTP library's, and RuntimeError
            raise WarpeditError(f"No such folder: {source}. The Hub gave no {name} for it either.\n{error}") from error

    return download


def _read_manifest(path: Path) -> _Manifest:
    with path.open("rb") as file:
        try:
            return _Manifest.model_validate_json(file.read(MAX_JSON_BYTES))
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, one['loc'])) or 'the file'}: {one['msg']}" for one in error.errors())
            raise WarpeditError(f"{path} is damaged, or needs a newer warpedit:{listing(faults, 3)}") from error


def _write(path: Path, content: bytes) -> None:
    """Whole or not at all. Every process of a distributed job may write the same file at once."""
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _state(model: nn.Module) -> dict[str, Tensor]:
    return {key: value for key, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}


def _key(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name


def _digest(tensor: Tensor) -> str:
    """Of the shape and the values, so that a bf16 checkpoint is the same model when loaded as float32."""
    values = tensor.detach().cpu().float().contiguous()
    digest = hashlib.sha256(str(tuple(values.shape)).encode())
    digest.update(values.numpy().data)
    return digest.hexdigest()[:16]
