"""Each script that measures a cost runs to its end on a tiny model, and gives every figure. None is judged here."""

import datasets
import pytest

from recipes.measure.cost import app_export, serving, speed
from tests.builders import photos

NAMES = [f"product {index}" for index in range(8)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=NAMES)})
    for split, classes in {"train": photos(NAMES), "test": photos(NAMES, 2, first=10)}.items():
        rows = [{"image": image, "label": name} for name, images in classes.items() for image in images]
        datasets.Dataset.from_list(rows, features).to_parquet(root / "grocery" / f"{split}.parquet")
    return root


def test_speed(data, model_folder):
    results = speed.measure(data, str(model_folder), base_classes=3, baseline_steps=1)
    assert results["times_as_fast"].keys() == {"default", "paper"}
    assert min(results["cpu_seconds"].values()) > 0


def test_app_export(data, model_folder, tmp_path):
    results = app_export.measure(data, str(model_folder), classes=4, scratch=tmp_path)
    assert (results["classes"], results["photos"]) == (4, 8)
    assert results["app"]["same_label"] == 1
    assert results["int8"]["megabytes"] < results["app"]["megabytes"]


def test_serving(data, model_folder, tmp_path):
    results = serving.measure(data, str(model_folder), rounds=1, requests=20, scratch=tmp_path)
    assert results["cpu_time_against_predict"].keys() == {"one_client", "eight_clients"}
    assert list(results["megabytes_after_requests"]) == list(range(2, 21, 2))
