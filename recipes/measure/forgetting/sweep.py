"""Train each method at each of its settings, and log what it learnt and forgot. Run it again to resume.

python -m recipes.measure.forgetting.sweep --data DATA --out runs/forgetting

DATA holds the folders shakespeare, wikitext2, counterfact, grocery and flickr1k.
"""

import argparse
import json
import time
from collections.abc import Iterable
from pathlib import Path

from recipes.measure.forgetting.groceries import Groceries
from recipes.measure.forgetting.language import Chat, Facts, FactsWithPrompts, Style
from recipes.measure.forgetting.methods import trained
from recipes.measure.forgetting.task import SPLITS, Task

TASKS = {"style": Style, "facts": Facts, "facts-with-prompts": FactsWithPrompts, "chat": Chat, "groceries": Groceries}

# Each run is "method rate" or "method rate strength".
RUNS = {
    "style": [
        "lora 2e-3",
        "lora 4e-3",
        "anchor 2e-3 5",
        "protect_adapter 2.5e-3 6",
        "protect_adapter 4e-3 5",
        "protect_adapter 6e-3 2",
    ],
    "facts": ["lora 1e-3", "protect_adapter 8e-3 4"],
    "facts-with-prompts": ["lora 1e-3", "anchor 2e-3 4", "protect_adapter 3e-3 8", "protect_adapter 8e-3 4"],
    "chat": ["lora 1e-3", "anchor 2e-3 4", "protect_adapter 6e-3 4"],
    "groceries": [
        "lora 1e-3",
        "lora 3e-3",
        "replay 1e-3 1",
        "anchor 1e-3 2",
        "anchor 3e-3 2",
        "protect 3e-4",
        "protect 2e-3",
        "protect_adapter 4e-3 2",
    ],
}


def sweep(name: str, task: Task, runs: Iterable[str], log: Path) -> None:
    for run in ("base", *runs):
        entry = {"task": name, "seed": task.seed, "run": run}
        logged = map(json.loads, log.read_text(encoding="utf-8").splitlines()) if log.exists() else []
        if any(entry.items() <= earlier.items() for earlier in logged):
            continue
        start = time.process_time()
        model = task.base if run == "base" else trained(task, run)
        entry |= {split: task.measure(model, split) for split in SPLITS}
        entry["seconds"] = round(time.process_time() - start)
        with log.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")
        print(json.dumps(entry), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--runs", nargs="+", help='in place of the usual ones, such as "anchor 1e-3 2"')
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for chosen in options.tasks:
        built = TASKS[chosen](options.data, options.out / "cache", options.seed)
        sweep(chosen, built, options.runs or RUNS[chosen], options.out / "runs.jsonl")
