import html
import re
import subprocess
import sys

import pytest

from tests.builders import BASE, contents, photo, photos
from warpedit import Editor

ODD = ["007", "7", "NA", "Café crème", "<b>x</b>", "=1+1", "[red]y[/red] :smile:", "\u202ez", "{{ 1 + 1 }}"]


def test_a_week_in_a_catalogue(cli, tmp_path, folders, model_folder):
    work, held_out = tmp_path / "work", folders("held-out", [*BASE, "mug"], 4, first=20)
    assert (
        "3 classes" in cli("init", work, "--model", model_folder, "--base", folders("base"), "--head", "prototype").out
    )
    before = contents(work)
    assert "Nothing was saved" in cli("add", work, folders("new", ["mug"]), "--dry-run").out
    assert contents(work) == before
    added = cli("add", work, tmp_path / "new")
    assert re.search(r"3 +mug +5 +5 +100.0%", added.out)
    assert "Forgetting: not measured" in added.out
    assert "Checking photos" in added.err
    assert "Nothing to add" in cli("add", work, tmp_path / "new").out

    assert cli("classes", work, "--json").json[-1] == {"id": 3, "name": "mug", "session": 1, "examples": 5}
    record = cli("evaluate", work, held_out, "--json").json
    assert list(record)[:6] == ["count", "accuracy", "base_accuracy", "novel_accuracy", "harmonic_mean", "per_class"]
    assert "100.0%" in cli("evaluate", work, held_out).out
    answers = cli("predict", work, held_out / "mug", held_out / "apple" / "0.png", "--json").json
    assert [one["label"] for one in answers] == ["mug"] * 4 + ["apple"]
    assert (list(answers[0]), answers[0]["input"]) == (
        ["input", "label", "score", "top", "familiarity", "session"],
        str(held_out / "mug" / "0.png"),
    )

    assert "rejects 25.0%" in cli("calibrate", work, held_out, "--reject-rate", 0.25).out
    assert cli("predict", work, held_out).out.count("(unknown)") == 4
    assert "stale" not in cli("remove", work, "bread").err
    assert not cli("log", work, "--json").json[-1]["calibration"]["stale"]
    assert cli("rename", work, "#3", "cup", "--json").json["session"] == 4
    assert cli("rollback", work, 1).code == cli("export", work, tmp_path / "out").code == 0
    assert [one["name"] for one in cli("classes", work, "--json").json] == [*BASE, "mug"]
    assert len(cli("log", work, "--json").json) == 6


def test_a_failed_check_reports_and_exits_non_zero(cli, work, folders):
    twin = folders("new", ["apple"], first=40)
    (twin / "apple").rename(twin / "pear")
    before = contents(work)
    outcome = cli("add", work, twin, "--check", folders("old", count=10, first=20), "--max-drop", 1)
    assert (outcome.code, contents(work)) == (1, before)
    assert re.search(r"pear took \d+ from apple", outcome.out)
    assert ".png from 'apple'" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("init new --model ./modle", "No such folder: ./modle"),
        ("init work --model ./modle", "already a workspace"),
        ("init new --model x --tune warp", "--reference"),
        ("init new --model x --head linear", "linear"),
        ("init new --model x --base work --seed 99999999999999999999", "64 bits"),
        ("init new --model x --base work --base-epochs 99999999", "10,000"),
        ("init new --model x --base work --labels names.txt", "--labels"),
        ("predict work . --device abacus", "'abacus' cannot be used"),
        ("predict work . --csv --json", "Choose one"),
        ("add work a.png b.png", "--class"),
        ("rename work apple \x1b[31m", "control character"),
        ("forget work 0123456789ab", "No such example"),
        ("merge work apple --into apple", "itself"),
        ("rebuild work work --image-size 64", "--model"),
        ("add wrok photos", "No such folder: wrok"),
        ("add work ./phtoos", "No such folder"),
        ("add . work", "not a workspace"),
        ("predict work missing.jpg", "missing.jpg"),
        ("predict work work/warpedit.json", "cannot be read"),
        ("remove work aple", "Did you mean 'apple'"),
        ("report work work/warpedit.json", ".html"),
        ("push work ../shop", "owner/name"),
        ("run cifar --data . --out runs", "cifar100-resnet20"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(cli, work, tmp_path, monkeypatch, loopback_only, arguments, message):
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    outcome = cli(*arguments.split())
    assert (outcome.code > 0, outcome.out) == (True, "")
    assert message in outcome.err
    assert (contents(tmp_path), list(tmp_path.iterdir())) == (before, [work])


def test_odd_names_stay_text_everywhere(cli, work, tmp_path):
    editor = Editor.load(work)
    editor.add(photos(ODD, 2))
    editor.save(work)
    assert [one["name"] for one in cli("classes", work, "--json").json[3:]] == ODD
    for outcome in (cli("classes", work).out, cli("log", work).out, cli("remove", work, "\x1b[31m[b]").err):
        assert not {"\x1b", "\u202e"} & set(outcome)
    assert all(name in cli("classes", work).out for name in [*ODD[:7], "\\u202ez"])
    editor.export(tmp_path / "out")
    assert [one["name"] for one in Editor.create(tmp_path / "out").classes()[3:]] == ODD
    editor.report(tmp_path / "report.html", data={name: [photo("apple", 50)] for name in ODD[1:]})
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<b>" not in page + (tmp_path / "out" / "README.md").read_text(encoding="utf-8")
    assert all(html.escape(name) in page for name in ODD[1:])


def test_the_report_is_self_contained_with_or_without_photos(cli, work, folders, tmp_path):
    cli("add", work, folders("new", ["mug"]))
    held_out = folders("held-out", ["apple", "mug"], 3, first=20)
    photo("bread", 50).save(held_out / "mug" / "wrong.png")
    assert cli("report", work, tmp_path / "plain.html").code == 0
    assert cli("report", work, tmp_path / "full.html", "--data", held_out).code == 0
    plain, full = ((tmp_path / name).read_text(encoding="utf-8") for name in ("plain.html", "full.html"))
    assert ("Not measured" in plain, "Leave-one-out" in plain, "layer4.0.conv1" in plain) == (True, True, True)
    assert ("bread (1)" in full, "75.0%" in full, "85.7%" in full) == (True, True, True)
    assert [source[:15] for source in re.findall('(?:src|href)="(.*?)"', full)] == [
        "data:image/svg+",
        "data:image/jpeg",
    ]


LIGHT = """
import sys
from warpedit.cli import main
for arguments in (["--help"], ["add", "--help"], ["classes", sys.argv[1]], ["log", sys.argv[1]]):
    try:
        main(arguments)
    except SystemExit as stop:
        assert not stop.code
sys.exit(" ".join({"torch", "timm", "transformers", "datasets", "sklearn"} & set(sys.modules)) or None)
"""


def test_looking_at_a_workspace_loads_no_model_library(work):
    done = subprocess.run([sys.executable, "-c", LIGHT, work], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "cheese" in done.stdout


def test_predict_loads_no_basis(cli, work, folders, monkeypatch):
    from warpedit.store import tuned

    loaded = []
    load = tuned.bases_from
    monkeypatch.setattr(tuned, "bases_from", lambda *arguments: loaded.append(1) or load(*arguments))
    assert cli("predict", work, folders("new")).code == 0
    assert not loaded
    assert cli("add", work, folders("more", ["mug"])).code == 0
    assert loaded
