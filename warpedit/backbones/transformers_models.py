"""transformers image models."""

import copy
import json
import logging
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification

from warpedit.backbones.backbone import Backbone, last_linear
from warpedit.backbones.guards import check_numbers, check_size
from warpedit.errors import WarpeditError, listing
from warpedit.limits import MAX_IMAGE_SIZE

logger = logging.getLogger(__name__)

# While it loads a model, transformers patches torch and then restores what it found, so loads take turns.
_LOADING = threading.RLock()

# Settings that make transformers import code, fetch a repository or read another file.
_ACTIVE = ("auto_map", "implementation", "kernel", "quantization", "transformers_weights", "custom_pipelines")
_ACTIVE_WHEN_SET = ("backbone", "use_pretrained_backbone", "use_timm_backbone", "configuration_files")


class TransformersBackbone(Backbone):
    library = "transformers"

    def __init__(self, model: Any, processor: Any, headless: bool) -> None:
        names = model.config.id2label
        labels = None if headless else [str(names[index]) for index in range(len(names))]
        super().__init__(model, _classifiers(model), labels)
        self.processor = processor
        self._image_size = max(self.probe(1).shape[-2:])

    @property
    def image_size(self) -> int:
        return self._image_size

    def prepare(self, image: Image.Image) -> Tensor:
        return self.processor(images=image, return_tensors="pt")["pixel_values"][0]

    def preprocessing(self) -> dict[str, Any]:
        return _inert(json.loads(self.processor.to_json_string()))

    def pack(self) -> tuple[dict[str, Any], bytes]:
        # Saved by the library, whose file keys outlive its module names.
        with tempfile.TemporaryDirectory(prefix="warpedit-") as folder:
            _save(self.model, self.plain_state(), Path(folder))
            config = json.loads((Path(folder) / "config.json").read_bytes())
            weights = (Path(folder) / "model.safetensors").read_bytes()
        return {"config": _inert(config), "processor": self.preprocessing(), "headless": not self.labels}, weights

    def write_stock(self, folder: Path, weight: Tensor, bias: Tensor, names: list[str], notes: dict[str, Any]) -> None:
        model = copy.copy(self.model)
        model.config = copy.deepcopy(model.config)
        model.config.id2label = dict(enumerate(names))
        model.config.label2id = {name: index for index, name in enumerate(names)}
        model.config.problem_type = None
        model.config.warpedit = notes
        _save(model, self.plain_state() | self.head_parameters(weight, bias), folder)
        self.processor.save_pretrained(folder)


def unpack(description: dict[str, Any], weights: bytes) -> TransformersBackbone:
    settings, processing = _inert(description["config"]), _inert(description["processor"])
    check_numbers(settings)
    check_numbers(processing, 2 * MAX_IMAGE_SIZE)
    if not 0.25 <= (processing.get("crop_pct") or 1) <= 2:
        raise WarpeditError(f"The image processor's crop_pct is {processing['crop_pct']}, outside 0.25 to 2.")
    with tempfile.TemporaryDirectory(prefix="warpedit-") as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(settings), encoding="utf-8")
        (folder / "preprocessor_config.json").write_text(json.dumps(processing), encoding="utf-8")
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    state = safetensors.torch.load(weights)
    architecture = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]
    if isinstance(architecture, tuple):
        architecture = next(one for one in architecture if one.__name__ in config.architectures)
    check_size(lambda: architecture(copy.deepcopy(config)), state)
    model, missing = _load(architecture, None, config=config, state_dict=state)
    if missing:
        raise WarpeditError(f"The stored weights lack {missing[0]}.")
    return TransformersBackbone(model, processor, description["headless"])


def from_source(source: str, image_size: int | None, processor: Any = None) -> TransformersBackbone:
    """`source` is a Hub id or a folder."""
    model, missing = _load(AutoModelForImageClassification, source, trust_remote_code=False)
    classifiers = tuple(f"{name}." for name in _classifiers(model))
    if untrained := [key for key in missing if not key.startswith(classifiers)]:
        raise WarpeditError(f"The checkpoint lacks weights that its features need:{listing(untrained[:8])}")
    processor = copy.deepcopy(processor) or _processor(source, model.config)
    if image_size:
        model = _resized(model, processor, image_size)
    return TransformersBackbone(model, processor, headless=bool(missing))


