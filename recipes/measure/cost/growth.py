"""How the cost of a change grows with the number of classes, of examples and of sessions.

    OMP_NUM_THREADS=1 python -m recipes.measure.cost.growth --data DATA --cache DIR [--only PART]

DATA holds grocery/. No data set here has thousands of classes, so each class is made from real vectors: the mean of
three photos', plus the deviations of others from their own products. The editor's timed `add` is of five real photos.
Times are CPU seconds, and each is the median of five, with the sizes taking turns.
"""

import argparse
import copy
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from recipes.measure.features import Features, Split, read_split
from warpedit import Catalogue, Editor
from warpedit.catalogue.examples import Block
from warpedit.data.items import Items

_SHOTS = 5
_ROUNDS = 5


class MadeUpClasses:
    """Draws classes that vary as the real ones in `split` do."""

    def __init__(self, features: Features, split: Split) -> None:
        vectors, labels = features.labelled(split, [split.rows[name] for name in split.names])
        self._vectors = vectors[:, 0]
        means = np.stack([self._vectors[labels == label].mean(0) for label in range(len(split.names))])
        self._deviations = self._vectors - means[labels]
        self._random = np.random.default_rng(0)

    def draw(self, classes: int, shots: int = _SHOTS, first: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The vectors (classes × shots, width), and their labels, which count from `first`."""
        means = self._vectors[self._random.integers(len(self._vectors), size=(classes, 3))].mean(1)
        vectors = means.repeat(shots, axis=0)
        for _ in range(2):  # with one deviation each, large sets would hold the same vector twice
            vectors += 0.7 * self._deviations[self._random.integers(len(self._deviations), size=len(vectors))]
        return vectors, np.arange(first, first + classes).repeat(shots)


def with_vectors(editor: Editor, views: np.ndarray, labels: Sequence[int] | np.ndarray) -> Editor:
    """A frozen editor after one more `add`, of inputs that would have given these vectors (count, views, width)."""
    version = editor._version
    names = [f"class {label}" for label in labels]
    classes = version.classifier.classes.with_classes(list(dict.fromkeys(names)), version.next_number)
    block = Block.of(views, [classes.entry(name).id for name in names], version.next_number)
    return Editor(version.then(version.snapshot.taught(classes, block), "add", f"Added {len(block)} vectors"))


def median_seconds(steps: Mapping[int, Callable[[], float]]) -> dict[str, Any]:
    """`steps` give their own seconds, by size. The ratio is that of the last size to the first."""
    rounds = [[step() for step in steps.values()] for _ in range(_ROUNDS)]
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    return _with_ratio(dict(zip(steps, medians, strict=True)))


def by_classes(
    empty: Editor, made_up: MadeUpClasses, split: Split, sizes: Sequence[int], scratch: Path
) -> dict[str, Any]:
    """Adding one class of five and answering once, and the bytes that such a session adds to the workspace."""
    editors = {}
    for size in sizes:
        vectors, labels = made_up.draw(size)
        editors[size] = with_vectors(empty, vectors[:, None], labels)
        editors[size].save(scratch / f"classes-{size}")
    catalogues = {size: editor.catalogue() for size, editor in editors.items()}
    stored: dict[int, list[int]] = {size: [] for size in sizes}

    def on_vectors(catalogue: Catalogue) -> float:
        vectors, labels = made_up.draw(1, first=len(catalogue.classes()))
        start = time.process_time()
        catalogue.add(vectors, labels)
        catalogue.predict(vectors[:1])
        return time.process_time() - start

    def on_photos(size: int) -> float:
        work = scratch / f"classes-{size}"
        photos = [split.items[row] for row in split.shots(split.names[len(stored[size])], 0)]
        before = _bytes_in(work)
        start = time.process_time()
        editors[size].add(Items(photos))
        editors[size].save(work)
        editors[size].predict(Items(photos[:1]))
        seconds = time.process_time() - start
        stored[size].append(_bytes_in(work) - before)
        return seconds

    return {
        "catalogue_seconds": median_seconds({size: partial(on_vectors, one) for size, one in catalogues.items()}),
        "editor_seconds": median_seconds({size: partial(on_photos, size) for size in sizes}),
        "most_session_bytes": _with_ratio({size: max(stored[size]) for size in sizes}),
    }


def by_examples(empty: Editor, made_up: MadeUpClasses, count: int) -> dict[str, Any]:
    """Forgetting the first, the middle and the last of very many examples."""
    vectors, labels = made_up.draw(count // 20, shots=20)
    editor = with_vectors(empty, vectors[:, None], labels)
    examples = editor.examples()
    start = time.process_time()
    editor.forget([examples[0], examples[len(examples) // 2], examples[-1]])
    seconds = time.process_time() - start
    return {"listed": len(examples), "left": len(editor.examples()), "forget_seconds": seconds}


def by_sessions(empty: Editor, made_up: MadeUpClasses, sizes: Sequence[int], scratch: Path) -> dict[str, Any]:
    """`prune` and the save after it, where each session has added a class."""
    editor = copy.copy(empty)
    for session in range(1, max(sizes) + 1):
        vectors, labels = made_up.draw(1, first=session)
        editor = with_vectors(editor, vectors[:, None], labels)
        if session in sizes:
            editor.save(scratch / f"sessions-{session}")

    def prune(size: int, keep: int) -> float:
        work = shutil.copytree(scratch / f"sessions-{size}", scratch / "pruned")
        loaded = Editor.load(work, device="cpu")
        start = time.process_time()
        loaded.prune(keep)
        loaded.save(work)
        seconds = time.process_time() - start
        shutil.rmtree(work)
        return seconds

    return {
        "prune_to_one_seconds": median_seconds({size: partial(prune, size, 1) for size in sizes}),
        "prune_to_half_seconds": median_seconds({size: partial(prune, size, size // 2) for size in sizes}),
    }


def measure(
    data: Path,
    features: Features,
    scratch: Path,
    parts: Sequence[str] = ("classes", "examples", "sessions"),
    classes: Sequence[int] = (1_000, 10_000),
    examples: int = 200_000,
    sessions: Sequence[int] = (50, 500),
) -> dict[str, Any]:
    split = read_split(data, "grocery", "train")
    made_up = MadeUpClasses(features, split)
    empty = Editor.create(features.model, empty=True, device="cpu")
    steps = {
        "classes": partial(by_classes, empty, made_up, split, classes, scratch),
        "examples": partial(by_examples, empty, made_up, examples),
        "sessions": partial(by_sessions, empty, made_up, sessions, scratch),
    }
    return {part: steps[part]() for part in parts}


def _with_ratio(figures: Mapping[int, float]) -> dict[str, Any]:
    first, *_, last = figures.values()
    return {**{str(size): figure for size, figure in figures.items()}, "ratio": last / first}


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True, help="where the photos' vectors are kept")
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--only", action="append", choices=["classes", "examples", "sessions"], help="repeatable")
    arguments = parser.parse_args()
    chosen = {"parts": arguments.only} if arguments.only else {}
    with tempfile.TemporaryDirectory(prefix="warpedit-") as folder:
        results = measure(arguments.data, Features(arguments.model, arguments.cache), Path(folder), **chosen)
    print(json.dumps(results, indent=1))
