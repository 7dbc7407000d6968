import copy
import json
from functools import cache
from pathlib import Path

import pytest
import torch

from tests.builders import BASE, PROBES, new_editor, photo, photos, scores
from warpedit import Editor, WarpeditError
from warpedit.encoders.loading import read_stock

STRANGERS = [photo(f"stranger {index}") for index in range(30)]
HELD_OUT = photos(BASE, 20, first=20)
TAUGHT = ["whitened", "prototype", "gkeal", "appended"]


@cache
def _started(head, tune):
    editor = new_editor(head, tune)
    if head == "appended":
        editor.add(photos(BASE, 6))
    return editor


def started(head="whitened", tune="none"):
    return copy.copy(_started(head, tune))


def flat(classes):
    return [image for some in classes.values() for image in some]


def rejected(editor, images):
    return sum(one["label"] is None for one in editor.predict(images)) / len(images)


def familiarities(editor, images=PROBES):
    return [one["familiarity"] for one in editor.predict(images)]


@pytest.mark.parametrize("head", TAUGHT)
def test_familiarity_needs_no_calibration_and_rejects_nothing(head):
    editor = started(head)
    known, strange = (torch.tensor(familiarities(editor, some)) for some in (flat(HELD_OUT), STRANGERS))
    assert 0 <= strange.min() <= known.max() <= 1
    assert known.median() > 0.7
    assert head in ("appended", "prototype") or strange.median() < 0.1
    assert rejected(editor, STRANGERS) == 0


# These photos are as alike as a burst's. The prototype head has no views to show how far their classes reach.
@pytest.mark.parametrize(
    ("head", "held_out"), [*((head, True) for head in TAUGHT[:3]), ("whitened", False), ("gkeal", False)]
)
def test_strangers_are_unknown_and_fresh_photos_are_not(head, held_out, tmp_path):
    editor = started(head)
    assert editor.calibrate(HELD_OUT if held_out else None)["rejected"] <= 0.05
    assert rejected(editor, flat(photos(BASE, 20, first=50))) < 0.15
    answers = editor.predict(STRANGERS + PROBES)
    assert rejected(editor, STRANGERS) >= 0.9
    assert [one["label"] is None for one in answers] == [one["familiarity"] < 0.5 for one in answers]
    editor.save(tmp_path)
    assert Editor.load(tmp_path).predict(STRANGERS + PROBES) == answers


def test_a_calibration_follows_changes_to_a_frozen_model(tmp_path, caplog):
    editor, mugs, breads = started(), photos(["mug"], 20, first=50)["mug"], HELD_OUT["bread"]
    editor.calibrate(HELD_OUT, negatives=STRANGERS[:5])
    editor.save(tmp_path)
    editor, first = Editor.load(tmp_path), familiarities(editor)
    assert rejected(editor, mugs) > 0.9
    assert not editor.add(photos(["mug"]))["calibration_stale"]
    assert rejected(editor, mugs) <= 0.2
    editor.remove("mug")
    assert familiarities(editor) == pytest.approx(first, abs=1e-3)
    editor.merge("cheese", into="apple")
    assert rejected(editor, HELD_OUT["cheese"]) <= 0.15
    editor.remove("bread")
    assert rejected(editor, breads) > 0.9
    assert "stale" not in caplog.text


def test_held_out_photos_that_become_examples_no_longer_set_the_threshold():
    editor, direct = started(), started()
    editor.calibrate(HELD_OUT)
    for one in (editor, direct):
        one.add(photos(BASE, 10, first=20))
    direct.calibrate(photos(BASE, 10, first=30))
    assert familiarities(editor) == pytest.approx(familiarities(direct), abs=1e-3)
    assert scores(editor) == pytest.approx(scores(direct), abs=1e-4)


