"""transformers' classifiers of images and of text, its SigLIP and CLIP towers, and PEFT adapters on them.

Its bare text encoders go to sentence-transformers.
"""

import copy
import json
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from warpedit.encoders import text_towers
from warpedit.encoders import transformers_files as files
from warpedit.encoders.architectures import Spec
from warpedit.encoders.backbone import Backbone, in_words, last_linear
from warpedit.encoders.checkpoints import Checkpoint, Mismatch
from warpedit.encoders.guards import check_numbers, check_same
from warpedit.encoders.pixels import Overrides, Pixels, Preprocessing, crop_share
from warpedit.encoders.sources import Options, Source, locate, origin
from warpedit.encoders.text import TEXT_HEADS, TextBackbone, find_tokenizer, reads_text, refuse_image_options
from warpedit.encoders.tokens import Tokens, TokenSettings
from warpedit.errors import WarpeditError
from warpedit.limits import MAX_IMAGE_SIZE

logger = logging.getLogger(__name__)


_TOWERS = ("clip", "clip_vision_model", "siglip", "siglip_vision_model", "siglip2", "siglip2_vision_model")
_TIMM = {"clip": "vit_base_patch16_clip_224", "siglip": "vit_base_patch16_siglip_224"}
_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
# Parts of a key in transformers, and what timm calls them.
_RENAMED = {
    "embeddings.patch_embedding": "patch_embed.proj",
    "embeddings.position_embedding.weight": "pos_embed",
    "embeddings.class_embedding": "cls_token",
    "pre_layrnorm": "norm_pre",
    "post_layernorm": "norm",
    "encoder.layers": "blocks",
    "layer_norm": "norm",
    "self_attn": "attn",
    "out_proj": "proj",
    "head.probe": "attn_pool.latent",
    "head.attention": "attn_pool",
    "head.layernorm": "attn_pool.norm",
    "head.mlp": "attn_pool.mlp",
}


def unpack(description: dict[str, Any], weights: bytes) -> Backbone:
    if "tokens" in description:
        return _unpack_text_classifier(description, weights)
    if "pooled" in description:
        return _unpack_tower(description, weights)
    return _unpack_image_classifier(description, weights)


def from_source(source: Source, options: Options) -> Backbone:
    return _load(files.read_config(source), source, options)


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
        return _load_text_classifier(config, source, options)
    options.pass_over("A transformers model", "model_args")
    if config.model_type in _TOWERS:
        return _load_tower(config, source, options)
    return _load_image_classifier(config, source, options)


def with_adapter(source: Source) -> Any:
    """The transformers classifier that the adapter names as its base, wrapped in it."""
    try:
        from peft import PeftModel
    except ImportError as error:
        raise WarpeditError(f"{source.name} is a PEFT adapter. To load it, run: pip install peft") from error
    name = json.loads(source.needed("adapter_config.json").read_bytes()).get("base_model_name_or_path")
    if not name:
        raise WarpeditError(f"The adapter {source.name} names no base model. In Python, give the PeftModel itself.")
    base = locate(name)
    state = safetensors.torch.load_file(source.needed("adapter_model.safetensors"))
    heads = [
        tensor
        for key, tensor in state.items()
        if key.endswith(".weight") and "lora_" not in key and {*TEXT_HEADS, "fc", "head"} & {*key.split(".")}
    ]
    config = files.read_config(base)
    if heads:  # the base's names are not those of a head that was trained since
        config.id2label = {index: f"LABEL_{index}" for index in range(min(map(len, heads)))}
        config.label2id = None
    if not heads and not any("Classification" in one for one in config.architectures or []):
        loader = transformers.AutoModel
    elif reads_text(config.to_dict()):
        loader = transformers.AutoModelForSequenceClassification
    else:
        loader = transformers.AutoModelForImageClassification
    with files.quietly():
        model = loader.from_pretrained(
            base.name,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=bool(heads),
            **files.hub_arguments(base),
        )
        return PeftModel.from_pretrained(model, source.name, revision=source.revision, torch_device="cpu")


