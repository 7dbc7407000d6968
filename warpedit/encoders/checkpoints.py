"""Reads a checkpoint without running any of its code, and fits its weights to a stock architecture."""

import logging
import os
import re
import threading
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from warpedit.errors import WarpeditError, listing

logger = logging.getLogger(__name__)

# Path components that DataParallel, torch.compile and activation checkpointing put into every key.
_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module")
_LABEL_KEYS = ("class_to_idx", "idx_to_class", "class_names", "classes", "label_names", "labels", "id2label")
_DEEPEST = 4
_RESAVE = "Where you trust it, load it and save it again with torch.save(model.state_dict(), FILE)."
_ALLOWING = threading.Lock()  # torch keeps one list of allowed names for all threads
_AVERAGED = re.compile(r"(^|[._])(ema|swa|averaged|shadow)", re.IGNORECASE)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    tensors: dict[str, Tensor]  # by their whole path, such as state_dict.model.fc.weight
    labels: list[str] | None = None

    @classmethod
    def of(cls, content: Mapping[Any, Any], name: str) -> "Checkpoint":
        labels = (by_index(content.get(key)) for key in _LABEL_KEYS)
        return cls(name, dict(_flattened(content, "", _DEEPEST)), next(filter(None, labels), None))


def read_checkpoint(weights: str | os.PathLike[str] | Mapping[str, Any]) -> Checkpoint:
    """From a file of `torch.save` or safetensors, or from what such a file holds."""
    if not isinstance(weights, (str, os.PathLike, Mapping)):
        raise WarpeditError(f"`weights` is a {type(weights).__name__}. Give a file's path or a state dict.")
    name = "The state dict"
    content: Any = weights
    unread: list[str] = []
    if not isinstance(weights, Mapping):
        name = os.fspath(weights)
        content, unread = _read(Path(weights).expanduser())
    checkpoint = Checkpoint.of(content if isinstance(content, Mapping) else {}, name)
    if not any(tensor.ndim > 1 for tensor in checkpoint.tensors.values()):
        if any(one.startswith("torch.nn.") for one in unread):
            raise WarpeditError(f"{name} is a whole pickled model, and loading that would run its code. {_RESAVE}")
        raise WarpeditError(f"{name} holds no state dict. {_RESAVE}")
    if any(".lora_A." in key for key in checkpoint.tensors):
        raise WarpeditError(
            f"{name} holds a LoRA adapter that is not merged. Give the folder of PEFT's save_pretrained as "
            "`model`, or save the state dict of model.merge_and_unload()."
        )
    if unread:
        logger.info("Reading only the tensors of %s, and not its %s.", name, ", ".join(sorted(unread)[:5]))
    return checkpoint


