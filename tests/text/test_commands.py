"""The commands on sentences, and the guide's."""

import csv
import io
import sys
from pathlib import Path

import pytest

from tests.encoders.text_builders import sentence, sentences
from tests.pages import publish, run_page
from tests.text.conftest import BASE, PROBES, write_table


@pytest.fixture
def piped(monkeypatch):
    return lambda text: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))


def test_a_week_of_intents(cli, encoder, tmp_path):
    work, held_out = tmp_path / "work", write_table(tmp_path / "held.csv", sentences([*BASE, "food"], 10, 40))
    base = write_table(tmp_path / "base.csv", sentences(BASE, 8), ("said", "meant"))
    columns = ["--text-column", "said", "--label-column", "meant"]
    assert "3 classes from 24 sentences" in cli("init", work, "--model", encoder, "--base", base, *columns).out
    food, strays = sentences(["food"])["food"], [sentence("music"), sentence("card", 30)]
    added = cli("add", work, "--class", "food", *food, *strays, "--check", held_out, "--json").json
    assert added["forgetting"]["count"] == 30
    ids = {one["source"]: one["id"] for one in added["examples"]}
    assert cli("forget", work, ids[strays[0]], "--json").json["examples"] == 1
    assert cli("move", work, strays[1], "--to", "card", "--json").json["examples"] == 1
    assert {one["source"] for one in cli("examples", work, "food", "--json").json} == set(food)
    assert f"food: {food[0]} (1.00)" in cli("predict", work, food[0], "--explain", 1).out
    assert cli("evaluate", work, held_out, "--json").json["accuracy"] > 0.9
    everything = write_table(tmp_path / "all.csv", sentences(BASE, 31) | {"food": food})
    assert cli("rebuild", work, everything, "--json").json["examples"] == 30
    assert cli("calibrate", work, "--json").json["count"] == 30
    assert "photo" not in cli("log", work).out


def test_arguments_files_and_standard_input_give_the_same_answers(cli, intents, tmp_path, piped):
    expected = cli("predict", intents, *PROBES, "--json").json
    assert [(one["input"], one["label"]) for one in expected[:3]] == list(zip(PROBES, BASE, strict=False))
    (tmp_path / "lines.txt").write_text("\r\n".join(PROBES) + "\r\n", encoding="utf-8-sig")
    table = write_table(tmp_path / "table.csv", {"x": PROBES}, ("said", "text"))
    for arguments in (["--file", tmp_path / "lines.txt"], ["--file", table, "--text-column", "said"], ["-"], []):
        piped("\n".join(PROBES))
        assert cli("predict", intents, *arguments, "--json").json == expected
    assert len(cli("embed", intents, "--file", table, "--text-column", "said", "--json").json) == len(PROBES)
    assert "--file" in cli("predict", intents, "hello", "--text-column", "said").err


def test_a_class_is_taught_from_a_file_or_standard_input(cli, intents, tmp_path, piped):
    food, lines = sentences(["food"])["food"], tmp_path / "food.txt"
    lines.write_text("\n\n".join(food), encoding="utf-8")
    for arguments in (["--file", lines], [food[0], "-"], []):
        piped("\n".join(food))
        added = cli("add", intents, "--class", "food", *arguments, "--dry-run", "--json").json
        assert sorted(one["source"] for one in added["examples"]) == sorted(food)
    assert "use --file" in cli("add", intents, "--class", "food", lines, "--dry-run").err
    assert "--class NAME" in cli("add", intents, "--file", lines).err


def test_a_blank_line_is_named_and_keeps_its_place(cli, intents, piped):
    piped(lines := f"{PROBES[0]}\n\n{PROBES[1]}\n")
    failed = cli("predict", intents)
    assert failed.code == 1
    assert "line 2: the sentence is empty" in failed.err
    piped(lines)
    rows = list(csv.DictReader(io.StringIO(cli("predict", intents, "--csv", "--keep-going").out)))
    assert [row["label"] or row["error"] for row in rows] == ["refund", "the sentence is empty", "card"]


def test_a_path_is_a_sentence_with_a_notice(cli, intents, tmp_path):
    table = write_table(tmp_path / "table.csv", {"x": PROBES})
    outcome = cli("predict", intents, table, "--json")
    assert [one["input"] for one in outcome.json] == [str(table)]
    assert "use --file" in outcome.err


def test_texts_and_labels_are_kept_as_written(cli, encoder, tmp_path):
    given = {"10": ["null", 'card, "lost"\npin'], "2": ["NA"], "007": ["007", str(encoder)], "NA": ["=1+1"], "7": ["7"]}
    work, table = tmp_path / "work", write_table(tmp_path / "odd.csv", given)
    assert cli("init", work, "--model", encoder, "--empty").code == cli("add", work, table).code == 0
    found = {(one["label"], one["source"]) for one in cli("examples", work, "--json").json}
    assert found == {(name, one) for name, texts in given.items() for one in texts}
    table.write_text('text,label\nrain,weather\n"cold,weather\nwind,weather\n', encoding="utf-8")
    assert "line 3" in cli("add", work, table).err
    assert len(cli("log", work, "--json").json) == 2


def test_the_guide_runs(hub, cli, encoder, classifier, tmp_path, monkeypatch, capsys):
    publish(hub, "sentence-transformers/all-MiniLM-L6-v2", encoder)
    publish(hub, "distilbert/distilbert-base-uncased-finetuned-sst-2-english", classifier)
    monkeypatch.chdir(tmp_path)
    write_table(Path("intents.csv"), sentences(BASE, 8))
    write_table(Path("held_out.csv"), sentences(BASE, 10, 40))
    write_table(Path("questions.csv"), {"question": sentences(["weather"], 8)["weather"]})
    Path("inbox.txt").write_text("\n".join(PROBES), encoding="utf-8")
    printed, names = run_page("docs/guides/text.md", cli, capsys)
    assert len(names["editor"].examples("delivery")) == 4
    assert "'label': 'question'" in printed  # what stock transformers lists
