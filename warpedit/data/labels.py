"""The class of each row of a table, from one column or from one-hot columns."""

import ast
import re
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

from warpedit.data.documents import UNLABELLED
from warpedit.data.folders import ONE_CLASS_EACH, detection_error
from warpedit.data.items import class_name
from warpedit.data.table import Table, is_blank, key
from warpedit.errors import WarpeditError, listing

_REGIONS = {"xmin", "xcenter", "bbox", "bboxes", "boxes", "objects", "segmentation", "encodedpixels"}
_CAPTIONS = {"text", "caption", "captions", "description", "prompt"}
_ROBOFLOW = re.compile(r"(^|[/\\])_classes\.csv$", re.IGNORECASE)
_WORDS = {"true": 1, "false": 0}


class Label(NamedTuple):
    """Sorts as the classes should: numbers by value, and a `ClassLabel` in its own order."""

    rank: float
    name: str


class Labeller:
    """Call it on each row, and then `finish`, which raises what it found wrong."""

    def __init__(self, table: Table, input_column: str, asked: str | None) -> None:
        self.table, self._blank, self._several = table, list[str](), list[str]()
        candidates = label_candidates(table, input_column)
        if not asked and _REGIONS.intersection(map(key, table.columns)) and not (table.typed and candidates):
            raise detection_error(table.origin)
        self.one_hot = [] if asked else one_hot_columns(table, input_column)
        self.column = "" if self.one_hot else table.column("label", asked, candidates)
        if self.column in table.image_columns:
            raise detection_error(table.origin)
        # Label Studio exports a task that was skipped with nothing chosen.
        self._may_be_blank = bool(self.one_hot) or "annotation_id" in table.columns

    def __call__(self, where: str, cells: Mapping[str, Any]) -> Label | None:
        """None for a row that has no class."""
        values = self._ticked(where, cells) if self.one_hot else self._listed(where, cells.get(self.column))
        if len(values) > 1:
            self._several.append(f"{where}: {', '.join(map(str, values))}")
        elif values and not self.one_hot and str(values[0]) in (str(UNLABELLED), f"{UNLABELLED:.1f}"):
            return None
        elif values and (label := self._label(values[0])):
            return label
        elif values or not self._may_be_blank:
            self._blank.append(f"{where}: {cells.get(self.column)!r}")
        return None

    def finish(self, names: Collection[str]) -> None:
        """`names` are the classes that were found. One that joins others, as `cup|mug` does, is a list of them."""
        separator = r"\s*[|;,]\s*" + (r"|\s+" if key(self.column) in ("labels", "tags") else "")
        for name in () if self.table.typed or self.one_hot else names:
            if len(parts := re.split(separator, name)) > 1 and all(part in names for part in parts):
                self._several.append(f"{name!r} in column {self.column!r}")
        if self._several:
            raise multi_label_error(self.table.origin, self._several)
        if self._blank:
            raise WarpeditError(
                f"{len(self._blank)} row(s) of {self.table.origin} have no single class in column {self.column!r}. "
                f"Label or remove them:{listing(self._blank, 20)}"
            )

    def _ticked(self, where: str, cells: Mapping[str, Any]) -> list[str]:
        bits = {name: _bit(cells.get(name)) for name in self.one_hot}
        if odd := [name for name, bit in bits.items() if bit is None]:
            raise WarpeditError(f"{where} has {cells[odd[0]]!r} in the one-hot column {odd[0]!r}. It must be 0 or 1.")
        return [name for name, bit in bits.items() if bit and key(name) not in ("unlabeled", "unlabelled")]

    def _listed(self, where: str, cell: Any) -> list[Any]:
        if isinstance(cell, str) and not self.table.typed and cell[:2] in ("['", '["', "[{", '{"', "{'"):
            try:  # a list as pandas or Label Studio writes one into a cell
                cell = ast.literal_eval(cell)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                cell = [{}] if cell.startswith("[{") else cell
        if isinstance(cell, Mapping) and "choices" in cell:
            cell = cell["choices"]
        values = list(cell) if isinstance(cell, (list, tuple)) else [] if is_blank(cell) else [cell]
        if any(isinstance(value, Mapping) for value in values):
            raise detection_error(where)
        return values

    def _label(self, value: Any) -> Label | None:
        if isinstance(value, str):
            name = value if self.table.typed else value.replace("\xa0", " ").strip()
            is_number = not self.table.typed and name.isdecimal()
            return Label(float(name) if is_number else float("inf"), class_name(name))
        if not isinstance(value, Real) or not (isinstance(value, Integral) or float(value).is_integer()):
            return None
        index = int(float(value)) if not isinstance(value, Integral) else int(value)
        if (names := self.table.class_names.get(self.column)) is None:
            return Label(index, str(value if isinstance(value, bool) else index))
        return Label(index, class_name(names[index])) if 0 <= index < len(names) else None


def label_candidates(table: Table, input_column: str) -> list[str]:
    """By name, by type, or as the only column that is left."""
    named = [name for name in table.named("label") if name != input_column]
    if named and (key(named[0]) in ("label", "labels") or not table.class_names):
        return named
    if table.class_names or input_column in table.image_columns:
        return list(table.class_names)
    others = [name for name in table.others(input_column) if key(name) not in _CAPTIONS]
    return others if len(others) == 1 else []


def one_hot_columns(table: Table, input_column: str) -> Sequence[str]:
    """The columns of zeros and ones, if they are what gives the classes."""
    if _ROBOFLOW.search(table.origin):  # its classes may be called anything
        notes = [name for name in table.columns if all(map(_is_remark, table.sample(name)))]
        if columns := [name for name in table.columns if name not in notes and name != input_column]:
            return columns
    samples = {name: table.sample(name) for name in table.others(input_column)}
    # A sheet may leave its zeros blank, so a column with nothing in it so far counts too.
    columns = [name for name, cells in samples.items() if all(_bit(cell) is not None for cell in cells)]
    if len(columns) < 2 or not any(samples[name] for name in columns):
        return []
    if named := label_candidates(table, input_column):  # a class may be called "y" or "target"
        exact = all(sum(bool(_bit(cells.get(name))) for name in columns) == 1 for cells in table.head)
        return columns if exact and named[0] in columns and key(named[0]) != "label" and not table.typed else []
    return columns


def multi_label_error(origin: str, rows: Sequence[str]) -> WarpeditError:
    return WarpeditError(
        f"{origin} is multi-label data, and {ONE_CLASS_EACH}. Keep one class for each of these, or name the "
        f"column of classes with --label-column:{listing(rows, 10)}"
    )


def _is_remark(cell: Any) -> bool:
    return _bit(cell) is None and not str(cell).isdecimal()


def _bit(cell: Any) -> bool | None:
    """None if the cell is neither 0 nor 1."""
    text = "0" if is_blank(cell) else str(cell).strip().lower()
    try:
        return {0.0: False, 1.0: True}.get(float(_WORDS.get(text, text)))
    except ValueError:
        return None