def plain_key(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _flattened(content: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items():
        if isinstance(key, str) and isinstance(value, Tensor):
            yield plain_key(prefix + key), value.detach().cpu()
        elif isinstance(key, str) and isinstance(value, Mapping) and depth:
            yield from _flattened(value, f"{prefix}{key}.", depth - 1)


def _read(path: Path) -> tuple[Any, list[str]]:
    """The file's content, and the names of the classes and functions that it was not allowed to call."""
    if path.is_dir():
        raise WarpeditError(f"{path} is a folder. Give the checkpoint file in it, or give the folder as `model`.")
    if not path.is_file():
        raise WarpeditError(f"No such file: {path}.")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path), []
        with _ALLOWING:
            unread = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
            with torch.serialization.safe_globals([(_stand_in(name), name) for name in unread]):
                return torch.load(path, map_location="cpu", weights_only=True), unread
    except Exception as error:  # pickle, zip and safetensors each fail in their own ways
        # Not torch's own message, which advises running the file's code.
        cause = next((why for word, why in _CAUSES.items() if word in str(error).lower()), _DAMAGED)
        if "operand" in str(error) and zipfile.is_zipfile(path):
            cause = f"it was saved with a pickle_protocol that torch cannot read safely. {_RESAVE}"
        raise WarpeditError(f"Cannot read {path}: {cause}") from error


_DAMAGED = "it is damaged, or not a file of torch.save or safetensors. Copy it again, or give another."
_CAUSES = {
    "torchscript": f"it is a TorchScript program, not a state dict. {_RESAVE}",
    "global": f"it holds Python objects, and loading them would run their code. {_RESAVE}",
    "permission denied": "permission is denied.",
}


class _Unread:
    """Takes the place of any object beside the weights, such as the script's arguments, and keeps nothing."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _UnreadDict:
    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()  # torch fills no other kind of mapping


def _stand_in(name: str) -> type:
    mapping = name.lower().endswith(("dict", "cfgnode"))
    return type("Unread", (_UnreadDict if mapping else _Unread,), {})


class Mismatch(WarpeditError):
    """The checkpoint is of another architecture."""

    def __init__(self, checkpoint: Checkpoint, model: str, faults: Sequence[str]) -> None:
        super().__init__(
            f"{checkpoint.name} does not fit {model}. Give as `model` the architecture that it was trained as, and "
            f"its `image_size`.{listing(faults, most=6)}"
        )
        self.count = len(faults)


def fill(model: nn.Module, heads: Sequence[str], checkpoint: Checkpoint, name: str) -> int | None:
    """Load `checkpoint` into `model`, whose `heads` take its number of classes. None if it has no head."""
    state = stock_state(model, heads, checkpoint, name, adopt=True)
    count = class_count(state, heads)
    for layer in map(model.get_submodule, heads if count else []):
        for key, tensor in list(layer.named_parameters()):
            setattr(layer, key, nn.Parameter(tensor.new_zeros(count or 0, *tensor.shape[1:])))
    own = model.state_dict()
    optional = () if count else tuple(f"{head}." for head in heads)
    # Versions of a library differ in which counters and index tables they save.
    needed = [key for key, tensor in own.items() if tensor.is_floating_point() and not key.startswith(optional)]
    faults = [f"{key} is missing" for key in needed if key not in state]
    faults += [f"{key} is not in the model" for key in state if key not in own and state[key].is_floating_point()]
    faults += [
        wrong_shape(key, tensor.shape, own[key].shape)
        for key, tensor in state.items()
        if key in own and tensor.shape != own[key].shape
    ]
    if faults:
        raise Mismatch(checkpoint, name, faults)
    own.update({key: tensor for key, tensor in state.items() if key in own})
    model.load_state_dict(own)
    return count


def wrong_shape(key: str, found: Sequence[int], wanted: Sequence[int]) -> str:
    return f"{key} has the shape {tuple(found)}, and the model's has {tuple(wanted)}"


def class_count(state: dict[str, Tensor], heads: Sequence[str]) -> int | None:
    weight = state.get(f"{heads[0]}.weight") if heads else None
    return None if weight is None else len(weight)


def stock_state(
    model: nn.Module, heads: Sequence[str], checkpoint: Checkpoint, name: str, *, adopt: bool = False
) -> dict[str, Tensor]:
    """The part of `checkpoint` that is this model, with each head as the plain layer that the model has.

    With `adopt`, for models that have one way to pool, a lone linear layer beside a headless model is its head.
    """
    own = {plain_key(key): key for key in model.state_dict()}
    base = f"{getattr(model, 'base_model_prefix', '')}."  # transformers also loads a model without its head
    prefix = _prefix(checkpoint, own.keys() | {key.removeprefix(base) for key in own}, name)
    found = _under(checkpoint, prefix)
    state = {own.get(key, key): tensor for key, tensor in found.items()}
    for head in heads:
        _straighten(state, head, own.values(), checkpoint.name)
    beside = _layers_beside(checkpoint, prefix)
    if adopt and len(heads) == len(beside) == 1 and class_count(state, heads) is None:
        layer = _under(checkpoint, f"{beside[0]}.")
        if layer["weight"].shape[1:] == model.get_parameter(f"{heads[0]}.weight").shape[1:]:
            logger.warning("Taking %s as the head, on the pooled features of %s.", beside.pop(), prefix[:-1])
            state |= {f"{heads[0]}.{key}": tensor for key, tensor in layer.items()}
    if beside:
        logger.warning("%s has layers outside %s, which are left out:%s", checkpoint.name, name, listing(beside, 3))
    for head in heads:
        if f"{head}.weight" in state and f"{head}.bias" in own:
            state.setdefault(f"{head}.bias", torch.zeros(len(state[f"{head}.weight"])))
    return state


def _under(checkpoint: Checkpoint, prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in checkpoint.tensors.items() if key.startswith(prefix)}


def _layers_beside(checkpoint: Checkpoint, prefix: str) -> list[str]:
    """The other layers of a module that wraps the model at `prefix`. A loss's class weights are no layer."""
    parent = prefix[: prefix.rfind(".", 0, -1) + 1]
    tensors = checkpoint.tensors
    keys = [key for key in tensors if key.startswith(parent) and not key.startswith(prefix)]
    layers = [key.removesuffix(".weight") for key in keys if key.endswith(".weight")]
    layers = [layer for layer in layers if not _AVERAGED.search(layer.removeprefix(parent))]
    return [layer for layer in layers if tensors[f"{layer}.weight"].ndim > 1 or f"{layer}.bias" in tensors]


def _prefix(checkpoint: Checkpoint, keys: Collection[str], name: str) -> str:
    """The path under which most of `keys` are found."""
    votes: Counter[str] = Counter()
    for key in checkpoint.tensors:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        votes.update(key[:start] for start in starts if key[start:] in keys)
    if not votes:
        fault = f"its keys are like {next(iter(checkpoint.tensors))}, and the model's like {min(keys)}"
        raise Mismatch(checkpoint, name, [fault, *(f"{key} is missing" for key in sorted(keys))])
    most = max(votes.values())
    best = [prefix for prefix, count in votes.items() if count == most]
    chosen, *rivals = [prefix for prefix in best if not _AVERAGED.search(prefix)] or best
    ours = _under(checkpoint, chosen)
    for rival in rivals if 3 * most > len(keys) else []:
        if any(not torch.equal(ours.get(key, tensor), tensor) for key, tensor in _under(checkpoint, rival).items()):
            raise WarpeditError(
                f"{checkpoint.name} holds two such models, under {chosen[:-1]!r} and {rival[:-1]!r}. "
                "Save the one that you want in a file of its own."
            )
    if averaged := [prefix for prefix in best if prefix != chosen and _AVERAGED.search(prefix)]:
        logger.warning(
            "Using the weights under %r. For the averaged ones, save %r in a file of its own.",
            chosen[:-1],
            averaged[0][:-1],
        )
    return chosen


def _straighten(state: dict[str, Tensor], head: str, own: Collection[str], source: str) -> None:
    """Move a linear layer that sits elsewhere in the head, as behind a Dropout, to its stock place."""
    part = f"{head.partition('.')[0]}."
    layers = [key for key in state if key.startswith(part) and key.endswith(".weight") and state[key].ndim > 1]
    strays = [key for key in layers if key not in own]
    if len(strays) + (f"{head}.weight" in state) > 1:
        raise WarpeditError(
            f"{source} has a head with hidden layers ({', '.join(layers)}), where the architecture has one linear "
            f"layer, so no export of it would load. Drop the keys under {part[:-1]!r}, and give `base` for a new head."
        )
    for stray in strays:
        state[f"{head}.weight"] = state.pop(stray)
        if (bias := state.pop(stray.removesuffix("weight") + "bias", None)) is not None:
            state[f"{head}.bias"] = bias


def by_index(names: Any) -> list[str] | None:
    """From a list of names, {index: name} or {name: index}. None for anything else."""
    if isinstance(names, (list, tuple)):
        return list(names) if all(isinstance(name, str) for name in names) else None
    if not isinstance(names, Mapping):
        return None
    if all(type(index) is int for index in names.values()):
        names = {index: name for name, index in names.items()}
    table = {str(index): name for index, name in names.items()}
    return by_index([table.get(str(index)) for index in range(len(names))])


def numbered(count: int) -> list[str]:
    """What the libraries call classes that have no names."""
    return [f"LABEL_{index}" for index in range(count)]
