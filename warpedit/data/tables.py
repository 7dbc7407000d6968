"""From the rows of a table to photos or sentences. Whatever is left out and could change the meaning is named."""

import ast
import logging
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any, NamedTuple

from warpedit.data import arrow, formats
from warpedit.data.columns import (
    IN_MEMORY,
    ONE_CLASS_EACH,
    Row,
    Table,
    bit_in,
    detection_error,
    image_in,
    is_blank,
    is_number,
    key,
    likeness_to_classes,
    nested_error,
    role_of,
)
from warpedit.data.files import File, Folder
from warpedit.data.folders import Locator
from warpedit.data.images import IMAGE_SUFFIXES
from warpedit.data.items import Item, class_name, failing, holding
from warpedit.data.request import Found, Reading, Request, held_out, split_names, split_of
from warpedit.errors import WarpeditError, listing
from warpedit.spelling import number_in, plain_form

logger = logging.getLogger(__name__)

_REGIONS = {"xmin", "xcenter", "bbox", "bboxes", "boxes", "objects", "segmentation", "encodedpixels"}
_ROBOFLOW = re.compile(r"(^|[/\\])_classes\.csv$", re.IGNORECASE)
_LIST = re.compile(r"""[\[{]['"{]|\[\d+, """)  # as pandas or Label Studio writes one into a cell
_SEVERAL = re.compile(r"""[\n|;]|['"], ?['"]""")  # between the examples in one cell
_FORMULA_ERROR = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!)")
_PLACEHOLDER = re.compile(r'<?n/?a>?|nan|null|\\N|tbd|todo|unlabell?ed|label|["〃]|\?+|-+', re.IGNORECASE)
_TOTALS = {"total", "totals", "grandtotal", "sum", "count"}


class _Label(NamedTuple):
    """Sorts as the classes should: numbers by value, and a `ClassLabel` in its own order."""

    rank: float
    name: str


class _Example(NamedTuple):
    where: str
    label: _Label | None
    source: Item | File | WarpeditError


def open_table(file: File, request: Request) -> Table:
    if file.suffix == ".parquet":
        return arrow.parquet_table([file], str(file))
    if file.suffix in formats.WORKBOOK_SUFFIXES:
        return formats.workbook_table(file.contents(), str(file), request)
    return formats.text_table(file.lines(), str(file), request)


def read_table(table: Table, request: Request, file: File | None = None, *, list_unlisted: bool = False) -> Reading:
    """The rows of the split in use. A streaming request reads them as they are needed.

    Args:
        table: It is used up. Its `warnings` gain what the reader should be told, and are logged.
        request: What is asked of it.
        file: Where the table lies, from which the photos that it names are found.
        list_unlisted: Whether photos that lie among the table's, and are not in it, count as skipped.
    """
    if not table.head and not table.typed and request.labelled:
        raise WarpeditError(f"{table.origin} has no rows.")
    if not table.head:
        return Reading((), table.origin)
    reader = TableReader(table, request, file)
    reading = reader.labelled(list_unlisted) if request.labelled else reader.unlabelled()
    for warning in table.warnings:
        logger.warning(warning)
    return reading


