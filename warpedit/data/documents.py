"""JSON and JSON Lines files, Label Studio's exports, and the same shapes as Python objects."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from warpedit.data.folders import detection_error
from warpedit.data.table import Row, Table, names_an_image, numbered
from warpedit.errors import WarpeditError
from warpedit.limits import MAX_JSON_BYTES

JSON_SUFFIXES = frozenset({".json", ".jsonl", ".ndjson"})
UNLABELLED = -1


def read_json(lines: Iterator[str], origin: str) -> Table:
    """One object a line, whatever the file's ending, or else one document."""
    every = enumerate(lines, 1)
    filled = ((number, line) for number, line in every if line.strip())
    head = list(islice(filled, 2))
    if not head:
        raise WarpeditError(f"{origin} is empty.")
    if len(head) == 2 and head[0][1].strip().startswith("{") and head[0][1].strip().rstrip(",").endswith("}"):
        return Table(origin, _tasks(_json_lines(chain(head, filled), origin)))
    start = "".join(
        "\n" * (number - last - 1) + line for (number, line), last in zip(head, (0, head[0][0]), strict=False)
    )
    document = parsed(whole_text(chain([start], (line for _, line in every)), origin), origin)
    return Table(origin, _tasks(numbered(origin, _records(document, origin), 1)))


def whole_text(lines: Iterable[str], origin: str) -> str:
    kept, size = [], 0
    for line in lines:
        kept.append(line)
        if (size := size + len(line)) > MAX_JSON_BYTES:
            raise WarpeditError(f"{origin} is past the limit of {MAX_JSON_BYTES >> 20} MiB. Use JSON Lines or CSV.")
    return "".join(kept)


def parsed(text: str, origin: str, first: int = 1) -> Any:
    """Decimals stay as they are written."""
    try:
        return json.loads(text, parse_float=str, parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        raise WarpeditError(f"{origin} line {first + error.lineno - 1} is not valid JSON: {error.msg}.") from error
    except (RecursionError, ValueError) as error:
        raise WarpeditError(f"{origin} is nested too deeply, or holds a number that is too long.") from error


def are_columns(data: Mapping[Any, Any]) -> bool:
    """Whether it is `{"text": [...], "label": [...]}`, which is a table and not two classes."""
    columns = [data.get("text"), data.get("label")]
    return all(isinstance(column, (list, tuple)) for column in columns) and len({len(c or ()) for c in columns}) == 1


def rows_of_columns(data: Mapping[Any, Any]) -> Iterator[dict[str, Any]]:
    return ({"text": text, "label": label} for text, label in zip(data["text"], data["label"], strict=True))


def frame_table(frame: Any, origin: str) -> Table:
    """A pandas DataFrame."""
    columns = [str(name) for name in frame.columns]
    cells = (
        {name: None if absent else cell for name, cell, absent in zip(columns, row, gaps, strict=True)}
        for row, gaps in zip(frame.itertuples(index=False), frame.isna().itertuples(index=False), strict=True)
    )
    return Table(origin, numbered(origin, cells), columns)


def _json_lines(lines: Iterable[tuple[int, str]], origin: str) -> Iterator[Row]:
    for number, line in lines:
        if not isinstance(cells := parsed(line.strip(), origin, number), dict):
            raise WarpeditError(f"{origin} line {number} is not a JSON object with named fields.")
        yield f"{origin} line {number}", cells


def _records(document: Any, origin: str) -> Iterable[Any]:
    if isinstance(document, list):
        return ({"image" if names_an_image(one) else "text": one} if isinstance(one, str) else one for one in document)
    if not isinstance(document, dict):
        raise WarpeditError(f"{origin} holds one JSON value, not a table.")
    if {"images", "annotations"} <= document.keys():
        raise detection_error(origin)
    if any(map(names_an_image, document)):
        return ({"image": name, "label": label} for name, label in document.items())
    if are_columns(document):
        return rows_of_columns(document)
    lists = {name: value for name, value in document.items() if isinstance(value, list) and value}
    if len(tables := [value for value in lists.values() if isinstance(value[0], dict)]) == 1:
        return tables[0]
    if len(lists) == len(document):
        return (row | {"label": name} for name, one in lists.items() for row in _records(list(map(_text, one)), origin))
    return [document]


def _text(value: Any) -> str:
    return "" if value is None else str(value)


def _tasks(rows: Iterable[Row]) -> Iterator[Row]:
    """A Label Studio task becomes a plain row, whose label is the list of what was chosen."""
    for where, cells in rows:
        if not (isinstance(cells.get("data"), dict) and isinstance(cells.get("annotations"), list)):
            yield where, cells
            continue
        chosen = []
        try:
            for annotation in cells["annotations"]:
                for result in () if annotation.get("was_cancelled") else annotation["result"]:
                    if {"x", "points", "rle", "start"} & result["value"].keys():
                        raise detection_error(where)
                    chosen += result["value"].get("choices", [])
            label = list(dict.fromkeys(chosen)) or UNLABELLED
        except (AttributeError, KeyError, TypeError) as error:
            raise WarpeditError(f"{where} is not a task as Label Studio exports it.") from error
        yield where, cells["data"] | {"label": label}
