"""Folders as people, Kaggle, Roboflow and Label Studio lay them out. In each, `a` is a cup and `b` is a mug."""

import logging
import unicodedata

import pytest

from tests.data.trees import labels_of, lines, pack, write
from warpedit import WarpeditError
from warpedit.data.sources import HELD_OUT_SPLITS, Columns, read_items

RIGHT = {"a": "cup", "b": "mug"}
TABLE = "file_name,label\na.png,cup\nb.png,mug\n"
IMAGES = "images/a.png images/b.png"


def task(image, *choices):
    result = [{"type": "choices", "from_name": "kind", "value": {"choices": list(choices)}}]
    return {"id": 1, "data": {"image": image}, "annotations": [{"result": result, "was_cancelled": False}]}


def listed(first, second):
    return {"labels.csv": f"image,label\n{first},cup\n{second},mug\n"}


LAYOUTS = {
    "metadata.csv": ("a.png b.png", {"metadata.csv": TABLE}),
    "metadata.jsonl": (
        "a.png b.png",
        {"metadata.jsonl": lines({"file_name": "a.png", "label": "cup"}, {"label": "mug", "file_name": "b.png"})},
    ),
    "images beside labels.csv": (IMAGES, {"labels.csv": TABLE, "README.md": "Cups"}),
    "paths from the table": (IMAGES, listed("./images/a.png", "images\\b.png")),
    "paths from above the table": (IMAGES, listed("set/images/a.png", "set/images/b.png")),
    "paths on another machine": (IMAGES, listed("C:\\Users\\Ann\\A.PNG", "/kaggle/input/cups/b.png")),
    "URLs of files that are here": (IMAGES, listed("s3://cups/a.png", "https://cups.invalid/b.png?size=2")),
    "a folder with any name": ("crockery/a.png crockery/b.png", {"labels.tsv": TABLE.replace(",", "\t")}),
    "a table with any name": (IMAGES, {"Sheet1.csv": "Shot,Kind\na.png,cup\nb.png,mug"}),
    "several heaps": ("skin_images_part_1/a.png skin_images_part_2/b.png", {"skin_metadata.csv": TABLE}),
    "a folder of annotations": (IMAGES, {"annotations/all.csv": TABLE}),
    "no header": (IMAGES, {"labels.csv": "a.png,cup\nb.png,mug\n"}),
    "a list with spaces": (IMAGES, {"train.txt": "images/a.png cup\nimages/b.png mug\n", "classes.txt": "cup\nmug"}),
    "a JSON mapping": (IMAGES, {"labels.json": {"a.png": "cup", "b.png": "mug"}}),
    "an index from pandas": (IMAGES, {"labels.csv": ",path,kind\n0,a.png,cup\n1,b.png,['mug']\n"}),
    "a table of class numbers beside it": (IMAGES, {"data.csv": TABLE, "classes.csv": "id,label\n0,cup\n1,mug"}),
    "a column of splits": (
        f"{IMAGES} images/c.png",
        {"labels.csv": "file,label,split\na.png,cup,train\nc.png,,test\nb.png,mug,Train\n"},
    ),
    "one table over split folders": (
        "train/a.png train/b.png valid/c.png",
        {"labels.csv": TABLE + "c.png,nut\n"},
    ),
    "Kaggle ids": (
        "train/a.png train/b.png test/a.png",
        {"labels.csv": "id,breed\na,cup\nb,mug\n", "sample_submission.csv": "id,breed\na,nut\n"},
    ),
    "Kaggle tables by split": (
        "train_images/a.png train_images/b.png test_images/a.png",
        {"train.csv": "id_code,diagnosis\na,cup\nb,mug\n", "test.csv": "id_code\na\n", "label_map.json": {"0": "x"}},
    ),
    "Kaggle's doubled folders": (
        "seg_train/seg_train/cup/a.png seg_train/seg_train/mug/b.png seg_test/seg_test/cup/c.png",
        {},
    ),
    "a doubled folder and a table": ("train/train/a.png train/train/b.png test/test/c.png", {"train.csv": TABLE}),
    "Roboflow one-hot": (
        "train/a.png train/b.png valid/c.png",
        {
            "train/_classes.csv": "filename, cup, mug, label\na.png, 1, 0, 0\nb.png, 0, 1, 0\n",
            "valid/_classes.csv": "filename, cup, mug, label\nc.png, 1, 0, 0\n",
            "README.roboflow.txt": "Exported",
        },
    ),
    "one-hot with blanks for zeros": (IMAGES, {"labels.csv": "file;cup;mug;y\na.png;1;;\nb.png;;1.0;\n"}),
    "split folders": ("train/cup/a.png train/mug/b.png valid/cup/c.png test/cup/d.png", {}),
    "splits in other words": ("Training/cup/a.png Training/mug/b.png test_set/cup/c.png", {}),
    "beside a flat test folder": ("train/cup/a.png train/mug/b.png test/c.png", {}),
    "splits of one class name each": ("train/cup/a.png train/mug/b.png val/nut/c.png", {}),
    "a wrapper around splits": ("cups-v2/train/cup/a.png cups-v2/train/mug/b.png cups-v2/val/cup/c.png", {}),
    "a wrapper around a table": ("cups/images/a.png cups/images/b.png", {"cups/labels.csv": TABLE}),
    "a wrapper around photos and their table": ("cups/a.png cups/b.png", {"cups/metadata.csv": TABLE}),
    "Label Studio CSV": (
        IMAGES,
        {
            "project-1-at-2026.csv": "annotation_id,annotator,choice,created_at,id,image,lead_time\n"
            "1,1,cup,2026,1,/data/upload/1/8f3a2b1c-a.png,2.5\n2,1,mug,2026,2,/data/local-files/?d=x%20y/b.png,1\n"
        },
    ),
    "Label Studio JSON": (
        IMAGES,
        {"export.json": [task("/data/upload/1/0a1b2c3d-a.png", "cup"), task("b.png", "mug")]},
    ),
    "Label Studio JSON-MIN": (
        IMAGES,
        {"export.json": [{"image": f"{x}.png", "id": 1, "kind": kind, "annotator": 1} for x, kind in RIGHT.items()]},
    ),
    "class folders and notes": ("cup/a.png mug/b.png", {"credits.csv": "file,notes,by\na.png,,Ann\nb.png,,Bo\n"}),
    "class folders and their table": ("cup/a.png mug/b.png", {"labels.csv": TABLE}),
    "class folders and a broken table": ("cup/a.png mug/b.png", {"labels.csv": b"\xff\xfe"}),
    "class folders and boxes": ("cup/a.png mug/b.png", {"cup/a.xml": "<annotation/>"}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_read_from_a_folder_and_from_a_zip(tmp_path, caplog, name):
    assert labels_of(write(tmp_path / "set [1]", *LAYOUTS[name])) == RIGHT
    assert labels_of(pack(tmp_path / "set.zip", *LAYOUTS[name])) == RIGHT
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


VOC = {"Annotations/a.xml": "<annotation/>", "ImageSets/Main/ids.lst": "a"}
BOXES = [{"x": 1, "y": 2, "rectanglelabels": ["cup"]}]
REFUSED = {
    "two ones": (
        IMAGES,
        {"_classes.csv": "filename,cup,mug\na.png,1,0\nb.png,1,1"},
        r"(?s)multi-label.*line 3: cup, mug",
    ),
    "not one-hot": (IMAGES, {"_classes.csv": "filename,cup,mug\na.png,2,0"}, "line 2 has '2'"),
    "joined labels": (f"{IMAGES} images/c.png", {"labels.csv": TABLE + "c.png,cup|mug"}, r"(?s)multi-label.*cup\|mug"),
    "a photo on two rows": (IMAGES, {"labels.csv": TABLE + "a.png,mug"}, "'cup' in .*line 2 and 'mug' in .*line 4"),
    "two choices": (IMAGES, {"export.json": [task("a.png", "cup", "mug")]}, "multi-label"),
    "two choices in a cell": (IMAGES, {"x.csv": 'image,choice\na.png,"{""choices"":[""x"",""y""]}"'}, "multi-label"),
    "a table of boxes": (IMAGES, {"_annotations.csv": "filename,class,xmin,ymin\na.png,cup,1,2"}, "detection"),
    "boxes in a cell": (IMAGES, {"export.json": [{"image": "a.png", "label": BOXES}]}, "detection"),
    "COCO": (
        "train/a.png valid/b.png",
        {"train/_annotations.coco.json": {"images": [], "annotations": []}},
        "detection",
    ),
    "COCO 2017": (
        "train2017/a.png",
        {"annotations/instances_train2017.json": {"images": [], "annotations": []}},
        "detection",
    ),
    "YOLO": (
        "train/images/a.png valid/images/b.png",
        {"train/labels/a.txt": "0 .5 .5 .1 .1", "data.yaml": ""},
        "detection",
    ),
    "YOLO, splits inside": ("images/train/a.png", {"labels/train/a.txt": "0 .5 .5 .1 .1"}, "detection"),
    "Darknet": ("a.png", {"a.txt": "0 0.5 0.5 0.1 0.1"}, "detection"),
    "Pascal VOC": ("JPEGImages/a.png", VOC, "detection"),
    "masks": ("images/a.png masks/a.png", {}, "segmentation"),
    "missing photos": ("images/c.png", {"labels.csv": TABLE}, r"(?s)2 row.*line 2.*'a.png'.*line 3.*'b.png'"),
    "a namesake in another folder": ("images/x/a.png", listed("y/a.png", "x/a.png"), "no photo 'y/a.png'"),
    "a namesake in another split": ("train/a.png test/b.png", {"train.csv": TABLE}, "no photo 'b.png'"),
    "a name in two folders": (
        "part1/a.png part2/a.png part2/b.png",
        {"labels.csv": TABLE},
        "part1/a.png or .*part2/a.png",
    ),
    "a blank label": (IMAGES, {"labels.csv": TABLE.replace("mug", "")}, r"(?s)no single class.*line 3"),
    "captions": (IMAGES, {"metadata.csv": "file_name,text\na.png,A cup\n"}, "`label_column` with one of"),
    "two label columns": (IMAGES, {"labels.csv": "file,class,category\na.png,x,y"}, "one of: file, class, category"),
    "two tables": (IMAGES, {"ann.csv": TABLE, "bo.csv": TABLE}, r"(?s)Give the path of one.*ann.csv.*bo.csv"),
    "a workbook": (IMAGES, {"Book1.xlsx": b"PK"}, "CSV UTF-8"),
    "an old code page": ("cups/a.png", {"labels.csv": "file,label\na.png,Café".encode("cp1252")}, "not UTF-8"),
    "a header alone": (IMAGES, {"labels.csv": "file_name,label\n"}, "has no rows"),
    "an empty table": (IMAGES, {"labels.csv": ""}, "is empty"),
    "a stray in a split": ("train/cup/a.png train/mug/b.png train/c.png val/cup/d.png", {}, r"(?s)outside.*c\.png"),
    "splits without classes": ("train/a.png valid/b.png", {}, "'train', 'valid', are not named as classes"),
    "a table against the folders": ("x/a.png x/b.png y/c.png", {"labels.csv": TABLE}, "other labels.*move the table"),
    "archives inside": ("", {"train.zip": b"PK"}, r"(?s)give it directly.*train\.zip"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_learnt_is_refused_by_cause(tmp_path, name):
    *layout, message = REFUSED[name]
    for data in (write(tmp_path / "set", *layout), pack(tmp_path / "set.zip", *layout)):
        with pytest.raises(WarpeditError, match=message):
            read_items(data)


@pytest.mark.parametrize(
    ("layout", "labels", "warning"),
    [
        ((IMAGES, {"_classes.csv": "filename,cup,mug,notes\na.png,1E+00,0,ok\nb.png,0,TRUE,"}), RIGHT, "read: 'notes'"),
        (("x/a.png y/b.png", {"labels.csv": TABLE}), {"a": "x", "b": "y"}, "labels.csv gives the same photos other"),
        (("train/x/a.png train/y/b.png", {"train.csv": TABLE}), {"a": "x", "b": "y"}, "train.csv gives the same"),
        (("train/a.png test/b.png",), {"a": "train", "b": "test"}, "If they are not classes"),
        (("train/cup/a.png train/mug/b.png test/c.png bus/d.png",), RIGHT, "without 'bus'"),
    ],
)
def test_of_two_readings_the_other_is_named(tmp_path, caplog, layout, labels, warning):
    assert labels_of(write(tmp_path, *layout)) == labels
    assert warning in caplog.text.replace(str(tmp_path), ".")


def test_a_folder_around_class_folders_is_refused_with_both_readings(tmp_path):
    write(tmp_path, "kitchen/cup/a.png kitchen/mug/b.png")
    with pytest.raises(WarpeditError, match=r"one class, 'kitchen', or hold the classes 'cup', 'mug'"):
        read_items(tmp_path)
    assert labels_of({"kitchen": tmp_path}) == {"a": "kitchen", "b": "kitchen"}


def test_the_other_reading_can_be_chosen(tmp_path):
    write(tmp_path, "x/a.png y/b.png", {"labels.csv": TABLE})
    assert labels_of(tmp_path / "labels.csv") == labels_of(tmp_path, Columns(label="Label")) == RIGHT


def test_notes_do_not_relabel_a_class_that_is_alone(tmp_path):
    notes = {"mug/credits.csv": "file,by\na.png,Ann\n", "mug/notes.parquet": b"PAR1", "sizes.csv": "file,cm\na.png,9"}
    write(tmp_path, "mug/a.png", notes)
    assert labels_of(tmp_path) == labels_of(tmp_path, Columns(label="product")) == {"a": "mug"}


def test_numbered_parts_are_classes(tmp_path, caplog):
    write(tmp_path, "train/part1/a.png train/part2/b.png test/part1/c.png")
    assert labels_of(tmp_path) == {"a": "part1", "b": "part2"}
    assert not caplog.text


@pytest.mark.parametrize("held", ["validation", "valid", "val", "Valid"])
def test_a_held_out_split_is_used_whatever_it_is_called(tmp_path, held):
    photos = f"train/cup/a.png {held}/mug/b.png test/nut/c.png"
    rows = {"train": "a.png,cup", held: "b.png,mug", "test": "c.png,nut"}
    tables = {f"{split}.csv": f"file,label\n{row}" for split, row in rows.items()}
    column = {"labels.csv": "file,label,set\n" + "".join(f"{row},{split}\n" for split, row in rows.items())}
    for index, layout in enumerate([(photos,), ("a.png b.png c.png", tables), ("a.png b.png c.png", column)]):
        root = write(tmp_path / str(index), *layout)
        assert labels_of(root) == {"a": "cup"}
        assert labels_of(root, usual=HELD_OUT_SPLITS) == labels_of(root, Columns("validation")) == {"b": "mug"}
        assert labels_of(root, Columns("test")) == {"c": "nut"}
        with pytest.raises(WarpeditError, match="no split 'extra'"):
            read_items(root, Columns("extra"))


def test_a_test_set_without_classes_is_not_replaced_by_the_training_set(tmp_path):
    write(tmp_path / "flat", "train/cup/a.png train/mug/b.png test/c.png")
    write(tmp_path / "listed", "a.png b.png c.png", {"train.csv": TABLE, "test.csv": "file_name\nc.png"})
    for name, message in {"flat": "outside any class folder", "listed": "test.csv has no single label"}.items():
        with pytest.raises(WarpeditError, match=message):
            read_items(tmp_path / name, usual=HELD_OUT_SPLITS)


def test_one_line_says_how_it_was_read(tmp_path, caplog, monkeypatch):
    monkeypatch.chdir(write(tmp_path, "train/a.png train/b.png valid/c.png", {"train/labels.csv": TABLE}))
    with caplog.at_level(logging.INFO, "warpedit.data"):
        read_items(".")
    assert caplog.messages == ["2 classes, 2 photos, from train/labels.csv; valid/ held out"]


def test_unlabelled_rows_and_unlisted_photos_are_listed(tmp_path):
    table = "file,cup,mug\na.png,1,0\nb.png,0,1\nc.png,0,0\n"
    found = read_items(write(tmp_path, "a.png b.png c.png d.png", {"labels.csv": table}))
    assert found.names == ["cup", "mug"]
    unlabelled, unlisted = (line.replace(f"{tmp_path}/", "") for line in found.skipped)
    assert unlabelled.startswith("labels.csv line 4: unlabelled")
    assert unlisted == "d.png: not in labels.csv"


def test_a_row_finds_its_own_file(tmp_path):
    accented = unicodedata.normalize("NFD", "images/crème 1.png")
    table = "file,label\n0.png,cup\n0.png,mug\ncrème_1.png,nut\n007,oil\n"
    photos = ["images/cup/0.png", "images/mug/0.png", accented, "images/007.png"]
    items = read_items(write(tmp_path, [*photos, "images/7.png"], {"labels.csv": table})).items
    assert [one.origin for one in items] == [str(tmp_path / name) for name in photos]


def test_an_option_that_cannot_apply_is_refused(tmp_path):
    table = write(tmp_path, "a.png b.png", {"labels.csv": TABLE}) / "labels.csv"
    for columns, message in {Columns("test"): "no split 'test'", Columns(text="x"): "not `text_column`"}.items():
        with pytest.raises(WarpeditError, match=message):
            read_items(table, columns)


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("beside", ["", "cup/b.png"])
def test_very_deep_folders_are_refused(tmp_path, labelled, beside):
    deep = f"mug/{'d/' * 150}a.png {beside}"
    for data in (write(tmp_path / "set", deep), pack(tmp_path / "set.zip", deep)):
        with pytest.raises(WarpeditError, match="limit of 100 folders"):
            read_items(data, labelled=labelled)
