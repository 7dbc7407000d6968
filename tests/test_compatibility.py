"""The two promises: stored workspaces open, and programs keep working. Lines here are only ever added."""

import inspect
import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
import typer

import warpedit
from tests.builders import PROBES, contents, photo, photos
from warpedit.cli import app
from warpedit.records import Tuning
from warpedit.store.index import read_index
from warpedit.store.workspace import Workspace

FIXTURES = sorted(path.parent for path in Path(__file__).parent.glob("fixtures/format-*/*/warpedit.json"))
FORMAT_1 = [path for path in FIXTURES if path.parent.name == "format-1"]
FORMAT_3 = [path for path in FIXTURES if path.parent.name == "format-3"]


def slack(fixture):
    """An older torch rounds a bilinear resize differently, which the tiny random ViT of one fixture magnifies."""
    return 10 if fixture.name == "transformers" and torch.__version__ < "2.14" else 1


def test_there_is_a_fixture_for_each_head():
    assert {"whitened", "prototype", "gkeal", "appended"} <= {path.name for path in FIXTURES}


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_released_workspace_opens_and_continues(tmp_path, fixture):
    expected = json.loads(fixture.with_suffix(".json").read_bytes())
    work = shutil.copytree(fixture, tmp_path / "work")
    editor = warpedit.Editor.load(work)
    assert editor.classes() == expected["classes"]
    for answer, scores in zip(editor.predict(PROBES, top=999), expected["scores"], strict=True):
        assert {one["label"]: one["score"] for one in answer["top"]} == pytest.approx(scores, abs=2e-3 * slack(fixture))
    report = editor.add(photos(["nut"]) | {"Café": [photo("mug", 0), photo("mug", 7)]})
    assert (report["skipped"], [one["examples"] for one in report["classes"]]) == (1, [4, 5])
    editor.rollback(1)
    editor.save(work)
    assert [one["name"] for one in warpedit.Editor.load(work).classes()[-2:]] == ["mug", "gone"]


@pytest.mark.parametrize("fixture", FORMAT_1, ids=lambda path: path.name)
def test_every_session_of_format_1_keeps_its_answers(tmp_path, fixture):
    """Also after a format-2 session is saved on top, and with the old files untouched."""
    expected = json.loads(fixture.with_suffix(".sessions.json").read_bytes())
    work = shutil.copytree(fixture, tmp_path / "work")
    editor = warpedit.Editor.load(work)
    editor.add(photos(["nut"]))
    editor.save(work)
    assert contents(work / "state").items() >= contents(fixture / "state").items()
    editor = warpedit.Editor.load(work)
    for number, session in enumerate(expected):
        assert editor.log()[number].items() >= {k: v for k, v in session["log"].items() if k != "calibration"}.items()
        assert (editor.log()[number]["calibration"] or {}).items() >= (session["log"]["calibration"] or {}).items()
        editor.rollback(number)
        assert editor.classes() == session["classes"]
        for ours, theirs in zip(editor.predict(PROBES, top=99), session["answers"], strict=True):
            assert ours["label"] == theirs["label"]
            assert _by_id(ours) == pytest.approx(_by_id(theirs), abs=5e-4 * slack(fixture))


@pytest.mark.parametrize("fixture", FORMAT_3, ids=lambda path: path.name)
def test_every_session_of_format_3_keeps_its_answers(fixture):
    """One that counted an erased example is fitted on opening, so only its examples are fixed."""
    editor = warpedit.Editor.load(fixture)
    workspace = Workspace.open(fixture)
    for number, session in enumerate(json.loads(fixture.with_suffix(".sessions.json").read_bytes())):
        assert editor.log()[number].items() >= session["log"].items()
        editor.rollback(number)
        assert len(editor.examples()) == session["examples"]
        if not session["answers"] or read_index(workspace, workspace.session(number)).refit:
            continue
        for ours, theirs in zip(editor.predict(PROBES, top=999), session["answers"], strict=True):
            assert ours["familiarity"] == pytest.approx(theirs["familiarity"], abs=5e-3 * slack(fixture))
            assert {key: _by_id(ours)[key] for key in _by_id(theirs)} == pytest.approx(
                _by_id(theirs), abs=2e-3 * slack(fixture)
            )


def _by_id(answer):
    return {one["id"]: one["score"] for one in answer["top"]}