def from_module(model: Any, processor: Any, image_size: int | None) -> TransformersBackbone:
    processor = processor or _processor(model.config.name_or_path, model.config)
    with tempfile.TemporaryDirectory(prefix="warpedit-", ignore_cleanup_errors=True) as folder:
        _save(model, {key: value.contiguous() for key, value in model.state_dict().items()}, Path(folder))
        return from_source(folder, image_size, processor)


def _processor(source: str, config: Any) -> Any:
    if source and (not Path(source).is_dir() or any(Path(source).glob("*processor_config.json"))):
        return AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    side = getattr(config, "image_size", 224)
    logger.warning("The model has no image processor. Using %s px and ImageNet's normalisation.", side)
    return transformers.ViTImageProcessor(
        size={"height": side, "width": side}, image_mean=[0.485, 0.456, 0.406], image_std=[0.229, 0.224, 0.225]
    )


def _resized(model: Any, processor: Any, side: int) -> Any:
    """Set the processor to `side` pixels, and resample the position table of a model that insists."""
    settings = json.loads(processor.to_json_string())
    cropped = settings.get("do_center_crop") and settings.get("crop_size")
    ratio = side / max((cropped or settings["size"]).values())
    sizes = {"size": settings["size"]} | ({"crop_size": cropped} if cropped else {})
    for key, size in sizes.items():
        setattr(processor, key, type(getattr(processor, key))(**{k: round(v * ratio) for k, v in size.items()}))
    try:
        with torch.no_grad():
            model(torch.zeros(1, 3, side, side))
        return model
    except (ValueError, RuntimeError):
        embeddings = model.base_model.embeddings
    table = embeddings.position_embeddings
    extra = table.shape[1] - (model.config.image_size // model.config.patch_size) ** 2
    tokens = table.new_zeros(1, (side // model.config.patch_size) ** 2 + extra, table.shape[2])
    embeddings.position_embeddings = nn.Parameter(embeddings.interpolate_pos_encoding(tokens, side, side))
    model.config.image_size = side
    resized = type(model)(model.config)
    resized.load_state_dict(model.state_dict())
    return resized


def _classifiers(model: Any) -> list[str]:
    parts = [part for name, part in model.named_children() if "classifier" in name or name.endswith("head")]
    return [name for part in parts if (name := last_linear(model, part))]


def _inert(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` less everything that is not a plain description, and less the path that it came from."""
    if str(settings.get("model_type")).startswith("timm") or any(map(settings.get, _ACTIVE_WHEN_SET)):
        raise WarpeditError("This model's config refers to another model or file, which is not supported.")
    return {
        key: _inert(value) if isinstance(value, dict) and key not in ("id2label", "label2id") else value
        for key, value in settings.items()
        if not (key.startswith("_") or key in ("name_or_path", "num_labels"))
        and not (isinstance(value, (str, dict)) and any(word in key for word in _ACTIVE))
    }


def _load(loader: Any, source: str | None, **options: Any) -> tuple[Any, list[str]]:
    with _quietly():
        model, info = loader.from_pretrained(source, dtype=torch.float32, output_loading_info=True, **options)
    return model, sorted(info["missing_keys"])


def _save(model: Any, state: dict[str, Tensor], folder: Path) -> None:
    with _quietly():
        model.save_pretrained(folder, state_dict=state)


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide transformers' progress bars and its advice to train a new head, which does not apply here."""
    control = transformers.utils.logging
    with _LOADING:
        verbosity, bars = control.get_verbosity(), control.is_progress_bar_enabled()
        control.set_verbosity_error()
        control.disable_progress_bar()
        try:
            yield
        finally:
            control.set_verbosity(verbosity)
            if bars:
                control.enable_progress_bar()
