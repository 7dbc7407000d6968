"""Other processes, killed ones, and file systems that refuse things. No model is needed for the exports here."""

import errno
import json
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.builders import contents, photo, photos, scores
from warpedit import Editor, WarpeditError
from warpedit.export.staging import staged
from warpedit.store import workspace
from warpedit.store.disk import scratch_folder

OLD = {"README.md": "old", "model.safetensors": "old", "vocab.txt": "old"}
NEW = {"README.md": "new", "model.safetensors": "new", "2_Dense/model.safetensors": "new"}
KILLED_EXPORT = """
import itertools, json, os, sys
from warpedit.export.staging import staged
steps, replace = itertools.count(), os.replace
os.replace = lambda *paths: os._exit(9) if next(steps) == int(sys.argv[2]) else replace(*paths)
with staged(sys.argv[1], "stock") as folder:
    for name in ("config.json", "model.safetensors", "tokenizer.json"):
        (folder / name).write_text(json.dumps({"warpedit": {"format": "stock"}, "killed": True}))
"""


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr("tenacity.nap.time.sleep", lambda _: None)


def export(out, files):
    with staged(out, "stock") as folder:
        config = json.dumps({"warpedit": {"format": "stock"}, "labels": files["README.md"]})
        for name, text in (files | {"config.json": config}).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)


def hold_open(monkeypatch, path, times=10**6):
    """As Windows does, refuse to move or replace `path`."""
    replace = os.replace
    refusals = iter(range(times))

    def guarded(source, target):
        if path in (Path(source), Path(target)) and next(refusals, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", guarded)


@pytest.mark.parametrize("name", [*OLD, "config.json"])
def test_an_export_with_a_file_in_use_stays_whole(tmp_path, monkeypatch, name):
    export(tmp_path, OLD)
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    with monkeypatch.context() as patch:
        hold_open(patch, tmp_path / name)
        with pytest.raises(WarpeditError, match=r"unchanged\. Close any program"):
            export(tmp_path, NEW)
    assert contents(tmp_path) == before
    export(tmp_path, NEW)
    assert contents(tmp_path).keys() == {*NEW, "config.json", "notes.txt"}
    assert not any(b"old" in data for data in contents(tmp_path).values())


@pytest.mark.parametrize("step", [0, 3, 4])
def test_a_killed_export_never_loads_as_a_mixture_and_the_next_run_restores_it(tmp_path, step):
    export(tmp_path, OLD)
    before = contents(tmp_path)
    assert subprocess.run([sys.executable, "-c", KILLED_EXPORT, tmp_path, str(step)]).returncode == 9
    assert not (tmp_path / "config.json").exists() or contents(tmp_path).items() >= before.items()
    with pytest.raises(KeyError), staged(tmp_path, "stock"):
        raise KeyError
    assert contents(tmp_path) == before


def test_an_export_has_the_permissions_of_any_new_file(tmp_path):
    (tmp_path / "plain").mkdir()
    with staged(tmp_path / "out", "stock") as folder:
        assert folder.parent.stat().st_mode == (tmp_path / "plain").stat().st_mode  # which Windows hands down
        (folder / "model.safetensors").touch(0o600)
    (tmp_path / "plain" / "file").touch()
    assert (tmp_path / "out" / "model.safetensors").stat().st_mode == (tmp_path / "plain" / "file").stat().st_mode


def test_only_a_dead_processs_scratch_folder_is_swept(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / f".warpedit-{'0' * 32}").mkdir()
    (tmp_path / ".warpedit-settings").mkdir()
    with scratch_folder() as first, scratch_folder() as second:
        assert {path for path in tmp_path.iterdir() if path.is_dir()} == {
            first,
            second,
            tmp_path / ".warpedit-settings",
        }
    assert [path.name for path in tmp_path.iterdir()] == [".warpedit-settings"]


def test_a_save_waits_for_a_reader_of_the_manifest(work, monkeypatch):
    editor = Editor.load(work)
    editor.rename("apple", "pear")
    hold_open(monkeypatch, work / "warpedit.json", times=3)
    editor.save(work)
    assert Editor.load(work).classes()[0]["name"] == "pear"


def test_a_share_that_cannot_sync_a_folder_is_saved_to(work, tmp_path, monkeypatch):
    def files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", files_only)
    Editor.load(work).save(tmp_path / "share")
    assert contents(tmp_path / "share") == contents(work)


@pytest.fixture
def corrected(work, folders):
    """`work`, with an example that only its earlier sessions count. Returns that example's id."""
    editor = Editor.load(work)
    editor.add(folders("new", ["mug"]))
    example = editor.examples("mug")[0]["id"]
    editor.forget([example])
    editor.save(work)
    return example


def prune(work):
    editor = Editor.load(work)
    editor.prune(keep=1)
    editor.save(work)


def test_a_loaded_editor_goes_on_beside_a_prune(work, tmp_path, corrected):
    twin = Editor.load(shutil.copytree(work, tmp_path / "copy"))
    reader = Editor.load(work)
    prune(work)
    assert reader.examples() == twin.examples()
    reader.export(tmp_path / "out")
    for editor in (reader, twin):
        editor.rollback(1)
        editor.add({"nut": [photo("nut")]})
    assert scores(reader) == pytest.approx(scores(twin), abs=1e-5)


def test_a_prune_during_opening_is_no_damage(work, corrected, monkeypatch):
    sizes_in = workspace.sizes_in

    def after_a_prune(folder):
        monkeypatch.setattr(workspace, "sizes_in", sizes_in)
        prune(work)
        return sizes_in(folder)

    monkeypatch.setattr(workspace, "sizes_in", after_a_prune)
    assert [entry["pruned"] for entry in Editor.load(work).log()] == [True, True, False]


def test_the_next_prune_finishes_one_that_was_killed(work, corrected, cli, monkeypatch):
    kept = Editor.load(work).examples("mug")[0]["id"]
    (work / "local" / "thumbnails").mkdir()
    for example in (corrected, kept):
        (work / "local" / "thumbnails" / f"{example}.jpg").write_bytes(b"photo")
    with monkeypatch.context() as patch:
        patch.setattr(workspace, "_sweep", lambda folder: None)
        prune(work)
    assert cli("prune", work, "--keep", 1).code == 0
    assert set(contents(work / "state")) == set(workspace.Workspace.open(work).listed)
    assert list(contents(work / "local" / "thumbnails")) == [f"{kept}.jpg"]
    assert b"".join(contents(work / "local").values()).count(b".png") == 4


def test_unsaved_sessions_leave_no_file_behind(work, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    editor = Editor.load(work)
    editor.add(photos(["mug"], 20))
    assert contents(tmp_path / "temporary") == {}
