import csv
import io
import json

import numpy as np

from tests.builders import BASE, photo, photos, write_folders


def test_from_an_empty_workspace_through_every_correction(cli, tmp_path, folders, model_folder):
    work, data = tmp_path / "work", folders("all", [*BASE, "mug"], 3)
    assert "no classes" in cli("init", work, "--model", model_folder, "--empty", "--device", "cpu").out
    for name in BASE:
        assert cli("add", work, "--class", name, data / name).code == 0
    added = cli("add", work, "--class", "cup", data / "mug" / "0.png", data / "mug" / "1.png", "--json").json
    assert cli("examples", work, "cup", "--json").json == added["examples"]
    assert "0.png" in cli("examples", work).out
    assert "Moved 1 example to mug" in cli("move", work, added["examples"][0]["id"], "--to", "mug").out
    assert "gone: cup" in cli("merge", work, "cup", "--into", "mug").out
    assert cli("forget", work, data / "apple" / "0.png", "--json").json["examples"] == 1
    assert cli("rebuild", work, data, "--model", model_folder, "--json").json["examples"] == 10
    assert [(one["id"], one["examples"]) for one in cli("classes", work, "--json").json] == [
        (0, 2),
        (1, 3),
        (2, 3),
        (4, 2),
    ]
    assert cli("prune", work, "--keep", 1, "--json").json["first_kept"] == 8
    assert "pruned" in cli("rollback", work, 2).err
    assert "before 8 are pruned" in cli("log", work).out
    assert "mug: " in cli("predict", work, data / "mug" / "2.png", "--explain", 1).out
    assert cli("embed", work, data / "mug", "--out", tmp_path / "rows.npy").code == 0
    assert np.load(tmp_path / "rows.npy").tolist() == cli("embed", work, data / "mug", "--json").json


def test_answers_stream_past_a_bad_file_or_up_to_it(cli, work, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("=1+1.png", "c.png"):
        photo("apple", 50).save(name)
    (tmp_path / "b.png").write_text("not a photo")
    inputs = ["=1+1.png", "b.png", "c.png"]
    for flags in ([], ["--jsonl"], ["--csv"]):
        stopped = cli("predict", work, *inputs, *flags)
        assert (stopped.code, stopped.out.count("apple") > 0, "c.png" in stopped.out) == (1, True, False)
        assert "b.png" in stopped.err
    lines = [json.loads(line) for line in cli("predict", work, *inputs, "--jsonl", "--keep-going").out.splitlines()]
    assert [(one["input"], "error" in one) for one in lines] == [(name, name == "b.png") for name in inputs]
    rows = list(csv.DictReader(io.StringIO(cli("predict", work, *inputs, "--csv", "--keep-going").out)))
    assert [(row["input"], row["label"], bool(row["error"])) for row in rows] == [
        ("'=1+1.png", "apple", False),
        ("b.png", "", True),
        ("c.png", "apple", False),
    ]


def test_evaluate_names_the_files_that_it_got_wrong(cli, work, tmp_path):
    data = write_folders(tmp_path / "held-out", photos(BASE, 2, first=20))
    photo("bread", 50).save(data / "apple" / "misfiled.png")
    record = cli("evaluate", work, data, "--json").json
    assert record["confusion"]["apple"] == {"apple": 2, "bread": 1}
    assert record["mistakes"] == [
        {"input": str(data / "apple" / "misfiled.png"), "label": "apple", "predicted": "bread"}
    ]
    assert "misfiled.png" in cli("evaluate", work, data).out
