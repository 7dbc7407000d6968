"""Plots of a run's results."""

import json
import math
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from warpedit.benchmark.results import MEASURES

Lines = dict[str, list[tuple[int, float | None]]]

_GRID = "#e5e7eb"


def write_plots(summary: dict[str, Any], out: Path) -> None:
    methods = summary["methods"]

    def lines(records_of: Any, x: str, y: str) -> Lines:
        return {name: [(one[x], one[y]) for one in records_of(method)] for name, method in methods.items()}

    by_session = {title: lines(lambda m: m["sessions"], "session", key) for key, title in MEASURES.items()}
    _plot(by_session, "Session", out / "sessions.png")
    tasks = {"accuracy": "Among all classes", "with_identity": "Given the task's identity"}
    by_task = {title: lines(lambda m: m["sessions"][-1]["tasks"], "task", key) for key, title in tasks.items()}
    _plot(by_task, "Task, after the last session", out / "tasks.png")
    frozen: Lines = {name: list(enumerate(method["frozen_share"])) for name, method in methods.items()}
    _plot({"Accumulated frozen share": frozen}, "Session", out / "frozen.png")
    _plot_methods(methods, out / "methods.png")
    if sweep := _fraction_sweep(summary):
        _plot_fractions(sweep, out / "fraction.png")


def _fraction_sweep(summary: dict[str, Any]) -> list[dict[str, Any]]:
    """The largest set of methods that differ in α alone, in order of α, or none if there are under three."""
    groups: dict[str, dict[float, Any]] = defaultdict(dict)
    for name, method in summary["methods"].items():
        rest = summary["recipe"]["methods"][name] | {"tuning": method["tuning"] | {"fraction": None}}
        groups[json.dumps(rest | {"versus": None, "published": None})][method["tuning"]["fraction"]] = method
    largest = max(groups.values(), key=len)
    return [largest[fraction] for fraction in sorted(largest)] if len(largest) > 2 else []


def _plot_fractions(sweep: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(5.5, 3.6), layout="constrained")
    axes = figure.subplots()
    fractions = [method["tuning"]["fraction"] for method in sweep]
    for key, title in MEASURES.items():
        axes.errorbar(fractions, *_last(sweep, key), marker=".", label=title)
    axes.set(xlabel="α, the share frozen in each session", title="After the last session")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(color=_GRID)
    figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)


def _plot_methods(methods: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(11, 1 + 0.25 * len(methods)), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, len(MEASURES), sharey=True), MEASURES.items(), strict=True):
        means, spreads = _last(methods.values(), key)
        axes.errorbar(means, list(methods), xerr=spreads, fmt="o", markersize=4)
        axes.set(title=title, ylim=(len(methods) - 0.5, -0.5))
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(color=_GRID)
    figure.savefig(path, dpi=110)


def _last(methods: Collection[dict[str, Any]], key: str) -> tuple[list[float], list[float]]:
    """Each method's mean and standard deviation after the last session."""
    means = [method["sessions"][-1][key] for method in methods]
    return [math.nan if mean is None else mean for mean in means], [method["std"][key] or 0 for method in methods]


def _plot(panels: dict[str, Lines], x_label: str, path: Path) -> None:
    figure = Figure(figsize=(2.5 + 3.4 * len(panels), 4.2), layout="constrained")
    handles = {}
    for axes, (title, lines) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for index, (name, points) in enumerate(lines.items()):
            if known := [point for point in points if point[1] is not None]:
                style = {"color": colormaps["tab10"](index % 10), "linestyle": ("-", "--", ":")[index // 10 % 3]}
                (handles[name],) = axes.plot(*zip(*known, strict=True), marker=".", **style)
        axes.set(title=title, xlabel=x_label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(color=_GRID)
    if handles:
        figure.legend(handles.values(), handles.keys(), loc="outside right upper", frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)
