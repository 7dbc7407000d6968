"""Tables and a plot of the runs of forgetting.py, as means over seeds.

python -m recipes.measure.forgetting.report OUT/runs.jsonl --plot forgetting.png

A rate counts only if it was run with every one of --seeds, so that all methods are compared on the same data.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

NAMES = {"warp": "WaRP", "lora": "LoRA", "full": "Full tuning", "factors soft=0.7": "Protected factors"}
LANGUAGE_AXES = ("wikipedia", "Loss on the new text (better to the right)", "Rise in loss on Wikipedia")
PANELS = {
    "distilgpt2": ("distilgpt2", *LANGUAGE_AXES),
    "smollm2": ("SmolLM2-135M", *LANGUAGE_AXES),
    "resnet18": ("ResNet-18", "everyday", "Accuracy on the new classes, %", "Old answers changed, %"),
}


def read(log: Path, split: str, seeds: list[int], tasks: int) -> dict[str, Any]:
    """For each model, a table of means indexed by method and rate."""
    runs = pd.DataFrame(one["run"] | one["found"] for one in map(json.loads, log.read_text().splitlines()))
    runs = runs[(runs.split == split) & (runs.tasks == tasks) & runs.seed.isin(seeds)]
    runs = runs.groupby(["model", "method", "rate"]).filter(lambda some: len(some) == len(seeds))
    return {
        model: some.drop(columns=["model", "split", "tasks", "seed"]).groupby(["method", "rate"]).mean().dropna(axis=1)
        for model, some in runs.groupby("model")
    }


def curve(means: Any, method: str) -> Any:
    """From the original model through the method's rates, lowest first."""
    return pd.concat([means.loc["original"], means.loc[method]])


def at_level(points: Any, level: float, sign: int) -> Any:
    """Where a curve first learns `level`, between its two nearest points. `sign` is -1 if less is better."""
    for index in range(1, len(points)):
        before, after = points.iloc[index - 1], points.iloc[index]
        if sign * after.new >= sign * level > sign * before.new:
            return before + (after - before) * (level - before.new) / (after.new - before.new)
    return pd.Series(float("nan"), points.columns)


def tables(model: str, means: Any) -> dict[str, Any]:
    sign = 1 if model == "resnet18" else -1
    curves = {method: curve(means, method) for method in means.index.unique("method") if method != "original"}
    best = {method: sign * (sign * points.new).max() for method, points in curves.items()}
    found = {"every rate": means}
    for method in best.keys() & {"warp", "lora", "full"}:
        rows = {name: at_level(points, best[method], sign) for name, points in curves.items()}
        found[f"at the best of {method}"] = pd.DataFrame(rows).T
    return found


def plot(models: dict[str, Any], path: Path) -> None:
    shown = [model for model in PANELS if model in models]
    figure = Figure(figsize=(4 * len(shown), 3.6), layout="constrained")
    for axes, model in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        title, old, x_label, y_label = PANELS[model]
        methods = dict.fromkeys([*NAMES, "distillation", *models[model].index.unique("method")])
        for colour, method in enumerate(methods):
            if method != "original" and method in models[model].index:
                points, label = curve(models[model], method), NAMES.get(method, method.capitalize())
                axes.plot(points.new, points[old], "o-", color=f"C{colour}", label=label, markersize=4)
        axes.set(title=title, xlabel=x_label, ylabel=y_label)
        axes.xaxis.set_inverted(model != "resnet18")
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--split", choices=["valid", "test"], default="test")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tasks", type=int, default=1)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    results = read(options.runs, options.split, options.seeds, options.tasks)
    for name, table in results.items():
        for heading, rows in sorted(tables(name, table).items()):
            print(f"\n{name}, {heading}\n{rows.to_string(float_format='%.4g', na_rep='-')}")
    if options.plot:
        plot(results, options.plot)
