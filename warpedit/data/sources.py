"""From whatever a user passes as DATA to photos or sentences."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from warpedit.data import arrow
from warpedit.data.archives import folder_of, is_archive
from warpedit.data.documents import are_columns, frame_table, rows_of_columns
from warpedit.data.inputs import exists, is_path, is_single, read_inputs, read_open_file, read_path
from warpedit.data.items import NOUNS, Item, Items, class_name
from warpedit.data.layout import read_folder
from warpedit.data.places import suffix_of
from warpedit.data.request import Columns, Found, Reading, Request
from warpedit.data.splits import HELD_OUT_SPLITS, TRAINING_SPLITS
from warpedit.data.table import IN_MEMORY, Table, numbered
from warpedit.data.tables import TABLE_SUFFIXES, of_split, read_dataset, read_table
from warpedit.data.uploads import is_open_file
from warpedit.errors import WarpeditError, listing
from warpedit.locations import is_hub_id

__all__ = ["HELD_OUT_SPLITS", "TRAINING_SPLITS", "Columns", "read_items", "stream_items"]

logger = logging.getLogger(__name__)

_SKIPS_SHOWN = 10


def read_items(
    data: Any,
    columns: Columns | None = None,
    *,
    kind: str = "image",
    labelled: bool = True,
    usual: Sequence[str] = TRAINING_SPLITS,
) -> Items:
    """The photos or sentences of any form of DATA in docs/input.md. Nothing is decoded yet.

    A string is a path or a Hub dataset id. Unlabelled data may also be what `stream_items` takes. `usual` lists
    the splits to prefer when there are several.
    """
    request = Request(columns or Columns(), kind, labelled, usual)
    if isinstance(data, Items):
        reading = Reading([*data.items, *data.skipped], IN_MEMORY)
    else:
        reading = _read_named(data, request) if is_path(data) else _read(data, request)
    found = list(reading.found)
    items = Items([one for one in found if isinstance(one, Item)], [one for one in found if isinstance(one, str)])
    if not items.items:
        raise WarpeditError(f"No {NOUNS[kind]}s found in {data if is_path(data) else IN_MEMORY}.")
    if labelled and not isinstance(data, Items):
        classes = len(items.names)
        logger.info(
            "%d class%s, %d %s, from %s%s",
            *(classes, "" if classes == 1 else "es", len(items), items.noun + ("" if len(items) == 1 else "s")),
            *(reading.origin, f"; {', '.join(reading.held_out)} held out" if reading.held_out else ""),
        )
    return items


def stream_items(data: Any, columns: Columns | None = None, *, kind: str = "image") -> Iterator[Item]:
    """Unlabelled inputs, one at a time and in order.

    A string is never a Hub id, and for text it is the sentence itself. A missing file among several inputs is an
    item that cannot be opened; alone, it is an error at once.
    """
    request = Request(columns or Columns(), kind, False, HELD_OUT_SPLITS, streaming=True)
    if isinstance(data, Items):
        return _reporting([*data.items, *data.skipped], None)
    given = data if isinstance(data, (list, tuple)) else [data]
    paths = [one for one in given if is_path(one, kind)]
    is_lone = len(given) == len(paths) == 1
    reading = read_path(paths[0], request) if is_lone else _read(data, request)
    where = os.fspath(paths[0]) if is_lone else IN_MEMORY
    return _reporting(reading.found, f"No {NOUNS[kind]}s found in {where}." if paths else None)


def read_files(files: Mapping[str, bytes], kind: str = "image") -> Items:
    """Labelled inputs from files in memory, by their relative paths. They are read as a zip of them would be."""
    folder = folder_of(files, "the folder")
    found = list(read_folder(folder, Request(Columns(), kind, True, TRAINING_SPLITS)).found)
    return Items([one for one in found if isinstance(one, Item)], [one for one in found if isinstance(one, str)])


def _reporting(found: Iterable[Found], if_none: str | None) -> Iterator[Item]:
    shown: list[str] = []
    skipped, any_item = 0, False
    for one in found:
        if isinstance(one, Item):
            any_item = True
            yield one
        elif (skipped := skipped + 1) <= _SKIPS_SHOWN:
            shown.append(one)
    if skipped:
        more = [f"... and {skipped - len(shown)} more"] if skipped > len(shown) else []
        logger.warning("Skipped %d input(s):%s", skipped, listing(shown + more))
    if if_none and not any_item:
        raise WarpeditError(if_none)


def _read_named(data: Any, request: Request) -> Reading:
    if exists(data) or not is_hub_id(data) or is_archive(data) or suffix_of(data) in {*TABLE_SUFFIXES, ".txt"}:
        return read_path(data, request)
    dataset, split, held_out = arrow.hub_dataset(data, request)
    return of_split(read_dataset(dataset, request, data), split, held_out)


def _read(data: Any, request: Request) -> Reading:
    """Objects in memory."""
    if arrow.is_dataset(data):
        return read_dataset(data, request, IN_MEMORY)
    if hasattr(data, "itertuples"):
        return read_table(frame_table(data, IN_MEMORY), request)
    if is_open_file(data) and request.labelled:
        return read_open_file(data, request)
    if isinstance(data, Mapping) and request.kind == "text" and are_columns(data):
        data = rows_of_columns(data)
    if isinstance(data, Mapping) and (request.labelled or not is_single(data)):
        classes = (_class(name, inputs, request) for name, inputs in data.items())
        return Reading(chain.from_iterable(classes), "the classes that were named")
    given = type(data).__name__
    if not is_single(data):
        rest = iter(data)
        first = list(islice(rest, 1))
        data = chain(first, rest)
        if first and isinstance(first[0], Mapping) and not is_single(first[0]):
            return read_table(Table(IN_MEMORY, numbered(IN_MEMORY, data)), request)
        if first and request.labelled and isinstance(first[0], Item) and first[0].label is not None:
            return Reading(data, IN_MEMORY)
    if request.labelled:
        raise WarpeditError(
            f"Cannot read classes from a {given}. Pass a folder, a zip, a table, a Hub dataset id, "
            f'a datasets.Dataset or {{"name": [{NOUNS[request.kind]}s]}}.'
        )
    return Reading(read_inputs(data, "sentence" if request.kind == "text" else "image", request), IN_MEMORY)


def _class(name: Any, inputs: Any, request: Request) -> Iterator[Found]:
    label, count = class_name(name) if request.labelled else None, 0
    own = replace(request, columns=replace(request.columns, split=None), labelled=False, usual=HELD_OUT_SPLITS)
    for one in read_inputs(inputs, f"{name!r} {'sentence' if request.kind == 'text' else 'image'}", own):
        count += isinstance(one, Item)
        yield replace(one, label=label) if isinstance(one, Item) else one
    if not count:
        raise WarpeditError(f"Class {name!r} has no {NOUNS[request.kind]}s. Give it some, or leave it out.")
