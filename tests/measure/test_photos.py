"""Each script that measures accuracy on photos runs to its end on a tiny model. No figure is judged here."""

from dataclasses import dataclass

import datasets
import pytest

from recipes.measure import choosing, features
from recipes.measure.photos import backbones, class_names, head_constants, own_classes
from tests.builders import photos
from tests.encoders.test_class_names import saved

NAMES = [f"kind{index}" for index in range(12)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    columns = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=NAMES)})
    splits = {
        "grocery/train": photos(NAMES, 15),
        "grocery/test": photos(NAMES, 2, first=20),
        "flickr1k/test": photos(NAMES, 8, first=30),
    }
    for split, classes in splits.items():
        rows = [{"image": image, "label": name} for name, images in classes.items() for image in images]
        datasets.Dataset.from_list(rows, columns).to_parquet(root / f"{split}.parquet")
    return root


@pytest.fixture(scope="module")
def model(model_folder, tmp_path_factory):
    return features.Features(str(model_folder), tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    for module in (own_classes, head_constants):
        monkeypatch.setattr(module, "draws", lambda final: range(1))
        monkeypatch.setattr(module, "TENS", {"grocery": " ".join(NAMES[:10])})


def cells(lines):
    return [line.strip("| ").split(" | ") for line in lines[2:]]


def test_cached_features_are_not_computed_again(data, model, monkeypatch):
    train = features.read_split(data, "grocery", "train")
    first = model.of(train, [3, 1], views=2)
    monkeypatch.setattr(features.Features, "_computed", None)
    assert (features.Features(model.model, model.folder.parents[1]).of(train, [1, 3], views=2) == first[::-1]).all()


def test_the_search_climbs_to_the_best_constant(capsys):
    @dataclass(frozen=True)
    class Constants:
        size: float = 1.0

    choosing.choose(Constants(), lambda one: {"a": -10 * abs(one.size - 1.25), "b": -20 * abs(one.size - 1.25)})
    assert f"Chosen: {Constants(1.25)}" in capsys.readouterr().out


def test_backbones(data, model_folder, tmp_path):
    ((_, five, one, views, cost, _),) = cells(backbones.measure(data, tmp_path, [str(model_folder)], draws=1, every=1))
    assert min(float(five), float(one)) > 100 / len(NAMES)
    assert (views, cost) == ("6", "1.0×")


def test_head_constants(data, model, monkeypatch):
    scored = []
    monkeypatch.setattr(head_constants, "choose", lambda start, scores: scored.append(scores(start)))
    head_constants.choose_constants(data, [model])
    assert [list(points) for points in scored] == [["grocery"]]


def test_class_names(data, tmp_path, monkeypatch):
    scored = []
    saved(tmp_path / "siglip")
    monkeypatch.setattr(class_names, "DOMAINS", {"grocery": 2})
    monkeypatch.setattr(class_names, "EPISODES", 1)
    monkeypatch.setattr(class_names, "choose", lambda start, scores: scored.append(scores(start)))
    class_names.choose_prior(data, backbones.QuickFeatures(str(tmp_path / "siglip"), tmp_path))
    assert [list(points) for points in scored] == [["grocery"]]


@pytest.mark.parametrize("final", [True, False])
def test_own_classes(data, model, monkeypatch, final):
    for name, value in {"SMALL_DRAWS": 1, "_TRAINED_ON": 4, "_FAMILY_PHOTOS": 4, "VARIED_SHOTS": (3,)}.items():
        monkeypatch.setattr(own_classes, name, value)
    trials = own_classes.Trials(data, model, final)
    found = [*trials.ten_more("grocery"), *trials.varied("grocery"), *trials.withheld()]
    found += trials.one_more("grocery", 3, own_classes.regression)
    found += trials.one_more("grocery", 2, own_classes.briefly_trained)
    assert [len(row) for row in cells(own_classes.table(found))] == [5] * 11
    assert own_classes.points(found, own_classes.Constants()).keys() == {"grocery", "flickr1k"}