class TableReader:
    """Chooses the columns, and then turns rows into items."""

    def __init__(self, table: Table, request: Request, file: File | None) -> None:
        if not request.streaming:
            table.load()
        self.table = table
        self.request = request.with_split(None) if table.split else request
        self.file = file
        self.locator = Locator(file) if file and request.kind == "image" else None
        self.column = table.column(request.kind, request.input_column, table.input_candidates(request))

    def unlabelled(self) -> Reading:
        split_column = self.table.split_column(self.column)
        if not split_column:
            self._choose([])
        elif not self.request.streaming:  # inputs to answer are all answered, but test rows are never learnt from
            splits = [self.table.split_in(split_column, cells) for cells in self.table.head]
            self.request = self.request.with_split(split := self._choose(splits))
            self.table.skipped += [f"{self.table.origin}: the split {one!r}" for one in sorted({*splits} - {split})]
        if self.request.kind == "text":
            unread = self.table.others(self.column, split_column)
            self._name_unread([name for name in unread if self.table.holds_words(name) and role_of(name) != "label"])
        return Reading(self._inputs(split_column), self.table.origin)

    def labelled(self, list_unlisted: bool = False) -> Reading:
        table = self.table
        labeller = _Labeller(table, self.column, self.request.columns.label)
        split_column = table.split_column(self.column, *labeller.columns)
        self._name_unread(table.others(self.column, split_column, *labeller.columns))
        rows = self._without_notes(labeller.columns)
        if split_column:  # first, because a split that is not read may have neither classes nor files
            splits = [table.split_in(split_column, cells) for _, cells in rows]
            split = self._choose(splits)
            listed = [
                self._example(row, labeller, split) for row, own in zip(rows, splits, strict=True) if own == split
            ]
            used = listed
        else:
            listed = [self._example(row, labeller, None) for row in rows]
            splits = _split_folders(listed)
            split = self._choose(splits)
            used = [one for one, own in zip(listed, splits, strict=True) if own in (split, "")] if split else listed
        found: list[Found] = [*self._items(labeller.finish(used)), *table.skipped]
        found += [f"{one.where}: unlabelled (no class is chosen)" for one in used if not one.label]
        strays = [one for one in dict.fromkeys(splits) if one not in ("", split)]
        found += [f"{table.origin}: the split {one!r}" for one in strays if split_of(one) in (None, split_of(split))]
        if list_unlisted and not split_column:
            found += self._unlisted([one.source for one in listed if isinstance(one.source, File)])
        origin = table.origin if labeller.columns == ["label"] else f"{table.origin}, {labeller}"
        origin += "".join(f" ({name})" for name in dict.fromkeys((table.split, split)) if name)
        return Reading(found, origin, [*table.held_out, *held_out(dict.fromkeys(filter(None, splits)), split)])

    def _inputs(self, split_column: str | None) -> Iterator[Found]:
        asked = self.request.columns.split if split_column else None
        count = 0
        for where, cells in self.table.rows:
            split = self.table.split_in(split_column, cells)
            if asked and (split_of(split) or split) != (split_of(asked) or asked):
                continue
            count += 1
            source = self._source(where, cells, None, split if split_column else None)
            if isinstance(source, WarpeditError):
                source = Item(where, failing(str(source)))
            yield Item(str(source), source.fetch) if isinstance(source, File) else source
        if not count:
            raise WarpeditError(f"{self.table.origin} has no split {asked!r} in column {split_column!r}.")
        yield from self.table.skipped

    def _name_unread(self, unread: list[str]) -> None:
        """A caller who names the columns has seen the others."""
        asked = self.request.columns
        is_chosen = self.request.input_column and (asked.label or not self.request.labelled)
        if names := ", ".join(repr(name) for name in unread if self.table.sample(name)):
            message = f"The {self.request.noun}s of {self.table.origin} are in {self.column!r}. Not read: {names}."
            options = f"`{self.request.kind}_column`" + " and `label_column`" * self.request.labelled
            if is_chosen:
                logger.info(message)
            else:
                self.table.warnings.append(f"{message} If they matter, merge them in, or choose with {options}.")

    def _without_notes(self, label_columns: Sequence[str]) -> list[Row]:
        """A sheet may have a row of units or remarks, and a last row with a count."""
        rows = list(self.table.rows)
        kept = []
        for row in rows:
            where, cells = row
            read = [cells.get(name) for name in (self.column, *label_columns)]
            is_total = row is rows[-1] and _TOTALS.intersection(map(key, read)) and any(map(is_number, read))
            if self.table.typed or not (is_total or all(map(is_blank, read))):
                kept.append(row)
            elif not all(map(is_blank, cells.values())):
                self.table.skipped.append(f"{where}: no {self.request.noun} with a class")
        return kept

    def _choose(self, splits: Sequence[str]) -> str:
        """The split in use, or "" if the rows have none."""
        if names := list(dict.fromkeys(filter(None, splits))):
            return self.request.choose_split(names, self.table.origin)
        asked = self.request.columns.split
        is_that_split = self.file and (split_of(self.file.stem) or "train") == split_of(asked or "")
        if asked and not is_that_split and not self.table.typed:
            raise WarpeditError(f"{self.table.origin} is one table, with no split {asked!r}. Leave `split` out.")
        return ""

    def _example(self, row: Row, labeller: "_Labeller", split: str | None) -> _Example:
        where, cells = row
        label = labeller(where, cells)
        return _Example(where, label, self._source(where, cells, label.name if label else None, split))

    def _source(
        self, where: str, cells: Mapping[str, Any], label: str | None, split: str | None
    ) -> Item | File | WarpeditError:
        cell = cells.get(self.column)
        typed = self.table.typed
        if self.request.kind == "text":
            if isinstance(cell, (list, Mapping)):
                raise nested_error(where)
            if not typed and _FORMULA_ERROR.fullmatch(str(cell)):  # Excel took the sentence for a formula
                return Item(where, failing(f"{cell} is a formula's error; write the sentence"), kind="text")
            is_typed_in = isinstance(cell, (int, float)) or (isinstance(cell, str) and not typed)
            return Item(where, holding(str(cell).strip() if is_typed_in else cell), kind="text")
        cell = image_in(cell)
        if is_blank(cell):
            return WarpeditError(f"column {self.column!r} is empty")
        if isinstance(cell, (str, int)) and self.locator:
            if typed and not self.locator.root.in_archive and Folder(".").find(str(cell)):
                return Item(where, holding(cell))
            try:
                return self.locator(str(cell), label, split)
            except WarpeditError as error:
                return error
        if isinstance(cell, (str, os.PathLike)) and not typed:
            return Item(os.fspath(cell), holding(cell))
        return Item(where, cell if callable(cell) else holding(cell), in_memory=self.table.origin == IN_MEMORY)

    def _items(self, examples: Sequence[tuple[_Example, str]]) -> Iterator[Item]:
        if missing := [f"{one.where}: {one.source}" for one, _ in examples if isinstance(one.source, WarpeditError)]:
            raise WarpeditError(
                f"The photos of {len(missing)} row(s) of {self.table.origin} cannot be found. "
                f"Put them beside it, or remove the rows:{listing(missing, 20)}"
            )
        first: dict[str, tuple[str, str]] = {}
        twice = []
        for (where, _, source), name in examples:
            if isinstance(source, Item):
                yield replace(source, label=name)
            elif isinstance(source, File):
                other, there = first.setdefault(str(source), (name, where))
                if plain_form(other) != plain_form(name):
                    twice.append(f"{source} is {other!r} in {there} and {name!r} in {where}")
                yield Item(str(source), source.fetch, name)
        if twice:
            raise _multi_label_error(self.table.origin, twice)

    def _unlisted(self, files: list[File]) -> list[str]:
        listed = set(map(str, files))
        folders = {file.folder.path: file.folder for file in files}
        beside = (file for folder in folders.values() for file in folder.files if file.suffix in IMAGE_SUFFIXES)
        return [f"{file}: not in {self.table.origin}" for file in beside if str(file) not in listed]


