import html
import os
import re
import sys

import pytest

from tests.builders import BASE, contents, new_editor, photo, photos, write_folders
from warpedit import WarpeditError
from warpedit.export.report import Matrix


@pytest.fixture(scope="module")
def editor():
    return new_editor(tune="none")


def matrix_in(page):
    table = re.search('<table class="matrix">(.*?)</table>', page, re.DOTALL)[1]
    rows = re.findall("<tr>(.*?)</tr>", table, re.DOTALL)
    return [[re.sub("<.*?>", "", cell) for cell in re.findall("<t[hd].*?>(.*?)</t[hd]>", row)] for row in rows]


def test_the_matrix_and_the_mistakes_by_file_name(editor, tmp_path):
    data, odd = write_folders(tmp_path / "data", photos(BASE[:2], 3, first=20)), "<img src=x onerror=a> & b.png"
    photo("cheese", 50).save(data / "apple" / odd)
    photo("bread", 50).save(data / "apple" / "misfiled.png")
    editor.report(tmp_path / "new" / "report.html", data=data)
    page = (tmp_path / "new" / "report.html").read_text(encoding="utf-8")
    assert matrix_in(page) == [["", *BASE], ["apple", "3", "1", "1"], ["bread", "", "3", ""]]
    assert "<bdi>apple</bdi>: 2 of 5 wrong" in page
    listed = re.findall(r'apple/([^/]*\.png)</td><td class="name">(\w+)', page)
    assert sorted(listed) == [(html.escape(odd), "cheese"), ("misfiled.png", "bread")]
    assert "<img src=x" not in page


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_that_is_not_utf8(editor, tmp_path):
    (tmp_path / "data" / "apple").mkdir(parents=True)
    photo("bread", 50).save(tmp_path / "data" / "apple" / os.fsdecode(b"caf\xe9.png"))
    editor.report(tmp_path / "report.html", data=tmp_path / "data")
    assert r"caf\udce9.png" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_thousand_classes_give_a_matrix_of_the_most_confused():
    confusion = {f"c{row}": {f"c{row}": 9, f"c{(row + 1) % 1000}": 1} for row in range(1000)}
    confusion["c700"] |= {"c20": 6, "untested": 5}
    matrix = Matrix.of(confusion)
    assert (len(matrix.columns), matrix.left_out, matrix.columns[-1]) == (30, 971, "untested")
    assert [row.name for row in matrix.rows] == matrix.columns[:-1]
    (worst,) = (row for row in matrix.rows if row.name == "c700")
    found = {name: count for name, count in zip(matrix.columns, worst.counts, strict=True) if count}
    assert (found, worst.others, worst.total) == ({"c20": 6, "c700": 9, "untested": 5}, 1, 21)


def test_too_many_mistakes_and_classes_are_cut_with_a_note(editor, tmp_path, monkeypatch):
    monkeypatch.setattr("warpedit.editing.reporting._MOST_MISSES", 2)
    monkeypatch.setattr("warpedit.export.report._MOST_COLUMNS", 2)
    data = {"apple": [*photos(["bread"], 3, first=20)["bread"], photo("cheese", 50)]}
    editor.report(tmp_path / "report.html", data=data)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert matrix_in(page) == [["", "apple", "bread", "All others"], ["apple", "", "3", "1"]]
    assert "And 2 more." in page


def test_a_report_that_fails_leaves_the_old_one(editor, tmp_path, full_disk):
    editor.report(tmp_path / "report.html")
    before = contents(tmp_path)
    with full_disk(1000), pytest.raises(WarpeditError, match=r"Cannot write .*report\.html: File too large"):
        editor.report(tmp_path / "report.html")
    with pytest.raises(WarpeditError, match="stranger"):
        editor.report(tmp_path / "report.html", data=photos(["stranger"], 1))
    with pytest.raises(WarpeditError, match="Cannot write"):
        editor.report(tmp_path / "report.html" / "inside.html")
    assert contents(tmp_path) == before
