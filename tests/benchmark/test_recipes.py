import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.benchmark import miniatures
from warpedit import Editor, WarpeditError
from warpedit.benchmark import experiment
from warpedit.benchmark.recipe import load_recipe, recipe_names
from warpedit.sessions import base

SMALL = ["protocol.base_classes=4", "protocol.ways=2", "protocol.draws=2"]
PAPERS = [name for name in recipe_names() if "-resnet" in name]
RECIPE = 'title = "Mine"\n[model]\nname = "test_resnet"\n[protocol]\nbase_classes = 4\n[methods.default]\n'


def arguments(recipe, data, out, *changes):
    return [
        "run",
        recipe,
        "--data",
        data,
        "--out",
        out,
        *(part for one in [*SMALL, *changes] for part in ("--set", one)),
    ]


def resnet20(data, out, *changes):
    methods = [part for name in ("prototype", "warp", "gkeal", "default") for part in ("--method", name)]
    return [*arguments("cifar100-resnet20", data, out, "base.epochs=3", "paper.steps=2", *changes), *methods]


@pytest.fixture
def data(tmp_path):
    miniatures.write("splits", tmp_path / "data")
    return tmp_path / "data"


@pytest.mark.parametrize("name", PAPERS)
def test_each_paper_recipe_runs_on_a_miniature_of_its_layout(cli, tmp_path, name):
    recipe = load_recipe(name)
    lists = miniatures.write(recipe.data.layout, tmp_path / "data")
    changes = ["base.epochs=1", "model.image_size=16", "paper.steps=2", "paper.rank=8"]
    changes += ["model.name=resnet18", "model.pretrained=false"] * recipe.model.pretrained
    results = cli(*arguments(name, tmp_path / "data", tmp_path / "out", *changes), "--splits", lists, "--json").json
    assert results == json.loads((tmp_path / "out" / "results.json").read_text())
    assert list(results["methods"]) == list(recipe.methods)
    for method in results["methods"].values():
        assert [len(session["per_class"]) for session in method["sessions"]] == [4, 6, 8]
        assert all(task["with_identity"] >= task["accuracy"] for task in method["sessions"][-1]["tasks"])
    assert {path.stem for path in (tmp_path / "out").glob("*.png")} == {"sessions", "tasks", "frozen", "methods"}
    assert [one["examples"] for one in Editor.load(tmp_path / "out" / "workspace").classes()] == [6] * 4 + [5] * 4


def test_the_workspace_and_base_weights_give_the_tables_figures(cli, data, tmp_path):
    results = cli(*resnet20(data, tmp_path / "a"), "--json").json["methods"]
    assert "74.21 → 49.33" in (tmp_path / "a" / "results.md").read_text(encoding="utf-8")
    record = Editor.load(tmp_path / "a" / "workspace").evaluate(data)
    assert results["default"]["last_by_draw"][0].items() <= record.items()
    warp, prototype = ([one["accuracy"] for one in results[name]["last_by_draw"]] for name in ("warp", "prototype"))
    assert results["warp"]["gain"]["mean"] == pytest.approx((sum(warp) - sum(prototype)) / 2)
    again = cli(*resnet20(data, tmp_path / "b"), "--base-weights", tmp_path / "a" / "base.safetensors", "--json")
    assert "Base epoch" not in again.err
    assert all(again.json["methods"][name]["sessions"] == results[name]["sessions"] for name in results)


def test_a_run_resumes_from_base_training_and_from_a_method(cli, data, tmp_path, monkeypatch):
    straight = cli(*resnet20(data, tmp_path / "a"), "--json").json["methods"]
    schedule, run, calls = base._schedule, experiment.Experiment.run, []

    def fail():
        raise WarpeditError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(base, "_schedule", lambda settings, epoch: fail() if epoch > 2 else schedule(settings, epoch))
        assert cli(*resnet20(data, tmp_path / "b")).code == 1
    monkeypatch.setattr(
        experiment.Experiment, "run", lambda *a: fail() if calls.append(a[1:3]) or len(calls) == 4 else run(*a)
    )
    assert "Resuming base training after epoch 2" in cli(*resnet20(data, tmp_path / "b")).err
    resumed = cli(*resnet20(data, tmp_path / "b"), "--json").json["methods"]
    assert len(calls) == 9  # eight parts, and the one that was stopped
    assert (tmp_path / "a" / "base.safetensors").read_bytes() == (tmp_path / "b" / "base.safetensors").read_bytes()
    assert all(resumed[name]["sessions"] == straight[name]["sessions"] for name in straight)


def test_every_ablation_runs_and_freezes_its_share(cli, data, tmp_path):
    changes = ["model.name=warpedit_resnet20", "model.pretrained=false", "model.image_size=32", "protocol.draws=1"]
    changes += ["paper.steps=1", 'paper.layers=["stages.1"]']
    methods = cli(*arguments("ablations", data, tmp_path / "out", *changes), "--json").json["methods"]
    for name, share in {"warp": 0.1, "alpha-0.01": 0.01, "alpha-0.5": 0.5, "snip": 0.9, "gpm": 0.1}.items():
        assert methods[name]["frozen_share"][0] == pytest.approx(share, abs=0.005)
    assert methods["warp"]["frozen_share"][-1] > methods["rotated-weight"]["frozen_share"][-1]
    assert (tmp_path / "out" / "fraction.png").exists()

    alone = cli(*arguments("ablations", data, tmp_path / "alone", *changes), "--method", "alpha-0.3", "--json").json
    for key in ("sessions", "frozen_share"):  # above, it borrowed an earlier method's bases
        assert alone["methods"]["alpha-0.3"][key] == methods["alpha-0.3"][key]


