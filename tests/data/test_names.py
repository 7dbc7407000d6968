import json

import numpy as np
import pytest

from tests.data.trees import workbook, write
from warpedit import WarpeditError
from warpedit.data.names import read_names

NAMES = ["Café crème", "007", "NA", "7 up, large"]
BY_INDEX = {str(index): NAMES[index] for index in (2, 0, 3, 1)}
BY_NAME = {name: int(index) for index, name in BY_INDEX.items()}
QUOTED = [f'"{name}"' for name in NAMES]
FILES = {
    "plain.txt": "\n".join(NAMES),
    "notepad.txt": "\ufeff" + " \r\n".join(NAMES) + "\r\n\r\n",
    "numbered.txt": "".join(f"{index} {name}\n" for index, name in enumerate(NAMES)),
    "no-ending": "\n".join(NAMES).replace("é", "e\u0301"),
    "list.json": NAMES,
    "list.txt": NAMES,
    "id2label.json": "\ufeff" + json.dumps(BY_INDEX),
    "label2id.json": BY_NAME,
    "config.json": {"architectures": ["x"], "id2label": BY_INDEX, "label2id": {}},
    "timm.json": {"num_classes": 4, "label_names": NAMES},
    "keras.json": {index: ["n0", name] for index, name in BY_INDEX.items()},
    "column.csv": "\r\n".join(QUOTED),
    "headed.csv": "\n".join(["Class name", *NAMES]),
    "book.xlsx": workbook(Sheet1=[["index", "name"], *enumerate(NAMES)]),
    "row.csv": ",".join(QUOTED),
    "indexed.csv": "ClassId;SignName;\n" + "".join(f"{index};{name};\n" for index, name in BY_INDEX.items()),
    "titled.csv": "# Exported today\nid,name,count\n" + "".join(f"{at},{name},5\n" for at, name in enumerate(QUOTED)),
    "reversed.tsv": "".join(f"{name}\t{index}\n" for name, index in BY_NAME.items()),
}


@pytest.mark.parametrize("name", FILES)
def test_each_file_gives_the_names_by_index(tmp_path, name):
    assert read_names(write(tmp_path, "", {name: FILES[name]}) / name) == NAMES


def test_python_objects():
    for source in (NAMES, np.array(NAMES), BY_INDEX, BY_NAME, {int(index): name for index, name in BY_INDEX.items()}):
        assert read_names(source) == NAMES
    assert read_names({"10": 1, "2": 0}) == read_names([2, 10]) == ["2", "10"]
    assert read_names({str(index): f"n{index}" for index in range(11, -1, -1)})[-3:] == ["n9", "n10", "n11"]
    with pytest.raises(WarpeditError, match="order of the outputs"):
        read_names(set(NAMES))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "cat\n\ndog", "line 2 is blank"),
        ("a.txt", "", "holds 0 names"),
        ("a.csv", "", "holds 0 names"),
        ("a.txt", "cat".encode("utf-16"), "not UTF-8"),
        ("a.json", {"0": "cat", "2": "dog"}, "no names for index 1"),
        ("a.json", {"cat": 0, "dog": 0}, "2 names for index 0"),
        ("a.json", ["cat", None], "None for class 1"),
        ("a.json", {"architecture": "resnet18"}, "the key 'architecture'"),
        ("a.csv", "1,cat\n2,dog", "index, from 0"),
        ("a.csv", "cat,pet\ndog,pet", "one column of names"),
    ],
)
def test_names_that_could_shift_are_refused(tmp_path, name, content, message):
    with pytest.raises(WarpeditError, match=message):
        read_names(write(tmp_path, "", {name: content}) / name)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(WarpeditError, match=r"gone\.txt cannot be read: No such file"):
        read_names(tmp_path / "gone.txt")
