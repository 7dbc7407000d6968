"""A confusion matrix cut down to what a page can show."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

_MOST_COLUMNS = 30


class Row(NamedTuple):
    name: str
    counts: list[int]  # by column
    others: int  # the answers that have no column
    total: int


@dataclass(frozen=True)
class Matrix:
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
            counts, total = [confusion[label].get(name, 0) for name in columns], sum(confusion[label].values())
            rows.append(Row(label, counts, total - sum(counts), total))
        return cls(columns, rows, len(ranked) - len(shown))
