"""Plots of a run's results."""

from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from warpedit.benchmark.results import MEASURES

Lines = dict[str, list[tuple[int, float | None]]]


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
        axes.grid(color="#e5e7eb")
    if handles:
        figure.legend(handles.values(), handles.keys(), loc="outside right upper", frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)
