"""From the rows of a table to photos or sentences."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from warpedit.data import arrow
from warpedit.data.documents import JSON_SUFFIXES, read_json
from warpedit.data.folders import photo_item
from warpedit.data.images import IMAGE_SUFFIXES
from warpedit.data.items import NOUNS, Item, failing, holding
from warpedit.data.labels import Label, Labeller, multi_label_error
from warpedit.data.locating import Locator
from warpedit.data.places import File, Folder, suffix_of
from warpedit.data.request import Found, Reading, Request
from warpedit.data.sheets import SHEET_SUFFIXES, WORKBOOK_SUFFIXES, lines_of, read_sheet
from warpedit.data.shelf import Shelf
from warpedit.data.splits import choose_split, held_out, split_names, split_of
from warpedit.data.table import IN_MEMORY, Row, Table, is_blank
from warpedit.errors import WarpeditError, listing

TABLE_SUFFIXES = SHEET_SUFFIXES | JSON_SUFFIXES | WORKBOOK_SUFFIXES | {".parquet"}


def open_table(file: File, request: Request) -> Table:
    if file.suffix == ".parquet":
        return arrow.parquet_table([file], str(file))
    return parsed_table(lines_of(file), str(file), request)


def parsed_table(lines: Iterator[str], origin: str, request: Request) -> Table:
    return read_json(lines, origin) if suffix_of(origin) in JSON_SUFFIXES else read_sheet(lines, origin, request)


def read_dataset(data: Any, request: Request, origin: str) -> Reading:
    """A `datasets` object, with or without splits."""
    if not isinstance(data, Mapping):
        return read_table(arrow.dataset_table(data, origin), request.with_split(None))
    names = [str(name) for name in data]
    split = choose_split(names, request, origin)
    return of_split(read_dataset(data[split], request, origin), split, held_out(names, split))


def of_split(reading: Reading, split: str, others: list[str]) -> Reading:
    return replace(reading, origin=f"{reading.origin} ({split})").beside(others)


def read_table(table: Table, request: Request, file: File | None = None, *, report_unlisted: bool = False) -> Reading:
    """`file` is where the table lies, from which the photos that it names are found."""
    if not table.head and not table.typed and request.labelled:
        raise WarpeditError(f"{table.origin} has no rows.")
    if not table.head:
        return Reading((), table.origin)
    reader = _Reader(table, request, file)
    return reader.labelled(report_unlisted) if request.labelled else Reading(reader.unlabelled(), table.origin)


class _Entry(NamedTuple):
    where: str
    label: Label | None
    found: Item | File | WarpeditError


class _Reader:
    def __init__(self, table: Table, request: Request, file: File | None) -> None:
        self.table, self.request, self.file = table, request, file
        self.locator = Locator(file) if file and request.kind == "image" else None
        candidates = table.input_candidates(request.kind, request.columns.label)
        self.column = table.column(request.kind, request.input_column, candidates)
        self.split_column = table.split_column

    def unlabelled(self) -> Iterator[Item]:
        asked, chosen = self.request.columns.split, 0
        if asked and not self.split_column:
            self._choose([])
        for where, cells in self.table.rows:
            split = self._split(cells)
            if asked and self.split_column and (split_of(split) or split) != (split_of(asked) or asked):
                continue
            chosen += 1
            found = self._find(where, cells.get(self.column), None, split)
            if isinstance(found, WarpeditError):
                found = Item(where, failing(str(found)))
            yield photo_item(found) if isinstance(found, File) else found
        if not chosen:
            raise WarpeditError(f"{self.table.origin} has no split {asked!r} in column {self.split_column!r}.")

    def labelled(self, report_unlisted: bool) -> Reading:
        labeller = Labeller(self.table, self.column, self.request.columns.label)
        rows, splits = self.table.rows, []
        if self.split_column:  # first, because a split that is not read may have neither classes nor files
            every = list(rows)
            splits = list(dict.fromkeys(self._split(cells) for _, cells in every))
            split = self._choose(splits)
            rows = (row for row in every if self._split(row[1]) == split)
        entries = used = list(self._entries(rows, labeller))
        if not self.split_column:
            tops = [self._top_folder(entry.found) for entry in entries]
            folders = sorted({top for top in tops if top is not None})
            splits = folders if len(folders) > 1 and len(split_names(folders)) == len(folders) else []
            if split := self._choose(splits):
                used = [entry for entry, top in zip(entries, tops, strict=True) if top in (split, None)]
        labelled = sorted((entry for entry in used if entry.label), key=lambda entry: entry.label or ())
        labeller.finish({entry.label.name for entry in labelled if entry.label})
        if not labelled:
            raise WarpeditError(
                f"No row of {self.table.origin} has a class: -1 means unlabelled. Pass --split with a split that has."
            )
        found: list[Found] = [*self._items(labelled)]
        found += [f"{one.where}: unlabelled (no class is chosen, or it is -1)" for one in used if not one.label]
        if report_unlisted and not self.split_column:
            found += self._unlisted([entry.found for entry in entries if isinstance(entry.found, File)])
        classes = "one-hot columns" if labeller.one_hot else f"column {labeller.column!r}"
        is_plain = labeller.column == "label" and not labeller.one_hot
        reading = Reading(found, self.table.origin + ("" if is_plain else f", {classes}"))
        return of_split(reading, split, held_out(splits, split)) if split else reading

    def _entries(self, rows: Iterable[Row], labeller: Labeller) -> Iterator[_Entry]:
        for where, cells in rows:
            cell = cells.get(self.column)
            is_empty = is_blank(cell) and all(is_blank(cells.get(one)) for one in labeller.one_hot or [labeller.column])
            if self.table.typed or not is_empty:  # in a sheet, that is a row of units or of notes
                label = labeller(where, cells)
                yield _Entry(where, label, self._find(where, cell, label.name if label else None, self._split(cells)))

    def _top_folder(self, found: Any) -> str | None:
        return self.locator.top_folder(found) if self.locator and isinstance(found, File) else None

    def _split(self, cells: Mapping[str, Any]) -> str:
        return str(cells.get(self.split_column) or "train").strip().lower() if self.split_column else ""

    def _choose(self, splits: list[str]) -> str:
        if splits:
            return choose_split(splits, self.request, self.table.origin)
        asked = self.request.columns.split
        if asked and not (self.file and (split_of(self.file.stem) or "train") == split_of(asked)):
            raise WarpeditError(f"{self.table.origin} is one table, with no split {asked!r}. Leave --split out.")
        return ""

    def _find(self, where: str, cell: Any, label: str | None, split: str) -> Item | File | WarpeditError:
        if self.request.kind == "text":
            if isinstance(cell, (int, float)) or (isinstance(cell, str) and not self.table.typed):
                cell = str(cell).strip()
            return Item(where, holding(cell), kind="text")
        cell = arrow.image_in(cell)
        if is_blank(cell):
            return WarpeditError(f"column {self.column!r} is empty")
        if isinstance(cell, (str, int)) and self.locator:
            if self.table.typed and not self.locator.root.in_archive and Folder(".").find(str(cell)):
                return Item(where, holding(cell))
            try:
                return self.locator(str(cell), label, split or None)
            except WarpeditError as error:
                return error
        if isinstance(cell, (str, os.PathLike)) and not self.table.typed:
            return Item(os.fspath(cell), holding(cell))
        return Item(where, self._fetcher(cell), in_memory=self.table.origin == IN_MEMORY)

    def _fetcher(self, cell: Any) -> Callable[[], Any]:
        if isinstance(cell, bytes) and not self.request.streaming:
            return self._shelf.put(cell)
        return cell if callable(cell) else holding(cell)

    @cached_property
    def _shelf(self) -> Shelf:
        return Shelf()

    def _items(self, entries: list[_Entry]) -> Iterator[Item]:
        if missing := [f"{one.where}: {one.found}" for one in entries if isinstance(one.found, WarpeditError)]:
            raise WarpeditError(
                f"The {NOUNS[self.request.kind]}s of {len(missing)} row(s) of {self.table.origin} cannot be found. "
                f"Put them beside it, or remove the rows:{listing(missing, 20)}"
            )
        first: dict[str, tuple[str, str]] = {}
        twice = []
        for where, label, found in entries:
            name = label.name if label else ""
            if isinstance(found, File):
                found = photo_item(found, name)
                other, there = first.setdefault(found.origin, (name, where))
                if other != name:
                    twice.append(f"{found.origin} is {other!r} in {there} and {name!r} in {where}")
                yield found
            elif isinstance(found, Item):
                yield replace(found, label=name)
        if twice:
            raise multi_label_error(self.table.origin, twice)

    def _unlisted(self, files: list[File]) -> list[str]:
        """The photos that lie among the table's and are not in it."""
        listed, folders = set(map(str, files)), {file.folder.path: file.folder for file in files}
        beside = (file for folder in folders.values() for file in folder.files if file.suffix in IMAGE_SUFFIXES)
        return [f"{file}: not in {self.table.origin}" for file in beside if str(file) not in listed]
