"""Nothing in a table that could change its meaning is passed over in silence: no row, column, split or name."""

import io
import logging

import datasets
import pandas as pd
import pytest

from tests.data.trees import labels_of, lines, pack, sentences_of, workbook, write
from warpedit import WarpeditError
from warpedit.data.sources import HELD_OUT_SPLITS, Columns, read_items, stream_items

RIGHT = [
    ("I want my money back", "refund"),
    ("Please pay me back", "refund"),
    ("Where is my parcel?", "track"),
    ("Has it been sent yet", "track"),
]
ROWS = [list(pair) for pair in RIGHT]
HEADER = ["text", "label"]


def csv(*rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


@pytest.fixture
def saved(tmp_path):
    return lambda name, content: write(tmp_path, "", {name: content}) / name


def warnings_in(caplog):
    return " ".join(record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)


SAME = {
    "no-header.csv": csv(*ROWS),
    "label-first.csv": csv(*(row[::-1] for row in ROWS)),
    "label-first.tsv": csv(*(row[::-1] for row in ROWS), delimiter="\t"),
    "numbered.csv": csv(*([index, *row] for index, row in enumerate(ROWS))),
    "semicolons.txt": csv(*ROWS, delimiter=";"),
    "pandas.csv": pd.DataFrame(ROWS).to_csv(index=False),
    "pandas-with-index.csv": pd.DataFrame(ROWS).to_csv(),
    "ticks.csv": csv(
        ["text", "refund", "track"], *([text, "x" * (one == "refund"), "✓" * (one == "track")] for text, one in ROWS)
    ),
    "total.csv": csv(*(row[::-1] for row in (HEADER, *ROWS)), ["Total", 4]),
    "no-ending": csv(HEADER, *ROWS),
    "one-usual-name.csv": csv(["Exported", 2026], ["Said", "Intent"], *ROWS),
    "pairs.json": ROWS,
    "columns.json": {"sentence": [row[0] for row in ROWS], "intent": [row[1] for row in ROWS]},
    "splits.json": {"test": [["Hello", "other"]], "train": [dict(zip(HEADER, row, strict=True)) for row in ROWS]},
    "plain.xlsx": workbook(Sheet1=[HEADER, *ROWS], Sheet2=[]),
    "titled.xlsx": workbook(Intents=[[None, "Our intents"], [], *([None, *row] for row in (HEADER, *ROWS))]),
    "no-header.xlsx": workbook(Sheet1=ROWS),
    "splits.xlsx": workbook(Test=[HEADER, ["Hello", "other"]], Train=[HEADER, *ROWS]),
    "merged.xlsx": workbook(merged=["B2:B3", "B4:B5"], Sheet1=[HEADER, *ROWS]),
}


@pytest.mark.parametrize("name", SAME)
def test_each_way_of_saving_gives_the_same_examples(saved, caplog, name):
    path = saved(name, SAME[name])
    with path.open("rb") as file:
        assert sentences_of(path) == sentences_of(file) == RIGHT
    assert not warnings_in(caplog)


@pytest.mark.parametrize("again", [HEADER, ['\ufeff"text"', "label"], ["Text", "LABEL"], ["sentence", "intent"]])
def test_a_header_that_comes_again_is_skipped_and_listed(saved, again):
    path = saved("joined.csv", csv(HEADER, *ROWS[:2], again, *ROWS[2:]))
    assert sentences_of(path) == RIGHT
    assert read_items(path, kind="text").skipped == [f"{path} line 4: the header again"]
    assert [one.source for one in stream_items(path, kind="text")] == [text for text, _ in RIGHT]


def test_a_second_header_in_other_tables(tmp_path):
    assert sentences_of(pd.DataFrame([*ROWS[:2], HEADER, *ROWS[2:]], columns=HEADER)) == RIGHT
    one_hot = "id,file,cup,mug\n1,a.png,1,0\nid,file,cup,mug\n2,b.png,0,1\n"
    assert labels_of(write(tmp_path, "a.png b.png", {"labels.csv": one_hot})) == {"a": "cup", "b": "mug"}


def test_rows_that_are_no_examples_are_listed(saved):
    rows = [["Sent by", "Ann", ""], [*HEADER, "id"], ["", "", "see below"], *ROWS, ["Total", 4]]
    found = read_items(saved("a.csv", csv(*rows)), kind="text")
    assert found.names == ["refund", "track"]
    assert [line.split("line ")[1][0] for line in found.skipped] == ["1", "3", "8"]


@pytest.mark.parametrize(
    ("first", "reading"),
    [
        (["Said", "Meant"], "the header"),
        (["Is it in stock?", "stock"], "an example"),
        (["Why?", "Which team?"], "the header"),
    ],
)
def test_a_first_row_that_could_be_either_is_named(saved, caplog, first, reading):
    found = sentences_of(saved("a.csv", csv(first, *ROWS)))
    assert set(found) == {*RIGHT, *([tuple(first)] if reading == "an example" else [])}
    assert f"line 1 is read as {reading}" in warnings_in(caplog)


def test_a_class_with_the_name_of_a_column_is_no_header(saved):
    rows = [["question", "How do I pay?"], ["praise", "This is very good"], ["question", "Can I pay by card?"]]
    assert len(sentences_of(saved("a.csv", csv(*rows)))) == 3


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.xlsx"])
def test_minus_one_is_a_class(saved, caplog, name):
    rows = [["good", 1], ["bad", -1], ["so so", 0]]
    files = {
        "a.csv": csv(HEADER, *rows),
        "a.jsonl": lines(*({"text": text, "label": label} for text, label in rows)),
        "a.xlsx": workbook(Sheet1=[HEADER, *rows]),
    }
    assert sentences_of(saved(name, files[name])) == [("bad", "-1"), ("so so", "0"), ("good", "1")]
    assert not warnings_in(caplog)


@pytest.mark.parametrize("odd", ["-1", "?", "N/A", "<NA>", "〃", "refund;billing", "refund/track", "refund + track"])
def test_a_class_that_may_stand_for_none_or_several_is_named(saved, caplog, odd):
    assert ("Hello", odd) in sentences_of(saved("a.csv", csv(HEADER, *ROWS, ["Hello", odd], ["Hi", odd])))
    assert warnings_in(caplog).endswith(repr(odd))


@pytest.mark.parametrize(
    "data",
    [
        csv(["id", "subject", "body", "category"], *([index, "Help", *row] for index, row in enumerate(ROWS))),
        csv(["text", "label", "subject"], *ROWS * 100, [*ROWS[0], "late"]),
        [{"text": text, "label": label} for text, label in RIGHT * 100] + [{"text": "a", "label": "b", "subject": "c"}],
        datasets.Dataset.from_dict({"text": ["a"], "label": ["b"], "subject": ["c"]}),
    ],
    ids=["mail", "filled late", "a field that comes late", "dataset"],
)
def test_a_column_that_is_not_read_is_named(caplog, data):
    read_items(io.StringIO(data) if isinstance(data, str) else data, kind="text")
    assert "Not read: 'subject'." in warnings_in(caplog)


LONE = {
    "a header in other words": (csv(HEADER, *ROWS, ["Said", "Meant"], *ROWS), "line 6: 'Meant'"),
    "a row of types": (csv(HEADER, ["string", "string"], *ROWS), "line 2: 'string'"),
    "a subtotal": (csv(HEADER, *ROWS[:2], ["refund Count", 2], *ROWS[2:]), "line 4: '2'"),
    "a title, and no header": (csv(["Support intents", 2026], *ROWS), "line 1: '2026'"),
    "cells in the other order": (csv(HEADER, *ROWS, ROWS[2][::-1]), "line 6: 'Where is my parcel?'"),
    "a file that is cut short": (csv(HEADER, *ROWS, ["Hello", "track"])[:-3], "line 6: 'tra'"),
    "a guessed column": (csv(["text", "score"], ["good", 0.9], ["so so", 0.5], ["bad", 0.1]), "line 4: '0.1'"),
    "scores as labels": (csv(HEADER, ["good", 0.9], ["so so", 0.5], ["bad", 0.1]), "line 4: '0.1'"),
    "sentences as classes": (csv(["text", "target"], ["Wo ist es?", "Where is it?"]), "line 2: 'Where is it?'"),
    "lists in cells": (csv(HEADER, ["pay me|money back", "refund"], ["where|sent yet", "track"]), "line 3: 'track'"),
}


@pytest.mark.parametrize("name", LONE)
def test_a_row_that_makes_a_class_alone_is_named(saved, caplog, name):
    content, row = LONE[name]
    read_items(saved("a.csv", content), kind="text")
    assert "the only one of its class" in warnings_in(caplog)
    assert warnings_in(caplog).endswith(row)


def test_a_first_row_is_never_dropped_unsaid(saved, tmp_path):
    path = saved("a.csv", csv(["Hello there my friend", ""], *ROWS))
    assert read_items(path, kind="text").skipped == [f"{path} line 1: above the table"]
    root = write(tmp_path / "photos", "a.png b.png", {"labels.csv": "a,cup\nb.png,cup\n"})
    assert labels_of(root) == {"a": "cup", "b": "cup"}


def test_rows_of_a_misspelt_split_are_listed(saved):
    path = saved("a.csv", csv([*HEADER, "split"], *([*row, "train"] for row in ROWS), ["Hi", "x", "trian"]))
    assert read_items(path, kind="text").skipped == [f"{path}: the split 'trian'"]


def test_naming_the_columns_answers_the_warning(saved, caplog):
    path = saved("a.csv", csv(["subject", "body", "category"], *(["Help", *row] for row in ROWS)))
    assert sentences_of(path, Columns(label="category", text="body")) == RIGHT
    assert not warnings_in(caplog)
    assert len(list(stream_items(path, kind="text"))) == 4
    assert "Not read: 'subject'." in warnings_in(caplog)


def test_a_sheet_or_a_table_that_is_not_read_is_named(saved, tmp_path, caplog):
    assert sentences_of(saved("a.xlsx", workbook(Notes=[["Ask Ann"]], Data=[HEADER, *ROWS]))) == RIGHT
    assert "not 'Notes'" in warnings_in(caplog)
    both = saved("b.xlsx", workbook(May=[HEADER, *ROWS], June=[HEADER, ["Hello", "other"]]))
    with pytest.raises(WarpeditError, match="`split` with one of: May, June"):
        sentences_of(both)
    assert sentences_of(both, Columns("June")) == [("Hello", "other")]
    folder = write(tmp_path / "set", "", {"train.csv": csv(HEADER, *ROWS), "more.csv": csv(HEADER, ["Hello", "other"])})
    assert sentences_of(folder) == RIGHT
    assert "not 'more.csv'" in warnings_in(caplog)


SPLIT = {
    "no header": "TRAIN,a.png,cup\nTEST,c.png,nut\nUNASSIGNED,b.png,mug\n",
    "no header, last": "c.png,nut,validation\na.png,cup,training\nb.png,mug,train\n",
    "any name": "file,label,purpose\na.png,cup,Train.\nb.png,mug,\nc.png,nut,holdout\n",
    "a label of any name": "file,kind,phase\n" + "a.png,cup,train\nb.png,mug,train\n" * 2 + "c.png,nut,dev\n",
    "a flag": "file,label,is_valid\na.png,cup,False\nb.png,mug,False\nc.png,nut,True\n",
    "a flag for training": "file,label,isTrain\na.png,cup,1\nb.png,mug,1\nc.png,nut,0\n",
    "a tick": "file,label,test\na.png,cup,\nb.png,mug,\nc.png,nut,x\n",
    "a question": "file,label,Hold out?\na.png,cup,N\nb.png,mug,N\nc.png,nut,Y\n",
    "two words": "file,label,use\na.png,cup,train\nb.png,mug,train\nc.png,nut,held-out\n",
    "late": "file,label,use\n" + "a.png,cup,\nb.png,mug,\n" * 150 + "b.png,mug,train\nc.png,nut,test\n",
}


@pytest.mark.parametrize("name", SPLIT)
def test_a_column_that_marks_the_split_is_honoured(tmp_path, caplog, name):
    root = write(tmp_path, "a.png b.png c.png", {"labels.csv": SPLIT[name]})
    assert read_items(root).names == ["cup", "mug"]
    assert not warnings_in(caplog)
    assert labels_of(root, usual=HELD_OUT_SPLITS) == {"c": "nut"}
    assert "c.png" not in " ".join(one.origin for one in read_items({"mug": root / "labels.csv"}).items)


def test_splits_in_datasets_and_in_paths(tmp_path):
    rows = datasets.Dataset.from_dict({"text": ["a", "b"], "label": ["x", "y"], "part": [0, 1]})
    rows = rows.cast_column("part", datasets.ClassLabel(names=["train", "test"]))
    rows.to_parquet(tmp_path / "all.parquet")
    for data in (rows, tmp_path / "all.parquet"):
        assert sentences_of(data) == [("a", "x")]
        assert sentences_of(data, Columns("test")) == [("b", "y")]
    paths = [str(write(tmp_path, name) / name) for name in ("set/train/a.png", "set/test/c.png")]
    assert labels_of(pd.DataFrame({"path": paths, "label": ["cup", "nut"]})) == {"a": "cup"}


def test_what_only_looks_like_a_split(saved, caplog):
    rows = [["By rail", "train", True], ["An exam", "test", True], ["By road", "bus", False]]
    assert len(sentences_of(saved("a.csv", csv([*HEADER, "valid"], *rows)))) == 3
    assert "Not read: 'valid'." in warnings_in(caplog)


QUOTES = [['"Never again', "x"], ['"Fine" she said', "y"], ['It is 12"', "z"]]


@pytest.mark.parametrize("step", [1, -1])
def test_quotes_in_a_tsv_without_quoting_are_text(saved, step):
    path = saved("a.tsv", csv(*(row[::step] for row in (HEADER, *QUOTES)), delimiter="\t"))
    assert sentences_of(path) == list(map(tuple, QUOTES))


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("columns", [["text", "label"], ["label", "text"], ["id", "text", "label"]])
def test_a_quoted_cell_may_hold_lines(saved, caplog, delimiter, columns):
    texts = ["Hi,\nplease pay", 'Well, "no"\n\nThanks, Ann', '"Quoted"\nand\nmore']
    frame = pd.DataFrame({"id": [1, 2, 3], "text": texts, "label": "x"})[columns]
    assert sentences_of(saved("a.csv", frame.to_csv(sep=delimiter, index=False))) == [(text, "x") for text in texts]
    assert not warnings_in(caplog)


FORMS = "a text and a label column.*class folders of .txt files"
REFUSED = {
    "stray-quotes.csv": (csv(HEADER, QUOTES[0], ROWS[0], QUOTES[2]), "line 2 opens a quote that makes one row of 3"),
    "spaced.csv": (csv(HEADER, QUOTES[0], ROWS[0], QUOTES[2], delimiter=", "), "line 2 opens a quote"),
    "gap.tsv": (csv(HEADER, QUOTES[0], [], QUOTES[2], delimiter="\t"), "line 2 opens a quote"),
    "other-order.csv": (csv(HEADER, *ROWS, HEADER[::-1], ROWS[0][::-1]), "line 6 is a second header"),
    "formula.csv": (csv(HEADER, *ROWS, ["Hello", "#N/A"]), r"(?s)no single class.*line 6"),
    "taken-for-a-formula.csv": (csv(HEADER, *ROWS, ["#NAME?", "track"]), "line 6: #NAME. is a formula's error"),
    "numbered-splits.csv": (csv([*HEADER, "split"], [*ROWS[0], 0], [*ROWS[2], 1]), "`split` with one of: 0, 1"),
    "flags.csv": (csv(["text", "team", "urgent", "vip"], ["a", "pay", 1, 0], ["b", "pay", 0, 0]), "no single label"),
    "answers.csv": (csv(["question", "answer"], [RIGHT[2][0], "It is on its way"]), "no single label column"),
    "a-column-a-class.csv": (csv(["refund", "track"], ROWS[0][:1] + ROWS[2][:1]), f"no single text column.*{FORMS}"),
    "fasttext.txt": ("__label__refund Well, pay me back\n__label__track Where is it", f"fastText.*{FORMS}"),
    "fasttext.train": ("Pay me back __label__refund", f"fastText.*{FORMS}"),
    "intents.json": ({"intents": [{"tag": "refund", "patterns": ["Pay me"], "responses": ["No"]}]}, f"nested.*{FORMS}"),
    "named.json": ([{"intent": "refund", "text": ["Pay me", "Now"]}], f"nested.*{FORMS}"),
    "by-class.json": ({"refund": {"examples": ["Pay me"]}, "track": {"examples": ["Where"]}}, f"nested.*{FORMS}"),
    "objects.json": ({"refund": [{"text": "Pay me"}], "track": [{"text": "Where"}]}, f"nested.*{FORMS}"),
    "twice.json": ('{"refund": ["Pay me"], "refund": ["Now"]}', "the key 'refund' twice"),
    "blank.xlsx": (workbook(Data=[HEADER, ROWS[0], ["Hello"]]), r"(?s)no single class.*sheet 'Data' row 3"),
    "cut.xlsx": (workbook(Data=[HEADER])[:-40], "cannot be read as a workbook"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_is_refused_by_cause(saved, name):
    content, message = REFUSED[name]
    with pytest.raises(WarpeditError, match=message):
        sentences_of(saved(name, content))


def test_class_folders_of_text_files(tmp_path):
    files = {f"train/{label}/{index}.txt": f"{text}\r\n" for index, (text, label) in enumerate(RIGHT)}
    files |= {"test/other/0.txt": "Two\r\nlines", "test/other/1.txt": "Hi", "train/refund/README.txt": "Notes"}
    for data in (write(tmp_path / "set", "", files), pack(tmp_path / "set.zip", "", files)):
        assert sentences_of(data) == RIGHT
        assert sentences_of(data, Columns("test")) == [("Two\nlines", "other"), ("Hi", "other")]
    assert sentences_of({"track": tmp_path / "set" / "train" / "track"}) == RIGHT[2:]
    lists = {"refund/all.txt": csv(ROWS[0][:1], [], ROWS[1][:1]), "track/all.txt": csv(ROWS[2][:1], ROWS[3][:1])}
    assert sentences_of(write(tmp_path / "lists", "", lists)) == RIGHT


def test_photos_listed_in_a_workbook(tmp_path):
    files = {"Book1.xlsx": workbook(Sheet1=[["id", "label"], [1, 1.0], [2, "mug"]])}
    for data in (
        write(tmp_path / "set", "images/1.png images/2.png", files),
        pack(tmp_path / "a.zip", "1.png 2.png", files),
    ):
        assert labels_of(data) == {"1": "1", "2": "mug"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (csv(HEADER, *ROWS).replace("\n", ";;\r\n"), "every line ends in ';'"),
        (csv(HEADER, *ROWS, delimiter="\t").replace("\n", ",\n"), "every line ends in ','"),
        (csv(*(map(repr, row) for row in (HEADER, *ROWS))), "single quotes"),
    ],
)
def test_a_mark_on_every_line_never_ends_up_in_the_class_names(saved, content, cause):
    with pytest.raises(WarpeditError, match=cause):
        read_items(saved("table.csv", content), kind="text")
