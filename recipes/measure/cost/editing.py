"""What a change costs: bytes on disk, time beyond the forward passes, and memory over a long history.

python -m recipes.measure.cost.editing --data DATA --out DIR [PART ...]

DATA is the Grocery Store data set of the `grocery` recipe. PART is `sizes` or the name of a history. Each runs in its
own process, and adds its figures to DIR/results.json.

Long histories are made by real `add` and `save` calls on real photos, but to save time the model sees those photos
at 48 px. That changes the features' values, and not their number or size. Whatever is timed runs at 224 px.
"""

import argparse
import json
import multiprocessing
import resource
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from operator import truediv
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from PIL import Image

from recipes.measure.cost import photo_folders
from recipes.measure.cost.commands import megabytes
from warpedit import Editor
from warpedit.data.augment import views_of
from warpedit.encoders.backbone import Backbone
from warpedit.encoders.loading import load_backbone
from warpedit.heads import Head
from warpedit.runtime import device_of

RESNET18, RESNET50 = "timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"
_SMALL, _SHOTS, _BASE_CLASSES, _EARLY = 48, 5, 41, 2
_CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


@dataclass(frozen=True)
class History:
    """Each session adds one class of five photos."""

    model: str
    base: bool  # benchmark A's base set, or else the model's own 1000 classes
    tune: str
    sessions: int


HISTORIES = {
    "frozen": History(RESNET18, True, "none", 200),
    "tuned": History(RESNET18, True, "warp", 200),
    "own-classes": History(RESNET50, False, "none", 100),
}


