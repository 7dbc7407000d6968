"""transformers' image classifiers, and its image encoders under a new head."""

import copy
import json
import logging
import math
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from warpedit.encoders import transformers_files as files
from warpedit.encoders.backbone import Backbone, in_words, last_linear
from warpedit.encoders.fitting import Mismatch
from warpedit.encoders.guards import check_numbers
from warpedit.encoders.options import Options
from warpedit.encoders.pixels import Overrides
from warpedit.encoders.sources import Source
from warpedit.errors import WarpeditError
from warpedit.limits import MAX_IMAGE_SIZE

logger = logging.getLogger(__name__)


class TransformersBackbone(Backbone):
    library = "transformers"

    def __init__(self, model: Any, processor: Any, headless: bool) -> None:
        super().__init__(model, classifiers(model), None if headless else files.own_labels(model.config))
        self.processor = processor
        self._image_size = max(self.probe(1).shape[-2:])

    @property
    def image_size(self) -> int:
        return self._image_size

    def prepare(self, image: Image.Image) -> Tensor:
        return self.processor(images=image, return_tensors="pt")["pixel_values"][0]

    def preprocessing(self) -> dict[str, Any]:
        return settings_of(self.processor)

    def preprocessing_in_words(self) -> str:
        settings = self.preprocessing()
        resize, crop = sides(settings)
        share = settings.get("crop_pct") or (crop and crop / resize)
        return in_words(self.image_size, f"{share:.3g}" if share else "none", *colours(settings))

    def pack(self) -> tuple[dict[str, Any], bytes]:
        config, weights = files.packed(self.model, self.plain_state(), self.labels)
        return {"config": config, "processor": self.preprocessing(), "headless": not self.labels}, weights

    def write_stock(self, folder: Path, weight: Tensor, bias: Tensor, names: list[str], notes: dict[str, Any]) -> None:
        state = self.plain_state() | self.head_parameters(weight, bias)
        files.save(self.model, state, folder, names, problem_type=None, warpedit=notes)
        self.processor.save_pretrained(folder)


def unpack(description: dict[str, Any], weights: bytes) -> TransformersBackbone:
    settings = files.inert(description["processor"])
    check_numbers(settings, 2 * MAX_IMAGE_SIZE)
    if not 0.25 <= (settings.get("crop_pct") or 1) <= 2:
        raise WarpeditError(f"The image processor's crop_pct is {settings['crop_pct']}, outside 0.25 to 2.")
    with files.holding("preprocessor_config.json", settings) as folder:
        processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    model = files.unpacked(description["config"], safetensors.torch.load(weights), architecture)
    return TransformersBackbone(model, processor, description["headless"])


def load(config: Any, source: Source, options: Options) -> TransformersBackbone:
    return finished(*load_model(config, source, options), find_processor(config, source, options), options)


def load_model(config: Any, source: Source, options: Options) -> tuple[Any, bool]:
    """The classifier, and whether it came without a head."""
    if not options.weights:
        return files.from_files(architecture(config), source, classifiers)
    try:
        return files.from_checkpoint(architecture(config), config, options.weights, classifiers)
    except Mismatch:
        if not options.image_size or getattr(config, "image_size", None) in (None, options.image_size):
            raise
    config = copy.deepcopy(config)
    config.image_size = options.image_size  # it may have been trained at that size
    return load_model(config, source, options)


def finished(model: Any, headless: bool, processor: Any, options: Options) -> TransformersBackbone:
    if options.image_size:
        _resize(processor, options.image_size)
        model = _resampled(model, options.image_size)
    backbone = TransformersBackbone(model, processor, headless)
    if options.preprocessing:
        backbone.processor = _overridden(processor, options.preprocessing, backbone.image_size)
    return backbone


def architecture(config: Any) -> Any:
    return files.class_for(transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, config, "image classifier")


def classifiers(model: Any) -> list[str]:
    parts = [part for name, part in model.named_children() if "classifier" in name or name.endswith("head")]
    return [name for part in parts if (name := last_linear(model, part))]


def find_processor(config: Any, source: Source, options: Options) -> Any:
    if options.processor:
        return copy.deepcopy(getattr(options.processor, "image_processor", options.processor))
    if source.place == "hub" or (source.place == "folder" and any(Path(source.name).glob("*processor_config.json"))):
        return transformers.AutoImageProcessor.from_pretrained(source.name, **files.hub_arguments(source))
    side = getattr(getattr(config, "vision_config", config), "image_size", 224)
    logger.warning("The model has no image processor. Using %s px and ImageNet's normalisation.", side)
    return transformers.ViTImageProcessor(
        size={"height": side, "width": side}, image_mean=[0.485, 0.456, 0.406], image_std=[0.229, 0.224, 0.225]
    )


def settings_of(processor: Any) -> dict[str, Any]:
    return files.inert(json.loads(processor.to_json_string()))


def sides(settings: dict[str, Any]) -> tuple[int, int | None]:
    """The side that a processor resizes to, and the side that it then crops to, if it does."""
    cropped = settings.get("do_center_crop") and settings.get("crop_size")
    return max(settings["size"].values()), max(cropped.values()) if cropped else None


def colours(settings: dict[str, Any]) -> tuple[str, Any, Any]:
    """A processor's interpolation, mean and standard deviation."""
    mean, std = (settings["image_mean"], settings["image_std"]) if settings.get("do_normalize") else ([0] * 3, [1] * 3)
    return Image.Resampling(settings.get("resample", Image.Resampling.BILINEAR)).name.lower(), mean, std


def _overridden(processor: Any, overrides: Overrides, side: int) -> Any:
    interpolation, mean, std = colours(settings_of(processor))
    settings = {
        "resample": Image.Resampling[(overrides.interpolation or interpolation).upper()],
        "do_normalize": True,
        "image_mean": overrides.mean or mean,
        "image_std": overrides.std or std,
    }
    square = {"height": side, "width": side}
    if overrides.crop is None:
        return type(processor).from_dict(settings_of(processor) | settings)
    if overrides.crop == "none":
        return transformers.ViTImageProcessor(size=square, **settings)
    resize = {"shortest_edge": math.floor(side / overrides.crop)}
    return transformers.BitImageProcessor(size=resize, crop_size=square, **settings)


def _resize(processor: Any, side: int) -> None:
    settings = settings_of(processor)
    resize, crop = sides(settings)
    for key in ("size", "crop_size") if crop else ("size",):
        scaled = {name: round(value * side / (crop or resize)) for name, value in settings[key].items()}
        setattr(processor, key, type(getattr(processor, key))(**scaled))


def _resampled(model: Any, side: int) -> Any:
    """The model for `side` pixels: itself, or with its position table resampled if it insists on one size."""
    try:
        with torch.no_grad():
            model(torch.zeros(1, 3, side, side))
        return model
    except (ValueError, RuntimeError):
        embeddings = getattr(model, "vision_model", model.base_model).embeddings
    config = getattr(model.config, "vision_config", model.config)
    tower = config is not model.config
    table = embeddings.position_embedding.weight[None] if tower else embeddings.position_embeddings
    extra = table.shape[1] - (config.image_size // config.patch_size) ** 2
    tokens = table.new_zeros(1, (side // config.patch_size) ** 2 + extra, table.shape[2])
    table = embeddings.interpolate_pos_encoding(tokens, side, side)
    if tower:
        embeddings.position_embedding.weight = nn.Parameter(table[0])
    else:
        embeddings.position_embeddings = nn.Parameter(table)
    config.image_size = side
    resized = type(model)(model.config)
    resized.load_state_dict(model.state_dict())
    return resized
