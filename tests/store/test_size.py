"""What a session stores, and that it is stored once."""

import shutil
import tempfile
from collections import Counter

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from recipes.measure.cost.growth import with_vectors
from tests.builders import PROBES, contents, new_editor, photos, scores, tiny_timm
from warpedit import Editor, WarpeditError
from warpedit.catalogue.examples import rounded
from warpedit.records import Tuning
from warpedit.store import rows
from warpedit.store.codec import read_arrays
from warpedit.store.files import Files


def size(folder):
    return sum(map(len, contents(folder).values()))


def test_tuned_layers_are_the_same_from_the_local_copy_the_changes_and_after_pruning(tmp_path, monkeypatch):
    monkeypatch.setattr("warpedit.tuning.change._SMALL_LAYER", 2**20)  # so that a few changes outweigh the layers
    editor, work = new_editor(), tmp_path / "work"
    for names in (["mug", "nut"], ["oil"], ["pen"], ["rug"]):
        editor.add(photos(names, 2))
        editor.save(work)
    (copy,) = (work / "local").glob("weights-*")
    assert scores(Editor.load(work)) == scores(editor)
    copy.write_bytes(copy.read_bytes()[:-4] + bytes(4))
    assert scores(Editor.load(work)) == scores(editor)
    editor.rollback(3)
    third = scores(editor)
    editor.rollback(4)
    editor.prune(keep=2)
    editor.save(work)
    shutil.rmtree(work / "local")
    assert [len(list((work / "state").glob(f"{role}-*"))) for role in ("tuned", "change")] == [1, 1]
    loaded = Editor.load(work)
    assert scores(loaded) == scores(editor)
    loaded.rollback(5)
    assert scores(loaded) == third


def test_a_models_own_rows_and_names_are_stored_once(tmp_path):
    editor, sizes = Editor.create(tiny_timm(num_classes=1000), image_size=32), []
    for index in range(4):
        editor.add(photos([f"new {index}"], 2))
        editor.save(tmp_path)
        sizes.append(size(tmp_path))
    assert sizes[-1] - sizes[-2] < 1000 * 96 * 4 / 8
    assert_close(Editor.load(tmp_path)._version.classifier.readout.weight, editor._version.classifier.readout.weight)


@pytest.mark.parametrize("head", ["whitened", "appended"])
def test_opening_reads_no_earlier_sessions_head(tmp_path, monkeypatch, head):
    editor, read = new_editor(head, "none"), []
    for index in range(6):
        editor.add(photos([f"new {index}"], 2))
    editor.save(tmp_path)
    monkeypatch.setattr(rows, "read_arrays", lambda *given: read.append(read_arrays(*given)) or read[-1])
    Editor.load(tmp_path)
    assert sum("unknown.anchors" in tensors for tensors in read) >= 6
    assert sum("head.weight" in tensors for tensors in read) <= 3  # the last, and those that began lasting rows


