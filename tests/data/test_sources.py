import os
import unicodedata

import pytest

from tests.builders import photo, photos, write_folders
from tests.data.trees import counts
from warpedit import WarpeditError
from warpedit.data.items import checked, distinct
from warpedit.data.sources import Columns, read_items


@pytest.mark.parametrize(
    "names",
    [
        ["train", "test_tube", "bus"],
        ["train"],
        ["train", "test"],
        ["size [1]", "__x", "data"],
        ["007", "7", "NA", "=1+1"],
    ],
)
def test_every_image_comes_under_its_folders_name(tmp_path, names):
    root = write_folders(tmp_path / "photos [2]", photos(names, 2))
    photo("extra").save(root / names[0] / "test_1.jpg")
    assert counts(root) == dict.fromkeys(names, 2) | {names[0]: 3}


def test_clutter_is_ignored_and_other_files_are_counted(folders):
    root = folders("photos", ["mug"], 2)
    for junk in (".DS_Store", "mug/._a.jpg", "__MACOSX/mug/a.jpg", "mug/.ipynb_checkpoints/a.png", "mug/Thumbs.db"):
        (root / junk).parent.mkdir(parents=True, exist_ok=True)
        (root / junk).write_bytes(b"junk")
    for other in ("notes.txt", "mug/IMG_1.MOV", "mug/IMG_1.AAE"):
        (root / other).write_bytes(b"other")
    os.mkfifo(root / "mug" / "pipe.jpg")
    assert counts(root) == {"mug": 2}
    assert len(read_items(root).skipped) == 4


def test_nested_and_linked_folders_belong_to_the_top_one(folders, tmp_path):
    root = folders("photos", ["mug"], 2)
    write_folders(root / "mug", photos(["2026-05"], 3))
    (root / "mug" / "loop").symlink_to(root / "mug")
    (root / "nut").symlink_to(folders("elsewhere", ["nut"], 1) / "nut")
    assert counts(root) == {"mug": 5, "nut": 1}


def test_a_mac_spelling_of_an_accent_is_the_same_class(folders):
    assert counts(folders("photos", [unicodedata.normalize("NFD", "Café crème")], 1)) == {"Café crème": 1}


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda root: (root / "empty").mkdir(), "empty"),
        (lambda root: photo("x").save(root / "stray.jpg"), "stray.jpg"),
        (lambda root: (root / "apple" / ".IMG_2.HEIC.icloud").touch(), "IMG_2.HEIC"),
        (lambda root: (root / "apple" / "gone.jpg").symlink_to("nowhere"), "gone.jpg"),
    ],
)
def test_a_folder_that_would_lose_photos_is_refused_by_name(folders, spoil, named):
    spoil(root := folders("photos"))
    with pytest.raises(WarpeditError, match=named):
        counts(root)


def test_all_unreadable_files_are_listed_at_once(folders):
    root = folders("photos")
    photo("big", size=(300, 300)).save(root / "apple" / "cut.jpg")
    for name in ("apple/cut.jpg", "cheese/1.png"):
        (root / name).write_bytes((root / name).read_bytes()[:1200])
    (root / "bread" / "empty.jpg").touch()
    with pytest.raises(WarpeditError, match=r"(?s)3 image.*cut\.jpg.*empty\.jpg.*1\.png"):
        counts(root)


def test_a_folder_of_splits_is_not_taken_for_classes(folders, tmp_path):
    folders("set/train", count=2)
    folders("set/test", count=1)
    assert counts(tmp_path / "set")["apple"] == counts(tmp_path / "set", Columns("train"))["apple"] == 2
    assert counts(tmp_path / "set", Columns("test"))["apple"] == 1


def test_the_same_photo_in_two_classes_names_both(caplog):
    with pytest.raises(WarpeditError, match=r"'mug'.*'cup'"):
        distinct(checked(read_items({"mug": [photo("a")], "cup": [photo("a")]})))
    large = {name: [*images, photo("a")] for name, images in photos(["mug", "cup"], 50).items()}
    assert len(distinct(checked(read_items(large)))) == 102
    assert "'mug'" in caplog.text
    assert "'cup'" in caplog.text
