"""Files of texts, prompts with answers, and chats. Every example knows its line, for errors."""

import csv
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from warpedit.data.files import file_at
from warpedit.errors import WarpeditError, listing
from warpedit.rotation.texts import EXAMPLE_KEYS, Chat, as_example

logger = logging.getLogger(__name__)

T = TypeVar("T")
Row = tuple[str, Any]  # where it is, and what it holds

_TEXT_SUFFIXES = (".txt", ".md")


@dataclass(frozen=True)
class Example:
    where: str
    content: str | Chat


def read_examples(path: Path, *, lines_are_prompts: bool = False) -> list[Example]:
    """The examples in a file. A plain text file is one text, or one prompt on each line if `lines_are_prompts`."""
    if not path.is_file():
        raise WarpeditError(f"No such file: {path}. Give a file of texts, prompts with answers, or chats.")
    rows = list(_rows(path, lines_are_prompts))
    if not rows:
        raise WarpeditError(f"{path} holds no example.")
    examples = each(rows, as_example)
    unread = {str(key) for _, row in rows if isinstance(row, Mapping) for key in row.keys() - EXAMPLE_KEYS}
    if unread:
        logger.warning("These fields of %s are not read:%s", path, listing(sorted(unread), 10))
    return [Example(where, example) for (where, _), example in zip(rows, examples, strict=True)]


def each(rows: Iterable[Row], convert: Callable[[Any], T]) -> list[T]:
    """`convert` of every row. One error lists all the rows that it refuses."""
    converted = []
    faults = []
    for where, row in rows:
        try:
            converted.append(convert(row))
        except WarpeditError as error:
            faults.append(f"{where}: {error}")
    if faults:
        raise WarpeditError(f"{len(faults)} row(s) cannot be used. Mend or remove them:{listing(faults, 10)}")
    return converted


def _rows(path: Path, lines_are_prompts: bool) -> Iterator[Row]:
    suffix = path.suffix.lower()
    lines = file_at(path).lines()
    if suffix in _TEXT_SUFFIXES and lines_are_prompts:
        return ((where, {"prompt": line.strip()}) for where, line in _filled(path, lines))
    if suffix in _TEXT_SUFFIXES:
        return iter([(str(path), "".join(lines))])
    if suffix in (".jsonl", ".ndjson", ".json"):
        return _json_rows(path, list(lines))
    if suffix in (".csv", ".tsv"):
        return _table_rows(path, lines, "\t" if suffix == ".tsv" else ",")
    if suffix == ".parquet":
        return _parquet_rows(path)
    raise WarpeditError(f"{path} is of no known kind. Give a .txt, .md, .jsonl, .json, .csv, .tsv or .parquet file.")


def _filled(path: Path, lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    return ((f"{path} line {number}", line) for number, line in enumerate(lines, 1) if line.strip())


def _json_rows(path: Path, lines: list[str]) -> Iterator[Row]:
    """A .json file may hold one list. Any other has one example on each line."""
    if path.suffix.lower() == ".json" and "".join(lines[:20]).lstrip().startswith("["):
        rows = _parsed("".join(lines), lambda line: f"{path} line {line}")
        yield from ((f"{path} item {number}", row) for number, row in enumerate(rows, 1))
        return
    for where, line in _filled(path, lines):
        yield where, _parsed(line, lambda _, where=where: where)  # type: ignore[misc]


def _parsed(text: str, place: Callable[[int], str]) -> Any:
    """A number, such as a year that is an answer, stays as it is written."""
    try:
        return json.loads(text, parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        raise WarpeditError(f"{place(error.lineno)} is not valid JSON: {error.msg}.") from error
    except RecursionError as error:
        raise WarpeditError(f"{place(1)} is nested too deeply.") from error


def _table_rows(path: Path, lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    try:
        names = [name.strip().lower() for name in next(reader, [])]
        if len(set(names)) < len(names):
            raise WarpeditError(f"{path} has two columns of one name. Rename one.")
        for cells in filter(any, reader):
            where = f"{path} line {reader.line_num}"
            if len(cells) != len(names):
                raise WarpeditError(
                    f"{where} has {len(cells)} cells, and the header has {len(names)}. "
                    "Put quotes around a cell that holds the separator."
                )
            yield where, dict(zip(names, cells, strict=True))
    except csv.Error as error:
        raise WarpeditError(f"{path} line {reader.line_num} cannot be read: {error}.") from error


def _parquet_rows(path: Path) -> Iterator[Row]:
    try:
        rows = pq.read_table(path).to_pylist()
    except pa.ArrowException as error:
        raise WarpeditError(f"{path} cannot be read as Parquet: {error}") from error
    return ((f"{path} row {number}", row) for number, row in enumerate(rows, 1))
