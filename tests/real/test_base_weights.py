"""The shipped ResNet-20 weights, on a cut-down run of their recipes. docs/papers.md has the full tables."""

from pathlib import Path

import pyarrow.parquet as pq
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


@pytest.fixture(scope="module")
def cifar(real_data, tmp_path_factory):
    """The first 20 images of each class, in both splits."""
    folder = tmp_path_factory.mktemp("cifar100")
    for split in ("train", "test"):
        table = pq.read_table(real_data / "cifar100" / f"{split}.parquet")
        labels = table["label"].to_numpy()
        rows = [row for label in range(100) for row in (labels == label).nonzero()[0][:20]]
        pq.write_table(table.take(rows), folder / f"{split}.parquet")
    return folder


@pytest.mark.parametrize("name", LEAST)
def test_the_weights_classify_all_hundred_classes(cifar, cli, tmp_path, name):
    changes = ["--set", "protocol.draws=1", "--set", "protocol.evaluate=ends"]
    changes += ["--base-weights", WEIGHTS / f"{name}.safetensors", "--method", "prototype"]
    results = cli("run", name, "--data", cifar, "--out", tmp_path, *changes, "--json").json
    first, last = results["methods"]["prototype"]["sessions"]
    assert (first["count"], last["count"]) == (1200, 2000)
    assert last["accuracy"] > LEAST[name]
