"""From a name, a folder or a live module to a backbone that is known to work."""

import copy
import logging
import os
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, Protocol, cast

import torch
from torch import nn

from warpedit.encoders.backbone import Backbone
from warpedit.encoders.checkpoints import Checkpoint, Mismatch, by_index, numbered, read_checkpoint
from warpedit.encoders.guards import NO_REBUILD, close, private_copy
from warpedit.encoders.pixels import Overrides
from warpedit.encoders.sources import LIBRARIES, Options, Source, hub_id, licence, locate
from warpedit.encoders.text import TEXT_HEADS, VISION_KEYS, reads_text
from warpedit.errors import WarpeditError, suggest
from warpedit.limits import MAX_IMAGE_SIZE
from warpedit.runtime import uncompiled

__all__ = ["hub_id", "licence", "load_backbone", "read_stock", "unpack"]

logger = logging.getLogger(__name__)

_NOT_ONE_CLASS = {"multi_label_classification": "multi-label", "regression": "for regression"}


class Library(Protocol):
    """What a file `<library>_models.py` defines, beside a `Backbone` whose `library` is its name."""

    def from_source(self, source: Source, options: Options) -> Backbone:
        """Load a name, a folder or a Hub repo."""

    def from_module(self, model: Any, options: Options) -> Backbone:
        """Copy a live model, and leave it as it is."""

    def unpack(self, description: dict[str, Any], weights: bytes) -> Backbone:
        """The inverse of `Backbone.pack`. The description may come from a stranger."""


def load_backbone(
    model: Any,
    *,
    weights: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    labels: Sequence[str] | None = None,
    image_size: int | None = None,
    processor: Any = None,
    model_args: dict[str, Any] | None = None,
    preprocessing: Mapping[str, Any] | None = None,
) -> Backbone:
    """A private float32 copy of `model`, checked to survive saving, loading and a change of head.

    Args:
        model: A Hub id, a folder, an architecture's name or a live module.
        weights: A checkpoint file or a state dict for that architecture.
        labels: The names of the model's classes, in the order of its outputs.
        image_size: The side of the input in pixels, if not the model's own.
        processor: The image processor or tokenizer of a transformers model that was not loaded from files.
        model_args: Unusual constructor arguments of a timm or torchvision model.
        preprocessing: Any of `mean`, `std`, `crop` and `interpolation`, in place of the model's own.
    """
    if image_size is not None and not 8 <= image_size <= MAX_IMAGE_SIZE:
        raise WarpeditError(f"The image size is {image_size}. It must be from 8 to {MAX_IMAGE_SIZE} pixels.")
    overrides = Overrides.parse(preprocessing)
    live = isinstance(model, nn.Module)
    checkpoint = None if weights is None else read_checkpoint(weights)
    options = Options(checkpoint, image_size, processor, dict(model_args or {}), overrides)
    try:
        if live:
            module = _unwrapped(model)
            problem = getattr(getattr(module, "config", None), "problem_type", None)
            backbone = _from_module(module, options)
        else:
            source = locate(model)
            backbone = _from_source(source, options)
            problem = source.config.get("problem_type")
            if (source.place == "hub" or not checkpoint) and (repo := hub_id(model)):
                _fetch_card(Source(repo, "hub", source.revision))
        _name_classes(backbone, labels, checkpoint)
        backbone = _checked(backbone)
    except WarpeditError:
        raise
    except Exception as error:  # several libraries, hundreds of architectures and a network
        name = type(model).__name__ if live else model
        raise WarpeditError(f"Cannot use the model {name}: {str(error).strip()[:600]}") from error
    backbone.unfit_head = _NOT_ONE_CLASS.get(problem or "")
    if backbone.kind == "image" and (checkpoint or (live and backbone.library == "torchvision")):
        logger.info(
            "The weights do not say how photos were prepared. Assuming %s. If training differed, set `image_size`, "
            "and the preprocessing's `crop`, `interpolation`, `mean` and `std`.",
            backbone.preprocessing_in_words(),
        )
    return backbone


