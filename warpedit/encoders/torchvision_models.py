"""torchvision's image classifiers."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, nn
from torchvision import models
from torchvision.models.vision_transformer import interpolate_embeddings

from warpedit.encoders.architectures import NamedBackbone, Spec, default_labels
from warpedit.encoders.backbone import last_linear, source_arguments
from warpedit.encoders.checkpoints import Checkpoint, Mismatch, fill, read_checkpoint
from warpedit.encoders.guards import NO_REBUILD, check_floats, check_numbers, check_same
from warpedit.encoders.pixels import Preprocessing, crop_share
from warpedit.encoders.sources import Options, Source
from warpedit.errors import WarpeditError, suggest
from warpedit.limits import MAX_IMAGE_SIZE
from warpedit.locations import HUB_ID

_ARCHITECTURES = models.list_models(models)
_ARGUMENTS = {"aux_logits", "image_size", "init_weights", "replace_stride_with_dilation", "transform_input"}
# As their pretrained weights need, less the side heads that serve only in training.
_INCEPTION = {"aux_logits": False, "init_weights": False, "transform_input": True}
_SIDE_HEADS = {"AuxLogits", "aux1", "aux2"}


class TorchvisionBackbone(NamedBackbone):
    library = "torchvision"

    def __init__(self, model: nn.Module, spec: Spec) -> None:
        super().__init__(model, _classifiers(model), spec)

    def write_stock(self, folder: Path, weight: Tensor, bias: Tensor, names: list[str], notes: dict[str, Any]) -> None:
        more = {"library": self.library, "preprocessing": self.preprocessing(), "warpedit": notes}
        self._write(folder, weight, bias, names, more)

    def usage(self, source: str, revision: str | None = None) -> str:
        settings = self.spec.preprocessing
        side = self.image_size
        hub = HUB_ID.fullmatch(source)
        folder = source_arguments(source, revision if hub else None)
        resize = math.floor(side / settings.crop_pct)
        size = (resize, resize) if settings.crop_mode == "squash" else resize
        load = ['model.load_state_dict(load_file(folder / "model.safetensors"))']
        if isinstance(self.model, models.MNASNet):
            load = [
                "state = model.state_dict()  # MNASNet reads a version from this object",
                'state.update(load_file(folder / "model.safetensors"))',
                "model.load_state_dict(state)",
            ]
        lines = [
            "import json",
            "from pathlib import Path\n",
            *(["from huggingface_hub import snapshot_download"] if hub else []),
            "from PIL import Image, ImageOps",
            "from safetensors.torch import load_file",
            "from torchvision import models, transforms\n",
            f"folder = Path(snapshot_download({folder}))" if hub else f"folder = Path({folder})",
            'config = json.loads((folder / "config.json").read_bytes())',
            'arguments = config["model_args"] | {"num_classes": config["num_classes"]}',
            'model = models.get_model(config["architecture"], **arguments)',
            *load,
            "prepare = transforms.Compose([",
            f"    transforms.Resize({size}, transforms.InterpolationMode({settings.interpolation!r})),",
            f"    transforms.CenterCrop({side}),",
            "    transforms.ToTensor(),",
            f"    transforms.Normalize({settings.mean}, {settings.std}),",
            "])",
            'photo = ImageOps.exif_transpose(Image.open("photo.jpg")).convert("RGB")',
            "probabilities = model.eval()(prepare(photo)[None]).softmax(1)[0]",
            'print(config["label_names"][probabilities.argmax()])',
        ]
        return "\n".join(lines)


def unpack(description: dict[str, Any], weights: bytes) -> TorchvisionBackbone:
    spec = Spec.model_validate(description)
    state = safetensors.torch.load(weights)
    check_floats(_pretrained(spec.architecture).meta["num_params"], state)
    model = _build(spec)
    own = model.state_dict()  # MNASNet reads a version from this object
    own.clear()
    own.update(state)
    model.load_state_dict(own)
    return TorchvisionBackbone(model, spec)


def from_source(source: Source, options: Options) -> TorchvisionBackbone:
    """An export, or `resnet18`, or with the name of its pretrained weights `resnet50.IMAGENET1K_V1`."""
    if source.place != "library":
        stored = {key: source.config[key] for key in Spec.model_fields.keys() - {"labels"}}
        spec = Spec(**stored, labels=source.config["label_names"])
        return _filled(spec, options.weights or read_checkpoint(source.needed("model.safetensors")), options)
    architecture, _, tag = source.name.partition(".")
    weights = _pretrained(architecture, tag or (None if options.weights else "DEFAULT"))
    spec = _spec(architecture, weights)
    if options.weights:
        return _filled(spec, options.weights, options)
    # Through the builder, which renames the keys of older files.
    state = models.get_model(architecture, weights=weights, progress=False).state_dict()
    return _filled(spec, Checkpoint.of(state, source.name), options)


def from_module(model: Any, options: Options) -> TorchvisionBackbone:
    architecture = _identify(model)
    spec = _spec(architecture, _pretrained(architecture))
    spec.model_args |= {key: getattr(model, key) for key in ("image_size", "transform_input") if hasattr(model, key)}
    spec.preprocessing = spec.preprocessing.changed(spec.model_args.get("image_size"), None)
    if options.weights:
        return _filled(spec, options.weights, options)
    state = Checkpoint.of(model.state_dict(), "The model")
    try:
        backbone = _filled(spec, state, options)
    except Mismatch as error:
        raise WarpeditError(f"{NO_REBUILD}. {error}") from error
    resampled = backbone.spec.model_args.get("image_size") != spec.model_args.get("image_size")
    same = _filled(spec, state, replace(options, image_size=None)) if resampled else backbone
    # A model without a head answers with its features.
    check_same(model, same.model if same.labels else same, same.probe())
    return backbone


def _filled(spec: Spec, checkpoint: Checkpoint, options: Options) -> TorchvisionBackbone:
    options.refuse("A torchvision model", "processor")
    spec = spec.model_copy(update={"model_args": spec.model_args | options.model_args})
    tensors = {key: tensor for key, tensor in checkpoint.tensors.items() if not _SIDE_HEADS & {*key.split(".")}}
    tables = [tensor for key, tensor in tensors.items() if key.endswith("encoder.pos_embedding")]
    if vit := spec.architecture.startswith("vit_") and tables:
        patch = int(spec.architecture.rpartition("_")[2])
        spec.model_args["image_size"] = math.isqrt(tables[0].shape[1] - 1) * patch
    size = options.image_size or spec.model_args.get("image_size")
    spec.preprocessing = spec.preprocessing.changed(size, options.preprocessing)
    model = _build(spec)
    name = f"torchvision's {spec.architecture}"
    count = fill(model, _classifiers(model), replace(checkpoint, tensors=tensors), name)
    if count != spec.num_classes or not spec.labels:
        spec.labels = default_labels(count) if count else None
    spec.num_classes = count or spec.num_classes
    if vit and size and size != spec.model_args["image_size"]:
        state = interpolate_embeddings(size, patch, model.state_dict())
        spec.model_args["image_size"] = size
        model = _build(spec)
        model.load_state_dict(state)
    return TorchvisionBackbone(model, spec)


def _pretrained(architecture: str, tag: str | None = None) -> Any:
    """The record of some pretrained weights. The oldest has the preprocessing that most scripts copy."""
    if architecture not in _ARCHITECTURES:
        raise WarpeditError(f"torchvision has no classifier {architecture!r}.{suggest(architecture, _ARCHITECTURES)}")
    known = models.get_model_weights(architecture).__members__
    if tag and tag not in known:
        raise WarpeditError(f"torchvision's {architecture} has no weights {tag!r}, only {', '.join(known)}.")
    return known[tag or next(iter(known))]


def _spec(architecture: str, weights: Any) -> Spec:
    preset = weights.transforms()
    side = preset.crop_size[0]
    preprocessing = Preprocessing(
        input_size=(3, side, side),
        interpolation=preset.interpolation.value,
        mean=preset.mean,
        std=preset.std,
        crop_pct=crop_share(side, preset.resize_size[0]),
        crop_mode="center",
    )
    arguments = _INCEPTION if architecture in ("googlenet", "inception_v3") else {}
    return Spec(
        architecture=architecture, model_args=arguments, num_classes=2, preprocessing=preprocessing, labels=None
    )


def _build(spec: Spec) -> Any:
    if unknown := spec.model_args.keys() - _ARGUMENTS:
        raise WarpeditError(f"A torchvision model's model_args may be {sorted(_ARGUMENTS)}, not {sorted(unknown)}.")
    check_numbers(spec.model_args, MAX_IMAGE_SIZE)
    return models.get_model(spec.architecture, num_classes=spec.num_classes, **spec.model_args)


def _classifiers(model: nn.Module) -> list[str]:
    heads = [part for name, part in model.named_children() if name in ("fc", "classifier", "head", "heads")]
    return [name for part in heads if (name := last_linear(model, part))]


def _identify(model: nn.Module) -> str:
    """A module does not know its builder. Of those for its class, take the nearest in size with ImageNet's head."""
    files = {kind.__module__ for kind in type(model).__mro__}
    family = [name for name in _ARCHITECTURES if models.get_model_builder(name).__module__ in files]
    if not family:
        raise WarpeditError(f"{type(model).__name__} is not one of torchvision's image classifiers.")
    size = sum(weight.numel() for weight in model.parameters())
    heads = [model.get_submodule(name).get_parameter("weight").shape for name in _classifiers(model)]
    size += sum((1000 - shape[0]) * (shape[1] + 1) for shape in heads)
    gaps = {name: _pretrained(name).meta["num_params"] - size for name in family}
    if not heads:  # the gap is then a whole head, of 1000 × (width + 1)
        gaps = {name: gap for name, gap in gaps.items() if gap > 0 and gap % 1000 == 0} or gaps
    return min(gaps, key=lambda name: abs(gaps[name]))
