import csv
import io
from pathlib import Path

import pytest

from tests.builders import contents, new_editor, photo, photos, write_folders
from tests.pages import publish, run_page


@pytest.fixture
def work(tmp_path):
    new_editor(tune="none").save(tmp_path / "work")
    return tmp_path / "work"


@pytest.fixture
def library(tmp_path):
    others = photos([f"thing {index}" for index in range(13) if index != 5], 4)  # 5 has the hue of "apple"
    return write_folders(tmp_path / "library", photos(["apple", "bread"], 6, first=50) | others)


def test_find_lists_the_best_first_as_json_csv_or_a_table(cli, work, library):
    found = cli("find", work, library, "--class", "apple", "--top", 7, "--json").json
    assert [Path(one["input"]).parent.name for one in found if one["match"]] == ["apple"] * 6
    assert [one["match"] for one in found[5:]] == [True, False]
    rows = list(csv.DictReader(io.StringIO(cli("find", work, library, "--class", "apple", "--top", 7, "--csv").out)))
    assert rows == [{key: str(value) for key, value in one.items()} for one in found]
    lines = cli("find", work, library).out.splitlines()
    assert lines[0].split() == ["input", "label", "score", "match"]
    assert len(lines) == 51
    assert len(cli("find", work, library, "--all", "--json").json) == 60


def test_matches_are_copied_and_no_file_is_replaced(cli, work, library, tmp_path):
    cli("rename", work, "bread", "../bread")
    out = tmp_path / "out"
    (out / "apple").mkdir(parents=True)
    (out / "apple" / "0.png").write_bytes(b"mine")
    before = contents(library)
    for _ in range(2):
        assert len(cli("find", work, library, "--copy-to", out, "--json").json) == 12
    copies = contents(out)
    assert len(copies) == 13
    assert (out / "apple" / "0.png").read_bytes() == b"mine"
    assert (out / "apple" / "0-2.png").read_bytes() == (library / "apple" / "0.png").read_bytes()
    assert contents(out / "_._bread") == contents(library / "bread")
    assert contents(library) == before


def test_a_question_is_answered_listed_and_forgotten(cli, work, library):
    question = cli("review", work, library, "--count", 3, "--json").json[0]
    assert list(question) == ["input", "label", "score"]
    assert question["input"] in cli("review", work, library, "--count", 3).out
    answer = ("reject", work, question["input"], "--class", question["label"])
    assert cli(*answer).out == f"Session 1: Rejected 1 input as not {question['label']}.\n"
    assert "rejected already" in cli(*answer).out
    assert question["input"] not in [one["input"] for one in cli("review", work, library, "--count", 99, "--json").json]
    (negative,) = cli("examples", work, "--rejected", "--json").json
    assert (negative["source"], negative["label"]) == (question["input"], question["label"])
    assert cli("forget", work, negative["id"]).code == 0
    assert cli("review", work, library, "--count", 3, "--json").json[0] == question


def test_what_cannot_be_done_is_refused_before_the_library_is_read(cli, work, library):
    for options, cause in [
        (["--json", "--csv"], "Choose one"),
        (["--all", "--top", 3], "Choose one"),
        (["--class", "aple"], "apple"),
        (["--copy-to", library / "found"], "in the library"),
    ]:
        outcome = cli("find", work, library, *options)
        assert outcome.code == 1
        assert cause in outcome.err
    assert not (work / "local" / "library").exists()


def test_the_guide(hub, model_folder, cli, capsys, folders, tmp_path, monkeypatch):
    publish(hub, "timm/resnet18.a1_in1k", model_folder)
    monkeypatch.chdir(tmp_path)
    names = ["mug", "kettle"]
    for first, folder in enumerate(["examples", "held_out", "test_photos"]):
        folders(folder, names, first=10 * first)
    folders("other_things", ["shelf"])
    folders("more_other_things", ["shelf"], first=10)
    Path("library").mkdir()
    for number in (*range(30), 519, 520):
        photo(f"thing {number}").save(f"library/IMG_{number:04}.jpg")
    for number in (77, 412):
        photo("mug", number).save(f"library/IMG_{number:04}.jpg")
    printed, results = run_page("docs/guides/find.md", cli, capsys)
    assert sorted(Path(one).name for one in results["mugs"][:2]) == ["IMG_0077.jpg", "IMG_0412.jpg"]
    assert results["best"]["input"] == 30
    assert "(unknown)" in printed
    assert "With 5 negatives, precision is 100.0%" in printed