def unpack(library: str, description: dict[str, Any], weights: bytes) -> Backbone:
    """The inverse of `Backbone.pack`."""
    try:
        return _fastest_layout(_library(library).unpack(description, weights))
    except WarpeditError:
        raise
    except Exception as error:
        raise WarpeditError(f"The stored model cannot be built: {str(error).strip()[:600]}") from error


def read_stock(source: str | os.PathLike[str], image_size: int | None = None) -> Backbone:
    """Load a folder, a Hub repo or an architecture's name, as its own library would."""
    return _from_source(locate(source), Options(image_size=image_size))


def _library(name: str) -> Library:
    """It is imported only when it is first needed."""
    if name not in LIBRARIES:
        raise WarpeditError(f"This warpedit has no model library {name!r}, only {', '.join(LIBRARIES)}. Upgrade it.")
    return cast(Library, import_module(f"warpedit.encoders.{name.replace('-', '_')}_models"))


def _library_of(model: object) -> str | None:
    """The library that defines the class of `model`, or a base of it."""
    packages = (kind.__module__.partition(".")[0].replace("_", "-") for kind in type(model).__mro__)
    return next((package for package in packages if package in LIBRARIES), None)


def _fetch_card(source: Source) -> None:
    try:
        source.card()
    except Exception:  # the client and the network each raise their own, and the model works without it
        logger.info("The card of %s cannot be fetched, so exports will not state its licence.", source.name)


def _from_source(source: Source, options: Options) -> Backbone:
    config = source.config
    if name := source.library or config.get("library"):
        return _library(name).from_source(source, options)
    if source.place == "library":
        return _from_architecture(source, options)
    if "architecture" in config:
        return _library("timm").from_source(source, options)
    if _is_encoder(config, options) or (
        not {"vocab_size", *VISION_KEYS} & config.keys() and source.file("modules.json")
    ):
        return _library("sentence-transformers").from_source(source, options)
    if not config and source.file("adapter_config.json"):
        from warpedit.encoders.transformers_models import with_adapter

        return _from_module(_unwrapped(with_adapter(source)), options)
    source.needed("config.json")
    return _library("transformers").from_source(source, options)


def _from_architecture(source: Source, options: Options) -> Backbone:
    """A bare name is timm's, unless only torchvision's model of that name fits the checkpoint."""
    import timm
    import torchvision

    in_torchvision = source.name in torchvision.models.list_models(torchvision.models)
    faults = []
    for name, known in (("timm", timm.is_model(source.name)), ("torchvision", in_torchvision and options.weights)):
        try:
            if known:
                return _library(name).from_source(source, options)
        except Mismatch as fault:
            faults.append(fault)
    if faults:
        raise min(faults, key=lambda fault: fault.count)
    near = suggest(source.name, [f"torchvision:{source.name}"] if in_torchvision else timm.list_models())
    raise WarpeditError(f"No such folder: {source.name}. Nor is it a Hub id (owner/name) or timm name.{near}")


def _from_module(model: Any, options: Options) -> Backbone:
    if hasattr(model, "timm_model"):  # transformers' wrapper
        labels = model.config.id2label
        model = copy.copy(model.timm_model)
        model.pretrained_cfg = model.pretrained_cfg | {"label_names": labels}
    name = "timm" if hasattr(model, "pretrained_cfg") else _library_of(model)
    if name is None:
        raise WarpeditError(
            f"{type(model).__name__} is neither a timm nor a torchvision, transformers or sentence-transformers "
            "model, so the editor could not save or export it. If it wraps such a model, give that. SessionTrainer "
            "and rotate_model take any torch model."
        )
    if name == "transformers" and _is_encoder(model.config.to_dict() | _architectures(model), options):
        name = "sentence-transformers"
    return _library(name).from_module(model, options)