def test_saved_files_leave_the_temporary_folder_and_outlive_the_workspace(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    editor = new_editor()
    first = scores(editor)
    editor.add(photos(["mug"]))
    editor.save(tmp_path / "work")
    assert size(tmp_path / "temporary") == 0
    shutil.rmtree(tmp_path / "work")
    editor.rollback(0)
    editor.save(tmp_path / "again")
    assert scores(Editor.load(tmp_path / "again")) == first


def test_refresh_takes_what_another_editor_saved(work):
    reader, writer = Editor.load(work), Editor.load(work)
    writer.add(photos(["mug"]))
    writer.save(work)
    reader.refresh(work)
    assert (reader.log(), scores(reader)) == (writer.log(), scores(writer))


def test_refresh_drops_unsaved_sessions_only_when_asked_to(work):
    editor = Editor.load(work)
    editor.rename("apple", "pear")
    with pytest.raises(WarpeditError, match=r"not saved session 1.*`discard=True`"):
        editor.refresh(work)
    assert editor.classes()[0]["name"] == "pear"
    editor.refresh(work, discard=True)
    assert editor.classes()[0]["name"] == "apple"


@pytest.mark.parametrize("head", ["whitened", "prototype"])
def test_a_session_among_ten_times_the_classes_stores_about_as_much(tmp_path, head):
    added = []
    for count in (300, 3000):
        editor = Editor.create(tiny_timm(), empty=True, head=head, image_size=32)
        vectors = np.random.default_rng(0).random((count, 96)).repeat(2, axis=0)
        vectors += np.random.default_rng(1).normal(0, 0.1, vectors.shape)
        editor = with_vectors(editor, vectors[:, None], np.arange(count).repeat(2))
        editor.forget([editor.examples()[0]])
        work = tmp_path / str(count)
        editor.save(work)
        before = size(work / "state")
        editor = Editor.load(work)
        editor.add(photos(["mug"]))
        editor.save(work)
        added.append(size(work / "state") - before)
        loaded = Editor.load(work)
        assert loaded.classes() == editor.classes()
        assert loaded.catalogue().probabilities(vectors[::99]) == pytest.approx(
            editor.catalogue().probabilities(vectors[::99]), abs=1e-6
        )
    assert added[1] < 1.5 * added[0]


def test_prune_reads_each_file_about_once(tmp_path, monkeypatch):
    editor = new_editor(tune="none")
    for index in range(24):
        editor = with_vectors(editor, np.random.default_rng(index).random((3, 1, 96)), [index] * 3)
    expected = scores(editor)
    reads = Counter()
    read = Files.read
    monkeypatch.setattr(Files, "read", lambda files, stored: reads.update([stored.name]) or read(files, stored))
    editor.prune(keep=20)
    assert max(reads.values()) <= 2
    assert scores(editor) == expected


def test_the_frozen_share_is_also_given_against_what_can_be_frozen():
    editor = new_editor()
    report, spaces = editor.add(photos(["mug"])), editor._version.snapshot.spaces().values()
    expected = float(torch.cat([space.mask.flatten() for space in spaces]).double().mean())
    assert report["frozen_of_freezable"] == editor.log()[-1]["frozen_of_freezable"] == pytest.approx(expected)
    assert report["frozen_share"] < expected


def test_sessions_go_on_learning_and_protecting_when_all_that_can_be_frozen_is(monkeypatch):
    monkeypatch.setattr("warpedit.editing.start.usual_tuning", lambda head: Tuning(rank=8, fraction=1.0))
    editor = new_editor()
    before = editor._version.snapshot
    for name in ("mug", "nut"):
        assert editor.add(photos([name]))["frozen_of_freezable"] == 1
    plan, after = editor._version.origin.tuned.plan, editor._version.snapshot
    for old, new in zip(plan.layers_in(before.backbone), plan.layers_in(after.backbone), strict=True):
        moved = old.view.matrix(new.weight - old.weight)
        assert before.spaces()[old.name].coordinates(moved).norm() < 0.01 * moved.norm()


def test_a_frozen_session_of_25_photos_on_a_wide_model_adds_under_2_mb_and_loads_unchanged(tmp_path):
    shape = {"channels": [4, 4, 8, 2048], "stem_width": 4}
    model, names = tiny_timm(num_classes=0, **shape), [f"product {index}" for index in range(81)]
    editor = Editor.create(model, model_args=shape, image_size=32, base=photos(names[:76], 1), tune="none")
    editor.save(tmp_path)
    before = size(tmp_path)
    editor.add(photos(names[76:]))
    editor.save(tmp_path)
    assert size(tmp_path) - before < 2e6
    loaded = Editor.load(tmp_path)
    assert loaded.predict(PROBES) == editor.predict(PROBES)
    for one in (editor, loaded):
        one.remove(names[0])
    assert scores(loaded) == pytest.approx(scores(editor), abs=1e-6)


def test_vectors_out_of_the_range_of_float16_are_not_rounded():
    vectors = torch.randn(3, 2048) * torch.tensor([[1e-7], [1], [1e6]])
    assert (rounded(vectors.numpy()) == vectors.numpy()).all(1).tolist() == [True, False, True]