class ImageBackbone(Backbone):
    library = "transformers"

    def __init__(self, model: Any, processor: Any, headless: bool) -> None:
        super().__init__(model, _image_heads(model), None if headless else files.own_labels(model.config))
        self.processor = processor
        self._image_size = max(self.probe(1).shape[-2:])

    @property
    def image_size(self) -> int:
        return self._image_size

    def prepare(self, image: Image.Image) -> Tensor:
        return self.processor(images=image, return_tensors="pt")["pixel_values"][0]

    def preprocessing(self) -> dict[str, Any]:
        return _settings_of(self.processor)

    def preprocessing_in_words(self) -> str:
        settings = self.preprocessing()
        resize, crop = _sides(settings)
        share = settings.get("crop_pct") or (crop and crop / resize)
        return in_words(self.image_size, f"{share:.3g}" if share else "none", *_colours(settings))

    def pack(self) -> tuple[dict[str, Any], bytes]:
        config, weights = files.packed(self.model, self.plain_state(), self.labels)
        return {"config": config, "processor": self.preprocessing(), "headless": not self.labels}, weights

    def write_stock(self, folder: Path, weight: Tensor, bias: Tensor, names: list[str], notes: dict[str, Any]) -> None:
        state = self.plain_state() | self.head_parameters(weight, bias)
        files.save(self.model, state, folder, names, problem_type=None, warpedit=notes)
        self.processor.save_pretrained(folder)


def _unpack_image_classifier(description: dict[str, Any], weights: bytes) -> ImageBackbone:
    settings = files.inert(description["processor"])
    check_numbers(settings, 2 * MAX_IMAGE_SIZE)
    if not 0.25 <= (settings.get("crop_pct") or 1) <= 2:
        raise WarpeditError(f"The image processor's crop_pct is {settings['crop_pct']}, outside 0.25 to 2.")
    with files.holding("preprocessor_config.json", settings) as folder:
        processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    model = files.unpacked(description["config"], safetensors.torch.load(weights), _image_architecture)
    return ImageBackbone(model, processor, description["headless"])


def _load_image_classifier(config: Any, source: Source, options: Options) -> ImageBackbone:
    return _image_backbone(*_image_model(config, source, options), _find_processor(config, source, options), options)


def _image_model(config: Any, source: Source, options: Options) -> tuple[Any, bool]:
    """The classifier, and whether it came without a head."""
    if not options.weights:
        return files.from_files(_image_architecture(config), source, _image_heads)
    try:
        return files.from_checkpoint(_image_architecture(config), config, options.weights, _image_heads)
    except Mismatch:
        if not options.image_size or getattr(config, "image_size", None) in (None, options.image_size):
            raise
    config = copy.deepcopy(config)
    config.image_size = options.image_size  # it may have been trained at that size
    return _image_model(config, source, options)


def _image_backbone(model: Any, headless: bool, processor: Any, options: Options) -> ImageBackbone:
    if options.image_size:
        _resize(processor, options.image_size)
        model = _resampled(model, options.image_size)
    backbone = ImageBackbone(model, processor, headless)
    if options.preprocessing:
        backbone.processor = _overridden(processor, options.preprocessing, backbone.image_size)
    return backbone


def _image_architecture(config: Any) -> Any:
    return files.class_for(transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING, config, "image classifier")


def _image_heads(model: Any) -> list[str]:
    parts = [part for name, part in model.named_children() if "classifier" in name or name.endswith("head")]
    return [name for part in parts if (name := last_linear(model, part))]


def _find_processor(config: Any, source: Source, options: Options) -> Any:
    if options.processor:
        return copy.deepcopy(getattr(options.processor, "image_processor", options.processor))
    if source.place == "hub" or (source.place == "folder" and any(Path(source.name).glob("*processor_config.json"))):
        return transformers.AutoImageProcessor.from_pretrained(source.name, **files.hub_arguments(source))
    side = getattr(getattr(config, "vision_config", config), "image_size", 224)
    logger.warning("The model has no image processor. Using %s px and ImageNet's normalisation.", side)
    return transformers.ViTImageProcessor(
        size={"height": side, "width": side}, image_mean=[0.485, 0.456, 0.406], image_std=[0.229, 0.224, 0.225]
    )


def _settings_of(processor: Any) -> dict[str, Any]:
    return files.inert(json.loads(processor.to_json_string()))


def _sides(settings: dict[str, Any]) -> tuple[int, int | None]:
    """The side that a processor resizes to, and the side that it then crops to, if it does."""
    cropped = settings.get("do_center_crop") and settings.get("crop_size")
    return max(settings["size"].values()), max(cropped.values()) if cropped else None


def _colours(settings: dict[str, Any]) -> tuple[str, Any, Any]:
    """A processor's interpolation, mean and standard deviation."""
    interpolation = Image.Resampling(settings.get("resample", Image.Resampling.BILINEAR)).name.lower()
    if not settings.get("do_normalize"):
        return interpolation, [0] * 3, [1] * 3
    return interpolation, settings["image_mean"], settings["image_std"]


