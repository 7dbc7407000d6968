"""Each script that measures a cost runs to its end on a tiny model, and gives every figure. None is judged here."""

import datasets
import pytest

from recipes.measure.cost import app_export, catalogues, growth, serving, speed
from recipes.measure.features import Features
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


def test_growth(data, model_folder, tmp_path):
    features = Features(str(model_folder), tmp_path / "cache")
    results = growth.measure(data, features, tmp_path, classes=(3, 30), examples=60, sessions=(2, 4))
    assert results["classes"]["most_session_bytes"]["ratio"] > 1
    assert (results["examples"]["listed"], results["examples"]["left"]) == (60, 57)
    assert results["sessions"]["prune_to_half_seconds"].keys() == {"2", "4", "ratio"}


def test_catalogues(data, model_folder, tmp_path):
    results = catalogues.measure(data, str(model_folder), tmp_path, count=3, classes=3)
    assert (results["vectors"], results["catalogues"]) == ([15, 6, 96], 3)
    assert results["megabytes_with_one"] > results["largest_file_megabytes"] > 0
