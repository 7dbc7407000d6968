import copy
import logging
import shutil
import zipfile
from functools import cache
from pathlib import Path

import pytest

from tests.builders import contents, new_editor, photo, photos, write_folders
from warpedit import Editor, Library, WarpeditError
from warpedit.encoders.embedding import Embedder
from warpedit.store.library_cache import erase_from_libraries

LOOK_ALIKE = "thing 5"  # it has the hue of "apple"
OTHERS = [f"thing {index}" for index in range(13) if index != 5]
COUNT = 8 * 2 + 3 * len(OTHERS)


@cache
def _taught():
    return new_editor(tune="none")


@pytest.fixture
def editor(tmp_path):
    _taught().save(tmp_path / "work")
    return Editor.load(tmp_path / "work")


@pytest.fixture
def library(tmp_path):
    return write_folders(tmp_path / "library", photos(["apple", "bread"], 8, first=50) | photos(OTHERS, 3))


@pytest.fixture
def encoded(monkeypatch):
    """The size of each batch that goes through the model."""
    sizes = []
    encode = Embedder.encode

    def counting(self, prepared):
        sizes.append(len(prepared))
        return encode(self, prepared)

    monkeypatch.setattr(Embedder, "encode", counting)
    return sizes


def folders_of(found):
    return [Path(one["input"]).parent.name for one in found]


def test_a_class_is_found_and_nothing_changes(editor, library):
    files = contents(library)
    found = editor.find(library, "apple", top=None)
    assert len(found) == COUNT
    assert list(found[0]) == ["input", "label", "score", "match"]
    assert folders_of(found[:8]) == ["apple"] * 8
    assert [one["match"] for one in found] == [True] * 8 + [False] * (COUNT - 8)
    matches = [one for one in editor.find(str(library)) if one["match"]]
    assert len(matches) == 16
    assert folders_of(matches) == [one["label"] for one in matches]
    assert contents(library) == files
    assert len(editor.log()) == 1


def test_review_asks_about_a_look_alike_and_one_no_settles_its_kind(editor, library):
    write_folders(library, photos([LOOK_ALIKE], 3))

    def matched():
        return set(folders_of([one for one in editor.find(library, "apple") if one["match"]]))

    assert matched() == {"apple", LOOK_ALIKE}
    (question,) = editor.review(library, count=1)
    assert (folders_of([question]), question["label"]) == ([LOOK_ALIKE], "apple")
    editor.reject([question["input"]], "apple")
    assert matched() == {"apple"}


def test_the_editor_finds_what_its_catalogue_finds(editor, library):
    opened = editor.library(library)
    ours = editor.find(opened, top=20)
    theirs = editor.catalogue().find(editor.embed(library), top=20)
    assert [opened.row_of(one["input"]) for one in ours] == [one["input"] for one in theirs]
    assert [one["score"] for one in ours] == pytest.approx([one["score"] for one in theirs], abs=1e-3)


def test_vectors_are_computed_only_for_what_changed(editor, library, encoded, tmp_path):
    first = editor.find(library)
    assert sum(encoded) == COUNT
    assert Editor.load(tmp_path / "work").find(library) == first
    assert sum(encoded) == COUNT

    (library / "apple" / "0.png").rename(library / "renamed.png")
    photo("apple", 70).save(library / "thing 0" / "0.png")
    photo("apple", 71).save(library / "new.png")
    (library / "apple" / "1.png").unlink()
    found = Editor.load(tmp_path / "work").find(library, "apple")
    assert sum(encoded) == COUNT + 2
    names = {Path(one["input"]).relative_to(library).as_posix() for one in found if one["match"]}
    assert len(names) == 9
    assert {"renamed.png", "new.png", "thing 0/0.png"} < names


def test_an_unsaved_editor_computes_them_once_too(library, encoded, tmp_path):
    editor = new_editor(tune="none")
    encoded.clear()
    editor.find(library)
    editor.save(tmp_path / "later")
    editor.review(library)
    Editor.load(tmp_path / "later").find(library)
    assert sum(encoded) == COUNT


def test_an_interrupted_reading_is_resumed(editor, library, encoded, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(Embedder, "batch_size", 10)
    encode = Embedder.encode

    def interrupted(self, prepared):
        if sum(encoded) == 30:
            raise KeyboardInterrupt
        return encode(self, prepared)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Embedder, "encode", interrupted)
        editor.find(library)
    with caplog.at_level(logging.INFO, "warpedit.progress"):
        assert len(Editor.load(tmp_path / "work").find(library, top=None)) == COUNT
    assert sum(encoded) == COUNT
    assert caplog.records[-1].progress == ("Reading the library", COUNT - 30, COUNT - 30)