def _overridden(processor: Any, overrides: Overrides, side: int) -> Any:
    interpolation, mean, std = _colours(_settings_of(processor))
    settings = {
        "resample": Image.Resampling[(overrides.interpolation or interpolation).upper()],
        "do_normalize": True,
        "image_mean": overrides.mean or mean,
        "image_std": overrides.std or std,
    }
    square = {"height": side, "width": side}
    if overrides.crop is None:
        return type(processor).from_dict(_settings_of(processor) | settings)
    if overrides.crop == "none":
        return transformers.ViTImageProcessor(size=square, **settings)
    resize = {"shortest_edge": math.floor(side / overrides.crop)}
    return transformers.BitImageProcessor(size=resize, crop_size=square, **settings)


def _resize(processor: Any, side: int) -> None:
    settings = _settings_of(processor)
    resize, crop = _sides(settings)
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


class SequenceBackbone(TextBackbone):
    library = "transformers"

    def __init__(self, model: Any, tokens: Tokens, headless: bool) -> None:
        model.config.pad_token_id = tokens.settings.pad_token_id  # by which a decoder finds a sentence's end
        super().__init__(model, _text_heads(model), None if headless else files.own_labels(model.config), tokens)

    def logits(self, inputs: Tensor) -> Tensor:
        return self.model(**self.onnx_inputs(inputs), return_dict=True).logits

    def _pooled(self, seen: Tensor, inputs: Tensor) -> Tensor:
        if seen.ndim == 2:
            return seen
        # A decoder scores every token, and answers with the last that is not its padding token.
        real = self.onnx_inputs(inputs)["input_ids"] != self.tokens.settings.pad_token_id
        last = (torch.arange(real.shape[1], device=real.device) * real).argmax(1)
        return seen.gather(1, last[:, None, None].expand(-1, 1, seen.shape[2]))[:, 0]

    def pack(self) -> tuple[dict[str, Any], bytes]:
        config, weights = files.packed(self.model, self.plain_state(), self.labels)
        return {"config": config, "tokens": self.tokens.settings.model_dump(), "headless": not self.labels}, weights

    def write_stock(self, folder: Path, weight: Tensor, bias: Tensor, names: list[str], notes: dict[str, Any]) -> None:
        state = self.plain_state() | self.head_parameters(weight, bias)
        files.save(self.model, state, folder, names, problem_type=None, warpedit=notes)
        self.tokens.write_stock(folder)


def _unpack_text_classifier(description: dict[str, Any], weights: bytes) -> SequenceBackbone:
    model = files.unpacked(description["config"], safetensors.torch.load(weights), _text_architecture)
    return SequenceBackbone(model, Tokens(TokenSettings.model_validate(description["tokens"])), description["headless"])


def _load_text_classifier(config: Any, source: Source, options: Options) -> SequenceBackbone:
    refuse_image_options(options)
    tokenizer = find_tokenizer(source, options)
    if options.weights:
        model, headless = files.from_checkpoint(_text_architecture(config), config, options.weights, _text_heads)
    else:
        model, headless = files.from_files(_text_architecture(config), source, _text_heads)
    backbone = SequenceBackbone(model, Tokens.of(tokenizer, model), headless)
    backbone.check_padding()
    return backbone


def _text_architecture(config: Any) -> Any:
    return files.class_for(transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, config, "sequence classifier")


def _text_heads(model: Any) -> list[str]:
    parts = [part for name, part in model.named_children() if name in TEXT_HEADS]
    return [name for part in parts if (name := last_linear(model, part))]


