"""timm models."""

import inspect
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
from timm.data import resolve_data_config
from torch import Tensor, nn

from warpedit.encoders import small_resnets
from warpedit.encoders.architectures import NamedBackbone, Spec, default_labels
from warpedit.encoders.backbone import last_linear
from warpedit.encoders.checkpoints import Checkpoint, Mismatch, by_index, fill, read_checkpoint
from warpedit.encoders.guards import NO_REBUILD, check_numbers, check_same, check_size, private_copy
from warpedit.encoders.pixels import Preprocessing
from warpedit.encoders.sources import Options, Source
from warpedit.errors import WarpeditError

# These arguments of `create_model` name files, downloads or devices, not architecture.
_FORBIDDEN_ARGUMENTS = {*inspect.signature(timm.create_model).parameters, "device", "dtype", "num_classes"}


class TimmBackbone(NamedBackbone):
    library = "timm"

    def __init__(self, model: Any, spec: Spec) -> None:
        super().__init__(model, _classifiers(model), spec)

    def write_stock(self, folder: Path, weight: Tensor, bias: Tensor, names: list[str], notes: dict[str, Any]) -> None:
        if self.spec.architecture in small_resnets.NAMES:
            raise WarpeditError(f'Stock timm has no {self.spec.architecture}. Export with `format="onnx"`.')
        # With these, timm can load the export under another head or number of channels.
        layout = {key: self.model.pretrained_cfg.get(key) for key in ("classifier", "first_conv", "fixed_input_size")}
        # Not `save_for_hf`: it repeats num_classes under model_args, which transformers cannot load.
        settings = self.preprocessing() | layout | {"num_classes": len(names)}
        self._write(folder, weight, bias, names, {"pretrained_cfg": settings, "warpedit": notes})


def build(spec: Spec, **extra: Any) -> Any:
    return _create(spec.architecture, spec.model_args, num_classes=spec.num_classes, **extra)


def unpack(description: dict[str, Any], weights: bytes) -> TimmBackbone:
    spec = Spec.model_validate(description)
    state = safetensors.torch.load(weights)
    check_numbers(spec.model_args, 100_000)
    check_size(lambda: build(spec), state)
    model = build(spec)
    model.load_state_dict(state)
    return TimmBackbone(model, spec)


def from_source(source: Source, options: Options) -> TimmBackbone:
    prefix = {"folder": "local-dir:", "hub": "hf-hub:", "library": ""}[source.place]
    name = prefix + source.name + (f"@{source.revision}" if source.revision else "")
    saved = {key: value for key, value in (source.config.get("model_args") or {}).items() if key != "num_classes"}
    arguments = saved | options.model_args
    checkpoint = options.weights
    if not checkpoint and source.config.get("model_type") == "timm_wrapper":  # transformers prefixes the keys
        checkpoint = read_checkpoint(source.file("model.safetensors") or source.needed("pytorch_model.bin"))
    if checkpoint:
        return _from_checkpoint(name, arguments, checkpoint, options)
    return _taken_over(_create(name, options.model_args, pretrained=True), arguments, options)


def from_module(model: Any, options: Options) -> TimmBackbone:
    """timm does not record every constructor argument, so unusual ones need `model_args`."""
    model = private_copy(model)
    headless = False
    if options.weights:
        if not _classifiers(model):
            model.reset_classifier(2)
        headless = not fill(model, _classifiers(model), options.weights, model.pretrained_cfg["architecture"])
    return _taken_over(model, options.model_args, options, headless)


def _create(name: str, model_args: dict[str, Any], **extra: Any) -> Any:
    if forbidden := _FORBIDDEN_ARGUMENTS & model_args.keys():
        raise WarpeditError(f"model_args may describe the architecture only, not {sorted(forbidden)}.")
    return timm.create_model(name, **model_args, **extra)


def _from_checkpoint(name: str, arguments: dict[str, Any], checkpoint: Checkpoint, options: Options) -> TimmBackbone:
    model = _create(name, arguments, num_classes=2)
    config = model.pretrained_cfg
    size = options.image_size
    try:
        count = fill(model, _classifiers(model), checkpoint, f"timm's {config['architecture']}")
    except Mismatch:
        if not size or "img_size" in arguments or not config.get("fixed_input_size"):
            raise
        return _from_checkpoint(name, arguments | {"img_size": size}, checkpoint, options)  # trained at that size
    if "img_size" in arguments and size == arguments["img_size"]:
        model.pretrained_cfg = config | {"input_size": (3, size, size)}
    return _taken_over(model, arguments, options, headless=not count)


def _taken_over(model: Any, model_args: dict[str, Any], options: Options, headless: bool = False) -> TimmBackbone:
    options.pass_over("A timm model", "processor")
    config = model.pretrained_cfg
    model_args = dict(model_args)
    preprocessing = resolve_data_config(pretrained_cfg=config)
    built_for = getattr(getattr(model, "patch_embed", None), "img_size", None)
    if built_for and tuple(built_for) != tuple(preprocessing["input_size"][1:]):
        model_args["img_size"] = list(built_for)
        preprocessing["input_size"] = (3, *built_for)
    if not _classifiers(model):
        headless = True
        model.reset_classifier(2)
    count = len(model.get_submodule(_classifiers(model)[0]).weight)
    spec = Spec(
        architecture=config["architecture"],
        model_args=model_args,
        num_classes=count,
        preprocessing=Preprocessing(**preprocessing),
        labels=None if headless else _labels(config, count),
    )
    if any(not isinstance(part, (nn.Linear, nn.Conv2d)) or part.bias is None for part in _heads(model)):
        model = _with_stock_head(model, spec)
    native = spec.preprocessing.input_size
    size = options.image_size
    spec.preprocessing = spec.preprocessing.changed(size, options.preprocessing)
    if spec.preprocessing.input_size != native and (built_for or config.get("fixed_input_size")):
        # Loading as "pretrained" runs the architecture's own resampling of position tables.
        spec.model_args["img_size"] = size
        overlay = {"state_dict": model.state_dict(), "num_classes": count, "custom_load": False}
        model = build(spec, pretrained=True, pretrained_cfg_overlay=overlay)
    return TimmBackbone(model, spec)


def _with_stock_head(model: Any, spec: Spec) -> Any:
    """The same function as the stock architecture has it, for a head with dropout or without a bias."""
    stock = build(spec)
    try:
        fill(stock, _classifiers(stock), Checkpoint.of(model.state_dict(), "The model"), spec.architecture)
    except Mismatch as error:
        raise WarpeditError(f"{NO_REBUILD}. {error}") from error
    check_same(model, stock, TimmBackbone(stock, spec).probe())
    return stock


def _heads(model: Any) -> list[Any]:
    parts = model.get_classifier()
    return [part for part in (parts if isinstance(parts, tuple) else [parts]) if part]


def _classifiers(model: Any) -> list[str]:
    return [name for part in _heads(model) if (name := last_linear(model, part))]


def _labels(config: dict[str, Any], count: int) -> list[str]:
    names = config.get("label_names")
    if not names or len(names) != count:
        return default_labels(count)
    return by_index(names) or [str(name) for name in (names.values() if isinstance(names, dict) else names)]