class _Labeller:
    """Finds the class of each row that it is called on. `finish` then raises what it found wrong."""

    def __init__(self, table: Table, input_column: str, asked: str | None) -> None:
        self.table = table
        self._input_column = input_column
        self._blank: list[str] = []
        self._several: list[str] = []
        candidates = table.label_candidates(input_column)
        if not asked and _REGIONS.intersection(map(key, table.columns)) and not (table.typed and candidates):
            raise detection_error(table.origin)
        self.one_hot = [] if asked else one_hot_columns(table, input_column)
        self.column = "" if self.one_hot else table.column("label", asked, candidates)
        self.columns = self.one_hot or [self.column]
        if self.column in table.image_columns:
            raise detection_error(table.origin)
        self._is_guess = not (asked or role_of(self.column) or self.column.startswith("#"))

    def __str__(self) -> str:
        return "one-hot columns" if self.one_hot else f"column {self.column!r}"

    def __call__(self, where: str, cells: Mapping[str, Any]) -> _Label | None:
        """None for a row that has no class."""
        values = self._ticked(where, cells) if self.one_hot else self._listed(where, cells.get(self.column))
        may_be_blank = self.one_hot or "annotation_id" in cells  # Label Studio exports a skipped task so
        is_unlabelled = values == [-1] and self.column in self.table.class_names
        if len(values) > 1:
            self._several.append(f"{where}: {', '.join(map(str, values))}")
        elif values and (label := self._label(values[0])):
            return label
        elif not is_unlabelled and (values or not may_be_blank):
            self._blank.append(f"{where}: {cells.get(self.column)!r}")
        return None

    def finish(self, examples: Sequence[_Example]) -> list[tuple[_Example, str]]:
        """The examples that have a class, in the order of the classes, each with the name of its own."""
        origin = self.table.origin
        labelled = [(one, one.label) for one in examples if one.label]
        if not self.table.typed and not self.one_hot:
            self._check_names({label.name for _, label in labelled})
            self._check_lone_rows([(one.where, label.name) for one, label in labelled])
        if self._several:
            raise _multi_label_error(origin, self._several)
        if self._blank:
            raise WarpeditError(
                f"{len(self._blank)} row(s) of {origin} have no single class in {self}. "
                f"Label or remove them:{listing(self._blank, 20)}"
            )
        if not labelled:
            raise WarpeditError(f"Every row of {origin} is unlabelled. Pass `split` with a split that has classes.")
        return [(one, label.name) for one, label in sorted(labelled, key=lambda pair: pair[1])]

    def _check_names(self, names: set[str]) -> None:
        """A name that joins others, as `cup|mug` does, is a list of them. Some only look unlike a class."""
        separator = r"\s*[|;,]\s*" + (r"|\s+" if key(self.column) in ("labels", "tags") else "")
        numbers = {number for name in names if (number := number_in(name)) is not None}
        odd = []
        for name in sorted(names):
            listed = [part for part in re.split(separator, name) if part]
            joined = [part for part in re.split(rf"\s*[/+&]\s*|{separator}", name) if part]
            # −1 is a class on a scale that reaches as far each way, as from −1 to 1. Elsewhere it may mean none.
            is_minus_one = number_in(name) == -1 == min(numbers, default=0) and max(numbers) != 1
            if len(listed) > 1 and names.issuperset(listed):
                self._several.append(f"{name!r} in {self}")
            elif (len(joined) > 1 and names.intersection(joined)) or is_minus_one or _PLACEHOLDER.fullmatch(name):
                odd.append(name)
        if odd:
            self.table.warnings.append(
                f"In {self.table.origin}, each of these is read as a class. If it stands for no class, or for several, "
                f"remove or relabel its rows:{listing(map(repr, odd), 10)}"
            )

    def _check_lone_rows(self, rows: Sequence[tuple[str, str]]) -> None:
        """A note, a subtotal, a header in other words and a broken line all come out as a class of one row."""
        counts = Counter(plain_form(name) for _, name in rows)
        lone = [f"{where}: {name[:60]!r}" for where, name in rows if counts[plain_form(name)] == 1]
        inputs = self.table.sample(self._input_column)
        holds_lists = any(isinstance(cell, str) and _SEVERAL.search(cell) for cell in inputs)
        holds_scores = any((number_in(name) or 0) % 1 for name in counts)
        is_one_shot = len(lone) == len(rows) and likeness_to_classes(list(counts)) and not (holds_lists or holds_scores)
        if lone and (not is_one_shot or (self._is_guess and len(rows) > 2)):
            self.table.warnings.append(
                f"Each of these rows is the only one of its class in {self}, and is read as one example. If it is "
                f"a note, a slip or a list of examples, change it:{listing(lone, 10)}"
            )

    def _ticked(self, where: str, cells: Mapping[str, Any]) -> list[str]:
        bits = {name: bit_in(cells.get(name)) for name in self.one_hot}
        if odd := [name for name, bit in bits.items() if bit is None]:
            raise WarpeditError(f"{where} has {cells[odd[0]]!r} in the one-hot column {odd[0]!r}. It must be 0 or 1.")
        return [name for name, bit in bits.items() if bit and key(name) not in ("unlabeled", "unlabelled")]

    def _listed(self, where: str, cell: Any) -> list[Any]:
        if isinstance(cell, str) and not self.table.typed and _LIST.match(cell):
            try:
                cell = ast.literal_eval(cell)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                cell = [{}] if cell.startswith("[{") else cell
        if isinstance(cell, Mapping) and "choices" in cell:
            cell = cell["choices"]
        values = list(cell) if isinstance(cell, (list, tuple)) else [] if is_blank(cell) else [cell]
        if any(isinstance(value, Mapping) for value in values):
            raise detection_error(where)
        return values

    def _label(self, value: Any) -> _Label | None:
        if isinstance(value, str):
            name = class_name(value if self.table.typed else value.replace("\xa0", " ").strip())
            number = None if self.table.typed else number_in(name)
            return None if _FORMULA_ERROR.fullmatch(name) else _Label(float("inf") if number is None else number, name)
        if not isinstance(value, Real) or not (isinstance(value, Integral) or float(value).is_integer()):
            return None
        index = int(value) if isinstance(value, Integral) else int(float(value))
        if (names := self.table.class_names.get(self.column)) is None:
            return _Label(index, str(value if isinstance(value, bool) else index))
        return _Label(index, class_name(names[index])) if 0 <= index < len(names) else None