class PooledBackbone(Backbone):
    """The image tower of SigLIP or CLIP, read through the pooled feature that it was trained on.

    transformers' classifiers for them average the patch tokens instead, so the export is timm's ViT, which has both
    kinds of pool, and photos are prepared as timm will prepare them. CLIP's feature is taken before its projection,
    so text embeddings reach it through that matrix's transpose.
    """

    library = "transformers"

    def __init__(self, model: Any, settings: Preprocessing) -> None:
        super().__init__(model, _image_heads(model), None)
        self.settings = settings
        self.transform = Pixels(settings)

    @property
    def image_size(self) -> int:
        return self.settings.input_size[1]

    @property
    def stock_library(self) -> str:
        return "timm"

    def logits(self, inputs: Tensor) -> Tensor:
        return self.model.classifier(self.model.vision_model(inputs).pooler_output)

    def prepare(self, image: Image.Image) -> Tensor:
        return self.transform(image)

    def preprocessing(self) -> dict[str, Any]:
        return self.settings.model_dump(mode="json")

    def pack(self) -> tuple[dict[str, Any], bytes]:
        config, weights = files.packed(self.model, self.plain_state(), None)
        return {"config": config, "pooled": self.preprocessing()}, weights

    def write_stock(self, folder: Path, weight: Tensor, bias: Tensor, names: list[str], notes: dict[str, Any]) -> None:
        from warpedit.encoders import timm_models

        config = self.model.config.vision_config
        ratio = config.intermediate_size / config.hidden_size
        arguments = {
            "img_size": self.image_size,
            "patch_size": config.patch_size,
            "embed_dim": config.hidden_size,
            "depth": config.num_hidden_layers,
            "num_heads": config.num_attention_heads,
            "mlp_ratio": ratio if ratio.is_integer() else math.nextafter(ratio, math.inf),  # timm rounds down
            "act_layer": _ACTIVATIONS.get(config.hidden_act, config.hidden_act),
        }
        spec = Spec(
            architecture=_TIMM[self.model.config.model_type],
            model_args=arguments,
            num_classes=len(names),
            preprocessing=self.settings,
            labels=names,
        )
        with torch.device("meta"):
            model = timm_models.build(spec)
        state = _timm_state(self.model.vision_model.state_dict()) | {"head.weight": weight, "head.bias": bias}
        shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        model.load_state_dict({key: tensor.reshape(shapes[key]) for key, tensor in state.items()}, assign=True)
        timm_models.TimmBackbone(model, spec).write_stock(folder, weight, bias, names, notes)


def _unpack_tower(description: dict[str, Any], weights: bytes) -> PooledBackbone:
    model = files.unpacked(description["config"], safetensors.torch.load(weights), _image_architecture)
    return PooledBackbone(model, Preprocessing.model_validate(description["pooled"]))


def _load_tower(config: Any, source: Source, options: Options) -> Backbone:
    family = config.model_type.removesuffix("_vision_model")
    if family not in _TIMM:
        raise WarpeditError(
            "This SigLIP 2 takes photos of any shape (NaFlex), which cannot share a batch here. Use one of a fixed "
            "size, such as google/siglip2-base-patch16-224."
        )
    if alone := family != config.model_type:  # no classifier class reads a tower alone
        tower = transformers.MODEL_MAPPING[type(config)]
        state = options.weights or Checkpoint.of(files.from_files(tower, source, lambda _: [])[0].state_dict(), "")
        tensors = {f"vision_model.{key.removeprefix('vision_model.')}": one for key, one in state.tensors.items()}
        options = replace(options, weights=replace(state, tensors=tensors))
        config = transformers.AutoConfig.for_model(family, vision_config=config.to_dict())
    model, headless = _image_model(config, source, options)
    plain = _image_backbone(model, headless, _find_processor(config, source, options), options)
    if not headless or not getattr(config.vision_config, "vision_use_head", True):
        return plain  # a trained head reads the mean patch token
    settings = plain.preprocessing()
    resize, crop = _sides(settings)
    interpolation, mean, std = _colours(settings)
    preprocessing = Preprocessing(
        input_size=(3, plain.image_size, plain.image_size),
        interpolation=interpolation,
        mean=mean,
        std=std,
        crop_pct=crop_share(crop, resize) if crop else 1,
        crop_mode="center" if "shortest_edge" in settings["size"] else "squash",
    )
    backbone = PooledBackbone(plain.model, preprocessing)
    backbone.text_tower = None if alone else text_towers.find(config, source, options)
    return backbone


def _timm_state(tower: dict[str, Tensor]) -> dict[str, Tensor]:
    state = {}
    for key, tensor in tower.items():
        name = key.removeprefix("vision_model.")
        for old, new in _RENAMED.items():
            name = name.replace(old, new)
        state[name] = tensor
    for key in [key for key in state if ".q_proj." in key]:
        state[key.replace("q_proj", "qkv")] = torch.cat([state.pop(key.replace("q_proj", f"{x}_proj")) for x in "qkv"])
    for kind in ("weight", "bias"):
        if (fused := state.pop(f"attn_pool.in_proj_{kind}", None)) is not None:
            third = len(fused) // 3
            state[f"attn_pool.q.{kind}"] = fused[:third].clone()
            state[f"attn_pool.kv.{kind}"] = fused[third:].clone()
    return state