TABLE = "split=None, image_column=None, label_column=None"
SIGNATURES = {
    "rotate_model": "model, layers, calib_loader, *, rank='compact', output_basis='identity', loss_fn=None",
    "protect": "model, loader, fraction=0.1, *, loss_fn=None",
    "fold_model": "model",
    "rotation_summary": "model",
    "sample_inputs": "model, count=64, length=64, *, seed=0",
    "save_rotation": "model, path",
    "load_rotation": "model, source, *, revision=None",
    "Editor.create": "model, *, base=None, reference=None, head=None, tune=None, base_epochs=0, image_size=None, "
    f"seed=0, layers='auto', processor=None, model_args=None, {TABLE}",
    "Editor.load": "source, *, revision=None",
    "Editor.save": "self, path",
    "Editor.add": f"self, data, *, dry_run=False, check=None, max_drop=None, {TABLE}",
    "Editor.remove": "self, name",
    "Editor.rename": "self, old, new",
    "Editor.rollback": "self, session",
    "Editor.calibrate": f"self, data, *, reject_rate=0.05, {TABLE}",
    "Editor.predict": "self, images, *, top=5",
    "Editor.evaluate": f"self, data, *, {TABLE}",
    "Editor.classes": "self",
    "Editor.log": "self",
    "Editor.report": f"self, out, *, data=None, {TABLE}",
    "Editor.export": "self, out, *, format='stock'",
    "Editor.push_to_hub": "self, repo, *, private=True, data=None",
    "SessionTrainer": "model, *, head='whitened', tune=None, accelerator=None, **settings",
    "SessionTrainer.fit_base": "self, loader",
    "SessionTrainer.fit_session": "self, loader",
    "SessionTrainer.logits": "self, inputs",
    "SessionTrainer.evaluate": "self, loader",
}
# Their default now finds the best value. The released one, and any other, still means what it did.
CHOSEN_BY_TRIAL = {("Editor.create", "base_epochs")}
SETTINGS = (
    "layers rank fraction basis weighted_basis output_basis score mask_shape steps lr momentum cosine_scale augment "
    "refresh basis_photos score_photos score_batch precision"
)
COLUMNS = "--split --image-column --label-column"
COMMANDS = {
    "demo": "--out --json",
    "init": f"work --model --base --reference --head --tune --base-epochs --image-size --seed {COLUMNS} --json",
    "add": f"work data --dry-run --check --max-drop {COLUMNS} --json",
    "remove": "work name --json",
    "rename": "work old new --json",
    "calibrate": f"work data --reject-rate {COLUMNS} --json",
    "rollback": "work session --json",
    "predict": "work images --top --json",
    "evaluate": f"work data {COLUMNS} --json",
    "classes": "work --json",
    "log": "work --json",
    "report": f"work out --data {COLUMNS} --json",
    "export": "work out --format --json",
    "push": "work repo --public --data --json",
    "pull": "repo work --revision --json",
    "run": "recipe --data --out --base-weights --splits --method --set --tracker --json",
}


def test_public_names():
    assert set(warpedit.__all__) >= {name.split(".")[0] for name in SIGNATURES} | {"WarpeditError", "CheckFailed"}
    assert set(Tuning.model_fields) >= set(SETTINGS.split())


@pytest.mark.parametrize("name", SIGNATURES)
def test_released_arguments_keep_their_places_and_defaults(name):
    owner, _, member = name.partition(".")
    target = getattr(getattr(warpedit, owner), member) if member else getattr(warpedit, owner)
    released, now = (
        inspect.signature(eval(f"lambda {SIGNATURES[name]}: 0")).parameters,
        inspect.signature(target).parameters,
    )
    assert [key for key in now if key in released] == list(released)
    for key, one in now.items():
        if key in released:
            assert one.kind == released[key].kind
            assert released[key].default in (one.default, one.empty) or (name, key) in CHOSEN_BY_TRIAL
        else:
            assert (one.kind, one.default is one.empty) == (one.KEYWORD_ONLY, False)


@pytest.mark.parametrize("name", COMMANDS)
def test_released_flags_stay_and_no_new_one_is_required(name):
    options, released = typer.main.get_command(app).commands[name].params, COMMANDS[name].split()
    assert [one.opts[0] for one in options if one.opts[0] in released] == released
    assert all(one.opts[0].startswith("--") and not one.required for one in options if one.opts[0] not in released)


def test_a_program_for_the_first_release_runs(tmp_path, model_folder):
    runpy.run_path(str(Path(__file__).with_name("released_program.py")))["run"](model_folder, tmp_path)
