"""The shipped ResNet-20 weights, on a cut-down run of their recipe. docs/guides/papers.md has the full table."""

from pathlib import Path

import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from tests.real.subsets import thinned
from warpedit.benchmark.base_model import build_backbone, load_weights
from warpedit.benchmark.recipe import load_recipe

RECIPE = "cifar100-resnet20"
WEIGHTS = Path(__file__).parents[2] / "recipes" / "weights" / f"{RECIPE}.safetensors"
# Accuracy on the base classes at first, and on the base and the new ones at last.
EXPECTED = (0.694, 0.625, 0.254)


def agreement(backbone):
    """How well, in each BatchNorm layer, the stored channel means predict those of some real pictures."""
    images = [Image.fromarray(one) for one in load_sample_images().images]
    boxes = [(left, top, left + 256, top + 256) for left in range(0, 385, 96) for top in (0, 85, 170)]
    found = []

    def compare(norm, inputs):
        found.append(torch.stack([inputs[0].mean((0, 2, 3)), norm.running_mean]).corrcoef()[0, 1])

    for module in backbone.model.stages.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.register_forward_pre_hook(compare)
    backbone(torch.stack([backbone.prepare(image.crop(box)) for image in images for box in boxes]))
    return torch.stack(found)


def test_each_layers_weights_belong_with_its_statistics():
    """This needs no data set. It fails for a network that is untrained, or that has one layer from elsewhere."""
    backbone = build_backbone(load_recipe(RECIPE))
    untrained = backbone.model.stages[1][0].conv1.weight.clone()
    load_weights(backbone, WEIGHTS)
    assert agreement(backbone).min() > 0.7
    backbone.model.stages[1][0].conv1.weight.copy_(untrained)
    assert agreement(backbone).min() < 0.5


@pytest.fixture(scope="module")
def cifar(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cifar100")
    for split in ("train", "test"):
        thinned(real_data / "cifar100" / f"{split}.parquet", 6, folder)
    return folder


def test_the_weights_keep_their_accuracy_on_base_and_new_classes(cifar, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("warpedit.benchmark.runner.write_plots", lambda summary, out: None)
    changes = ["--set", "protocol.draws=1", "--set", "protocol.evaluate=ends"]
    changes += ["--base-weights", WEIGHTS, "--method", "prototype"]
    results = cli("run", RECIPE, "--data", cifar, "--out", tmp_path, *changes, "--json").json
    first, last = results["methods"]["prototype"]["sessions"]
    assert (first["count"], last["count"]) == (360, 600)
    found = first["accuracy"], last["base_accuracy"], last["novel_accuracy"]
    assert found == pytest.approx(EXPECTED, abs=0.01)
