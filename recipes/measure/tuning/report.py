"""A table of what `growth` measured, and a plot of its ablation.

python -m recipes.measure.tuning.report runs/growth.jsonl --plot docs/tuning.png
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from matplotlib.figure import Figure

from recipes.measure.tuning.growth import read_runs

Runs = list[dict[str, Any]]

NAMES = {
    "frozen": "Frozen",
    "first-only": "Only the first session tuned",
    "no-drift": "Tuned, stored vectors not moved",
    "unprotected": "Tuned, no masks and no replay",
    "tuned": "Tuned",
    "at-once": "All photos in one session",
}


def grouped(runs: Runs) -> dict[tuple[str, int], dict[str, Runs]]:
    """By protocol and image size, and then by method in the order of `NAMES`."""
    groups: dict[tuple[str, int], dict[str, Runs]] = defaultdict(lambda: defaultdict(list))
    for run in sorted(runs, key=lambda run: list(NAMES).index(run["method"])):
        groups[run["protocol"], run["size"]][run["method"]].append(run)
    return groups


def table(runs: Runs) -> str:
    lines = ["| Protocol | Pixels | Method | Draws | Accuracy | Gain | Own classes |", "|---" * 7 + "|"]
    for (protocol, size), methods in grouped(runs).items():
        frozen = {run["draw"]: run["accuracy"] for run in methods.get("frozen", [])}
        for method, draws in methods.items():
            gains = [run["accuracy"] - frozen[run["draw"]] for run in draws if run["draw"] in frozen]
            accuracy = _points([run["accuracy"] for run in draws])
            gain = "" if method == "frozen" else _points(gains, "+")
            own = _points([run["own_accuracy"] for run in draws if "own_accuracy" in run])
            lines.append(f"| `{protocol}` | {size} | {NAMES[method]} | {len(draws)} | {accuracy} | {gain} | {own} |")
    return "\n".join(lines)


def plot(runs: Runs, path: Path) -> None:
    """Of the protocol that was run with the most methods, over the draws that all of those have."""
    (protocol, size), methods = max(grouped(runs).items(), key=lambda group: len(group[1]))
    shared = min(map(len, methods.values()))
    accuracies = [100 * mean(run["accuracy"] for run in draws if run["draw"] < shared) for draws in methods.values()]
    figure = Figure(figsize=(7, 2.8), layout="constrained")
    axes = figure.subplots()
    colours = ["#2563eb" if method == "tuned" else "#9ca3af" for method in methods]
    bars = axes.barh([NAMES[method] for method in methods], accuracies, color=colours)
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.invert_yaxis()
    axes.set_xlabel(f"Accuracy after the last session, % ({protocol}, {size} px)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _points(values: list[float], sign: str = "") -> str:
    if not values:
        return ""
    return f"{100 * mean(values):{sign}.1f}" + (f" ± {100 * stdev(values):.1f}" if len(values) > 1 else "")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--validate", action="store_true", help="Show the runs on held-out training photos.")
    options = parser.parse_args(arguments)
    runs = [run for run in read_runs(options.runs) if run["validate"] == options.validate]
    if not runs:
        parser.error(f"{options.runs} has no results. Run recipes.measure.tuning.growth first.")
    print(table(runs))
    if options.plot:
        plot(runs, options.plot)


if __name__ == "__main__":
    main()
