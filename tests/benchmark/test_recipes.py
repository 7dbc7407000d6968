import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.benchmark import miniatures
from tests.builders import scores
from warpedit import Editor, WarpeditError
from warpedit.benchmark import experiment, runner
from warpedit.benchmark.plots import write_plots
from warpedit.benchmark.recipe import load_recipe, recipe_names
from warpedit.encoders import small_resnets
from warpedit.tuning import base

SMALL = ["protocol.base_classes=4", "protocol.ways=2", "protocol.draws=2", "model.image_size=16"]
TINY = ["model.name=test_resnet", "model.pretrained=false", "model.image_size=32"]  # with ResNet-18's stage names
BRIEF = ["base.epochs=3", "paper.steps=2", "methods.default.tuning.steps=2"]
METHODS = ["prototype", "warp", "gkeal", "default"]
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


def resnet20(data, out, *changes, methods=METHODS):
    chosen = [part for name in methods for part in ("--method", name)]
    return [*arguments("cifar100-resnet20", data, out, *BRIEF, *changes), *chosen]


@pytest.fixture(scope="module", autouse=True)
def no_plots():
    """They take longer than a miniature run. One test draws them all."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "write_plots", lambda summary, out: None)
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return miniatures.write("splits", tmp_path_factory.mktemp("data")).parent


@pytest.fixture(scope="module")
def straight(data, tmp_path_factory):
    """The folder and the results of an undisturbed run of `resnet20`."""
    out, recipe = tmp_path_factory.mktemp("straight"), load_recipe("cifar100-resnet20", SMALL + BRIEF, METHODS)
    return out, runner.run_recipe(recipe, data, out)["methods"]


@pytest.fixture
def narrow(monkeypatch):
    """The papers' networks with all their layers, and a few channels in each."""
    basic, block, network = small_resnets._basic, small_resnets._TripleBlock, small_resnets.SmallResNet

    def fewer(width):
        return width if width < 32 else width // 16

    monkeypatch.setattr(small_resnets, "_basic", lambda widths, *rest: basic([8, 12, 16, 24][: len(widths)], *rest))
    monkeypatch.setattr(small_resnets, "_TripleBlock", lambda inputs, width: block(fewer(inputs), fewer(width)))
    monkeypatch.setattr(small_resnets, "SmallResNet", lambda *a: network(*a[:2], fewer(a[2]), a[3]))


@pytest.mark.parametrize("name", PAPERS)
def test_each_paper_recipe_tunes_stages_that_its_network_has(name):
    recipe = load_recipe(name)
    with torch.device("meta"):
        model = timm.create_model(recipe.model.name.removeprefix("timm/"))
        assert model.eval()(torch.zeros(2, 3, 32, 32)).shape == (2, model.num_classes)
    assert set(recipe.paper.get("layers", [])) <= dict(model.named_modules()).keys()


@pytest.mark.parametrize("name", PAPERS)
def test_each_paper_recipe_runs_on_a_miniature_of_its_layout(cli, narrow, tmp_path, name):
    recipe = load_recipe(name)
    lists = miniatures.write(recipe.data.layout, tmp_path / "data")
    changes = ["base.epochs=1", "paper.steps=1", "paper.rank=8", "methods.default.tuning.steps=1"]
    changes += TINY * (recipe.model.name not in small_resnets.NAMES)
    results = cli(*arguments(name, tmp_path / "data", tmp_path / "out", *changes), "--splits", lists, "--json").json
    assert results == json.loads((tmp_path / "out" / "results.json").read_text())
    assert list(results["methods"]) == list(recipe.methods)
    for method in results["methods"].values():
        assert [len(session["per_class"]) for session in method["sessions"]] == [4, 6, 8]
        assert all(task["with_identity"] >= task["accuracy"] for task in method["sessions"][-1]["tasks"])
    assert [one["examples"] for one in Editor.load(tmp_path / "out" / "workspace").classes()] == [6] * 4 + [5] * 4


def test_the_workspace_and_base_weights_give_the_tables_figures(cli, data, straight, tmp_path):
    out, results = straight
    assert "74.21 → 49.33" in (out / "results.md").read_text(encoding="utf-8")
    record = Editor.load(out / "workspace").evaluate(data)
    assert results["default"]["last_by_draw"][0].items() <= record.items()
    warp, prototype = ([one["accuracy"] for one in results[name]["last_by_draw"]] for name in ("warp", "prototype"))
    assert results["warp"]["gain"]["mean"] == pytest.approx((sum(warp) - sum(prototype)) / 2)
    again = cli(*resnet20(data, tmp_path, methods=["warp"]), "--base-weights", out / "base.safetensors", "--json")
    assert "Base epoch" not in again.err
    assert again.json["methods"]["warp"]["sessions"] == results["warp"]["sessions"]