def one_hot_columns(table: Table, input_column: str) -> list[str]:
    """The columns of zeros and ones, if they are what gives the classes."""
    if _ROBOFLOW.search(table.origin):  # its classes may be called anything
        notes = [name for name in table.columns if all(map(_is_remark, table.sample(name)))]
        if columns := [name for name in table.columns if name not in notes and name != input_column]:
            return columns
    samples = {name: table.sample(name) for name in table.others(input_column)}
    # A sheet may leave its zeros blank, so a column with nothing in it counts too.
    columns = [name for name, cells in samples.items() if all(bit_in(cell) is not None for cell in cells)]
    if len(columns) < 2 or not any(samples[name] for name in columns):
        return []
    exact = all(sum(bool(bit_in(cells.get(name))) for name in columns) == 1 for cells in table.head)
    if named := table.label_candidates(input_column):  # a class may be called "y" or "target"
        return columns if exact and named[0] in columns and key(named[0]) != "label" and not table.typed else []
    rivals = samples.keys() - {*columns, table.split_column()}  # beside a column of classes, these may be mere flags
    return columns if exact or all(likeness_to_classes(samples[name]) < 2 for name in rivals) else []


def _is_remark(cell: Any) -> bool:
    return bit_in(cell) is None and not str(cell).isdecimal()


def _split_folders(examples: Sequence[_Example]) -> list[str]:
    """Each photo's split, if their paths first differ in folders such as `train/` and `test/`. "" for no file."""
    paths = [_folders_of(one) for one in examples]
    for level in zip(*filter(None, paths), strict=False):
        if len(names := set(level)) > 1:
            tops = iter(level)
            return [next(tops) if path else "" for path in paths] if len(split_names(names)) == len(names) else []
    return []


def _folders_of(example: _Example) -> tuple[str, ...]:
    source = example.source
    if isinstance(source, File):
        return PurePath(str(source)).parts
    is_path = isinstance(source, Item) and source.origin != example.where
    return PurePath(source.origin).parts if isinstance(source, Item) and is_path else ()


def _multi_label_error(origin: str, rows: Sequence[str]) -> WarpeditError:
    return WarpeditError(
        f"{origin} is multi-label data, and {ONE_CLASS_EACH}. Keep one class for each of these, or name the "
        f"column of classes with `label_column`:{listing(rows, 10)}"
    )
