"""A table for each task of a sweep, and a plot of forgetting against learning.

python -m recipes.measure.forgetting.report runs/forgetting/runs.jsonl --plot docs/forgetting.png

The figures are those of the test split. The run in bold is each method's choice on the valid split: the one with the
lowest KL among those that learn as well as LoRA's best, to within 0.02 of loss or of recall.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Run = dict[str, Any]

TOLERANCE = 0.02
NAMES = {
    "base": "Base model",
    "lora": "LoRA",
    "replay": "LoRA, replay",
    "anchor": "LoRA, anchor",
    "corda": "CorDA",
    "protect": "protect",
    "protect_adapter": "protect_adapter",
}
TITLES = {
    "style": "Shakespeare, distilgpt2",
    "facts": "128 facts, distilgpt2",
    "facts-with-prompts": "128 facts, other prompts protected",
    "chat": "24 facts, SmolLM2-Instruct",
    "groceries": "Groceries, ResNet-18",
}
COLUMNS = {
    "loss": ("New loss", "{:.3f}"),
    "accuracy": ("New accuracy", "{:.1%}"),
    "recalled": ("Recalled", "{:.1%}"),
    "rephrased": ("Rephrased", "{:.1%}"),
    "kept": ("Top answers kept", "{:.1%}"),
    "kl": ("KL", "{:.3f}"),
}


def read(log: Path, seed: int = 0) -> dict[str, list[Run]]:
    """The runs of each task, in the order of the methods."""
    tasks = defaultdict(list)
    for run in map(json.loads, log.read_text(encoding="utf-8").splitlines()):
        if run["seed"] == seed:
            method, *settings = run["run"].split()
            tasks[run["task"]].append(run | {"method": method, "settings": settings})
    for runs in tasks.values():
        runs.sort(key=lambda run: (list(NAMES).index(run["method"]), list(map(float, run["settings"]))))
    return {name: tasks[name] for name in TITLES if name in tasks}


def chosen(runs: list[Run]) -> dict[str, Run]:
    """Each method's run. A method that never learns as well as LoRA has none."""
    best = max((_learning(run["valid"]) for run in runs if run["method"] == "lora"), default=float("inf"))
    good = [run for run in runs if _learning(run["valid"]) >= best - TOLERANCE]
    return {run["method"]: run for run in sorted(good, key=lambda run: -run["valid"]["kl"])}


def _learning(measures: dict[str, float]) -> float:
    return measures["recalled"] if "recalled" in measures else -measures["loss"]


def table(runs: list[Run]) -> str:
    columns = {key: column for key, column in COLUMNS.items() if key in runs[0]["test"]}
    rows = [["Method", "Rate", "Strength", *(title for title, _ in columns.values())]]
    rows.append(["---"] * len(rows[0]))
    for run in runs:
        name = f"**{NAMES[run['method']]}**" if run in chosen(runs).values() else NAMES[run["method"]]
        rate, strength = [*run["settings"], "", ""][:2]
        rows.append([name, rate, strength, *(form.format(run["test"][key]) for key, (_, form) in columns.items())])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(tasks: dict[str, list[Run]], path: Path) -> None:
    figure = Figure(figsize=(3.3 * len(tasks), 3.6), layout="constrained")
    legend = {}
    for axes, (task, runs) in zip(figure.subplots(1, len(tasks), squeeze=False)[0], tasks.items(), strict=True):
        is_recall = "recalled" in runs[0]["test"]
        for number, (method, name) in enumerate(list(NAMES.items())[1:]):
            points = [run["test"] for run in runs if run["method"] == method]
            if points:
                learnt = [100 * point["recalled"] if is_recall else point["loss"] for point in points]
                forgotten = [point["kl"] for point in points]
                legend[name] = axes.scatter(learnt, forgotten, color=f"C{number}", marker="osD^vP"[number])
        label = "Facts recalled, %" if is_recall else "Loss on the new task (better to the right)"
        axes.set(title=TITLES[task], xlabel=label, yscale="log")
        axes.title.set_fontsize(10)
        axes.xaxis.set_inverted(not is_recall)
        axes.grid(alpha=0.3)
    figure.supylabel("KL from the base model", fontsize=10)
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend), frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    results = read(options.runs, options.seed)
    for title, some in results.items():
        print(f"\n### {TITLES[title]}\n\n{table(some)}")
    if options.plot:
        plot(results, options.plot)
