"""Labelled photos of the classes that a model came with."""

import pytest

from tests.builders import new_editor, photo, photos, scores
from warpedit import Editor, WarpeditError


def labels(editor, name):
    return [one["label"] for one in editor.predict(photos([name], 10, first=50)[name])]


def test_a_top_up_is_asked_for_changes_one_row_and_can_be_taken_back(tmp_path):
    editor, mugs = new_editor("appended"), photos(["mug"])["mug"]
    stock, before = editor._version.classifier.readout.weight, scores(editor)
    second = editor.predict(photo("mug"))[0]["top"][1]
    name = second["label"]
    with pytest.raises(WarpeditError, match="`top_up`"):
        editor.add({name: mugs})
    (report,) = editor.add({name: mugs[:4]}, top_up=True)["classes"]
    assert (report["id"], report["new"], report["examples"]) == (second["id"], False, 4)
    assert editor.add({name: mugs})["skipped"] == 4
    assert labels(editor, "mug") == [name] * 10
    assert (editor._version.classifier.readout.weight != stock).any(1).nonzero()[0].tolist() == [second["id"]]
    editor.save(tmp_path)
    loaded = Editor.load(tmp_path)
    assert (loaded.classes(), scores(loaded)) == (editor.classes(), scores(editor))
    loaded.forget(mugs)
    assert scores(loaded) == before


def test_examples_that_a_class_wins_already_protect_it_from_an_added_look_alike():
    def tinted(index):
        return photo("mug", index).point(lambda value: value + 12)

    editor = new_editor("appended")
    (name,) = set(labels(editor, "mug"))
    editor.add({"pale mug": [tinted(index) for index in range(20, 25)]})
    assert labels(editor, "mug").count(name) <= 2
    editor.add({name: photos(["mug"], 8)["mug"]}, top_up=True)
    assert labels(editor, "mug").count(name) >= 7
    assert editor.predict(tinted(30))[0]["label"] == "pale mug"


def test_examples_move_and_merge_into_an_own_class_and_survive_a_rebuild():
    editor, data = new_editor("appended"), photos(["mug", "nut"])
    name = editor.classes()[3]["name"]
    editor.add(data)
    editor.move(data["mug"][:2], to=name)
    editor.merge("mug", into=name)
    assert [one["examples"] for one in editor.classes()] == [0, 0, 0, 5, *[0] * 8, 5]
    with pytest.raises(WarpeditError, match="cannot be merged"):
        editor.merge(name, into="nut")
    before = scores(editor)
    editor.rebuild(None, data)
    assert scores(editor) == pytest.approx(before, abs=1e-4)
    editor.remove(name)
    assert labels(editor, "nut") == ["nut"] * 10
