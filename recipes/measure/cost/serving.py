"""What serving costs: CPU time a photo against `predict` in one process, and memory over many requests.

    python -m recipes.measure.cost.serving --data DATA

DATA holds grocery/. This needs the `serve` and `speed` extras. The server is the real command, on loopback and one
thread. The two sides of each ratio take turns, so that a drift in the machine's speed affects both.
"""

import argparse
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import pyarrow.parquet
import torch

from warpedit import Editor

_CLIENTS = 8
_PHOTOS = 32


@dataclass
class Server:
    port: int
    process: psutil.Process

    def cpu_seconds(self) -> float:
        times = self.process.cpu_times()
        return times.user + times.system

    def ask(self, photos: list[bytes]) -> None:
        """As one client, which sends one photo a request, and the next when that is answered."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            for photo in photos:
                connection.request("POST", "/predict", photo)
                reply = connection.getresponse()
                body = json.load(reply)
                if reply.status != 200:
                    raise SystemExit(f"The server failed: {body}")

    def ask_together(self, photos: list[bytes]) -> None:
        with ThreadPoolExecutor(_CLIENTS) as pool:
            list(pool.map(self.ask, [photos[first::_CLIENTS] for first in range(_CLIENTS)]))


@contextmanager
def serving(work: Path) -> Iterator[Server]:
    command = [sys.executable, "-m", "warpedit", "serve", str(work), "--port", "0", "--device", "cpu"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            address = re.search(r"127\.0\.0\.1:(\d+)", process.stdout.readline() if process.stdout else "")
            if not address:
                raise SystemExit("The server did not start.")
            yield Server(int(address[1]), psutil.Process(process.pid))
        finally:
            process.terminate()


def spent(clock: Callable[[], float], work: Callable[[], object]) -> float:
    started = clock()
    work()
    return clock() - started


def speed(server: Server, editor: Editor, photos: list[bytes], rounds: int) -> dict[str, float]:
    """The server's CPU time against `predict`'s: a photo at a time, and for many clients against one batch."""
    server.ask_together(photos[:_CLIENTS])
    editor.predict(photos[:_CLIENTS])
    one_client = []
    many_clients = []
    for _ in range(rounds):
        singly = spent(time.process_time, lambda: [editor.predict(photo) for photo in photos])
        one_client.append(spent(server.cpu_seconds, lambda: server.ask(photos)) / singly)
        batched = spent(time.process_time, lambda: editor.predict(photos))
        many_clients.append(spent(server.cpu_seconds, lambda: server.ask_together(photos)) / batched)
    return {"one_client": median(one_client), "eight_clients": median(many_clients)}


def memory(server: Server, photos: list[bytes], requests: int) -> dict[int, int]:
    """The server's resident megabytes after each tenth of the requests."""
    tenth = [photos[index % len(photos)] for index in range(requests // 10)]
    sizes = {}
    for done in range(1, 11):
        server.ask_together(tenth)
        sizes[done * len(tenth)] = round(server.process.memory_info().rss / 1e6)
    return sizes


def measure(data: Path, model: str, rounds: int, requests: int, scratch: Path) -> dict[str, Any]:
    rows = pyarrow.parquet.read_table(data / "grocery" / "train.parquet").to_pylist()
    base = {
        f"class {label}": [row["image"]["bytes"] for row in rows if row["label"] == label][:5] for label in range(5)
    }
    photos = [row["image"]["bytes"] for row in rows[:: max(1, len(rows) // _PHOTOS)]][:_PHOTOS]
    editor = Editor.create(model, base=base, tune="none", device="cpu")
    editor.save(scratch / "work")
    with serving(scratch / "work") as server:
        return {
            "model": model,
            "cpu_time_against_predict": speed(server, editor, photos, rounds),
            "megabytes_after_requests": memory(server, photos, requests),
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each side")
    parser.add_argument("--requests", type=int, default=1000, help="for the memory run")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="warpedit-") as folder:
        results = measure(options.data, options.model, options.rounds, options.requests, Path(folder))
    print(json.dumps(results, indent=1))
