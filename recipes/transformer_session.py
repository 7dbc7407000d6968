"""Default sessions on a transformer, in this warpedit and in another checkout: their CPU time and their accuracy.

python recipes/transformer_session.py --data DATA --other CHECKOUT

Each version runs in a process of its own, on one thread, and they take turns. Both start from the first --base
groceries, then learn five more in each session, all from five photos each.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from features import Split

_WORKER = """
import json, sys, time, torch
from warpedit import Editor
torch.set_num_threads(1)
for line in sys.stdin:
    (step, folder), started, found = json.loads(line), time.process_time(), None
    if step == "create":
        editor = Editor.create(sys.argv[1], base=folder)
    elif step == "add":
        editor.add(folder)
    else:
        found = [answer["label"] for answer in editor.predict(folder)]
    print(json.dumps([time.process_time() - started, found]), flush=True)
"""


def written(split: Split, groups: dict[str, list[int]], folder: Path) -> list[str]:
    paths = []
    for name, rows in groups.items():
        (folder / name).mkdir(parents=True)
        for row in rows:
            paths.append(str(folder / name / f"{row}.png"))
            split.items[row].open().save(paths[-1], compress_level=1)
    return paths


def ask(worker: Any, step: str, given: Any) -> Any:
    print(json.dumps([step, given]), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def compare(options: argparse.Namespace, workers: list[Any], scratch: Path) -> None:
    train, test = (Split(options.data, "grocery", split) for split in ("train", "test"))
    names, totals = list(train.rows)[: options.base + 5 * options.sessions], [0.0, 0.0]
    lessons = [names[: options.base], *(names[at : at + 5] for at in range(options.base, len(names), 5))]
    for number, lesson in enumerate(lessons):
        written(train, {name: train.shots(name, options.draw) for name in lesson}, scratch / str(number))
        seconds = [ask(worker, "add" if number else "create", str(scratch / str(number)))[0] for worker in workers]
        totals = [total + more * bool(number) for total, more in zip(totals, seconds, strict=True)]
        print(f"Session {number}: this {seconds[0]:.1f} s, other {seconds[1]:.1f} s", flush=True)
    print(f"Sessions are {totals[1] / totals[0]:.2f}× as fast.", flush=True)

    paths = written(test, {name: test.rows[name][:: options.every] for name in names}, scratch / "test")
    ours, theirs = (
        {
            path
            for path, label in zip(paths, ask(worker, "predict", paths)[1], strict=True)
            if label == Path(path).parent.name
        }
        for worker in workers
    )
    print(f"Of {len(paths)} test photos: this {len(ours) / len(paths):.1%}, other {len(theirs) / len(paths):.1%}.")
    print(f"Right in this alone: {len(ours - theirs)}. Right in the other alone: {len(theirs - ours)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--other", type=Path, required=True)
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--base", type=int, default=41)
    parser.add_argument("--sessions", type=int, default=8)
    parser.add_argument("--draw", type=int, default=0)
    parser.add_argument("--every", type=int, default=1, help="take one test photo in so many")
    arguments = parser.parse_args()
    started = [
        subprocess.Popen(
            [sys.executable, "-P", "-c", _WORKER, arguments.model],
            env=os.environ | {"PYTHONPATH": str(checkout.absolute()), "CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for checkout in (Path(__file__).parents[1], arguments.other)
    ]
    with started[0], started[1], tempfile.TemporaryDirectory(prefix="warpedit-") as folder:
        compare(arguments, started, Path(folder))
