"""Builds and saves transformers models, with no code but the library's own."""

import copy
import json
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from warpedit.encoders.backbone import write_json
from warpedit.encoders.checkpoints import Checkpoint, Mismatch, class_count, numbered, stock_state, wrong_shape
from warpedit.encoders.guards import check_numbers, check_size
from warpedit.encoders.sources import Source
from warpedit.errors import WarpeditError, listing

Heads = Callable[[Any], list[str]]  # the names of a model's last linear layers

# While it loads a model, transformers patches torch and then restores what it found, so loads take turns.
_LOADING = threading.RLock()

# Settings that make transformers import code, fetch a repository or read another file.
_ACTIVE = ("auto_map", "implementation", "kernel", "quantization", "transformers_weights", "custom_pipelines")
_ACTIVE_WHEN_SET = ("backbone", "use_pretrained_backbone", "use_timm_backbone", "configuration_files")
# Large numbers that take no memory, or none that `check_size` misses.
_FREE = re.compile(r"rope|vocab_size|token_id")


def hub_arguments(source: Source) -> dict[str, Any]:
    return {"revision": source.revision, "trust_remote_code": False}


def read_config(source: Source) -> Any:
    with quietly():
        return transformers.AutoConfig.from_pretrained(source.name, **hub_arguments(source))


def class_for(mapping: Any, config: Any, purpose: str) -> Any:
    """The class that one of transformers' tables has for `config`."""
    if type(config) not in mapping:
        raise WarpeditError(f"transformers has no {purpose} for a model of the type {config.model_type!r}.")
    known = mapping[type(config)]
    if not isinstance(known, tuple):
        return known
    return next((one for one in known if one.__name__ in (config.architectures or [])), known[0])


def from_files(architecture: Any, source: Source, heads: Heads) -> tuple[Any, bool]:
    """The model that `source` holds, and whether it came without a head."""
    model, info = _load(architecture, source.name, **hub_arguments(source))
    if untrained := _untrained(info, heads(model)):
        raise WarpeditError(f"The checkpoint lacks weights that its features need:{listing(untrained[:8])}")
    missing = set(info["missing_keys"])
    for name in heads(model):
        if f"{name}.bias" in missing:
            model.get_submodule(name).bias.data.zero_()
    return model, any(f"{name}.weight" in missing for name in heads(model))


def from_checkpoint(architecture: Any, config: Any, checkpoint: Checkpoint, heads: Heads) -> tuple[Any, bool]:
    """The same from a checkpoint, whose number of classes wins over the config's."""
    config = copy.deepcopy(config)
    with quietly(), torch.device("meta"):
        template = architecture(copy.deepcopy(config))
    names = heads(template)
    state = stock_state(template, names, checkpoint, architecture.__name__)
    count = class_count(state, names)
    if count and count != len(config.id2label):
        name_classes(config, numbered(count))
    model, info = _load(architecture, None, config=config, state_dict=state, ignore_mismatched_sizes=True)
    # Other tasks' heads may be left over, but not more blocks of the model's own kind.
    kinds = {re.sub(r"\d+", "", key) for key in model.state_dict()}
    faults = [f"{key} is missing" for key in _untrained(info, names)]
    faults += [f"{key} is not in the model" for key in info["unexpected_keys"] if re.sub(r"\d+", "", key) in kinds]
    faults += [wrong_shape(*mismatch) for mismatch in info["mismatched_keys"]]
    if faults:
        raise Mismatch(checkpoint, architecture.__name__, sorted(faults))
    return model, not count


def _untrained(info: dict[str, Any], heads: list[str]) -> list[str]:
    # A bare encoder's pooler is never read.
    spare = tuple(f"{name}." for name in heads or ["pooler"])
    return sorted(key for key in info["missing_keys"] if not key.startswith(spare))


def name_classes(config: Any, names: list[str]) -> None:
    config.id2label = dict(enumerate(names))
    config.label2id = {name: index for index, name in enumerate(names)}


def own_labels(config: Any) -> list[str]:
    return [str(config.id2label[index]) for index in range(len(config.id2label))]


def save(model: Any, state: dict[str, Tensor], folder: Path, names: list[str] | None, **settings: Any) -> None:
    """Write config.json and model.safetensors, with the classes `names`, and leave `model` as it is."""
    model = copy.copy(model)
    model.config = copy.deepcopy(model.config)
    if names:
        name_classes(model.config, names)
    for key, value in settings.items():
        setattr(model.config, key, value)
    with quietly():
        model.save_pretrained(folder, state_dict=state)


def packed(model: Any, state: dict[str, Tensor], names: list[str] | None) -> tuple[dict[str, Any], bytes]:
    """The config and the weights as the library saves them, since its file keys outlive its module names."""
    with tempfile.TemporaryDirectory(prefix="warpedit-") as name:
        folder = Path(name)
        save(model, state, folder, names)
        return inert(json.loads((folder / "config.json").read_bytes())), (folder / "model.safetensors").read_bytes()


def unpacked(settings: dict[str, Any], state: dict[str, Tensor], choose: Callable[[Any], Any]) -> Any:
    """The inverse of `packed`. `choose` gives the model's class for its config."""
    settings = inert(settings)
    check_numbers({key: value for key, value in settings.items() if not _FREE.search(key)})
    with holding("config.json", settings) as folder, quietly():
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    architecture = choose(config)
    with quietly():
        check_size(lambda: architecture(copy.deepcopy(config)), state)
    model, info = _load(architecture, None, config=config, state_dict=state)
    if info["missing_keys"]:
        raise WarpeditError(f"The stored weights lack {min(info['missing_keys'])}.")
    return model


@contextmanager
def holding(name: str, settings: dict[str, Any]) -> Iterator[Path]:
    """A temporary folder with one JSON file, for the loaders that read nothing else."""
    with tempfile.TemporaryDirectory(prefix="warpedit-") as folder:
        write_json(Path(folder, name), settings)
        yield Path(folder)


def inert(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` less everything that is not a plain description, and less the path that it came from."""
    if str(settings.get("model_type")).startswith("timm") or any(map(settings.get, _ACTIVE_WHEN_SET)):
        raise WarpeditError("This model's config refers to another model or file, which is not supported.")
    return {
        key: inert(value) if isinstance(value, dict) and key not in ("id2label", "label2id") else value
        for key, value in settings.items()
        if not (key.startswith("_") or key in ("name_or_path", "num_labels"))
        and not (isinstance(value, (str, dict)) and any(word in key for word in _ACTIVE))
    }


def _load(loader: Any, source: str | None, **options: Any) -> tuple[Any, dict[str, Any]]:
    with quietly():
        return loader.from_pretrained(source, dtype=torch.float32, output_loading_info=True, **options)


@contextmanager
def quietly() -> Iterator[None]:
    """Hide transformers' progress bars and its advice to train a new head, which does not apply here."""
    control = transformers.utils.logging
    with _LOADING:
        verbosity = control.get_verbosity()
        bars = control.is_progress_bar_enabled()
        control.set_verbosity_error()
        control.disable_progress_bar()
        try:
            yield
        finally:
            control.set_verbosity(verbosity)
            if bars:
                control.enable_progress_bar()