def test_a_damaged_cache_is_computed_again(editor, library, tmp_path):
    first = editor.find(library)
    (stored,) = (tmp_path / "work" / "local" / "library").iterdir()
    stored.write_bytes(stored.read_bytes()[:-8] + bytes(range(8)))
    assert Editor.load(tmp_path / "work").find(library) == first
    assert not stored.exists()


def test_a_tuned_encoder_reads_the_library_again_and_still_knows_its_answers(library, tmp_path):
    editor = new_editor(tune="full")
    editor.save(tmp_path / "work")
    before = editor.library(library)
    assert copy.copy(editor).library(before) is before
    editor.reject(library / "thing 0")
    editor.add({"mug": library / "thing 1"})
    after = editor.library(before)
    assert after.vectors == pytest.approx(editor.embed(library), abs=1e-4)
    assert after.vectors != pytest.approx(before.vectors, abs=1e-4)
    assert len(list((tmp_path / "work" / "local" / "library").iterdir())) == 1
    asked = folders_of(editor.review(before, count=1000))
    assert len(asked) == COUNT - 6
    assert not {"thing 0", "thing 1"} & set(asked)


def test_unreadable_files_are_listed_and_skipped(editor, library, caplog):
    (library / "broken.jpg").write_bytes(b"not a photo")
    opened = editor.library(library)
    assert len(opened) == COUNT
    assert [one["input"] for one in opened.failures] == [str(library / "broken.jpg")]
    assert "broken.jpg" in caplog.text
    assert len(editor.find([library / "gone.png", library / "apple" / "0.png"])) == 1
    with pytest.raises(WarpeditError, match=r"Nothing in the library can be read(.|\n)*broken.jpg"):
        editor.find([library / "broken.jpg"])


def test_a_zip_and_images_in_memory_are_libraries(editor, library, tmp_path):
    with zipfile.ZipFile(tmp_path / "library.zip", "w") as archive:
        for path in library.rglob("*.png"):
            archive.write(path, path.relative_to(library))
    assert all("/apple/" in one["input"] for one in editor.find(tmp_path / "library.zip", "apple", top=8))
    images = [photo("bread", 60), photo("apple", 60)]
    assert editor.find(images, "apple", top=1)[0]["input"] == "image 1"


def test_an_answer_is_kept_and_can_be_taken_back(editor, library, tmp_path):
    first = editor.find(library, "apple")
    best = first[0]["input"]
    editor.reject([best], "apple")
    editor.save(tmp_path / "work")
    editor = Editor.load(tmp_path / "work")
    assert editor.find(library, "apple", top=None)[-1] == {"input": best, "label": "apple", "score": 0, "match": False}
    assert best not in [one["input"] for one in editor.review(library, count=1000)]

    undone = copy.copy(editor)
    undone.rollback(0)
    assert undone.find(library, "apple") == first
    editor.forget([best])
    assert editor.examples(rejected=True) == []
    assert editor.find(library, "apple") == first


def test_an_erased_vector_leaves_the_cache_and_does_not_come_back(editor, library, tmp_path):
    opened = editor.library(library)
    row = opened.row_of(str(library / "apple" / "0.png"))
    vector = opened.vectors[row].tobytes()

    def held():
        return any(vector in data for data in contents(tmp_path / "work").values())

    assert held()
    erase_from_libraries(tmp_path / "work", [opened.items[row].digest])
    editor.find(opened)
    assert not held()
    (library / "apple" / "0.png").unlink()
    editor.find(library)
    assert not held()


def test_a_workspace_that_was_deleted_is_not_made_again(editor, library, tmp_path):
    shutil.rmtree(tmp_path / "work")
    assert len(editor.find(library, top=3)) == 3
    assert not (tmp_path / "work").exists()


def test_wrong_arguments_fail_before_the_library_is_read(editor, library, encoded):
    for call, cause in [
        (lambda: editor.find(library, "aple"), "apple"),
        (lambda: editor.find(library, top=0), "`top` is 0"),
        (lambda: editor.review(library, count=-1), "`count` is -1"),
        (lambda: editor.find(library / "nowhere"), "No such folder"),
        (lambda: editor.find(Library([[1.0, 2.0]])), "catalogue"),
    ]:
        with pytest.raises(WarpeditError, match=cause):
            call()
    assert encoded == []
