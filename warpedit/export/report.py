"""One self-contained HTML page about a workspace."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image, ImageOps

from warpedit.export.card import percent
from warpedit.store.manifest import Accuracy, Manifest

_SERIES = (("accuracy", "All", "#1f2937"), ("base_accuracy", "Old", "#2563eb"), ("novel_accuracy", "New", "#d9730d"))
_MOST_COLUMNS = 30


@dataclass(frozen=True)
class WeakClass:
    name: str
    accuracy: float
    count: int
    taken_for: list[tuple[str, int | None]]
    mistakes: list[tuple[Image.Image, str]]  # a photo and the answer that it got


@dataclass(frozen=True)
class Miss:
    origin: str
    sentence: str | None
    answer: str


@dataclass(frozen=True)
class Measured:
    """The last session's answers on test data."""

    confusion: Mapping[str, Mapping[str, int]]  # by true class, then by answer
    misses: Mapping[str, Sequence[Miss]]  # by true class, weakest first; of many, only each one's first


class Row(NamedTuple):
    name: str
    counts: list[int]  # by column
    others: int  # the answers that have no column
    total: int


@dataclass(frozen=True)
class Matrix:
    """A confusion matrix, cut down to what a page can show."""

    columns: list[str]  # first the rows' own classes, in their order, so that right answers lie on the diagonal
    rows: list[Row]
    left_out: int  # classes that were tested or answered, and are not shown

    @classmethod
    def of(cls, confusion: Mapping[str, Mapping[str, int]]) -> "Matrix":
        """From counts by true class and answer. Of many classes, those in the commonest mistakes are kept."""
        pairs = [(label, answer) for label, answers in confusion.items() for answer in answers]
        pairs.sort(key=lambda pair: (pair[0] == pair[1], -confusion[pair[0]][pair[1]]))
        ranked = list(dict.fromkeys(name for pair in pairs for name in pair))
        shown = ranked[:_MOST_COLUMNS]
        labels = [name for name in confusion if name in shown]
        columns = labels + [name for name in shown if name not in confusion]
        rows = []
        for label in labels:
            counts = [confusion[label].get(name, 0) for name in columns]
            total = sum(confusion[label].values())
            rows.append(Row(label, counts, total - sum(counts), total))
        return cls(columns, rows, len(ranked) - len(shown))


def render_report(
    manifest: Manifest,
    noun: str,
    accuracies: Mapping[int, Accuracy],
    weakest: Sequence[WeakClass],
    measured: Measured | None = None,
) -> str:
    """Without `measured`, `weakest` comes from leave-one-out estimates. `noun` is what an input is called."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {"percent": percent, "thumbnail": _thumbnail}
    template = environment.from_string(files(__package__).joinpath("report.html.jinja").read_text("utf-8"))
    return template.render(
        setup=manifest.setup,
        sessions=manifest.sessions,
        current=manifest.sessions[-1],
        accuracies=accuracies,
        chart=_chart(accuracies) if accuracies else None,
        weakest=weakest,
        measured=measured,
        matrix=measured and Matrix.of(measured.confusion),
        noun=noun,
    )


def _chart(accuracies: Mapping[int, Accuracy]) -> str:
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    for key, label, colour in _SERIES:
        points = [(n, getattr(one, key)) for n, one in accuracies.items() if getattr(one, key) is not None]
        if points:
            axes.plot(*zip(*points, strict=True), marker="o", markersize=4, label=label, color=colour)
    axes.set(xlabel="Session", ylim=(0, 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e5e7eb")
    axes.legend(frameon=False, ncols=3, loc="lower left")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg")
    return _data_url("image/svg+xml", buffer)


def _thumbnail(image: Image.Image) -> str:
    buffer = io.BytesIO()
    small: Any = ImageOps.fit(image, (128, 128))
    small.info = {}  # no comment, location or other metadata of the photo goes into the page
    small.save(buffer, "JPEG", quality=80)
    return _data_url("image/jpeg", buffer)


def _data_url(kind: str, buffer: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