def _unwrapped(model: Any) -> Any:
    """The model inside compiled, parallel and PEFT wrappers. Adapters are merged into a copy."""
    from accelerate.utils import extract_model_from_parallel

    model = uncompiled(extract_model_from_parallel(model, keep_torch_compile=False))
    if any(hasattr(module, "parametrizations") for module in model.modules()):
        raise WarpeditError("The model has parametrized layers. If it is rotated, call fold_model first.")
    if not any(type(module).__module__.startswith("peft.") for module in model.modules()):
        return model
    model = private_copy(model)  # in float32, where merging loses nothing
    if hasattr(model, "merge_and_unload"):
        return model.merge_and_unload()
    if hasattr(model, "prompt_encoder"):
        raise WarpeditError("This PEFT adapter is a learned prompt, which cannot be merged into the model's weights.")
    return _merged(model)


def _merged(module: Any) -> Any:
    """For adapters that were put into a model with no wrapper around it, as by `add_adapter`."""
    if hasattr(module, "modules_to_save") and hasattr(module, "original_module"):
        return module.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    if hasattr(module, "base_layer"):
        module.merge()
        return module.get_base_layer()
    for name, child in module.named_children():
        setattr(module, name, _merged(child))
    vars(module).pop("_hf_peft_config_loaded", None)  # or transformers would save the adapter alone
    return module


def _architectures(model: Any) -> dict[str, list[str]]:
    return {"architectures": [kind.__name__ for kind in type(model).__mro__]}


def _is_encoder(config: Mapping[str, Any], options: Options) -> bool:
    """Whether a transformers model reads text and has no classes."""
    if not reads_text(config):
        return False
    if options.weights:
        return not any(part in TEXT_HEADS for key in options.weights.tensors for part in key.split("."))
    return not any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or [])


def _name_classes(backbone: Backbone, labels: Sequence[str] | None, checkpoint: Checkpoint | None) -> None:
    count = len(backbone.labels or [])
    if labels is None:
        if checkpoint and checkpoint.labels and len(checkpoint.labels) == count:
            backbone.labels = checkpoint.labels
        elif checkpoint and backbone.labels == numbered(count):
            logger.warning("%s does not name its %d classes. Give their names as `labels`.", checkpoint.name, count)
        return
    names = (
        None if isinstance(labels, str) else by_index(labels if isinstance(labels, Mapping) else [*map(str, labels)])
    )
    if not names or not all(name.strip() for name in names):
        raise WarpeditError("The labels must be a list of names, in the order of the model's outputs, with none blank.")
    if not count:
        raise WarpeditError("This model has no trained classes for `labels` to name. Give `base` in its place.")
    if len(names) != count:
        hint = "" if checkpoint else " If they belong to a checkpoint of your own, give it as `weights`."
        raise WarpeditError(f"There are {len(names)} labels, but the model has {count} classes.{hint}")
    backbone.labels = names


@torch.no_grad()
def _checked(backbone: Backbone) -> Backbone:
    if not backbone.classifier_layers():
        raise WarpeditError("The model does not end in a linear layer, so it cannot take new rows.")
    inputs = backbone.probe()
    features = backbone(inputs)
    weight, bias = backbone.stock_head()
    if features.shape[1] != weight.shape[1] or not close(features @ weight.T + bias, backbone.logits(inputs)):
        raise WarpeditError("The model's logits are not finite, or not a linear function of its features.")
    try:
        rebuilt = unpack(backbone.library, *backbone.pack())
    except WarpeditError as error:
        raise WarpeditError(f"{NO_REBUILD}. {error}") from error
    if not close(rebuilt(inputs), features):
        raise WarpeditError(f"{NO_REBUILD}.")
    rebuilt.text_tower = backbone.text_tower
    return rebuilt


@torch.no_grad()
def _fastest_layout(backbone: Backbone) -> Backbone:
    """Channels-last convolutions are faster, but a model that calls `.view` on their output rejects them."""
    try:
        backbone.to(memory_format=torch.channels_last)(backbone.probe(1))
    except RuntimeError:
        backbone.to(memory_format=torch.contiguous_format)
    return backbone
