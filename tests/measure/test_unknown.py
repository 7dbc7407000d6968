"""Each script that measures finding or "unknown" runs to its end on a tiny model, and gives every figure."""

import datasets
import numpy as np
import pytest

from recipes.measure.features import Features
from recipes.measure.unknown import bursts, cost, finding, rejection
from tests.builders import photos
from warpedit.catalogue.unknown import Constants

NAMES = [f"product {index}" for index in range(8)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    splits = {
        "grocery/train": photos(NAMES, 5),
        "grocery/test": photos(NAMES, 10, first=10),
        "flickr1k/test": photos([f"scene {index}" for index in range(20)], 1),
    }
    for split, classes in splits.items():
        features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=list(classes))})
        rows = [{"image": image, "label": name} for name, images in classes.items() for image in images]
        datasets.Dataset.from_list(rows, features).to_parquet(root / f"{split}.parquet")
    return root


@pytest.fixture(scope="module")
def features(model_folder, tmp_path_factory):
    return Features(str(model_folder), tmp_path_factory.mktemp("cache"))


def test_rejection(data, features):
    trial = next(rejection.trials(data, features, rejection.Case("grocery", 3, 5, wrong=1)))
    assert trial.classifier.classes.counts.tolist() == [6, 5, 5]
    figures = rejection.figures(trial)
    assert len(figures) == 7
    assert all(0 <= figure <= 100 for figure in figures)
    points = rejection.points([("grocery", trial, [trial.calibrated(held_out=False)])], Constants())
    assert np.isfinite(points["grocery"])


def test_finding(data, features):
    sets = [finding.labelled(data, features, "grocery", part) for part in ("train", "test")]
    assert np.shape(list(finding.harder(*sets, draws=1).values())) == (2, 1, 2)
    figures = finding.measure(*sets, draws=1)
    assert figures.shape == (1, 10)
    assert figures[0, 1] > 50


@pytest.mark.parametrize("by_scene", [False, True])
def test_no_input_is_both_an_example_and_in_the_library_that_constants_are_chosen_on(by_scene):
    train = finding.Labelled(np.random.default_rng(0).random((60, 8)), np.repeat(["cup", "pen"], 30))
    pool, library = finding.divided(train, by_scene)
    assert sorted([*pool.vectors[:, 0], *library.vectors[:, 0]]) == sorted(train.vectors[:, 0])
    assert set(pool.labels) == set(library.labels) == {"cup", "pen"}


def test_average_precision():
    assert finding.average_precision(np.array([0.9, 0.1, 0.5]), np.array([True, True, False])) == pytest.approx(5 / 6)


def test_the_best_threshold_is_found_for_each_class():
    trial = finding.Trial(finding.Labelled(None, np.array(["a", "b"])), finding.Labelled(None, np.array([*"abab"])))
    scores = np.array([[0.4, 0.1], [0.3, 0.9], [0.2, 0.1], [0.1, 0.2]])
    assert trial.best_f1(scores) == pytest.approx((4 / 5 + 1) / 2)


def test_bursts(data, model_folder):
    assert np.shape(bursts.measure(data, str(model_folder), draws=1)) == (1, 2)


def test_cost():
    results = cost.measure(sizes=(500, 1000), classes=(3, 6))
    assert results["library"][1000]["peak_over_vectors"] > 1
    assert results["catalogue_bytes"] < 1_000_000
