import os
import unicodedata
from collections import Counter

import datasets
import pytest

from tests.builders import photo, photos, write_folders
from tests.store.hub_standin import Repo
from warpedit import WarpeditError
from warpedit.data.items import checked, distinct
from warpedit.data.sources import HELD_OUT_SPLITS, Columns, read_items


def counts(data, *args, **options):
    return Counter(one.label for one in checked(read_items(data, *args, **options)).items)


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
    with pytest.raises(WarpeditError, match="holds splits"):
        counts(tmp_path / "set")
    assert counts(tmp_path / "set", Columns("train"))["apple"] == 2


def test_the_same_photo_in_two_classes_names_both(caplog):
    with pytest.raises(WarpeditError, match=r"'mug'.*'cup'"):
        distinct(checked(read_items({"mug": [photo("a")], "cup": [photo("a")]})))
    large = {name: [*images, photo("a")] for name, images in photos(["mug", "cup"], 50).items()}
    assert len(distinct(checked(read_items(large)))) == 102
    assert "'mug'" in caplog.text
    assert "'cup'" in caplog.text


def table(labels, names=None, image="image", label="label"):
    rows = datasets.Dataset.from_dict({image: [photo("a", i) for i in range(len(labels))], label: labels})
    return rows.cast_column(label, datasets.ClassLabel(names=names)) if names else rows


def test_tables_by_column_and_split(tmp_path):
    assert counts(table([1, 1, 0], ["007", "NA", "unused"], "picture", "kind")) == {"NA": 2, "007": 1}
    assert read_items(table([10, 2, 1]).with_format("torch")).names == ["1", "2", "10"]
    with pytest.raises(WarpeditError, match="--label-column with one of: image, product"):
        counts(table(["b", "a"], label="product"))
    assert counts(table(["b", "a"], label="product"), Columns(label="product")) == {"a": 1, "b": 1}
    with pytest.raises(WarpeditError, match="row 1: -1"):
        counts(table([0, -1], ["a"]))

    splits = datasets.DatasetDict(train=table(["a", "a"]), test=table(["b"]))
    for name, rows in splits.items():
        rows.to_parquet(tmp_path / "set" / "data" / f"{name}-00000-of-00001.parquet")
    root = (tmp_path / "set").rename(tmp_path / "set [1]")
    for data in (splits, root):
        assert counts(data) == {"a": 2}
        assert counts(data, usual=HELD_OUT_SPLITS) == counts(data, Columns("test")) == {"b": 1}
        with pytest.raises(WarpeditError, match="no split 'dev'"):
            counts(data, Columns("dev"))
    assert counts(root / "data" / "test-00000-of-00001.parquet") == {"b": 1}


def test_a_damaged_parquet_file_is_named(tmp_path):
    (tmp_path / "rows.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(WarpeditError, match=r"rows\.parquet"):
        counts(tmp_path / "rows.parquet")


@pytest.mark.parametrize("path", ["./photso", "photso", "../a/photso", "/photso/a", "a/rows.parquet"])
def test_a_mistyped_path_never_reaches_the_hub(loopback_only, path):
    with pytest.raises(WarpeditError, match="No such folder"):
        counts(path)


def test_a_hub_dataset_id(hub, tmp_path, monkeypatch):
    settings = {"HF_ENDPOINT": hub.url, "HF_UPDATE_DOWNLOAD_COUNTS": False, "USE_PARQUET_EXPORT": False}
    for name, value in (settings | {"HF_DATASETS_CACHE": tmp_path, "DOWNLOADED_DATASETS_PATH": tmp_path}).items():
        monkeypatch.setattr(datasets.config, name, value)
    files = {}
    for split, labels in {"train": [1, 1, 0], "test": [0]}.items():
        table(labels, ["mug", "nut"]).to_parquet(tmp_path / "rows.parquet")
        files[f"{split}.parquet"] = (tmp_path / "rows.parquet").read_bytes()
    hub.repos["me/photos"] = Repo(private=False, commits={"1" * 40: files})
    assert counts("me/photos") == {"mug": 1, "nut": 2}
    assert counts("me/photos", Columns("test")) == {"mug": 1}
    with pytest.raises(WarpeditError, match="me/other"):
        counts("me/other")
