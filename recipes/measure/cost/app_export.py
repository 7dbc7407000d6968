"""The app export and its int8 version on grocery test photos, against `predict` and the stock model.

    python -m recipes.measure.cost.app_export --data DATA

DATA holds grocery/. The classifier is frozen, learns each product from five photos, and is calibrated on those.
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
import onnxruntime
import torch
from PIL import Image

from recipes.measure.features import read_split
from warpedit import Editor
from warpedit.data.items import Item, Items
from warpedit.encoders.loading import read_stock

_TIMED_PHOTOS = 50

Model = Callable[[Image.Image], Any]


def app_model(file: Path) -> Model:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return lambda image: session.run(["probabilities", "known"], {"image": np.asarray(image)})


def stock_model(folder: Path) -> Model:
    stock = read_stock(folder)
    return torch.inference_mode()(lambda image: stock.logits(stock.prepare(image)[None]).softmax(1))


def compare(model: Model, names: list[str], test: list[Item], expected: list[Any]) -> dict[str, float]:
    """`same_label` counts "unknown" as a label, as `predict` does. `accuracy` is that of the best class."""
    same = []
    right = []
    for photo, theirs in zip(test, expected, strict=True):
        probabilities, known = model(photo.open())
        best = names[probabilities.argmax()]
        same.append((best if known else None) == theirs["label"])
        right.append(best == photo.label)
    return {"same_label": statistics.fmean(same), "accuracy": statistics.fmean(right)}


def median_seconds(models: dict[str, Model], photos: list[Item]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in models}
    for photo in photos:
        image = photo.open()
        for name, model in models.items():
            started = time.process_time()
            model(image)
            times[name].append(time.process_time() - started)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def measure(data: Path, model: str, classes: int, scratch: Path) -> dict[str, Any]:
    train = read_split(data, "grocery", "train")
    products = train.names[:: max(1, len(train.names) // classes)][:classes]
    shots = [train.items[row] for name in products for row in train.shots(name, 0)]
    test = [photo for photo in read_split(data, "grocery", "test").items if photo.label in products]
    editor = Editor.create(model, base=Items(shots), tune="none", device="cpu")
    editor.calibrate()
    names = [taught["name"] for taught in editor.classes()]
    expected = editor.predict(Items(test), top=1)

    files = {name: scratch / f"{name}.onnx" for name in ("app", "int8")}
    for name, file in files.items():
        editor.export(file, format="app", int8=name == "int8")
    editor.export(scratch / "stock")
    models = {name: app_model(file) for name, file in files.items()}
    seconds = median_seconds({**models, "stock": stock_model(scratch / "stock")}, test[:_TIMED_PHOTOS])

    results: dict[str, Any] = {"model": model, "classes": len(names), "photos": len(test)}
    for name, file in files.items():
        results[name] = compare(models[name], names, test, expected)
        results[name]["megabytes"] = file.stat().st_size / 1e6
        results[name]["time_against_stock"] = seconds[name] / seconds["stock"]
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--classes", type=int, default=16, help="how many products to take, evenly spaced")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="warpedit-") as folder:
        print(json.dumps(measure(arguments.data, arguments.model, arguments.classes, Path(folder)), indent=1))
