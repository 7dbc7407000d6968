"""The augmentations of base training."""

import math
import random
from functools import lru_cache

import torch
from PIL import Image, ImageOps
from torch import Tensor

from warpedit.errors import WarpeditError
from warpedit.progress import track
from warpedit.tuning.base import Draw
from warpedit.tuning.samples import ItemSamples
from warpedit.tuning.training import fresh_view

_PAD = 4
_LEAST_AREA = 0.25
# The largest changes, on normalised pixels.
_LIGHT = 0.35
_TINT = 0.1
_ERASED = 0.25  # of the image's side


def _padded_crops(samples: ItemSamples) -> Draw:
    """Pad by 4, crop and flip, on whole batches: on small images, per-image calls would cost more than the model."""
    black = samples.backbone.prepare(Image.new("RGB", (64, 64)))
    count = len(samples.labels)
    size = black.shape[-1]
    if count * (size + 2 * _PAD) ** 2 * 12 > 4 * 2**30:
        raise WarpeditError('"pad" holds every image in memory, and these pass its 4 GiB limit. Use "resized".')
    padded = black[:, 0, 0].repeat(count, size + 2 * _PAD, size + 2 * _PAD, 1)
    for index in track(range(count), "Loading base images"):
        padded[index, _PAD:-_PAD, _PAD:-_PAD] = samples.batch([(index, 0)])[0].permute(1, 2, 0)

    @lru_cache(maxsize=2)
    def moves(epoch: int) -> Tensor:
        generator = torch.Generator().manual_seed(samples.seed * 100_003 + epoch + 2**40)
        return torch.randint(2 * (2 * _PAD + 1), (count, 2), generator=generator)

    def draw(indices: Tensor, epoch: int) -> Tensor:
        down, across = moves(epoch)[indices].T[..., None]
        rows = down // 2 + torch.arange(size)
        columns = across // 2 + torch.arange(size)
        columns = torch.where(across % 2 == 1, columns.flip(1), columns)
        return padded[indices[:, None, None], rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)

    return draw


def _relit_crops(samples: ItemSamples) -> Draw:
    """Padded crops with their contrast, brightness, saturation and tint changed, and a small square erased."""
    crops = _padded_crops(samples)
    size = samples.backbone.image_size

    @lru_cache(maxsize=2)
    def generator(epoch: int) -> Tensor:
        generator = torch.Generator().manual_seed(samples.seed * 100_003 + epoch + 2**41)
        return 2 * torch.rand(len(samples.labels), 8, generator=generator) - 1

    def draw(indices: Tensor, epoch: int) -> Tensor:
        contrast, brightness, saturation, tint, centre = generator(epoch)[indices].split([1, 1, 1, 3, 2], dim=1)
        identity = torch.eye(3)
        mix = (1 + _LIGHT * contrast[..., None]) * (identity + _LIGHT * saturation[..., None] * (identity - 1 / 3))
        shift = _LIGHT * brightness + _TINT * tint
        pixels = torch.baddbmm(shift[:, None], crops(indices, epoch).permute(0, 2, 3, 1).flatten(1, 2), mix)
        rows, columns = ((torch.linspace(-1, 1, size) - centre[..., None]).abs() > _ERASED).unbind(1)
        kept = (rows[:, :, None] | columns[:, None, :]).float()
        return (pixels.unflatten(1, (size, size)) * kept[..., None]).permute(0, 3, 1, 2)

    return draw


def _resized_crops(samples: ItemSamples) -> Draw:
    size = samples.backbone.image_size

    def one(index: int, epoch: int) -> Tensor:
        image = samples.items[index].open()
        generator = random.Random(f"{samples.random_key(index)}/{epoch}")
        area = image.width * image.height * generator.uniform(0.08, 1)
        ratio = (4 / 3) ** generator.uniform(-1, 1)
        width = min(image.width, math.sqrt(area * ratio))
        height = min(image.height, math.sqrt(area / ratio))
        left = generator.uniform(0, image.width - width)
        top = generator.uniform(0, image.height - height)
        box = (left, top, min(left + width, image.width), min(top + height, image.height))
        crop = image.resize((size, size), Image.Resampling.BILINEAR, box)
        return samples.backbone.prepare(ImageOps.mirror(crop) if generator.random() < 0.5 else crop)

    return lambda indices, epoch: torch.stack([one(index, epoch) for index in indices.tolist()])


def _auto_augmented(samples: ItemSamples) -> Draw:
    """A shifted or a zoomed crop, half of them then put through AutoAugment's policy for small photos."""
    from torchvision import transforms

    size = samples.backbone.image_size
    policy = transforms.AutoAugmentPolicy.CIFAR10
    crops = [transforms.RandomCrop(size, _PAD), transforms.RandomResizedCrop(size, (_LEAST_AREA, 1), (1, 1))]
    distort = transforms.AutoAugment(policy, transforms.InterpolationMode.BILINEAR)
    flip = transforms.RandomHorizontalFlip()

    def one(index: int, epoch: int) -> Tensor:
        generator = random.Random(f"{samples.random_key(index)}/{epoch}")
        torch.default_generator.manual_seed(generator.getrandbits(32))  # torchvision takes no generator
        image = flip(generator.choice(crops)(ImageOps.fit(samples.items[index].open(), (size, size))))
        return samples.backbone.prepare(distort(image) if generator.random() < 0.5 else image)

    def draw(indices: Tensor, epoch: int) -> Tensor:
        with torch.random.fork_rng(devices=[]):
            return torch.stack([one(index, epoch) for index in indices.tolist()])

    return draw


def _editors_views(samples: ItemSamples) -> Draw:
    def draw(indices: Tensor, epoch: int) -> Tensor:
        return samples.batch([(index, fresh_view(index, epoch)) for index in indices.tolist()])

    return draw


AUGMENTATIONS = {
    "auto": _auto_augmented,
    "pad": _padded_crops,
    "relit": _relit_crops,
    "resized": _resized_crops,
    "views": _editors_views,
}
