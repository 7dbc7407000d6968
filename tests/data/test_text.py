"""Sentences, and tables as people and spreadsheets save them."""

import io
import unicodedata
from pathlib import Path

import pandas as pd
import pytest

from tests.data.trees import labels_of, lines, pack, sentences_of, write
from warpedit import WarpeditError
from warpedit.data.items import checked, distinct
from warpedit.data.sources import HELD_OUT_SPLITS, Columns, read_items, stream_items

CLEAN = "{input},label\n{a},007\n{b},Café crème\n"
SAVED = {
    "clean": CLEAN,
    "Excel on Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "a line for Excel": "sep=;\n" + CLEAN.replace(",", ";"),
    "spaces": '{input} , Label \n {a} , "007"\n   \n{b}, Café\xa0crème ',
    "macOS accents": unicodedata.normalize("NFD", CLEAN),
    "empty rows and columns": "{input},label,,\n{a},007,,\n,,,\n{b},Café crème,,\n,,,\n\n",
    "a title": "Labels,\n,\n# Exported: today, by Ann\n" + CLEAN,
    "other columns, in another order": 'Notes,LABEL,{input}\n"x, y",007,{a}\n,Café crème,{b}\n',
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_as_the_clean_one_does(tmp_path, name):
    photos, texts = (
        SAVED[name].format(input="File Name", a="a.png", b="b.png"),
        SAVED[name].format(input="Text", a="NA", b="b.png"),
    )
    assert labels_of(write(tmp_path / "photos", "a.png b.png", {"labels.CSV": photos})) == {
        "a": "007",
        "b": "Café crème",
    }
    assert sentences_of(write(tmp_path / "texts", "", {"a.csv": texts})) == [("NA", "007"), ("b.png", "Café crème")]


def test_a_sentence_in_a_file_is_trimmed_and_its_accents_are_joined(tmp_path):
    files = {"a.csv": "text,label\n cafe\u0301 ,x", "a.jsonl": '{"text": " cafe\u0301 ", "label": "x"}'}
    for name in files:
        assert sentences_of(write(tmp_path, "", files) / name) == [("café", "x")]


def test_values_are_kept_as_written_in_every_form(tmp_path):
    pairs = [("null", 2), ("007", 7), ('one, "two"\nthree', 10), (str(tmp_path), 10)]
    records = [{"text": text, "label": label} for text, label in pairs[2:] + pairs[:2]]
    frame = pd.DataFrame(records)
    files = {"a.csv": frame.to_csv(), "a.tsv": frame.to_csv(sep="\t"), "a.jsonl": lines(*records), "a.json": records}
    files |= {"lines.json": lines(*records), "columns.json": frame.to_dict("list"), "wrapped.json": {"data": records}}
    paths = [write(tmp_path, "", files) / name for name in files]
    for data in (*paths, str(paths[0]), io.StringIO(files["a.csv"]), frame, records, frame.to_dict("list")):
        assert sentences_of(data) == [(text, str(label)) for text, label in pairs]


def test_classes_by_name(tmp_path):
    classes = {"null": ["NA", str(tmp_path)], "007": ["7"]}
    write(tmp_path, "", {"classes.json": classes, "one.txt": "NA\n\n" + str(tmp_path)})
    for data in (classes, tmp_path / "classes.json", {"null": tmp_path / "one.txt", "007": "7"}):
        assert set(sentences_of(data)) == {("NA", "null"), (str(tmp_path), "null"), ("7", "007")}


def test_splits_and_columns(tmp_path):
    files = {"cups/train.tsv": "Subject\tBody text\tTeam\nhi\thello\tx", "cups/dev.tsv": "Subject\tTeam\nbye\ty"}
    for data in (write(tmp_path / "set", "", files), pack(tmp_path / "set.zip", "", files)):
        assert sentences_of(data, Columns(label="team", text="Body text")) == [("hello", "x")]
        assert sentences_of(data, Columns(label="team"), usual=HELD_OUT_SPLITS) == [("bye", "y")]
    with pytest.raises(WarpeditError, match="`text_column` with one of: Subject, Body text, Team"):
        sentences_of(tmp_path / "set" / "cups" / "train.tsv")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'text,label\n"one\ntwo",x\n  ,y\nfour,z', "line 4: the sentence is empty"),
        ("a.csv", 'text,label\none,x\n"two,y\nthree,z\n', "line 3 has a quote that is not closed"),
        ("a.csv", 'text,label\n"one,x\n"two",y\n', "line 2 has a quote that is not closed"),
        ("a.csv", "text,label\none, two,x\n", "line 2 has 3 cells"),
        ("a.csv", "text,label,label\none,x,y", "two columns called 'label'"),
        ("a.csv", "one,x\ntwo,y", "no single text column"),
        ("a.csv", "text,label\none,x".encode("utf-16"), "not UTF-8"),
        ("a.csv", "text,label\none,x\ntwo,x\none,y", "same sentence.*\n.*line 2 in 'x' and .*line 4 in 'y': 'one'"),
        ("a.jsonl", '{"text": "one", "label": "x"}\n\n{"text": two}', "line 3 is not valid JSON"),
        (
            "a.jsonl",
            lines({"text": "one", "label": "x"}, {"text": None, "label": "x"}),
            "line 2: the sentence is empty",
        ),
        ("a.json", '\n[\n\n{"text": "one"},\n]', "line 5 is not valid JSON"),
        ("a.json", "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fault_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(WarpeditError, match=message):
        distinct(checked(read_items(write(tmp_path, "", {name: content}) / name, kind="text")))


def test_a_long_document_is_read_up_to_the_limit():
    long = "word " * 40_000 + "end"
    assert sentences_of(io.StringIO(f"text,label\n{long},x")) == [(long, "x")]
    with pytest.raises(WarpeditError, match=r"'x' sentence 1: .*past the limit of 1,000,000"):
        sentences_of({"x": ["short", long * 6]})


def answers(data):
    found = []
    for one in stream_items(data, kind="text"):
        try:
            found.append(one.open())
        except WarpeditError as error:
            found.append(str(error).rpartition("/")[2])
    return found


def test_a_string_is_a_sentence_and_a_path_is_a_file(tmp_path):
    path = write(tmp_path, "", {"a.txt": "\ufeffone, two\r\nNA\r\n\r\n", "a.csv": 'text\none, two\n"NA"\n'}) / "a.txt"
    assert [(one.origin, one.source) for one in stream_items(str(path), kind="text")] == [(str(path), str(path))]
    with path.open("rb") as binary, path.open(encoding="utf-8") as text:
        for data in (path, [path], binary, text, tmp_path / "a.csv", iter(["one, two", "NA"])):
            assert answers(data) == ["one, two", "NA"]
        assert not binary.closed
    with pytest.raises(WarpeditError, match="No such folder or file"):
        stream_items(Path("absent.txt"), kind="text")


def test_a_blank_among_others_keeps_its_place(tmp_path):
    assert answers(["one", " ", 3, "four"]) == [
        "one",
        "sentence 1: the sentence is empty",
        "sentence 2: this model reads text, so it needs a str, not int",
        "four",
    ]
    write(tmp_path, "", {"a.txt": "one\n\nthree\n", "a.csv": "text\n\nthree\n"})
    assert answers(tmp_path / "a.txt") == ["one", "a.txt line 2: the sentence is empty", "three"]
    assert answers(tmp_path / "a.csv") == ["a.csv line 2: the sentence is empty", "three"]


def test_a_repeated_sentence_counts_once():
    found = distinct(checked(read_items({"x": ["café", unicodedata.normalize("NFD", "café "), "Café"]}, kind="text")))
    assert len(found) == 2
    assert "the same sentence as" in found.skipped[0]
