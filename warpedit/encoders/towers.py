"""The image towers of SigLIP and CLIP, read through the pooled feature that they were trained on.

transformers' classifiers for them average the patch tokens instead, so the export is timm's ViT, which has
both kinds of pool. Photos are prepared as timm will prepare them.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from PIL import Image
from torch import Tensor

from warpedit.encoders import image_classifiers as images
from warpedit.encoders import text_towers
from warpedit.encoders import transformers_files as files
from warpedit.encoders.backbone import Backbone
from warpedit.encoders.checkpoints import Checkpoint
from warpedit.encoders.options import Options
from warpedit.encoders.pixels import Pixels, Preprocessing, crop_share
from warpedit.encoders.sources import Source
from warpedit.errors import WarpeditError

TYPES = ("clip", "clip_vision_model", "siglip", "siglip_vision_model", "siglip2", "siglip2_vision_model")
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


class PooledBackbone(Backbone):
    """CLIP's feature is taken before its projection, so text embeddings reach it through that matrix's transpose."""

    library = "transformers"

    def __init__(self, model: Any, settings: Preprocessing) -> None:
        super().__init__(model, images.classifiers(model), None)
        self.settings, self.transform = settings, Pixels(settings)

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
        from warpedit.encoders.architectures import Spec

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


def unpack(description: dict[str, Any], weights: bytes) -> PooledBackbone:
    model = files.unpacked(description["config"], safetensors.torch.load(weights), images.architecture)
    return PooledBackbone(model, Preprocessing.model_validate(description["pooled"]))


def load(config: Any, source: Source, options: Options) -> Backbone:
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
    model, headless = images.load_model(config, source, options)
    plain = images.finished(model, headless, images.find_processor(config, source, options), options)
    if not headless or not getattr(config.vision_config, "vision_use_head", True):
        return plain  # a trained head reads the mean patch token
    settings = plain.preprocessing()
    (resize, crop), (interpolation, mean, std) = images.sides(settings), images.colours(settings)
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
            state[f"attn_pool.q.{kind}"], state[f"attn_pool.kv.{kind}"] = fused[:third].clone(), fused[third:].clone()
    return state