class Photos:
    def __init__(self, data: Path) -> None:
        self.corpus, self._by_class = photo_folders.catalogue_data(data), defaultdict(list)
        for photo in self.corpus.train:
            self._by_class[photo.label].append(photo)

    def small(self, classes: slice, shots: slice = slice(None)) -> dict[str, list[Image.Image]]:
        def shrunk(image: Image.Image) -> Image.Image:
            return image.reduce(min(image.size) // 64)

        found = {name: self._by_class[name][shots] for name in self.corpus.names[classes]}
        return {f"{name} from {shots.start or 0}": [shrunk(one.open()) for one in found[name]] for name in found}

    def sessions(self) -> Iterator[dict[str, list[Image.Image]]]:
        """The products past the base set in turn. Each further five photos of a product are another class."""
        for first in range(0, max(map(len, self._by_class.values())), _SHOTS):
            for name, images in self.small(slice(_BASE_CLASSES, None), slice(first, first + _SHOTS)).items():
                if len(images) == _SHOTS:
                    yield {name: images}


def sizes(photos: Photos, folder: Path) -> dict[str, float]:
    """The MB that 25 photos add as the last 5 of 81 products, or as 5 classes beside a model's own."""
    base, shots = photos.small(slice(-5), slice(2)), photos.small(slice(-5, None), slice(_SHOTS))
    starts = {
        "default ResNet-18": partial(Editor.create, RESNET18, base=base, base_epochs=0),
        "frozen ResNet-50, catalogue": partial(Editor.create, RESNET50, base=base, tune="none"),
        "frozen ResNet-50, own classes": partial(Editor.create, RESNET50),
    }
    added = {}
    for name, create in starts.items():
        with tempfile.TemporaryDirectory(dir=folder) as work:
            editor = create(image_size=_SMALL)
            editor.save(work)
            before = _size(Path(work))
            editor.add(shots)
            editor.save(work)
            added[name] = _size(Path(work)) - before
    return added


def build(history: History, photos: Photos, folder: Path) -> dict[int, Any]:
    """Leaves the workspace as `early` and as `late`. Disk and memory are read at each fifth of the way."""
    scratch, marks = folder / "temporary", {}
    scratch.mkdir()
    with patch.object(tempfile, "tempdir", str(scratch)), _seeing_small(history.model):
        base = photos.small(slice(_BASE_CLASSES)) if history.base else None
        editor, sessions = Editor.create(history.model, base=base, tune=history.tune, base_epochs=0), photos.sessions()
        for number in range(history.sessions + 1):
            if number:
                editor.add(next(sessions))
            editor.save(folder / "late")
            if number == _EARLY:
                editor.save(folder / "early")
            if number % (history.sessions // 5) == 0:
                peak = megabytes(resource.getrusage(resource.RUSAGE_SELF))
                marks[number] = {"disk_mb": _size(folder / "late"), "temporary_mb": _size(scratch), "peak_mb": peak}
    return marks


def timings(history: History, photos: Photos, folder: Path, rounds: int) -> dict[str, Any]:
    ages = {age: folder / age for age in ("late", "early")}
    found = {"opening": _compared({age: partial(Editor.load, work) for age, work in ages.items()}, rounds)}
    if history.tune == "none":
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            new = Path(scratch) / "new"
            photo_folders.write(photos.corpus, "test", range(rounds + 1), str(_SHOTS), new)
            for age, work in ages.items():
                found[f"add, {age}"] = _adding(shutil.copytree(work, Path(scratch) / age), sorted(new.iterdir()))
    return found


def _adding(work: Path, classes: list[Path]) -> dict[str, Any]:
    """An `add` of five JPEG files with its `save`, against the passes of the same model over their 30 views."""
    editor, waiting = Editor.load(work), iter(classes)
    backbone = editor._version.backbone
    device = device_of(backbone)

    def add() -> None:
        photos = next(waiting)
        editor.add({f"timed {photos.name}": sorted(photos.iterdir())})
        editor.save(work)

    batch = _prepared(backbone, classes[0])
    tasks = {
        "add": add,
        "passes": lambda: backbone(batch.to(device)).cpu(),
        "passes from files": lambda: backbone(_prepared(backbone, classes[0]).to(device)).cpu(),
    }
    return _compared(tasks, len(classes) - 1)


def _prepared(backbone: Backbone, photos: Path) -> torch.Tensor:
    images = (Image.open(file).convert("RGB") for file in photos.iterdir())
    views = (view for image in images for view in views_of(image, range(Head.views), "", backbone.image_size))
    return backbone.collate([backbone.prepare(view) for view in views])


def _compared(tasks: dict[str, Callable[[], Any]], rounds: int) -> dict[str, Any]:
    """The first task against the others, run in turn: once cold, and then `rounds` times, for their medians.

    CPU time leaves out waiting for the disk, and holds up better on a busy machine.
    """
    seconds: dict[str, dict[str, list[float]]] = {clock: defaultdict(list) for clock in _CLOCKS}
    for _ in range(rounds + 1):
        for name, task in tasks.items():
            started = {clock: read() for clock, read in _CLOCKS.items()}
            task()
            for clock, read in _CLOCKS.items():
                seconds[clock][name].append(read() - started[clock])
    ours, *others = tasks
    return {
        clock: {
            "cold_seconds": times[ours][0],
            "seconds": {name: statistics.median(some[1:]) for name, some in times.items()},
            "ratio_to": {name: statistics.median(map(truediv, times[ours][1:], times[name][1:])) for name in others},
        }
        for clock, times in seconds.items()
    }


@contextmanager
def _seeing_small(model: str) -> Iterator[None]:
    """Within this, backbones of that library read photos at a small size. What they store is as usual."""
    small = load_backbone(model, image_size=_SMALL)
    prepare = staticmethod(small.prepare)
    with patch.object(type(small), "prepare", prepare), patch.object(type(small), "image_size", _SMALL):
        yield


def _size(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def measure(part: str, options: argparse.Namespace) -> dict[str, Any]:
    photos, folder = Photos(options.data), options.out / part
    if part == "sizes":
        return sizes(photos, options.out)
    history = HISTORIES[part]
    if options.sessions:
        history = replace(history, sessions=options.sessions)
    found: dict[str, Any] = {}
    if options.only != "time":
        for name in ("early", "late", "temporary"):
            shutil.rmtree(folder / name, ignore_errors=True)
        folder.mkdir(exist_ok=True)
        found["after_session"] = build(history, photos, folder)
    if options.only != "build":
        found |= timings(history, photos, folder, options.rounds) | {"threads": torch.get_num_threads()}
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"sizes, {', '.join(HISTORIES)}; by default all")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--sessions", type=int, choices=range(5, 201, 5), metavar="N", help="a multiple of 5")
    parser.add_argument("--rounds", type=int, default=7, choices=range(1, 81), metavar="N")
    parser.add_argument("--only", choices=["build", "time"], help="time uses the histories that DIR already holds")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {"sizes", *HISTORIES}:
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    path = arguments.out / "results.json"
    for one in arguments.parts or ["sizes", *HISTORIES]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            figures = process.submit(measure, one, arguments).result()
        results = json.loads(path.read_bytes()) if path.exists() else {}
        results[one] = results.get(one, {}) | figures
        path.write_text(json.dumps(results, indent=1))
        print(json.dumps({one: figures}, indent=1), flush=True)
