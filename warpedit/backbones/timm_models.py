"""timm models."""

import inspect
import json
from pathlib import Path
from typing import Annotated, Any, Literal

import safetensors.torch
import timm
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field
from timm.data import ImageNetInfo, create_transform, infer_imagenet_subset, resolve_data_config
from torch import Tensor

from warpedit.backbones import small_resnets
from warpedit.backbones.backbone import Backbone, last_linear
from warpedit.backbones.guards import check_numbers, check_size
from warpedit.backbones.pixels import Pixels
from warpedit.errors import WarpeditError
from warpedit.limits import MAX_CLASSES, MAX_IMAGE_SIZE

# These arguments of `create_model` name files, downloads or devices, not architecture.
_FORBIDDEN_ARGUMENTS = {*inspect.signature(timm.create_model).parameters, "device", "dtype", "num_classes"}
_Side = Annotated[int, Field(ge=1, le=MAX_IMAGE_SIZE)]


class _Preprocessing(BaseModel):
    model_config = ConfigDict(extra="forbid")

    input_size: tuple[Literal[3], _Side, _Side]
    interpolation: str
    mean: list[float]
    std: list[float]
    crop_pct: float = Field(ge=0.25, le=2)
    crop_mode: str


class _Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    architecture: str = Field(pattern=r"^\w+$")
    model_args: dict[str, Any]
    num_classes: int = Field(ge=1, le=MAX_CLASSES)
    preprocessing: _Preprocessing
    labels: list[str] | None

    def build(self, **extra: Any) -> Any:
        if forbidden := _FORBIDDEN_ARGUMENTS & self.model_args.keys():
            raise WarpeditError(f"model_args may describe the architecture only, not {sorted(forbidden)}.")
        return timm.create_model(self.architecture, num_classes=self.num_classes, **self.model_args, **extra)


class TimmBackbone(Backbone):
    library = "timm"

    def __init__(self, model: Any, spec: _Spec) -> None:
        super().__init__(model.float(), _classifiers(model), spec.labels)
        self.spec = spec
        *steps, _to_tensor, _normalize = create_transform(**spec.preprocessing.model_dump()).transforms
        self.transform = Pixels(steps, spec.preprocessing.mean, spec.preprocessing.std)

    @property
    def image_size(self) -> int:
        return max(self.spec.preprocessing.input_size[1:])

    def prepare(self, image: Image.Image) -> Tensor:
        return self.transform(image)

    def preprocessing(self) -> dict[str, Any]:
        return self.spec.preprocessing.model_dump(mode="json")

    def pack(self) -> tuple[dict[str, Any], bytes]:
        return self.spec.model_dump(mode="json"), safetensors.torch.save(self.plain_state())

    def write_stock(self, folder: Path, weight: Tensor, bias: Tensor, names: list[str], notes: dict[str, Any]) -> None:
        if self.spec.architecture in small_resnets.NAMES:
            raise WarpeditError(f"Stock timm has no {self.spec.architecture}. Export with --format onnx.")
        # With these, timm can load the export under another head or number of channels.
        layout = {key: self.model.pretrained_cfg.get(key) for key in ("classifier", "first_conv", "fixed_input_size")}
        # Not `save_for_hf`: it repeats num_classes under model_args, which transformers cannot load.
        config = {
            "architecture": self.spec.architecture,
            "num_classes": len(names),
            "label_names": names,
            "model_args": self.spec.model_args,
            "pretrained_cfg": self.preprocessing() | layout | {"num_classes": len(names)},
            "warpedit": notes,
        }
        (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
        state = self.plain_state() | self.head_parameters(weight, bias)
        safetensors.torch.save_file(state, folder / "model.safetensors", metadata={"format": "pt"})


def unpack(description: dict[str, Any], weights: bytes) -> TimmBackbone:
    spec, state = _Spec.model_validate(description), safetensors.torch.load(weights)
    check_numbers(spec.model_args, 100_000)
    check_size(spec.build, state)
    model = spec.build()
    model.load_state_dict(state)
    return TimmBackbone(model, spec)


def from_source(source: str, config: dict[str, Any], image_size: int | None) -> TimmBackbone:
    """`source` is what `timm.create_model` takes, and `config` is its config.json, if it has one."""
    arguments = {k: v for k, v in (config.get("model_args") or {}).items() if k != "num_classes"}
    return from_module(timm.create_model(source, pretrained=True), arguments, image_size)


def from_module(model: Any, model_args: dict[str, Any], image_size: int | None) -> TimmBackbone:
    """Takes `model` over. timm does not record constructor arguments, so unusual ones need `model_args`."""
    config, model_args = model.pretrained_cfg, dict(model_args)
    preprocessing = resolve_data_config(pretrained_cfg=config)
    built_for = getattr(getattr(model, "patch_embed", None), "img_size", None)
    if built_for and tuple(built_for) != tuple(preprocessing["input_size"][1:]):
        model_args["img_size"], preprocessing["input_size"] = list(built_for), (3, *built_for)
    headless = not _classifiers(model)
    if headless:
        model.reset_classifier(2)
    count = len(model.get_submodule(_classifiers(model)[0]).weight)
    spec = _Spec(
        architecture=config["architecture"],
        model_args=model_args,
        num_classes=count,
        preprocessing=_Preprocessing(**preprocessing),
        labels=None if headless else _labels(config, count),
    )
    if image_size and (image_size, image_size) != spec.preprocessing.input_size[1:]:
        spec.preprocessing.input_size = (3, image_size, image_size)
        if built_for or config.get("fixed_input_size"):
            # Loading as "pretrained" runs the architecture's own resampling of position tables.
            spec.model_args["img_size"] = image_size
            overlay = {"state_dict": model.state_dict(), "num_classes": count, "custom_load": False}
            model = spec.build(pretrained=True, pretrained_cfg_overlay=overlay)
    return TimmBackbone(model, spec)


def _classifiers(model: Any) -> list[str]:
    parts = model.get_classifier()
    names = [last_linear(model, part) for part in (parts if isinstance(parts, tuple) else [parts]) if part]
    return [name for name in names if name]


def _labels(config: dict[str, Any], count: int) -> list[str]:
    names = config.get("label_names")
    if names and len(names) == count:
        return [str(name) for name in (names.values() if isinstance(names, dict) else names)]
    if subset := infer_imagenet_subset({"num_classes": count}):
        return ImageNetInfo(subset).label_descriptions()
    return [f"LABEL_{index}" for index in range(count)]
