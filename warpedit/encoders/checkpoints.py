"""Reads the tensors and class names in a checkpoint, without running any of its code."""

import logging
import os
import threading
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from warpedit.encoders.labels import by_index
from warpedit.errors import WarpeditError

logger = logging.getLogger(__name__)

# Path components that DataParallel, torch.compile and activation checkpointing put into every key.
_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module")
_LABEL_KEYS = ("class_to_idx", "idx_to_class", "class_names", "classes", "label_names", "labels", "id2label")
_DEEPEST = 4
_RESAVE = "Where you trust it, load it and save it again with torch.save(model.state_dict(), FILE)."
_ALLOWING = threading.Lock()  # torch keeps one list of allowed names for all threads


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
        raise WarpeditError(f"weights is a {type(weights).__name__}. Give a file's path or a state dict.")
    name = "The state dict" if isinstance(weights, Mapping) else os.fspath(weights)
    content, unread = (weights, []) if isinstance(weights, Mapping) else _read(Path(weights).expanduser())
    checkpoint = Checkpoint.of(content if isinstance(content, Mapping) else {}, name)
    if not any(tensor.ndim > 1 for tensor in checkpoint.tensors.values()):
        if any(one.startswith("torch.nn.") for one in unread):
            raise WarpeditError(f"{name} is a whole pickled model, and loading that would run its code. {_RESAVE}")
        raise WarpeditError(f"{name} holds no state dict. {_RESAVE}")
    if any(".lora_A." in key for key in checkpoint.tensors):
        raise WarpeditError(
            f"{name} holds a LoRA adapter that is not merged. Give the folder of PEFT's save_pretrained as "
            "--model, or save the state dict of model.merge_and_unload()."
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
        raise WarpeditError(f"{path} is a folder. Give the checkpoint file in it, or give the folder as --model.")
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
