"""Kills, full disks, second writers and damage."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.builders import contents, new_editor, photos, scores
from warpedit import Editor, WarpeditError


def drive(*arguments):
    """Run tests/store/forks.py, which forks real `add` commands after paying for the imports once."""
    command = [sys.executable, "-m", "tests.store.forks", *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


forks = pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has torch loaded")


@forks
@pytest.mark.parametrize("when", ["each-write", "random"])
def test_a_kill_leaves_a_whole_state_and_the_rerun_counts_once(work, folders, when):
    outcomes = drive(when, work, folders("new", ["mug"], 3))
    assert len(outcomes) >= 15
    assert {"old"} <= set(outcomes) <= {"old", "new"}
    assert when == "random" or "new" in outcomes


@forks
def test_two_adds_at_once_both_land(work, folders):
    assert drive("together", work, folders("one", ["mug"]), folders("two", ["nut"])) == [0, 0]
    assert {one["name"] for one in Editor.load(work).classes()[3:]} == {"mug", "nut"}


def test_a_stale_editor_cannot_overwrite_a_newer_workspace(work):
    first, second = Editor.load(work), Editor.load(work)
    first.add(photos(["mug"]))
    first.save(work)
    second.add(photos(["nut"]))
    saved = contents(work)
    with pytest.raises(WarpeditError, match="would lose them"):
        second.save(work)
    assert contents(work) == saved


def test_a_full_disk_at_any_write_changes_nothing(work, folders, cli, monkeypatch):
    before, new, sync = contents(work), folders("new", ["mug"]), os.fsync
    for allowed in range(50):
        budget = iter(range(allowed))

        def full(descriptor, budget=budget):
            if not Path(f"/dev/fd/{descriptor}").is_dir() and next(budget, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            sync(descriptor)

        monkeypatch.setattr(os, "fsync", full)
        if (outcome := cli("add", work, new)).code == 0:
            break
        assert "No space left" in outcome.err
        assert contents(work) == before
    written = [name for name in contents(work).keys() - before.keys() if "weights-" not in name]
    assert allowed == len(written) + 1 > 8  # and the manifest
    assert Editor.load(work).classes()[-1]["examples"] == 5


def test_an_interrupted_init_can_be_run_again(work):
    (work / "warpedit.json").unlink()
    new_editor("prototype").save(work)
    assert len(list((work / "state").glob("classifier-*"))) == 1


@pytest.mark.parametrize("damage", ["truncate", "alter", "delete"])
def test_a_damaged_file_is_named(tmp_path, damage):
    editor, work = new_editor(), tmp_path / "work"
    editor.add(photos(["mug"]))
    editor.save(work)
    shutil.rmtree(work / "local")
    files = contents(work)
    roles = {"start", "bases", "masks", "change", "classifier", "examples", "state"}
    assert {Path(name).name.split("-")[0] for name in files} >= roles
    for name, data in files.items():
        middle = data.index(b"mug") if name == "warpedit.json" else len(data) // 2
        altered = data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
        (work / name).unlink()
        if damage != "delete":
            (work / name).write_bytes(data[:middle] if damage == "truncate" else altered)
        with pytest.raises(WarpeditError, match=Path(name).name):
            Editor.load(work).rollback(0)
        (work / name).write_bytes(data)


def test_a_moved_workspace_works_without_its_model_or_a_network(tmp_path, model_folder, loopback_only):
    source = shutil.copytree(model_folder, tmp_path / "model")
    editor = Editor.create(source, base=photos(["a", "b"]))
    editor.save(tmp_path / "work")
    shutil.rmtree(source)
    moved = Editor.load((tmp_path / "work").rename(tmp_path / "moved [é]"))
    for one in (editor, moved):
        one.add(photos(["mug"]))
    assert scores(moved) == pytest.approx(scores(editor), abs=1e-6)
    moved.export(tmp_path / "out")


def test_after_saving_a_copy_the_original_can_go(tmp_path, work):
    editor = Editor.load(work)
    editor.save(tmp_path / "copy")
    shutil.rmtree(work)
    assert editor.add(photos(["mug"]))["session"] == 1


def test_a_folder_of_other_things_is_never_written_into(tmp_path, work):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "config.json").write_text("{}")
    editor, before = Editor.load(work), contents(tmp_path)
    for call in (
        lambda: editor.save(tmp_path / "mine"),
        lambda: editor.export(tmp_path / "mine"),
        lambda: editor.export(work),
    ):
        with pytest.raises(WarpeditError, match="new or empty"):
            call()
    assert contents(tmp_path) == before
