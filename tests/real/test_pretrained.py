"""Pretrained models on real photos and sentences. These are small; docs/results.md has the benchmarks."""

import runpy
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers

from warpedit import Editor, fold_model, protect, rotate_model
from warpedit.backbones.loading import read_stock
from warpedit.data.sources import read_items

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
        (RESNET, None),
        ("timm/resnet50.a1_in1k", 128),
        ("microsoft/resnet-50", 128),
        ("google/vit-base-patch16-224", 96),
        ("facebook/dinov2-small", 112),
    ],
)
def test_init_add_export_and_the_stock_pipeline(groceries, tmp_path, name, size):
    Editor.create(name, base=groceries("train", BASE, 4), image_size=size).save(tmp_path / "work")
    editor = Editor.load(tmp_path / "work")
    editor.add(groceries("train", NEW, 3))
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
    for photo in read_items(real_data / "flickr1k").items[::12]:
        old.setdefault(photo.label, []).append(photo.open())
    editor = Editor.create(stock)
    forgetting = editor.add(groceries("train", names, 5), check=old, max_drop=3)["forgetting"]
    assert forgetting["after"] > 0.75
    assert editor.evaluate(groceries("test", names, 8))["novel_accuracy"] > 0.6
    editor.export(tmp_path / "out")
    exported = timm.create_model(f"local-dir:{tmp_path / 'out'}", pretrained=True)
    assert exported.num_classes == 1003
    assert all(
        value[: len(stock.state_dict()[key])].equal(stock.state_dict()[key])
        for key, value in exported.state_dict().items()
        if value.ndim
    )
    assert exported.pretrained_cfg["label_names"] == [*timm.data.ImageNetInfo().label_descriptions(), *names]


@pytest.mark.parametrize("name", [RESNET, "microsoft/resnet-50", "facebook/dinov2-small"])
def test_the_transform_forgets_less_in_a_users_own_loop(groceries, name):
    moved = {}
    for fraction in (0.0, 0.1):
        backbone = read_stock(name, 70)
        model = backbone.model
        old, new = (
            torch.stack([backbone.prepare(i) for some in groceries("train", names, 4).values() for i in some])
            for names in (BASE, NEW)
        )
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
    compare = runpy.run_path(Path(__file__).parents[2] / "recipes" / "banking77.py")["compare"]
    results = compare(real_data / "banking77", old=10, new=2, per_class=8, steps=12)
    assert results["warp"]["old"] > results["unprotected"]["old"]
    assert results["warp"]["new"] >= results["frozen"]["new"]


def test_the_recipe_that_keeps_the_thousand(real_data, cli, tmp_path):
    changes = ["--set", "model.image_size=96", "--set", "protocol.draws=1", "--method", "reference"]
    results = cli("run", "imagenet-plus-10", "--data", real_data, "--out", tmp_path, *changes, "--json").json
    first, last = results["methods"]["reference"]["sessions"]
    assert (first["count"], first["novel_accuracy"]) == (500, None)
    assert last["base_accuracy"] > first["base_accuracy"] - 0.02
    assert last["novel_accuracy"] > 0.3
    assert len(Editor.load(tmp_path / "workspace").classes()) == 1010