def test_negatives_reject_a_look_alike():
    def spotted(index):
        image = photo("apple", index)
        image.paste((90, 90, 90), (21, 17, 25, 21))
        return image

    editor, twins = started(), [spotted(index) for index in range(100, 130)]
    editor.calibrate(HELD_OUT)
    alone = rejected(editor, twins[10:])
    assert editor.calibrate(HELD_OUT, negatives=twins[:10])["negatives"] == 10
    assert rejected(editor, twins[10:]) > alone + 0.3
    assert editor.calibrate(reject_rate=0.06)["negatives"] == 10
    assert rejected(editor, twins[10:]) > alone + 0.3
    assert rejected(editor, flat(photos(BASE, 20, first=50))) < 0.2


def test_a_models_own_classes_are_guarded_once_there_are_photos_of_them(caplog):
    editor, references = started("appended"), [photo(f"scene {index}") for index in range(80)]
    editor.calibrate()
    assert "own classes are never unknown" in caplog.text
    editor = new_editor("appended", reference=references[:60])
    editor.calibrate(reject_rate=0.2)
    assert 0.05 <= rejected(editor, references[60:]) <= 0.4
    greys = [photo("a").point(lambda _, grey=grey: grey) for grey in range(100, 140, 4)]
    editor.calibrate(reject_rate=0.2, negatives=greys[::2])
    assert rejected(editor, greys[1::2]) == 1
    assert rejected(editor, references[60:]) <= 0.4


def test_what_cannot_calibrate_is_refused_and_changes_nothing():
    editor = started()
    for options, cause in [
        ({"data": photos(BASE, 6)}, "not trained on"),
        ({"reject_rate": 1}, "share"),
        ({"reject_rate": float("nan")}, "share"),
        ({"reject_rate": 0, "negatives": STRANGERS}, "would be ignored"),
        ({"negatives": [photo("apple", 0)]}, "also examples"),
    ]:
        with pytest.raises(WarpeditError, match=cause):
            editor.calibrate(**options)
    assert editor.log()[-1]["calibration"] is None


def test_a_stock_export_keeps_a_threshold_on_its_logits(tmp_path):
    editor = started()
    report = editor.calibrate(HELD_OUT, reject_rate=0.1)
    assert rejected(editor, flat(HELD_OUT)) == report["rejected"] == 0.1
    editor.export(tmp_path)
    exported = json.loads((tmp_path / "config.json").read_text())["warpedit"]["calibration"]
    assert (exported["threshold"], exported["stale"]) == (report["threshold"], False)
    stock = read_stock(tmp_path)
    logits = stock.logits(torch.stack([stock.prepare(image) for image in flat(HELD_OUT)]))
    assert (logits.amax(1) - logits.mean(1) < exported["threshold"]).sum() == 6
    assert scores(Editor.create(tmp_path)) == pytest.approx(scores(editor), abs=1e-5)


def test_pooled_examples_are_stood_for_by_their_class_means(caplog):
    editor = Editor.load(Path(__file__).parents[1] / "fixtures" / "format-1" / "whitened")
    names = [one["name"] for one in editor.classes() if one["name"] in BASE]
    editor.calibrate(photos(names, 20, first=20))
    assert rejected(editor, flat(photos(names, 20, first=50))) < 0.15
    assert rejected(editor, STRANGERS) >= 0.3  # this fixture's model is narrow, and sees little difference

    editor = Editor.load(Path(__file__).parents[1] / "fixtures" / "format-1" / "whitened")
    editor.calibrate()
    assert "Pooled examples cannot be left out" in caplog.text


def test_a_photo_is_known_once_it_is_taught_however_strict_the_threshold():
    editor, odd = new_editor(tune="none"), [photo("oil"), photo("nut")]
    editor.calibrate(reject_rate=0.5)
    assert [one["label"] for one in editor.predict(odd)] == [None, None]
    editor.add({"oil": odd[:1], "apple": odd[1:]})
    assert None not in [one["label"] for one in editor.predict(odd)]
