"""A model's class names, in the order of its outputs."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from itertools import zip_longest
from numbers import Integral
from pathlib import Path
from typing import Any

from warpedit.data import formats
from warpedit.data.columns import key
from warpedit.data.files import file_at
from warpedit.data.items import class_name
from warpedit.errors import WarpeditError
from warpedit.limits import MAX_CLASSES

# Where transformers, timm, torchvision and training scripts keep them.
_FIELDS = ("id2label", "label_names", "label2id", "class_to_idx", "idx_to_class", "class_names", "classes", "labels")
_NAME_HEADERS = {"name", "names", "label", "labels", "class", "classes", "classname", "labelname", "displayname"}
_INDEXED = re.compile(r"(\d{1,9})\s*[\s:,;]\s*(\S.*)")


def read_names(source: Any) -> list[str]:
    """From a text, CSV, workbook or JSON file, a list, or a dict of index to name or of name to index."""
    origin = os.fspath(source) if isinstance(source, (str, os.PathLike)) else "labels"
    names = _from_object(_from_file(origin) if isinstance(source, (str, os.PathLike)) else source, origin)
    if not 0 < len(names) <= MAX_CLASSES:
        raise WarpeditError(f"{origin} holds {len(names):,} names. It must hold from 1 to {MAX_CLASSES:,}.")
    return names


def _from_file(origin: str) -> Any:
    file = file_at(Path(origin).expanduser())
    if file.suffix in formats.WORKBOOK_SUFFIXES:
        sheet, *others = formats.workbook_sheets(file.contents(), origin).values()
        if others:
            raise WarpeditError(f"{origin} has several sheets. Keep only the one with the names.")
        return _from_sheet(sheet, origin)
    text = formats.whole_text(file.lines(), origin)
    if file.suffix in formats.JSON_SUFFIXES or re.match(r'\s*(\[\s*"|\{\s*")', text):
        return formats.parse_json(text, origin)
    lines = re.split(r"\r\n|\r|\n", text)
    if file.suffix in formats.CSV_SUFFIXES:
        delimiter = formats.likeliest_delimiter([line for line in lines[:50] if line.strip()], 0.5)
        return _from_sheet(formats.records((line + "\n" for line in lines), delimiter, origin), origin)
    names = [name for _, name in _filled(enumerate(lines, 1), origin)]
    # "0 cat", as Teachable Machine writes it. The numbers must be exactly the indices, so "7 up" stays a name.
    pairs = [(match[1], match[2]) for name in names if (match := _INDEXED.fullmatch(name))]
    if len(names) > 1 and sorted(int(index) for index, _ in pairs) == list(range(len(names))):
        return _in_order(pairs, origin)
    return names


def _filled(lines: Iterable[tuple[int, str]], origin: str) -> list[tuple[int, str]]:
    """A blank line among the names could be a gap or a class with no name, and every later name depends on which."""
    kept = list(formats.without_trailing_blanks(lines))
    while kept and not kept[0][1]:
        del kept[0]
    if blank := [number for number, name in kept if not name]:
        raise WarpeditError(f"{origin} line {blank[0]} is blank. Remove it, or name that class.")
    return kept


def _from_sheet(records: Iterable[formats.Record], origin: str) -> list[str]:
    rows = [cells for _, cells in records if any(cells)]
    columns = [column for column in zip_longest(*rows, fillvalue="") if any(column)]
    if len(rows) <= 1 and not (len(columns) == 2 and ("0",) in columns):
        return [column[0] for column in columns]
    indices = next((column for column in columns if "0" in column), None) if len(columns) > 1 else None
    # What is above the first index is a header, perhaps under a title.
    first = next(row for row, cell in enumerate(indices) if cell.isdecimal()) if indices else 1
    texts = [column for column in columns if column is not indices and any(column[first - (not indices) :])]
    headed = [column for column in texts if first and key(column[first - 1]) in _NAME_HEADERS]
    if len(columns) == 1 or (len(headed) == 1 and not indices and not any(map(_is_numbered, columns))):
        return list(headed[0][1:] if headed else columns[0])
    texts = texts if len(texts) == 1 else headed
    if not indices or len(texts) != 1 or not all(cell.isdecimal() for cell in indices[first:]):
        raise WarpeditError(
            f"{origin} must have one column of names, or two: each class's index, from 0, and its name."
        )
    return _in_order(list(zip(indices, texts[0], strict=True))[first:], origin)


def _is_numbered(column: tuple[str, ...]) -> bool:
    return all(cell.isdecimal() for cell in column[1:])


def _from_object(source: Any, origin: str) -> list[str]:
    if isinstance(source, Mapping):
        nested = [source[name] for name in _FIELDS if isinstance(source.get(name), (list, Mapping))]
        if nested:
            return _from_object(nested[0], origin)
        if all(isinstance(value, Integral) for value in source.values()):
            source = _in_order([(index, name) for name, index in source.items()], origin)
        elif all(str(index).strip().isdecimal() for index in source):
            source = _in_order(list(source.items()), origin)
        elif all(str(index).isdecimal() for index in source.values()):
            source = _in_order([(index, name) for name, index in source.items()], origin)
        else:
            odd = next(name for name in source if not str(name).strip().isdecimal())
            raise WarpeditError(
                f"{origin} must map each index to a name or each name to an index, or hold id2label. "
                f"It has the key {odd!r}."
            )
    if isinstance(source, (str, bytes, Set)) or not isinstance(source, Iterable):
        raise WarpeditError(f"{origin} is a {type(source).__name__}. Give the names in the order of the outputs.")
    return [_name(value, index, origin) for index, value in enumerate(source)]


def _in_order(pairs: list[tuple[Any, Any]], origin: str) -> list[Any]:
    counts = Counter(int(index) for index, _ in pairs)
    for index in range(len(pairs)):
        if counts[index] != 1:
            raise WarpeditError(
                f"{origin} has {counts[index] or 'no'} names for index {index}. "
                f"Its indices must run from 0 to {len(pairs) - 1}, once each."
            )
    return [name for _, name in sorted(pairs, key=lambda pair: int(pair[0]))]


def _name(value: Any, index: int, origin: str) -> str:
    if isinstance(value, (list, tuple)) and len(value) == 2:  # ImageNet's ["n01440764", "tench"]
        value = value[1]
    if not isinstance(value, (str, Integral)) or not str(value).strip():
        raise WarpeditError(f"{origin} has {value!r} for class {index}. Give it a name.")
    return class_name(value).replace("\xa0", " ").strip()
