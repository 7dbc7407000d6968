"""transformers' classifiers, of images or of text. Its bare text encoders go to sentence-transformers."""

import copy
from dataclasses import replace
from typing import Any

from warpedit.encoders import image_classifiers, text_classifiers, towers
from warpedit.encoders.backbone import Backbone
from warpedit.encoders.checkpoints import Checkpoint
from warpedit.encoders.live import check_same
from warpedit.encoders.options import Options
from warpedit.encoders.sources import Source, origin
from warpedit.encoders.text import TextBackbone, reads_text
from warpedit.encoders.transformers_files import read_config


def unpack(description: dict[str, Any], weights: bytes) -> Backbone:
    part = text_classifiers if "tokens" in description else towers if "pooled" in description else image_classifiers
    return part.unpack(description, weights)


def from_source(source: Source, options: Options) -> Backbone:
    return _load(read_config(source), source, options)


def from_module(model: Any, options: Options) -> Backbone:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    weights = options.weights or Checkpoint.of(model.state_dict(), "The model")
    backbone = _load(config, origin(config.name_or_path), replace(options, weights=weights))
    resampled = getattr(config, "image_size", None) != getattr(backbone.model.config, "image_size", None)
    altered = _layout(model) != _layout(backbone.model)
    if altered and backbone.labels and not options.weights and not resampled:
        if isinstance(backbone, TextBackbone):
            check_same(model, backbone.model, **backbone.onnx_inputs(backbone.probe(1)))
        else:
            check_same(model, backbone.model, backbone.probe())
    return backbone


def _layout(model: Any) -> list[str]:
    return [type(module).__name__ for module in model.modules()]


def _load(config: Any, source: Source, options: Options) -> Backbone:
    if reads_text(config.to_dict()):
        return text_classifiers.load(config, source, options)
    options.pass_over("A transformers model", "model_args")
    return (towers if config.model_type in towers.TYPES else image_classifiers).load(config, source, options)
