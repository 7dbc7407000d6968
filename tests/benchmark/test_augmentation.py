from typing import get_args

import pytest
import torch

from tests import builders
from warpedit.benchmark.augmentation import AUGMENTATIONS
from warpedit.data.items import Item, Items, checked
from warpedit.encoders.loading import load_backbone
from warpedit.records import BaseTraining
from warpedit.tuning.samples import ItemSamples

NAMES = get_args(BaseTraining.model_fields["augmentation"].annotation)
ALL = torch.arange(12)


def drawing(name):
    photos = [Item(str(index), lambda index=index: builders.photo("red", index)) for index in range(len(ALL))]
    backbone = load_backbone(builders.tiny_timm(), image_size=32)
    return AUGMENTATIONS[name](ItemSamples(checked(Items(photos)).items, [0] * len(ALL), backbone))


@pytest.mark.parametrize("name", NAMES)
def test_pixels_depend_on_the_photo_and_the_epoch_alone(name):
    """A resumed run, or one on more processes, must see the same inputs."""
    whole, again = drawing(name)(ALL, 3), drawing(name)
    again(ALL, 2)
    assert whole.shape == (12, 3, 32, 32)
    torch.testing.assert_close(again(torch.tensor([7, 2]), 3), whole[[7, 2]])


@pytest.mark.parametrize("name", NAMES)
def test_each_epoch_brings_other_pixels(name):
    draw = drawing(name)
    assert (draw(ALL, 0) != draw(ALL, 1)).flatten(1).any(1).sum() >= 11


@pytest.mark.parametrize("name", NAMES)
def test_drawing_leaves_the_global_generator_alone(name):
    draw = drawing(name)
    before = torch.get_rng_state()
    draw(ALL, 0)
    assert torch.equal(torch.get_rng_state(), before)
