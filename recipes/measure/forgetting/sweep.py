"""Learning against forgetting: sweeps each method's learning rate, and compares them at equal learning.

python -m recipes.measure.forgetting.sweep --data DATA --out OUT --model distilgpt2
python -m recipes.measure.forgetting.sweep --data DATA --out OUT --model distilgpt2 --split valid --seeds 0 \
    --sweep "warp rank=0.25 fraction=0.2 @ 3e-4 1e-3"

DATA holds shakespeare, wikitext2 and banking77 for the language models, and grocery, flickr1k and ucmerced for
resnet18. Each run is a line of OUT/runs.jsonl, and is not run again. forgetting_report.py reads that file.
"""

import argparse
import json
import time
import tomllib
from pathlib import Path
from typing import Any

import torch

from recipes.measure.forgetting.methods import METHODS
from recipes.measure.forgetting.photos import Photos
from recipes.measure.forgetting.text import LANGUAGE_MODELS, Language

STUDIES: dict[str, Any] = {**dict.fromkeys(LANGUAGE_MODELS, Language), "resnet18": Photos}
# The rates were set from runs on the "valid" split. A language model's go on until the new loss stops falling.
SWEEPS = {
    "distilgpt2": [
        "warp @ 6e-4 1.2e-3 1.6e-3",
        "lora @ 3e-3 1e-2 1.4e-2",
        "full @ 3e-4 7e-4 1.2e-3",
        "distillation @ 4e-4 8e-4 1.4e-3",
        "factors soft=0.7 @ 1e-2 2e-2",
    ],
    "smollm2": [
        "warp @ 4e-4 8e-4 1.4e-3 2e-3",
        "lora @ 3e-3 6e-3 1e-2",
        "full @ 1.5e-4 3.5e-4 6e-4",
        "distillation @ 2.5e-4 5e-4 9e-4",
        "factors soft=0.7 @ 6e-3 1e-2",
    ],
    "resnet18": ["warp @ 1e-3 3e-3", "lora @ 1e-2 2e-2", "full @ 3e-4 1e-3 2e-3", "distillation @ 5e-4 1.5e-3"],
}
# These run on seed 0 alone. In PEFT, OSF takes only Linear layers, and CorDA no convolution.
FURTHER = {
    "distilgpt2": ["lora weight_decay=10 @ 6e-3 1.4e-2", "random @ 3e-4 7e-4", "corda @ 3e-4 1e-3"],
    "smollm2": ["lora weight_decay=10 @ 4e-3 8e-3", "random @ 2e-4 4e-4", "osf @ 5e-5 1.5e-4", "corda @ 1e-4 3e-4"],
    "resnet18": [
        "lora weight_decay=10 @ 1e-2 2e-2",
        "random @ 1e-3 2e-3",
        "factors soft=0.7 @ 1e-2 3e-2",
        "warp data='synthetic' @ 1e-3 3e-3",
    ],
}
FIVE_TASKS = ["warp @ 1e-3", "lora @ 5e-3", "full @ 3e-4", "distillation @ 3e-4"]


def tune(study: Any, method: str, rate: float, tasks: int) -> dict[str, float]:
    """Fused AdamW with a rate that falls linearly to zero, as transformers.Trainer has it. Dropout is off."""
    if not rate:
        return study.measure(study.tail, tasks)
    name, *settings = method.split()
    torch.manual_seed(study.seed)
    tuning = METHODS[name](study, **tomllib.loads("\n".join(settings)))
    weights = [weight for weight in tuning.model.parameters() if weight.requires_grad]
    for task, batches in enumerate(study.tasks(tasks), start=1):
        optimizer = torch.optim.AdamW(weights, rate, weight_decay=tuning.weight_decay, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
        for batch in batches:
            optimizer.zero_grad()
            (study.loss(tuning.model, batch) + tuning.penalty()).backward()
            optimizer.step()
            schedule.step()
        if task < tasks:
            tuning.after_task(batches)
    return study.measure(tuning.finish(tuning.model), tasks)


def sweep(study: Any, sweeps: list[str], tasks: int, log: Path) -> None:
    done = [json.loads(line)["run"] for line in log.read_text().splitlines()] if log.exists() else []
    for line in ["original @ 0", *sweeps]:
        method, _, rates = line.partition(" @ ")
        for rate in map(float, rates.split()):
            run = {"model": study.name, "split": study.split, "tasks": tasks, "seed": study.seed}
            run |= {"method": method, "rate": rate}
            if run not in done:
                start = time.process_time()
                found = {name: round(value, 5) for name, value in tune(study, method, rate, tasks).items()}
                record = json.dumps({"run": run, "found": found})
                print(f"{record} {time.process_time() - start:.0f} s", flush=True)
                with log.open("a") as file:
                    file.write(f"{record}\n")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", choices=STUDIES, required=True)
    parser.add_argument("--split", choices=["valid", "test"], default="test")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tasks", type=int, choices=[1, 5], default=1, help="5 deals the new classes into five tasks")
    parser.add_argument("--sweep", action="append", help="a method, its settings, @ and its rates")
    options = parser.parse_args(arguments)
    cache = options.out / "cache"
    cache.mkdir(parents=True, exist_ok=True)
    for seed in options.seeds:
        study = STUDIES[options.model](options.model, seed, options.split, options.data, cache)
        usual = FIVE_TASKS if options.tasks > 1 else SWEEPS[options.model] + FURTHER[options.model] * (seed == 0)
        sweep(study, options.sweep or usual, options.tasks, options.out / "runs.jsonl")


if __name__ == "__main__":
    main()
