"""From a name, a folder or a live module to a backbone that is known to work."""

import copy
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from warpedit.encoders import registry
from warpedit.encoders.backbone import Backbone
from warpedit.encoders.checkpoints import Checkpoint, read_checkpoint
from warpedit.encoders.fitting import Mismatch
from warpedit.encoders.labels import by_index, numbered
from warpedit.encoders.live import NO_REBUILD, close, unwrapped
from warpedit.encoders.options import Options
from warpedit.encoders.pixels import Overrides
from warpedit.encoders.sources import Source, hub_id, licence, locate
from warpedit.encoders.text import TEXT_HEADS, VISION_KEYS, reads_text
from warpedit.errors import WarpeditError, suggest
from warpedit.limits import MAX_IMAGE_SIZE

__all__ = ["hub_id", "licence", "load_backbone", "read_stock", "unpack"]

logger = logging.getLogger(__name__)

_NOT_ONE_CLASS = {"multi_label_classification": "multi-label", "regression": "for regression"}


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
    """A private float32 copy of `model`, checked to survive saving, loading and a change of head."""
    if image_size is not None and not 8 <= image_size <= MAX_IMAGE_SIZE:
        raise WarpeditError(f"The image size is {image_size}. It must be from 8 to {MAX_IMAGE_SIZE} pixels.")
    overrides, live = Overrides.parse(preprocessing), isinstance(model, nn.Module)
    checkpoint = None if weights is None else read_checkpoint(weights)
    options = Options(checkpoint, image_size, processor, dict(model_args or {}), overrides)
    try:
        if live:
            module = unwrapped(model)
            problem = getattr(getattr(module, "config", None), "problem_type", None)
            backbone = _from_module(module, options)
        else:
            source = locate(model)
            backbone, problem = _from_source(source, options), source.config.get("problem_type")
            if (source.place == "hub" or not checkpoint) and (repo := hub_id(model)):
                Source(repo, "hub", source.revision).card()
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
            "The weights do not say how photos were prepared. Assuming %s. If training differed, set --image-size, "
            "--crop, --interpolation, --mean and --std.",
            backbone.preprocessing_in_words(),
        )
    return backbone


def unpack(library: str, description: dict[str, Any], weights: bytes) -> Backbone:
    """The inverse of `Backbone.pack`."""
    try:
        return _fastest_layout(registry.library(library).unpack(description, weights))
    except WarpeditError:
        raise
    except Exception as error:
        raise WarpeditError(f"The stored model cannot be built: {str(error).strip()[:600]}") from error


def read_stock(source: str | os.PathLike[str], image_size: int | None = None) -> Backbone:
    """Load a folder, a Hub repo or an architecture's name, as its own library would."""
    return _from_source(locate(source), Options(image_size=image_size))


def _from_source(source: Source, options: Options) -> Backbone:
    config = source.config
    if name := source.library or config.get("library"):
        return registry.library(name).from_source(source, options)
    if source.place == "library":
        return _from_architecture(source, options)
    if "architecture" in config:
        return registry.library("timm").from_source(source, options)
    if _is_encoder(config, options) or (
        not {"vocab_size", *VISION_KEYS} & config.keys() and source.file("modules.json")
    ):
        return registry.library("sentence-transformers").from_source(source, options)
    if not config and source.file("adapter_config.json"):
        from warpedit.encoders.adapters import with_adapter

        return _from_module(unwrapped(with_adapter(source)), options)
    source.needed("config.json")
    return registry.library("transformers").from_source(source, options)


def _from_architecture(source: Source, options: Options) -> Backbone:
    """A bare name is timm's, unless only torchvision's model of that name fits the checkpoint."""
    import timm
    import torchvision

    in_torchvision = source.name in torchvision.models.list_models(torchvision.models)
    faults = []
    for name, known in (("timm", timm.is_model(source.name)), ("torchvision", in_torchvision and options.weights)):
        try:
            if known:
                return registry.library(name).from_source(source, options)
        except Mismatch as fault:
            faults.append(fault)
    if faults:
        raise min(faults, key=lambda fault: fault.count)
    near = suggest(source.name, [f"torchvision:{source.name}"] if in_torchvision else timm.list_models())
    raise WarpeditError(f"No such folder: {source.name}. Nor is it a Hub id (owner/name) or timm name.{near}")


def _from_module(model: Any, options: Options) -> Backbone:
    if hasattr(model, "timm_model"):  # transformers' wrapper
        labels, model = model.config.id2label, copy.copy(model.timm_model)
        model.pretrained_cfg = model.pretrained_cfg | {"label_names": labels}
    name = "timm" if hasattr(model, "pretrained_cfg") else registry.owner(model)
    if name is None:
        raise WarpeditError(
            f"{type(model).__name__} is neither a timm nor a torchvision, transformers or sentence-transformers "
            "model, so the editor could not save or export it. If it wraps such a model, give that. SessionTrainer "
            "and rotate_model take any torch model."
        )
    if name == "transformers" and _is_encoder(model.config.to_dict() | _architectures(model), options):
        name = "sentence-transformers"
    return registry.library(name).from_module(model, options)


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
            logger.warning("%s does not name its %d classes. Give their names as --labels.", checkpoint.name, count)
        return
    names = (
        None if isinstance(labels, str) else by_index(labels if isinstance(labels, Mapping) else [*map(str, labels)])
    )
    if not names or not all(name.strip() for name in names):
        raise WarpeditError("The labels must be a list of names, in the order of the model's outputs, with none blank.")
    if not count:
        raise WarpeditError("This model has no trained classes for --labels to name. Give --base DATA in its place.")
    if len(names) != count:
        hint = "" if checkpoint else " If they belong to a checkpoint of your own, give it as --weights."
        raise WarpeditError(f"There are {len(names)} labels, but the model has {count} classes.{hint}")
    backbone.labels = names


@torch.no_grad()
def _checked(backbone: Backbone) -> Backbone:
    if not backbone.classifier_layers():
        raise WarpeditError("The model does not end in a linear layer, so it cannot take new rows.")
    inputs = backbone.probe()
    features, (weight, bias) = backbone(inputs), backbone.stock_head()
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
