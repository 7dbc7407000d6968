"""What serving costs: latency and throughput against `predict` in the same process, and memory over many requests.

python -m recipes.measure.cost.serving --data DATA

DATA is the Grocery Store data set of the `grocery` recipe. Needs the `serve` and `speed` extras, and an idle machine.
The server is the real command, on loopback. The two sides of each ratio take turns, so that drift affects both.
"""

import argparse
import http.client
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import pyarrow.parquet
import torch

from warpedit import Editor

_CLIENTS, _PHOTOS = 8, 64


@contextmanager
def serving(work: Path) -> Iterator[tuple[int, psutil.Process]]:
    command = [sys.executable, "-m", "warpedit", "serve", str(work), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (process.stdout and (address := re.search(r"127\.0\.0\.1:(\d+)", process.stdout.readline()))):
                raise SystemExit("The server did not start.")
            yield int(address[1]), psutil.Process(process.pid)
        finally:
            process.terminate()


def ask(connection: http.client.HTTPConnection, photo: bytes) -> None:
    connection.request("POST", "/predict", photo)
    reply = connection.getresponse()
    body = json.load(reply)
    if reply.status != 200:
        raise SystemExit(f"The server failed: {body}")


def crowd(port: int, photos: list[bytes]) -> None:
    """Each client sends one photo a request, and its next when that is answered."""

    def client(own: list[bytes]) -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            for photo in own:
                ask(connection, photo)

    with ThreadPoolExecutor(_CLIENTS) as pool:
        list(pool.map(client, [photos[first::_CLIENTS] for first in range(_CLIENTS)]))


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def speed(work: Path, photos: list[bytes], rounds: int) -> dict[str, Any]:
    editor = Editor.load(work)
    with serving(work) as (port, _):
        crowd(port, photos[:16])
        editor.predict(photos[:16])
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            singles = [
                (seconds(partial(editor.predict, [one])), seconds(partial(ask, connection, one))) for one in photos
            ]
        batches = [
            (seconds(partial(editor.predict, photos)), seconds(partial(crowd, port, photos))) for _ in range(rounds)
        ]
    (direct, served), (whole, shared) = (map(median, zip(*pairs, strict=True)) for pairs in (singles, batches))
    return {
        "latency_ms": {"in_process": 1000 * direct, "served": 1000 * served, "ratio": served / direct},
        "photos_a_second": {"in_process": len(photos) / whole, "served": len(photos) / shared, "ratio": whole / shared},
    }


def memory(work: Path, photos: list[bytes], requests: int) -> dict[int, float]:
    """The server's resident megabytes after each tenth of the requests."""
    tenth, sizes = [photos[index % len(photos)] for index in range(requests // 10)], {}
    with serving(work) as (port, process):
        for done in range(1, 11):
            crowd(port, tenth)
            sizes[done * len(tenth)] = round(process.memory_info().rss / 10**6, 1)
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--rounds", type=int, default=7, help="turns of each side; 0 skips the timings")
    parser.add_argument("--requests", type=int, default=10_000, help="for the memory run; 0 skips it")
    parser.add_argument("--memory-image-size", type=int, default=32)
    options = parser.parse_args()

    rows = pyarrow.parquet.read_table(options.data / "train.parquet").to_pylist()
    base = {
        f"class {label}": [row["image"]["bytes"] for row in rows if row["label"] == label][:5] for label in range(10)
    }
    photos = [row["image"]["bytes"] for row in rows[:: len(rows) // _PHOTOS]][:_PHOTOS]
    results: dict[str, Any] = {"model": options.model, "threads": torch.get_num_threads()}
    with tempfile.TemporaryDirectory() as scratch:

        def workspace(size: int | None) -> Path:
            work = Path(scratch) / str(size)
            Editor.create(options.model, base=base, tune="none", image_size=size).save(work)
            return work

        if options.rounds:
            results |= speed(workspace(None), photos, options.rounds)
        if options.requests:
            results["memory_mb"] = memory(workspace(options.memory_image_size), photos, options.requests)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
