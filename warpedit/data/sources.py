"""From whatever a user passes as data to photos or sentences: find the source, then its layout, then yield."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from warpedit.data import arrow
from warpedit.data.columns import IN_MEMORY, Table, numbered
from warpedit.data.files import file_at, folder_of, is_archive, suffix_of
from warpedit.data.folders import inputs_in
from warpedit.data.formats import TABLE_SUFFIXES, frame_table, rows_of_columns
from warpedit.data.inputs import exists, is_path, is_single, read_inputs, read_open_file, read_path
from warpedit.data.items import Item, Items, SharedDepth, class_name
from warpedit.data.layouts import read_folder
from warpedit.data.request import HELD_OUT_SPLITS, TRAINING_SPLITS, Columns, Found, Reading, Request
from warpedit.data.tables import read_table
from warpedit.data.uploads import is_open_file
from warpedit.errors import WarpeditError, listing
from warpedit.locations import is_hub_id
from warpedit.spelling import plain_form

__all__ = ["HELD_OUT_SPLITS", "TRAINING_SPLITS", "Columns", "read_files", "read_items", "stream_items"]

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
    """All the photos or sentences of some data. Nothing is decoded yet.

    Args:
        data: Any form in docs/reference/input.md. A string is a path or a Hub dataset id. Unlabelled data may also
            be what `stream_items` takes.
        columns: The split and the columns to read, where they are not to be worked out.
        kind: "image" or "text".
        labelled: Whether each input must have a class.
        usual: The splits to prefer when there are several.
    """
    request = Request(columns or Columns(), kind, labelled, usual)
    reading = _read_named(data, request) if is_path(data) else _read_object(data, request)
    items = _gathered(reading.found)
    if not items.items:
        raise WarpeditError(f"No {request.noun}s found in {data if is_path(data) else IN_MEMORY}.")
    if labelled and not isinstance(data, Items):
        count = len(set(map(plain_form, items.names)))
        classes = f"{count} class" + "es" * (count != 1)
        inputs = f"{len(items)} {items.noun}" + "s" * (len(items) != 1)
        held_out = f"; {', '.join(reading.held_out)} held out" if reading.held_out else ""
        logger.info("%s, %s, from %s%s", classes, inputs, reading.origin, held_out)
    return items


def stream_items(data: Any, columns: Columns | None = None, *, kind: str = "image") -> Iterator[Item]:
    """Unlabelled inputs, one at a time and in order.

    Args:
        data: One input or several. A string is never a Hub id, and for text it is the sentence itself. A missing
            file among several inputs is an item that cannot be opened; alone, it is an error at once.
        columns: The split and the column to read, where they are not to be worked out.
        kind: "image" or "text".
    """
    request = Request(columns or Columns(), kind, False, HELD_OUT_SPLITS, streaming=True)
    given = data if isinstance(data, (list, tuple)) else [data]
    paths = [one for one in given if is_path(one, kind)]
    is_lone = len(given) == len(paths) == 1
    found = (read_path(paths[0], request) if is_lone else _read_object(data, request)).found
    # Items may be a batch of strangers' requests, and keep the scale that they came with.
    if kind == "image" and not any(isinstance(one, (Item, Items)) for one in given):
        found = _on_one_scale(found, lambda: _read_again(given, request))
    where = os.fspath(paths[0]) if is_lone else IN_MEMORY
    return _reporting(found, f"No {request.noun}s found in {where}." if paths else None)


def read_files(files: Mapping[str, bytes], kind: str = "image") -> Items:
    """Labelled inputs from files in memory, by their relative paths. They are read as a zip of them would be."""
    request = Request(Columns(), kind, True, TRAINING_SPLITS)
    return _gathered(read_folder(folder_of(files, "the folder"), request).found)


def _read_named(name: Any, request: Request) -> Reading:
    if exists(name) or not is_hub_id(name) or is_archive(name) or suffix_of(name) in {*TABLE_SUFFIXES, ".txt"}:
        return read_path(name, request)
    return read_table(arrow.hub_table(name, request), request)


def _read_object(data: Any, request: Request) -> Reading:
    if isinstance(data, Items):
        return Reading([*data.items, *data.skipped], IN_MEMORY)
    if arrow.is_dataset(data):
        return read_table(arrow.dataset_table(data, IN_MEMORY, request), request)
    if hasattr(data, "itertuples"):
        return read_table(frame_table(data, IN_MEMORY), request)
    if is_open_file(data) and request.labelled:
        return read_open_file(data, request)
    if isinstance(data, Mapping) and request.kind == "text":
        data = rows_of_columns(data, "text") or data
    if isinstance(data, Mapping) and (request.labelled or not is_single(data)):
        classes = (_read_class(name, inputs, request) for name, inputs in data.items())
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
            f'a datasets.Dataset or {{"name": [{request.noun}s]}}.'
        )
    return Reading(read_inputs(data, "sentence" if request.kind == "text" else "image", request), IN_MEMORY)


def _read_class(name: Any, inputs: Any, request: Request) -> Iterator[Found]:
    label = class_name(name) if request.labelled else None
    own = replace(request.with_split(None), labelled=False)
    count = 0
    for one in read_inputs(inputs, f"{name!r} {'sentence' if request.kind == 'text' else 'image'}", own):
        count += isinstance(one, Item)
        yield replace(one, label=label) if isinstance(one, Item) else one
    if not count:
        raise WarpeditError(f"Class {name!r} has no {request.noun}s. Give it some, or leave it out.")


def _read_again(given: Sequence[Any], request: Request) -> Iterator[Found]:
    """The inputs that reading does not use up. One file alone belongs with the others in its folder."""
    for one in given:
        if len(given) == 1 and is_path(one) and (path := Path(one).expanduser()).is_file():
            yield from inputs_in(file_at(path).folder.files, "image")
        if not isinstance(one, Iterator) and not is_open_file(one):
            yield from _read_object(one, request).found


def _on_one_scale(found: Iterable[Found], members: Callable[[], Iterable[Found]]) -> Iterator[Found]:
    depth = SharedDepth(members)
    for one in found:
        yield replace(one, depth=depth) if isinstance(one, Item) and one.kind == "image" and not one.depth else one


def _gathered(found: Iterable[Found]) -> Items:
    members = list(found)
    scaled = list(_on_one_scale(members, members.copy))
    return Items([one for one in scaled if isinstance(one, Item)], [one for one in scaled if isinstance(one, str)])


def _reporting(found: Iterable[Found], if_none: str | None) -> Iterator[Item]:
    shown: list[str] = []
    skipped = 0
    count = 0
    for one in found:
        if isinstance(one, Item):
            count += 1
            yield one
        elif (skipped := skipped + 1) <= _SKIPS_SHOWN:
            shown.append(one)
    if skipped:
        more = [f"... and {skipped - len(shown)} more"] if skipped > len(shown) else []
        logger.warning("Skipped %d input(s):%s", skipped, listing(shown + more))
    if if_none and not count:
        raise WarpeditError(if_none)
