"""What finding and "unknown" cost as a library or a catalogue grows. Times are processor time, as ratios in one run.

python -m recipes.measure.unknown.cost

The vectors are random clusters of ResNet-18's width, since no cost here depends on what they show.
"""

import json
import pickle
import time
import tracemalloc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from warpedit import Catalogue, Library
from warpedit.catalogue import changes
from warpedit.catalogue.classes import Classes
from warpedit.catalogue.classifier import Classifier, HeadSpec
from warpedit.catalogue.examples import Block
from warpedit.catalogue.unknown import judged

WIDTH = 512
SHOTS = 5
VIEWS = 6
REPEATS = 5


def clusters(labels: np.ndarray, seed: int, views: int = 1) -> np.ndarray:
    """Vectors (count, views, width) that are not negative, about a centre for each label."""
    centres = np.random.default_rng(0).standard_normal((labels.max() + 1, 1, WIDTH), np.float32)
    vectors = np.random.default_rng([1, seed]).standard_normal((len(labels), views, WIDTH), np.float32)
    vectors += centres[labels]
    return vectors.clip(min=0, out=vectors)


def seconds(step: Callable[[], Any]) -> float:
    start = time.process_time()
    step()
    return time.process_time() - start


def library_costs(size: int) -> dict[str, float]:
    """For four classes of five. Each timed ranking follows a new yes and a new no, and is of all four classes."""
    vectors = clusters(np.arange(size) % 100, 1)[:, 0]
    labels = np.repeat(np.arange(4), SHOTS)
    catalogue = Catalogue()
    catalogue.add(clusters(labels, 2), labels)
    matrix = np.ones((WIDTH, 16), np.float32)

    tracemalloc.start()
    library = Library(vectors)
    first = seconds(lambda: catalogue.find(library))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    products = []
    again = []
    for answer in range(REPEATS):
        catalogue.add(vectors[[100 * answer]], [0])
        catalogue.reject(vectors[[100 * answer + 50]], 0)
        products.append(seconds(lambda: vectors @ matrix))
        again.append(seconds(lambda: catalogue.find(library)))
    return {
        "first_seconds": first,
        "again_seconds": float(np.median(again)),
        "again_over_product": float(np.median(again) / max(np.median(products), 1e-9)),
        "peak_over_vectors": peak / vectors.nbytes,
    }


def detector_seconds(classes: int) -> float:
    """Of fitting the detector again after one class is added to so many, without the head's own cost."""
    labels = np.repeat(np.arange(classes + 1), SHOTS)
    vectors = clusters(labels, 3)
    names = Classes().with_classes([str(label) for label in range(classes)], 1)
    old = Block.of(vectors[:-SHOTS], labels[:-SHOTS], 1)
    before = changes.taught(Classifier(HeadSpec("prototype")), names, old)
    new = Block.of(vectors[-SHOTS:], labels[-SHOTS:], 2)
    times = []
    for _ in range(REPEATS):
        after = changes.extended(before, names.with_classes(["new"], 2), new, None)
        times.append(seconds(partial(judged, after.keeping_head(readout=after.head.readout))))
    return float(np.median(times))


def catalogue_bytes() -> int:
    """Of a calibrated catalogue of ten classes of five photos, with their views."""
    labels = np.repeat(np.arange(10), SHOTS)
    catalogue = Catalogue()
    catalogue.add(clusters(labels, 4, VIEWS), labels)
    catalogue.calibrate()
    return len(pickle.dumps(catalogue))


def measure(sizes: Sequence[int] = (10_000, 100_000), classes: Sequence[int] = (1000, 10_000)) -> dict[str, Any]:
    small, large = map(library_costs, sizes)
    fewer, more = map(detector_seconds, classes)
    return {
        "library": dict(zip(sizes, (small, large), strict=True)),
        "larger_library_over_smaller": {key: large[key] / small[key] for key in ("first_seconds", "again_seconds")},
        "detector_seconds": dict(zip(classes, (fewer, more), strict=True)),
        "more_classes_over_fewer": more / fewer,
        "catalogue_bytes": catalogue_bytes(),
    }


if __name__ == "__main__":
    print(json.dumps(measure(), indent=1))
