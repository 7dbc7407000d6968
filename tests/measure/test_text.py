"""Each script that measures on sentences runs to its end on a tiny encoder. No figure is judged here."""

import datasets
import numpy as np
import pytest

from recipes.measure.features import Features
from recipes.measure.text import banking, sessions, setfit_peer
from tests.encoders.text_builders import TOPICS, sentences, tiny_sentence_model


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    columns = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=list(TOPICS))})
    for split, classes in {"train": sentences(TOPICS, 12), "test": sentences(TOPICS, 3, first=20)}.items():
        rows = [{"text": text, "label": name} for name, texts in classes.items() for text in texts]
        datasets.Dataset.from_list(rows, columns).to_parquet(root / "banking77" / f"{split}.parquet")
    return root


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Features(str(tiny_sentence_model(tmp_path_factory.mktemp("encoder"))), tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def four_base_intents(monkeypatch):
    for module in (banking, sessions):
        monkeypatch.setattr(module, "BASE", 4)


def test_measuring_sessions(data, model):
    found = sessions.measure(data, model, count=1, warp=True)
    assert len(sessions.table(found)) == 2 + 5
    assert all(np.shape(hits) == (1, 6) and np.mean(hits) > 1 / 6 for hits in found.values())


def test_choosing_constants(data, model):
    assert {"default", "another intent's name", "_RIDGE = 0.3"} < sessions.choose(data, model, 1, warp=False).keys()


def test_our_side_of_the_comparison_with_setfit(data, model):
    taught = banking.shots(banking.read(data, "train"), 0)
    found = setfit_peer.warpedit(taught, banking.read(data, "test"), model.model)
    assert found["accuracy"] > 100 / 6
