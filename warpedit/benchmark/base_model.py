"""The one base model that all of a recipe's methods share."""

from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch

import warpedit.encoders.small_resnets  # noqa: F401  (registers them with timm)
from warpedit.benchmark.augmentation import AUGMENTATIONS
from warpedit.benchmark.recipe import Recipe
from warpedit.encoders.backbone import Backbone
from warpedit.encoders.loading import load_backbone
from warpedit.errors import WarpeditError
from warpedit.records import BaseTraining
from warpedit.tuning.base import train_base
from warpedit.tuning.processes import Processes
from warpedit.tuning.samples import ItemSamples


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


def train(samples: ItemSamples, settings: BaseTraining, accelerator: Any, checkpoint: Path, seed: int) -> None:
    backbone = samples.backbone
    heads = tuple(f"{name}." for name in backbone.classifiers)
    weights = [weight for name, weight in backbone.model.named_parameters() if not name.startswith(heads)]
    train_base(
        backbone.to(accelerator.device),
        AUGMENTATIONS[settings.augmentation](samples),
        samples.labels,
        settings,
        Processes(accelerator),
        accelerator=accelerator,
        weights=weights,
        checkpoint=checkpoint,
        seed=seed,
    )