@pytest.mark.parametrize("other", ["weights", "base photos", "shots", "test photos"])
def test_a_run_into_the_same_folder_with_other_data_or_weights_is_computed_again(cli, straight, tmp_path, other):
    """Only the content changes. The paths, names, counts and settings stay."""
    data, weights = tmp_path / "data", shutil.copy(straight[0] / "base.safetensors", tmp_path)

    def run(out):
        command = resnet20(data, tmp_path / out, "protocol.draws=1", methods=["prototype"])
        outcome = cli(*command, "--base-weights", weights, "--json")
        editor = Editor.load(tmp_path / out / "workspace")
        return "Running prototype" in outcome.err, outcome.json["methods"]["prototype"]["sessions"], scores(editor)

    miniatures.write("splits", data)
    _, *first = run("out")
    assert run("out") == (False, *first)
    if other == "weights":
        state = safetensors.torch.load(Path(weights).read_bytes())
        safetensors.torch.save_file(state | {"stem.0.weight": state["stem.0.weight"].flip(1)}, weights)
    else:
        shutil.rmtree(data)
        miniatures.write("splits", data, other)
    again = run("out")
    assert again == run("fresh")
    assert again != (True, *first)
    assert len(list((tmp_path / "out").glob("workspace-*"))) == 1  # the first is set aside


def test_other_base_photos_train_another_base_model_in_the_same_folder(cli, straight, tmp_path):
    out = shutil.copytree(straight[0], tmp_path / "out")
    miniatures.write("splits", tmp_path / "data", "base photos")
    said = cli(*resnet20(tmp_path / "data", out, "protocol.draws=1", methods=["prototype"])).err
    assert ("Base epoch 1" in said, "Resuming" in said) == (True, False)
    assert (out / "base.safetensors").read_bytes() != (straight[0] / "base.safetensors").read_bytes()


def test_a_run_resumes_from_base_training_and_from_a_method(cli, data, straight, tmp_path, monkeypatch):
    out, expected = straight
    batches, run, calls = base._batches, experiment.Experiment.run, []

    def fail():
        raise WarpeditError("stopped")

    with monkeypatch.context() as patch:
        patch.setattr(base, "_batches", lambda *given: fail() if given[-2] == 2 else batches(*given))
        assert cli(*resnet20(data, tmp_path / "b")).code == 1
    monkeypatch.setattr(
        experiment.Experiment, "run", lambda *a: fail() if calls.append(a[1:3]) or len(calls) == 4 else run(*a)
    )
    assert "Resuming base training after epoch 2" in cli(*resnet20(data, tmp_path / "b")).err
    resumed = cli(*resnet20(data, tmp_path / "b"), "--json").json["methods"]
    assert len(calls) == 9  # eight parts, and the one that was stopped
    assert (out / "base.safetensors").read_bytes() == (tmp_path / "b" / "base.safetensors").read_bytes()
    assert all(resumed[name]["sessions"] == expected[name]["sessions"] for name in expected)


def test_every_ablation_runs_freezes_its_share_and_is_plotted(cli, data, tmp_path, monkeypatch):
    changes = [*TINY, "protocol.draws=1", "protocol.ways=4", "paper.steps=1", 'paper.layers=["layer2"]']
    with monkeypatch.context() as patch:
        patch.setattr(runner, "write_plots", write_plots)
        methods = cli(*arguments("ablations", data, tmp_path / "out", *changes), "--json").json["methods"]
    for name, share in {"warp": 0.1, "alpha-0.01": 0.01, "alpha-0.5": 0.5, "snip": 0.9}.items():
        assert methods[name]["frozen_share"][0] == pytest.approx(share, abs=0.005)
    assert 0 < methods["gpm"]["frozen_share"][0] < 0.15  # whole columns, and ties among them, are coarse here
    assert methods["warp"]["frozen_share"][-1] > methods["rotated-weight"]["frozen_share"][-1]
    plots = {path.stem for path in (tmp_path / "out").glob("*.png")}
    assert plots == {"sessions", "tasks", "frozen", "methods", "fraction"}

    alone = cli(*arguments("ablations", data, tmp_path / "alone", *changes), "--method", "alpha-0.3", "--json").json
    for key in ("sessions", "frozen_share"):  # above, it borrowed an earlier method's bases
        assert alone["methods"]["alpha-0.3"][key] == methods["alpha-0.3"][key]


def test_a_tracker_gets_each_epochs_loss(cli, data, tmp_path):
    command = resnet20(data, tmp_path / "out", "base.epochs=2", "protocol.draws=1", methods=["prototype"])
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
    lists = shutil.copytree(data / "lists", tmp_path / "lists")
    (lists / "session_2.txt").unlink()
    if text:
        (lists / "session_2.txt").write_text(text)
    outcome = cli(*resnet20(data, tmp_path / "out"), "--splits", lists)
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

    ours, theirs = (Editor.load(tmp_path / run / "workspace")._version for run in ("two", "one"))
    assert ours.classifier.head.counts.tolist() == [6] * 4 + [5] * 4
    # Rounding scales with a tensor's largest entries, and can swap a few tied coordinates in a mask. One photo
    # counted twice would move the head by a few percent, and tuning moves a layer by 1% or more.
    parts = {
        1e-4: lambda one: one.classifier.head.state(),
        3e-3: lambda one: one.origin.tuned.plan.weights_in(one.backbone),
    }
    for tolerance, part in parts.items():
        for key, value in part(theirs).items():
            error = np.linalg.norm(np.asarray(part(ours)[key] - value, float))
            assert error <= tolerance * np.linalg.norm(np.asarray(value, float)), key
    for name, space in theirs.snapshot.spaces().items():
        # The order of a sum turns the weakest directions by a few percent, since their eigenvalues nearly tie.
        basis, strongest = ours.snapshot.spaces()[name].U, space.U[..., : space.rank // 8]
        assert (strongest - basis @ basis.mT @ strongest).norm(dim=1).max() < 2e-4
