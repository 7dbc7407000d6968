"""Pretrained models on real photos and sentences. docs/explanation/results.md has the full benchmarks."""

import copy

import pyarrow.parquet as pq
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers

from tests.real.intents import compare
from tests.real.subsets import thinned
from warpedit import Editor, fold_model, protect, rotate_model
from warpedit.data.sources import read_items
from warpedit.encoders.loading import read_stock

RESNET = "timm/resnet18.a1_in1k"
BASE, NEW = ["Kiwi", "Orange", "Oatly-Oat-Milk"], ["Leek", "Ginger"]


@pytest.fixture(scope="module")
def groceries(real_data):
    splits = {split: read_items(real_data / "grocery" / f"{split}.parquet").items for split in ("train", "test")}

    def pick(split, names, count):
        found = {name: [photo for photo in splits[split] if photo.label == name] for name in names}
        return {name: [photo.open() for photo in some[:: len(some) // count][:count]] for name, some in found.items()}

    return pick


@pytest.mark.parametrize(
    ("name", "size"),
    [
        (RESNET, 96),
        ("microsoft/resnet-50", 96),
        ("google/vit-base-patch16-224", 64),
        ("facebook/dinov2-small", 70),
    ],
)
def test_init_add_export_and_the_stock_pipeline(groceries, tmp_path, name, size):
    Editor.create(name, base=groceries("train", BASE, 2), image_size=size).save(tmp_path / "work")
    editor = Editor.load(tmp_path / "work")
    editor.add(groceries("train", NEW, 2))
    held_out = groceries("test", BASE + NEW, 3)
    assert editor.evaluate(held_out)["accuracy"] > 0.6
    editor.export(tmp_path / "out")
    images = [some[0] for some in held_out.values()]
    stock = transformers.pipeline("image-classification", str(tmp_path / "out"), device="cpu")(images)
    for ours, theirs in zip(editor.predict(images), stock, strict=True):
        expected = {one["label"]: one["score"] for one in ours["top"]}
        assert {one["label"]: one["score"] for one in theirs} == pytest.approx(expected, abs=1e-4)
    assert f"base_model: {name}" in (tmp_path / "out" / "README.md").read_text(encoding="utf-8")


def test_a_stock_resnet_gains_three_classes_and_keeps_its_thousand(groceries, real_data, tmp_path):
    stock, names = timm.create_model(f"hf-hub:{RESNET}", pretrained=True), ["Kiwi", "Leek", "Ginger"]
    old = {}
    for photo in read_items(real_data / "flickr1k").items[::25]:
        old.setdefault(photo.label, []).append(photo.open())
    editor = Editor.create(stock)
    forgetting = editor.add(groceries("train", names, 5), check=old, max_drop=3)["forgetting"]
    assert forgetting["after"] >= forgetting["before"] - 0.03 > 0.6
    assert editor.evaluate(groceries("test", names, 5))["novel_accuracy"] > 0.6
    editor.export(tmp_path / "out")
    exported = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True)
    assert exported.num_classes == 1003
    assert all(
        value[: len(stock.state_dict()[key])].equal(stock.state_dict()[key])
        for key, value in exported.state_dict().items()
        if value.ndim
    )
    assert exported.pretrained_cfg["label_names"] == [*timm.data.ImageNetInfo().label_descriptions(), *names]


@pytest.mark.parametrize("name", [RESNET, "facebook/dinov2-small"])
def test_the_transform_forgets_less_in_a_users_own_loop(groceries, name):
    moved, stock = {}, read_stock(name, 56)
    old, new = (
        torch.stack([stock.prepare(i) for some in groceries("train", names, 4).values() for i in some])
        for names in (BASE, NEW)
    )
    for fraction in (0.0, 0.1):
        backbone = copy.deepcopy(stock)
        model = backbone.model
        before, keys = backbone.logits(old), list(model.state_dict())
        rotate_model(model, "auto", [old], rank=64)
        assert torch.equal(backbone.logits(old), before)
        protect(model, old.split(1), fraction)
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-4), []
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(F.cross_entropy(backbone.logits(new), torch.arange(2).repeat_interleave(4)))
            losses[-1].backward()
            optimizer.step()
        assert losses[-1] < losses[0]
        assert list(fold_model(model).state_dict()) == keys
        moved[fraction] = (backbone.logits(old) - before).norm()
    assert moved[0.1] < 0.7 * moved[0.0]


def test_distilbert_forgets_less_under_the_trainer(real_data):
    results = compare(real_data / "banking77", old=10, new=2, per_class=5, steps=10)
    assert results["warp"]["old"] > results["unprotected"]["old"]
    assert results["warp"]["new"] >= results["frozen"]["new"]


def test_the_recipe_that_keeps_the_thousand(real_data, cli, tmp_path):
    data = tmp_path / "data"
    for split in ("train", "test"):
        thinned(real_data / "grocery" / f"{split}.parquet", 5, data / "grocery")
    (data / "flickr1k").mkdir()
    pq.write_table(pq.read_table(real_data / "flickr1k" / "test.parquet")[:200], data / "flickr1k" / "test.parquet")
    changes = ["--set", "model.image_size=96", "--set", "protocol.draws=1", "--method", "reference"]
    results = cli("run", "imagenet-plus-10", "--data", data, "--out", tmp_path, *changes, "--json").json
    first, last = results["methods"]["reference"]["sessions"]
    assert (first["count"], first["novel_accuracy"]) == (100, None)
    assert last["base_accuracy"] > first["base_accuracy"] - 0.025
    assert last["novel_accuracy"] > 0.3
    assert len(Editor.load(tmp_path / "workspace").classes()) == 1010
