"""The editor is an encoder and a catalogue: on the same vectors, both give the same answers."""

import subprocess
import sys

import numpy as np
import pytest

from tests.builders import BASE, PROBES, new_editor, photo, photos, scores, tiny_timm
from tests.catalogue.clusters import HEADS
from tests.catalogue.clusters import scores as scores_of_vectors
from warpedit import Catalogue, Editor

FROZEN_ADD = """
import sys
from warpedit import Editor

editor = Editor.load(sys.argv[1])
print(editor.add(sys.argv[2])["session"])
editor.save(sys.argv[1])
print(*(name for name in sys.modules if name.startswith(("warpedit.tuning", "warpedit.rotation"))))
"""


def teach_both(editor, catalogue, classes):
    editor.add(classes)
    inputs = [one for its_inputs in classes.values() for one in its_inputs]
    labels = [name for name, its_inputs in classes.items() for _ in its_inputs]
    catalogue.add(editor.embed(inputs, views=True), labels)


@pytest.mark.parametrize("head", HEADS)
def test_a_catalogue_taught_the_editors_vectors_gives_its_scores(head):
    editor = Editor.create(tiny_timm(), empty=True, head=head, image_size=32)
    catalogue = Catalogue(head)
    teach_both(editor, catalogue, photos(BASE))
    teach_both(editor, catalogue, photos(["mug", "apple"], 3, first=10))
    editor.calibrate()
    catalogue.calibrate()

    vectors = editor.embed(PROBES)
    assert scores_of_vectors(catalogue, vectors) == pytest.approx(scores(editor), abs=1e-4)
    for ours, theirs in zip(catalogue.predict(vectors), editor.predict(PROBES), strict=True):
        assert ours.keys() == theirs.keys()
        assert ours["label"] == theirs["label"]
        assert ours["familiarity"] == pytest.approx(theirs["familiarity"], abs=1e-4)


@pytest.mark.parametrize("head", [*HEADS, "appended"])
def test_the_editors_catalogue_is_saved_and_learns_on_its_own(tmp_path, head):
    editor = new_editor(head, "none")
    editor.add(photos(["mug"]))
    editor.catalogue().save(tmp_path / "42.safetensors")
    catalogue = Catalogue.load(tmp_path / "42.safetensors")
    assert catalogue.classes() == editor.classes()

    editor.catalogue().remove("mug")
    teach_both(editor, catalogue, photos(["nut"]))
    assert scores_of_vectors(catalogue, editor.embed(PROBES)) == pytest.approx(scores(editor), abs=1e-4)


def test_a_catalogue_records_its_encoder_and_no_file_name(tmp_path, folders):
    editor = new_editor(tune="none")
    first = editor.catalogue().encoder
    editor.add(folders("holiday", ["mug"]))
    editor.catalogue().save(tmp_path / "42.safetensors")
    assert Catalogue.load(tmp_path / "42.safetensors").encoder == first
    assert b"holiday" not in (tmp_path / "42.safetensors").read_bytes()
    assert Editor.create(tiny_timm(), empty=True, image_size=48).catalogue().encoder not in (first, None)


def test_the_first_view_is_the_plain_vector():
    editor = new_editor(tune="none")
    views = editor.embed(PROBES, views=True)
    assert views.shape[1] > 1
    np.testing.assert_allclose(views[:, 0], editor.embed(PROBES), atol=1e-4)


def test_a_no_is_stored_undone_and_forgotten(tmp_path):
    editor = new_editor(tune="none")
    assert editor.reject([photo("other", 0), photo("other", 1), photo("other", 1)])["skipped"] == 1
    editor.reject(photo("mug"), label="apple")
    assert editor.reject(photo("mug"), label="apple")["session"] is None
    editor.save(tmp_path / "work")

    editor = Editor.load(tmp_path / "work")
    assert [one["label"] for one in editor.examples(rejected=True)] == [None, None, "apple"]
    editor.rollback(1)
    editor.forget(photo("other", 0))
    assert [(one["label"], one["session"]) for one in editor.examples(rejected=True)] == [(None, 1)]


def test_a_rebuild_on_another_model_keeps_the_negatives_that_the_data_holds(caplog):
    editor = new_editor(tune="none")
    kept = editor.reject([photo("other", 0), photo("other", 1)])["negatives"][:1]
    editor.rebuild(tiny_timm(), photos(BASE, 6) | photos(["other"], 1), image_size=48)
    assert [one["id"] for one in editor.examples(rejected=True)] == [one["id"] for one in kept]
    assert "lacks 1 negative" in caplog.text


def test_negatives_give_an_evaluation_its_precision_and_recall(cli, work, folders):
    report = cli("evaluate", work, folders("test", first=50), "--negatives", folders("no", ["other"]), "--json").json
    assert report["recall"] == report["accuracy"]
    assert report["precision"] == pytest.approx(report["accuracy"] * 15 / 20)


def test_a_frozen_add_imports_nothing_of_the_tuning_code(tmp_path, folders):
    new_editor(tune="none").save(tmp_path / "work")
    command = [sys.executable, "-c", FROZEN_ADD, tmp_path / "work", folders("new", ["mug"])]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["1"], done.stderr
