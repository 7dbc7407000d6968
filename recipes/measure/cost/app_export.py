"""The app export and its int8 twin on every grocery test photo, against `predict` and the stock model.

python -m recipes.measure.cost.app_export --data DATA

DATA holds grocery/. The classifier is frozen, learns every product from five photos, and is calibrated on those.
A time is the median CPU time from a decoded photo to its probabilities, on one thread, with the models taking turns.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from recipes.measure.cost.photo_folders import catalogue_data
from warpedit import Editor
from warpedit.data.items import Item, Items
from warpedit.encoders.loading import read_stock
from warpedit.export.tracing import open_session

SHOTS, TIMED = 5, 100

Model = Callable[[Image.Image], Any]


def taught(model: str, names: list[str], train: list[Item]) -> Editor:
    dice, shots = np.random.default_rng(0), []
    for name in names:
        own = [photo for photo in train if photo.label == name]
        shots += [own[index] for index in dice.permutation(len(own))[:SHOTS]]
    editor = Editor.create(model, base=Items(shots), tune="none", device="cpu")
    editor.calibrate()
    return editor


def app_model(file: Path) -> Model:
    session = open_session(file)
    return lambda image: session.run(["probabilities", "known"], {"image": np.asarray(image)})


def stock_model(folder: Path) -> Model:
    stock = read_stock(folder)
    return torch.inference_mode()(lambda image: stock.logits(stock.prepare(image)[None]).softmax(1))


def compared(model: Model, names: list[str], test: list[Item], expected: list[Any]) -> dict[str, float]:
    """`same_label` counts "unknown" as a label, as `predict` does."""
    rows = []
    for photo, theirs in zip(test, expected, strict=True):
        probabilities, known = model(photo.open())
        best = names[probabilities.argmax()]
        same = (best if known else None) == theirs["label"], best == theirs["top"][0]["label"]
        rows.append([*same, best == photo.label, not known])
    return dict(zip(("same_label", "same_top_class", "accuracy", "unknown"), np.mean(rows, 0).tolist(), strict=True))


def milliseconds(models: dict[str, Model], test: list[Item]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in models}
    for photo in test[:: max(1, len(test) // TIMED)]:
        image = photo.open()
        for name, model in models.items():
            started = time.process_time()
            model(image)
            times[name].append(1000 * (time.process_time() - started))
    return {name: statistics.median(its) for name, its in times.items()}


def measure(data: Path, model: str, scratch: Path) -> dict[str, Any]:
    corpus = catalogue_data(data)
    editor, test = taught(model, corpus.names, corpus.train), corpus.test
    editor.export(scratch / "stock")
    files = {name: scratch / f"{name}.onnx" for name in ("app", "int8")}
    checks = {name: editor.export(file, format="app", int8=name == "int8") for name, file in files.items()}
    names, expected = [one["name"] for one in editor.classes()], editor.predict(Items(test), top=1)
    right = [answer["top"][0]["label"] == photo.label for answer, photo in zip(expected, test, strict=True)]

    models = {name: app_model(file) for name, file in files.items()}
    found = {name: compared(one, names, test, expected) for name, one in models.items()}
    unknown = statistics.fmean(one["label"] is None for one in expected)
    found["stock"] = {"accuracy": statistics.fmean(right), "unknown": unknown}
    files["stock"], models["stock"] = scratch / "stock" / "model.safetensors", stock_model(scratch / "stock")
    times = milliseconds(models, test)
    for name, row in found.items():
        row |= {"mb": files[name].stat().st_size / 1e6, "ms": times[name], "time_ratio": times[name] / times["stock"]}
    found["int8"] |= {key: checks["int8"][key] for key in ("size_ratio", "agreement")}
    return {"model": model, "classes": len(names), "photos": len(test)} | found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="warpedit-") as folder:
        print(json.dumps(measure(options.data, options.model, Path(folder)), indent=1))
