"""The one base model that all of a recipe's methods share."""

import math
import random
from functools import lru_cache
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from PIL import Image, ImageOps
from torch import Tensor

import warpedit.backbones.small_resnets  # noqa: F401  (registers them with timm)
from warpedit.backbones.backbone import Backbone
from warpedit.backbones.loading import load_backbone
from warpedit.benchmark.recipe import Recipe
from warpedit.errors import WarpeditError
from warpedit.progress import track
from warpedit.records import BaseTraining
from warpedit.sessions.base import Draw, train_base
from warpedit.sessions.samples import PhotoSamples

_PAD = 4


def build_backbone(recipe: Recipe) -> Backbone:
    spec = recipe.model
    if spec.pretrained:
        return load_backbone(spec.name, image_size=spec.image_size)
    if not timm.is_model(spec.name):
        raise WarpeditError(f"With pretrained = false, model.name is a timm architecture, unlike {spec.name!r}.")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(recipe.protocol.seed)
        model = timm.create_model(spec.name, num_classes=max(2, recipe.protocol.base_classes))
    return load_backbone(model, image_size=spec.image_size)


def load_weights(backbone: Backbone, path: Path) -> None:
    try:
        backbone.model.load_state_dict(safetensors.torch.load(path.read_bytes()))
    except (RuntimeError, safetensors.SafetensorError) as error:
        raise WarpeditError(f"{path} does not hold this recipe's model: {str(error)[:300]}") from error


def train(samples: PhotoSamples, settings: BaseTraining, accelerator: Any, checkpoint: Path, seed: int) -> None:
    backbone = samples.backbone
    heads = tuple(f"{name}." for name in backbone.classifiers)
    weights = [weight for name, weight in backbone.model.named_parameters() if not name.startswith(heads)]
    draw = {"pad": _padded_crops, "resized": _resized_crops, "views": PhotoSamples.fresh_views}
    train_base(
        backbone.to(accelerator.device),
        draw[settings.augmentation](samples),
        samples.labels,
        settings,
        accelerator,
        weights=weights,
        checkpoint=checkpoint,
        seed=seed,
    )


def _padded_crops(samples: PhotoSamples) -> Draw:
    """Pad by 4, crop and flip, on whole batches: on small images, per-image calls would cost more than the model."""
    black = samples.backbone.prepare(Image.new("RGB", (64, 64)))
    count, size = len(samples.labels), black.shape[-1]
    if count * (size + 2 * _PAD) ** 2 * 12 > 4 * 2**30:
        raise WarpeditError('"pad" holds every image in memory, and these pass its 4 GiB limit. Use "resized".')
    padded = black[:, 0, 0].repeat(count, size + 2 * _PAD, size + 2 * _PAD, 1)
    for index in track(range(count), "Loading base images"):
        padded[index, _PAD:-_PAD, _PAD:-_PAD] = samples.inputs(index, [0])[0].permute(1, 2, 0)

    @lru_cache(maxsize=1)
    def moves(epoch: int) -> Tensor:
        generator = torch.Generator().manual_seed(samples.seed * 100_003 + epoch + 2**40)
        return torch.randint(2 * (2 * _PAD + 1), (count, 2), generator=generator)

    def draw(indices: Tensor, epoch: int) -> Tensor:
        down, across = moves(epoch)[indices].T[..., None]
        rows, columns = down // 2 + torch.arange(size), across // 2 + torch.arange(size)
        columns = torch.where(across % 2 == 1, columns.flip(1), columns)
        return padded[indices[:, None, None], rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)

    return draw


def _resized_crops(samples: PhotoSamples) -> Draw:
    size = samples.backbone.image_size

    def one(index: int, epoch: int) -> Tensor:
        image, dice = samples.photos[index].open(), random.Random(f"{samples.key(index)}/{epoch}")
        area, ratio = image.width * image.height * dice.uniform(0.08, 1), (4 / 3) ** dice.uniform(-1, 1)
        width, height = min(image.width, math.sqrt(area * ratio)), min(image.height, math.sqrt(area / ratio))
        left, top = dice.uniform(0, image.width - width), dice.uniform(0, image.height - height)
        box = (left, top, min(left + width, image.width), min(top + height, image.height))
        crop = image.resize((size, size), Image.Resampling.BILINEAR, box)
        return samples.backbone.prepare(ImageOps.mirror(crop) if dice.random() < 0.5 else crop)

    return lambda indices, epoch: torch.stack([one(index, epoch) for index in indices.tolist()])
