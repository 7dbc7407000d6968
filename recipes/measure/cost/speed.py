"""Benchmark D: one 5-way 5-shot session, against the paper's implementation.

python -m recipes.measure.cost.speed --data DATA --out DIR

DATA is the Grocery Store data set of the `grocery` recipe. Needs the `speed` extra, and an idle machine.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from recipes.measure.cost.commands import measured, warpedit

_DEFAULT_MODEL = "timm/resnet18.a1_in1k"
_MOST_WEIGHT_DIFFERENCE = 0.05  # of the change that tuning made, which is small enough for rounding to show


def run(options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    (scratch / "options.json").write_text(json.dumps(vars(options), default=str))

    def part(name: str) -> dict[str, Any]:
        print(f"Measuring: {name}", flush=True)
        usage = measured(Path(__file__).with_name("speed_methods.py"), name, scratch)
        return json.loads((scratch / f"{name}.json").read_bytes()) | {"peak_mb": usage["peak_mb"]}

    machine = part("prepare")
    methods = {name: part(name) for name in ("baseline", "paper")}
    if methods["paper"]["weight_difference"] > _MOST_WEIGHT_DIFFERENCE:
        raise SystemExit(f"The baseline and the paper-exact setting gave different weights: {methods['paper']}")
    methods |= {name: part(name) for name in ("default", "unprotected", "lora")}
    if methods["default"]["bf16"]:
        methods["default_float32"] = part("default_float32")
    if options.model == _DEFAULT_MODEL:  # the default tunes one stage of it, and the baseline two
        methods["default_two_stages"] = part("default_two_stages")
    work, baseline, default = scratch / "work", methods["baseline"], methods["default"]
    commands = {"add": warpedit("add", work, scratch / "new"), "--help": warpedit("--help")}
    commands |= {name: warpedit(name, work) for name in ("classes", "log")}
    notes = [f"The baseline's statistics and scores are timed on {options.setup_photos} photos and scaled to all."]
    if options.steps < 30:
        notes.append(f"The baseline and the paper-exact setting are timed on {options.steps} steps and scaled to 30.")
    return {
        "model": options.model,
        "device": machine["device"],
        "threads": machine["threads"],
        "precision": "bf16" if default["bf16"] else "float32",
        "speedup": {
            "session": baseline["session"] / default["session"],
            "session_float32": baseline["session"] / methods.get("default_float32", default)["session"],
            "session_paper": baseline["session"] / methods["paper"]["session"],
            "setup": baseline["setup"] / default["setup"],
        },
        "protected_step_cost": default["step"] / methods["unprotected"]["step"],
        "methods": methods,
        "commands": commands,
        "inference": part("inference"),
        "notes": notes,
    }


def table(results: dict[str, Any]) -> str:
    columns = {"setup": ".1f", "session": ".1f", "step": ".2f", "accuracy": ".1%", "peak_mb": ".0f", "state_mb": ".1f"}
    lines = ["| Method | Set-up, s | Session, s | Step, s | Accuracy | Peak MB | State MB |", "|---" * 7 + "|"]
    for name, method in results["methods"].items():
        cells = ["–" if method[key] is None else format(method[key], spec) for key, spec in columns.items()]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    speedups = ", ".join(f"{key} {value:.1f}×" for key, value in results["speedup"].items())
    return "\n".join([*lines, "", f"Speed-ups: {speedups}.", *results["notes"], ""])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default=_DEFAULT_MODEL)
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--setup-photos", type=int, default=60, help="photos that the baseline's set-up is timed on")
    parser.add_argument("--steps", type=int, default=30, choices=range(2, 31), metavar="N", help="of the paper's 30")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="warpedit-") as folder:
        found = run(arguments, Path(folder))
    (arguments.out / "results.json").write_text(json.dumps(found, indent=1))
    (arguments.out / "results.md").write_text(table(found), encoding="utf-8")
    print(table(found))
