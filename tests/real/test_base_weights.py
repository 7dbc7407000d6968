"""The shipped ResNet-20 weights, on a cut-down run of their recipes. docs/papers.md has the full tables."""

from pathlib import Path

import pytest

from warpedit.benchmark.base_model import build_backbone, load_weights
from warpedit.benchmark.recipe import load_recipe

WEIGHTS = Path(__file__).parents[2] / "recipes" / "weights"
LEAST = {"cifar100-resnet20": 0.47, "cifar100-resnet20-best": 0.52}


@pytest.mark.parametrize("name", LEAST)
def test_the_weights_fit_their_recipes_model_and_are_trained(name):
    backbone = build_backbone(load_recipe(name))
    load_weights(backbone, WEIGHTS / f"{name}.safetensors")
    assert backbone.model.stem[1].num_batches_tracked > 30_000


@pytest.mark.parametrize("name", LEAST)
def test_the_weights_classify_all_hundred_classes(real_data, cli, tmp_path, name):
    changes = ["--set", "data.base_per_class=30", "--set", "protocol.draws=1", "--set", "protocol.evaluate=ends"]
    changes += ["--base-weights", WEIGHTS / f"{name}.safetensors", "--method", "prototype"]
    results = cli("run", name, "--data", real_data, "--out", tmp_path, *changes, "--json").json
    first, last = results["methods"]["prototype"]["sessions"]
    assert (first["count"], last["count"]) == (6000, 10_000)
    assert last["accuracy"] > LEAST[name]
