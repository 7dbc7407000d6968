"""The two benchmarks of the transform, on a tiny language model."""

import copy
import importlib
import json

import pandas as pd
import pytest
import torch

from tests.rotation.cases import language_model
from tests.rotation.test_guide import PLAY, ROOT, saved_model


@pytest.fixture
def recipe(monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.syspath_prepend(ROOT / "recipes")
    return importlib.import_module


def tiny_study(recipe, kind, blocks, folder, monkeypatch):
    text = recipe("recipes.measure.forgetting.text")
    monkeypatch.setitem(text.LANGUAGE_MODELS, "tiny", (saved_model(kind, folder / "model"), blocks))
    monkeypatch.setattr(text.Language, "_text", lambda self, name, split: PLAY if name == "new" else PLAY[::-1].upper())
    study = text.Language("tiny", 0, "test", folder, folder)
    study.BLOCKS, study.STEPS, study.SAMPLES = 1, 2, 8
    return study


def test_every_method_learns_and_a_sweep_resumes(recipe, tmp_path, monkeypatch):
    forgetting, log = recipe("recipes.measure.forgetting.sweep"), tmp_path / "runs.jsonl"
    study = tiny_study(recipe, "llama", "model.layers", tmp_path, monkeypatch)
    methods = list(forgetting.METHODS)
    for _ in range(2):
        forgetting.sweep(study, [f"{method} @ 1e-2" for method in methods], 1, log)
    original, *runs = (json.loads(line)["found"] for line in log.read_text().splitlines())
    assert len(runs) == len(methods)
    assert all(run["new"] < original["new"] and run["own_kl"] > abs(original["own_kl"]) for run in runs)
    assert study.measure(study.tail, 1)["new"] == pytest.approx(original["new"], abs=1e-4)  # no run touched it
    assert len(recipe("recipes.measure.forgetting.report").read(log, "test", [0], 1)["tiny"]) == 1 + len(methods)


@pytest.mark.parametrize(("kind", "blocks"), [("gpt2", "transformer.h"), ("llama", "model.layers")])
def test_the_shortcuts_measure_what_the_whole_model_would(kind, blocks, recipe, tmp_path, monkeypatch):
    study = tiny_study(recipe, kind, blocks, tmp_path, monkeypatch)
    tuned, whole = study.model(), copy.deepcopy(study.whole)
    for model, last in ((tuned, study.layers[-1]), (whole, f"{blocks}.1.{study.layers[-1].split('.0.')[1]}")):
        model.get_submodule(last).weight.mul_(-20)
    new, old = (study._windows(name, "test", dict(study.HELD_OUT)[name]) for name in ("new", "wikipedia"))
    before, after = (model(old).logits[:, :-1].log_softmax(-1).flatten(0, 1) for model in (study.whole, whole))
    found = study.measure(tuned, 1)
    assert found["new"] == pytest.approx(whole(new, labels=new).loss.item(), abs=1e-3)
    rise, divergence = (before - after).gather(1, old[:, 1:].reshape(-1, 1)), (before.exp() * (before - after)).sum(1)
    assert found["wikipedia"] == pytest.approx(rise.mean().item(), abs=1e-3)
    assert found["wikipedia_kl"] == pytest.approx(divergence.mean().item(), rel=0.02)


def test_methods_are_compared_where_they_first_learn_as_much(recipe):
    at_level = recipe("recipes.measure.forgetting.report").at_level
    points = pd.DataFrame({"new": [5.0, 4.6, 4.2, 4.5], "old": [0.0, 0.1, 0.5, 0.9]})
    assert at_level(points, 4.5, -1).old == pytest.approx(0.2)
    assert at_level(points, 4.1, -1).isna().all()


def test_the_speed_benchmark_counts_what_each_method_holds(recipe):
    speed = recipe("step_speed")
    models = speed.contenders(language_model("gpt2"), ["transformer.h.1"])
    loops = {name: speed.Loop(model, fused=True) for name, model in models.items()}
    peaks, ids = {}, torch.zeros(1, 2, dtype=torch.long)
    for name, loop in loops.items():
        loop.step(ids)
        peaks[name] = loop.peak_bytes(ids)
    stock, tuned = sum(weight.nbytes for weight in models["full"].parameters()), 4 * 12 * 40**2
    assert peaks["full"] == pytest.approx(stock + 3 * tuned, rel=0.1)  # a gradient and two moments
    assert peaks["warp"] > peaks["full"] + tuned
    assert [row["method"] for row in speed.compare(models, [64], 1)] == list(models)
