"""The scripts that measure tuning run to their end on a tiny model, and give every figure. None is judged here."""

import datasets
import pytest

from recipes.measure.tuning import growth, report
from tests.builders import photos

NAMES = [f"product {index}" for index in range(6)]
PROTOCOLS = {
    "growing": growth.Protocol("grocery", 2),
    "own": growth.Protocol("grocery", 1, own_classes=True, classes=2),
    "shots": growth.Protocol("grocery", 1, each=4, base=4),
}


@pytest.fixture
def data(tmp_path):
    files = {
        "grocery/train": photos(NAMES),
        "grocery/test": photos(NAMES, 2, first=10),
        "flickr1k/test": photos([f"own {index}" for index in range(12)], 2),
    }
    for file, classes in files.items():
        features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=list(classes))})
        rows = [{"image": image, "label": name} for name, images in classes.items() for image in images]
        datasets.Dataset.from_list(rows, features).to_parquet(tmp_path / f"{file}.parquet")
    return tmp_path


def test_growth_and_its_report(data, model_folder, monkeypatch, capsys):
    monkeypatch.setattr(growth, "PROTOCOLS", PROTOCOLS)
    out = data / "runs.jsonl"
    options = ["--data", data, "--out", out, "--model", model_folder, "--size", 32, "--views", 2, "--draws", 1]
    for runs in (["own"], ["own", "shots", "growing:" + ",".join(growth.METHODS)]):
        growth.main([*map(str, options), *runs])
    runs = growth.read_runs(out)
    assert [run["method"] for run in runs] == ["frozen", "tuned", "frozen", "tuned", *growth.METHODS]
    assert "own_accuracy" in runs[1]
    assert runs[2]["staleness"] < 1e-4 < runs[3]["staleness"]
    capsys.readouterr()
    report.main([str(out), "--plot", str(data / "plot.png")])
    assert len(capsys.readouterr().out.splitlines()) == 2 + len(runs)
    assert (data / "plot.png").read_bytes().startswith(b"\x89PNG")
