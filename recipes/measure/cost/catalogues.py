"""What a small catalogue takes on disk, and what a thousand of them take in one process with one encoder.

    python -m recipes.measure.cost.catalogues --data DATA

DATA holds grocery/. Each catalogue has ten of twenty products, with all the views of five photos of each, and is
calibrated. A fresh process loads the encoder and then the catalogues, and keeps them all. Each answers for a photo.
"""

import argparse
import json
import multiprocessing
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from recipes.measure.features import read_split
from warpedit import Catalogue, Editor
from warpedit.data.items import Items

_MOST_TAUGHT = 50  # the other files are copies, which share nothing once they are loaded


def write_catalogues(data: Path, model: str, count: int, classes: int, folder: Path) -> dict[str, Any]:
    split = read_split(data, "grocery", "train")
    products = split.names[:: max(1, len(split.names) // (2 * classes))][: 2 * classes]
    encoder = Editor.create(model, empty=True, device="cpu")
    views = {
        name: encoder.embed(Items([split.items[row] for row in split.shots(name, 0)]), views=True) for name in products
    }
    random = np.random.default_rng(0)
    for number in range(min(count, _MOST_TAUGHT)):
        chosen = random.choice(products, classes, replace=False).tolist()
        vectors = np.concatenate([views[name] for name in chosen])
        catalogue = encoder.catalogue()
        catalogue.add(vectors, [name for name in chosen for _ in views[name]])
        catalogue.calibrate()
        catalogue.save(folder / f"{number}.safetensors")
    for number in range(_MOST_TAUGHT, count):
        shutil.copyfile(folder / f"{number % _MOST_TAUGHT}.safetensors", folder / f"{number}.safetensors")
    largest = max(path.stat().st_size for path in folder.iterdir())
    return {"vectors": list(vectors.shape), "largest_file_megabytes": largest / 1e6}


def serve(model: str, photo: Image.Image, folder: Path) -> dict[str, Any]:
    """The memory of this process with one catalogue and with all, and the CPU time to load one and to answer."""
    encoder = Editor.create(model, empty=True, device="cpu")
    vectors = encoder.embed([photo])
    catalogues = []
    loading = []
    answering = []
    megabytes = []
    for path in sorted(folder.iterdir()):
        start = time.process_time()
        catalogues.append(Catalogue.load(path))
        loaded = time.process_time()
        catalogues[-1].predict(vectors)
        answering.append(time.process_time() - loaded)
        loading.append(loaded - start)
        megabytes.append(psutil.Process().memory_info().rss / 1e6)
    return {
        "catalogues": len(catalogues),
        "megabytes_with_one": megabytes[0],
        "more_megabytes_with_all": megabytes[-1] - megabytes[0],
        "load_milliseconds": 1000 * statistics.median(loading),
        "answer_milliseconds": 1000 * statistics.median(answering),
    }


def measure(data: Path, model: str, scratch: Path, count: int = 1000, classes: int = 10) -> dict[str, Any]:
    on_disk = write_catalogues(data, model, count, classes, scratch)
    photo = read_split(data, "grocery", "test").items[0].open()
    # This process would fill the memory that it has freed, and so seem to need less.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return on_disk | fresh.submit(serve, model, photo, scratch).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="warpedit-") as temporary:
        print(json.dumps(measure(arguments.data, arguments.model, Path(temporary)), indent=1))
