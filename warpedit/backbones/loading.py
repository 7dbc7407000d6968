"""From a name, a folder or a live module to a backbone that is known to work."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from warpedit.backbones import registry
from warpedit.backbones.backbone import Backbone
from warpedit.errors import WarpeditError, suggest
from warpedit.limits import MAX_IMAGE_SIZE
from warpedit.locations import is_hub_id
from warpedit.runtime import uncompiled

_NO_REBUILD = (
    "It cannot be rebuilt from its architecture's name, so no export of it would load. For a timm model "
    "made with extra arguments, pass them as model_args={...}"
)


def load_backbone(
    model: Any, *, image_size: int | None = None, processor: Any = None, model_args: dict[str, Any] | None = None
) -> Backbone:
    """A private float32 copy of `model`, checked to survive saving, loading and a change of head."""
    if image_size is not None and not 8 <= image_size <= MAX_IMAGE_SIZE:
        raise WarpeditError(f"The image size is {image_size}. It must be from 8 to {MAX_IMAGE_SIZE} pixels.")
    name = type(model).__name__ if isinstance(model, nn.Module) else model
    try:
        if isinstance(model, nn.Module):
            backbone = _from_module(uncompiled(model), image_size, processor, model_args or {})
        else:
            backbone = read_stock(model, image_size)
        return _checked(backbone)
    except WarpeditError:
        raise
    except Exception as error:  # two libraries, hundreds of architectures and a network
        raise WarpeditError(f"Cannot use the model {name}: {str(error).strip()[:600]}") from error


def unpack(library: str, description: dict[str, Any], weights: bytes) -> Backbone:
    """The inverse of `Backbone.pack`."""
    try:
        return _fastest_layout(registry.library(library).unpack(description, weights))
    except WarpeditError:
        raise
    except Exception as error:
        raise WarpeditError(f"The stored model cannot be built: {str(error).strip()[:600]}") from error


def hub_id(model: Any) -> str | None:
    """The Hub repo that `model` names, if it names one. A local path is never recorded."""
    name = model.removeprefix("hf-hub:").removeprefix("hf_hub:") if isinstance(model, str) else None
    if name and "/" not in name and not Path(name).exists():
        import timm

        return timm.get_pretrained_cfg_value(name, "hf_hub_id") if timm.is_model(name) else None
    return name if is_hub_id(name) and not Path(name or "").exists() else None


def read_stock(source: str | os.PathLike[str], image_size: int | None = None) -> Backbone:
    """Load a folder, a Hub repo or a timm name, as its own library would."""
    name = os.fspath(source).removeprefix("local-dir:").removeprefix("hf-hub:").removeprefix("hf_hub:")
    folder, on_hub = Path(name).expanduser(), os.fspath(source).startswith(("hf-hub:", "hf_hub:"))
    if folder.is_dir() and not on_hub:
        if not (folder / "config.json").is_file():
            raise WarpeditError(f"{name} has no config.json. Give a folder saved by timm or transformers.")
        config_file, prefix, name = folder / "config.json", "local-dir:", str(folder)
    elif on_hub or is_hub_id(source):
        from huggingface_hub import hf_hub_download

        config_file, prefix = Path(hf_hub_download(name, "config.json")), "hf-hub:"
    else:
        import timm

        if not (isinstance(source, str) and "/" not in name and timm.is_model(name)):
            near = "" if "/" in name else suggest(name, timm.list_models())
            raise WarpeditError(f"No such folder: {name}. Nor is it a Hub id (owner/name) or timm name.{near}")
        return registry.library("timm").from_source(name, {}, image_size)
    config = json.loads(config_file.read_bytes())
    if "architecture" in config:
        return registry.library("timm").from_source(prefix + name, config, image_size)
    return registry.library("transformers").from_source(name, image_size)


def _from_module(model: Any, image_size: int | None, processor: Any, model_args: dict[str, Any]) -> Backbone:
    if any(hasattr(module, "parametrizations") for module in model.modules()):
        raise WarpeditError("The model has parametrized layers. If it is rotated, call fold_model first.")
    if hasattr(model, "timm_model"):  # transformers' wrapper
        labels, model = model.config.id2label, copy.copy(model.timm_model)
        model.pretrained_cfg = model.pretrained_cfg | {"label_names": labels}
    if hasattr(model, "pretrained_cfg"):
        return registry.library("timm").from_module(copy.deepcopy(model).cpu(), model_args, image_size)
    if hasattr(model, "save_pretrained"):
        return registry.library("transformers").from_module(model, processor, image_size)
    raise WarpeditError(
        f"{type(model).__name__} is neither a timm nor a transformers model, so the editor could not save "
        "or export it. Use SessionTrainer or rotate_model, which take any torch model."
    )


@torch.no_grad()
def _checked(backbone: Backbone) -> Backbone:
    layers = [backbone.model.get_submodule(name) for name in backbone.classifiers]
    if not layers or any(layer.bias is None for layer in layers):
        raise WarpeditError("The model does not end in a linear layer with a bias, so it cannot take new rows.")
    pixels = backbone.probe()
    features, (weight, bias) = backbone(pixels), backbone.stock_head()
    if not _close(features @ weight.T + bias, backbone.logits(pixels)):
        raise WarpeditError("The model's logits are not finite, or not a linear function of its features.")
    try:
        rebuilt = unpack(backbone.library, *backbone.pack())
    except WarpeditError as error:
        raise WarpeditError(f"{_NO_REBUILD}. {error}") from error
    if not _close(rebuilt(pixels), features):
        raise WarpeditError(f"{_NO_REBUILD}.")
    return rebuilt


def _close(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool((a - b).abs().max() <= 1e-3 * b.abs().max())


@torch.no_grad()
def _fastest_layout(backbone: Backbone) -> Backbone:
    """Channels-last convolutions are faster, but a model that calls `.view` on their output rejects them."""
    try:
        backbone.to(memory_format=torch.channels_last)(backbone.probe(1))
    except RuntimeError:
        backbone.to(memory_format=torch.contiguous_format)
    return backbone