def test_a_tracker_gets_each_epochs_loss(cli, data, tmp_path):
    command = [*arguments("cifar100-resnet20", data, tmp_path / "out", "base.epochs=2"), "--method", "prototype"]
    assert "no-such-tracker" in cli(*command, "--tracker", "no-such-tracker").err
    said = cli(*command, "--tracker", "tensorboard").err
    events = EventAccumulator(str(tmp_path / "out" / "warpedit")).Reload().Scalars("base/loss")
    assert [event.step for event in events] == [1, 2]
    assert all(f"Base epoch {event.step}: loss {event.value:.4f}" in said for event in events)


@pytest.mark.parametrize(
    ("text", "message"),
    [("99999\n", "lacks"), ("0\n1\n", "does not fit"), ("4\n5\n", "does not fit"), (None, "missing")],
)
def test_shot_lists_are_checked_against_the_data(cli, data, tmp_path, text, message):
    (data / "lists" / "session_2.txt").unlink()
    if text:
        (data / "lists" / "session_2.txt").write_text(text)
    outcome = cli(*resnet20(data, tmp_path / "out"), "--splits", data / "lists")
    assert ("session_2.txt" in outcome.err, message in outcome.err) == (True, True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", recipe_names())
def test_every_built_in_recipe_is_valid_and_starts_with_its_command(name):
    assert load_recipe(name).methods
    path = Path(__file__).parents[2] / "recipes" / f"{name}.toml"
    assert path.read_text(encoding="utf-8").startswith(f"# warpedit run {name} ")


def test_a_recipe_saved_by_windows_reads_the_same(tmp_path):
    (tmp_path / "a.toml").write_text(RECIPE)
    (tmp_path / "b.toml").write_text(RECIPE, encoding="utf-8-sig", newline="\r\n")
    assert load_recipe(str(tmp_path / "a.toml")) == load_recipe(str(tmp_path / "b.toml"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (RECIPE.encode("utf-16"), "UTF-8"),
        (RECIPE.replace('"Mine"', "“Mine”").encode(), "line 1"),
        (RECIPE.replace("= 4", "=\xa04").encode(), r"=\\xa04"),
        ((RECIPE + "haed = 1").encode(), "haed"),
        ((RECIPE + "tuning = { rnak = 1 }").encode(), "rnak"),
        ((RECIPE + "gkeal = { kernels = 1000000 }").encode(), "10000"),
        ((RECIPE + '[data]\nfolder = "../.."').encode(), "data.folder"),
        ((RECIPE + '[methods."../x"]').encode(), "methods"),
        (RECIPE.replace("test_resnet", "/models/a").encode(), "model.name"),
        (RECIPE.replace("test_resnet", "local-dir:a").encode(), "model.name"),
        (b"#" * 2**21, "1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_or_hostile_recipe_is_refused_with_its_cause(tmp_path, data, message):
    (tmp_path / "a.toml").write_bytes(data)
    with pytest.raises(WarpeditError, match=message):
        load_recipe(str(tmp_path / "a.toml"))


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="needs Linux, and no GPU")
def test_two_processes_give_one_processs_statistics_and_metrics(cli, data, tmp_path):
    """Base training differs a little, since BatchNorm sees half of each batch, so both use the pair's weights."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    changes = [
        "protocol.ways=1",
        "protocol.draws=1",
        "methods.default.tuning.precision=float32",
        "paper.precision=float32",
    ]
    launch = ["-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port", port]
    command = map(str, [sys.executable, *launch, "-m", "warpedit", *resnet20(data, tmp_path / "two", *changes)])
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(list(command), env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    two = json.loads((tmp_path / "two" / "results.json").read_text())
    weights = tmp_path / "two" / "base.safetensors"
    one = cli(*resnet20(data, tmp_path / "one", *changes), "--base-weights", weights, "--json").json
    assert (one["processes"], two["processes"]) == (1, 2)
    for name, method in two["methods"].items():
        assert method["sessions"] == one["methods"][name]["sessions"]
        assert method["sessions"][-1]["count"] == 23

    def state(run, role):
        manifest = json.loads((tmp_path / run / "workspace" / "warpedit.json").read_text())
        stored = (manifest["setup"] | manifest["sessions"][-1])[role]
        return safetensors.torch.load_file(tmp_path / run / "workspace" / "state" / stored["name"])

    assert state("two", "head")["counts"].tolist() == [6] * 4 + [5] * 4
    # Rounding scales with a tensor's largest entries, and can swap a few tied coordinates in a mask. One photo
    # counted twice would move the head by a few percent, and tuning moves a layer by 1% or more.
    for role, tolerance in (("head", 1e-4), ("tuned", 3e-3)):
        ours, theirs = state("two", role), state("one", role)
        assert ours.keys() == theirs.keys()
        for key, value in theirs.items():
            assert (ours[key] - value).double().norm() <= tolerance * value.double().norm(), (role, key)
    for ours, theirs in zip(state("two", "bases").values(), state("one", "bases").values(), strict=True):
        torch.testing.assert_close(ours @ ours.mT, theirs @ theirs.mT, atol=1e-3, rtol=0)
