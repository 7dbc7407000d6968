"""The shipped ResNet-20 weights, on a cut-down run of their recipes. docs/papers.md has the full tables."""

from pathlib import Path

import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from tests.real.subsets import thinned
from warpedit.benchmark.base_model import build_backbone, load_weights
from warpedit.benchmark.recipe import load_recipe

WEIGHTS = Path(__file__).parents[2] / "recipes" / "weights"
# Accuracy on the base classes at first, and on the base and the new ones at last.
EXPECTED = {"cifar100-resnet20": (0.694, 0.625, 0.254), "cifar100-resnet20-best": (0.742, 0.661, 0.296)}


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


@pytest.mark.parametrize("name", EXPECTED)
def test_each_layers_weights_belong_with_its_statistics(name):
    """This needs no data set. It fails for a network that is untrained, or that has one layer from elsewhere."""
    backbone = build_backbone(load_recipe(name))
    untrained = backbone.model.stages[1][0].conv1.weight.clone()
    load_weights(backbone, WEIGHTS / f"{name}.safetensors")
    assert agreement(backbone).min() > 0.7
    backbone.model.stages[1][0].conv1.weight.copy_(untrained)
    assert agreement(backbone).min() < 0.5


@pytest.fixture(scope="module")
def cifar(real_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cifar100")
    for split in ("train", "test"):
        thinned(real_data / "cifar100" / f"{split}.parquet", 6, folder)
    return folder


@pytest.mark.parametrize("name", EXPECTED)
def test_the_weights_keep_their_accuracy_on_base_and_new_classes(cifar, cli, tmp_path, monkeypatch, name):
    monkeypatch.setattr("warpedit.benchmark.runner.write_plots", lambda summary, out: None)
    changes = ["--set", "protocol.draws=1", "--set", "protocol.evaluate=ends"]
    changes += ["--base-weights", WEIGHTS / f"{name}.safetensors", "--method", "prototype"]
    results = cli("run", name, "--data", cifar, "--out", tmp_path, *changes, "--json").json
    first, last = results["methods"]["prototype"]["sessions"]
    assert (first["count"], last["count"]) == (360, 600)
    found = first["accuracy"], last["base_accuracy"], last["novel_accuracy"]
    assert found == pytest.approx(EXPECTED[name], abs=0.01)
