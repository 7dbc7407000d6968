"""From whatever a user passes as data to photos or sentences: find the source, then its layout, then yield."""

import io
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from PIL import Image

from warpedit.data import arrow, files
from warpedit.data.columns import IN_MEMORY, Table, numbered
from warpedit.data.files import File, Folder, file_at, is_archive, is_open_file, suffix_of
from warpedit.data.folders import inputs_in, sentences_in
from warpedit.data.formats import (
    TABLE_SUFFIXES,
    WORKBOOK_SUFFIXES,
    frame_table,
    rows_of_columns,
    text_table,
    workbook_table,
)
from warpedit.data.images import BYTES, holds_many, is_array
from warpedit.data.items import Item, Items, SharedDepth, class_name, failing, holding
from warpedit.data.layouts import read_folder
from warpedit.data.request import HELD_OUT_SPLITS, TRAINING_SPLITS, Columns, Found, Reading, Request
from warpedit.data.tables import open_table, read_table
from warpedit.errors import WarpeditError, listing
from warpedit.limits import MAX_SENTENCE_LENGTH
from warpedit.locations import is_hub_id
from warpedit.spelling import plain_form

__all__ = [
    "HELD_OUT_SPLITS",
    "TRAINING_SPLITS",
    "Columns",
    "exists",
    "is_path",
    "read_files",
    "read_items",
    "stream_items",
]

logger = logging.getLogger(__name__)

_SKIPS_SHOWN = 10


def read_items(
    data: Any,
    columns: Columns | None = None,
    *,
    kind: str = "image",
    labelled: bool = True,
    usual: Sequence[str] = TRAINING_SPLITS,
    white: int = 0,
) -> Items:
    """All the photos or sentences of some data. Nothing is decoded yet.

    Args:
        data: Any form in docs/reference/input.md. A string is a path or a Hub dataset id. Unlabelled data may also
            be what `stream_items` takes.
        columns: The split and the columns to read, where they are not to be worked out.
        kind: "image" or "text".
        labelled: Whether each input must have a class.
        usual: The splits to prefer when there are several.
        white: What stands for white in the 16-bit frames that the model has learnt from, or 0.
    """
    request = Request(columns or Columns(), kind, labelled, usual)
    reading = _read_named(data, request) if is_path(data) else _read_object(data, request)
    items = _gathered(reading.found, white)
    if not items.items:
        raise WarpeditError(f"No {request.noun}s found in {data if is_path(data) else IN_MEMORY}.")
    if labelled and not isinstance(data, Items):
        count = len(set(map(plain_form, items.names)))
        classes = f"{count} class" + "es" * (count != 1)
        inputs = f"{len(items)} {items.noun}" + "s" * (len(items) != 1)
        held_out = f"; {', '.join(reading.held_out)} held out" if reading.held_out else ""
        logger.info("%s, %s, from %s%s", classes, inputs, reading.origin, held_out)
    return items


def stream_items(data: Any, columns: Columns | None = None, *, kind: str = "image", white: int = 0) -> Iterator[Item]:
    """Unlabelled inputs, one at a time and in order.

    Args:
        data: One input or several. A string is never a Hub id, and for text it is the sentence itself. A missing
            file among several inputs is an item that cannot be opened; alone, it is an error at once.
        columns: The split and the column to read, where they are not to be worked out.
        kind: "image" or "text".
        white: What stands for white in the 16-bit frames that the model has learnt from, or 0.
    """
    request = Request(columns or Columns(), kind, False, HELD_OUT_SPLITS, streaming=True)
    given = data if isinstance(data, (list, tuple)) else [data]
    paths = [one for one in given if is_path(one, kind)]
    is_lone = len(given) == len(paths) == 1
    found = (_read_path(paths[0], request) if is_lone else _read_object(data, request)).found
    # Items may be a batch of strangers' requests, of which none may change the scale of another.
    if white or any(isinstance(one, (Item, Items)) for one in given):
        found = (_scaled(one, SharedDepth(list, white)) for one in found)
    else:
        depth = SharedDepth(lambda: _read_again(given, request))
        found = (_scaled(one, depth) for one in found)
    where = os.fspath(paths[0]) if is_lone else IN_MEMORY
    return _reporting(found, f"No {request.noun}s found in {where}." if paths else None)


def read_files(contents: Mapping[str, bytes], kind: str = "image") -> Items:
    """Labelled inputs from files in memory, by their relative paths. They are read as a zip of them would be."""
    request = Request(Columns(), kind, True, TRAINING_SPLITS)
    return _gathered(read_folder(files.folder_of(contents, "the folder"), request).found)


def is_path(value: Any, kind: str = "image") -> bool:
    """To a model that reads text, a string is a sentence."""
    return isinstance(value, os.PathLike) or (isinstance(value, str) and kind == "image")


def exists(path: Any) -> bool:
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111 (Path raises for a name that is too long)


def _read_named(name: Any, request: Request) -> Reading:
    if exists(name) or not is_hub_id(name) or is_archive(name) or suffix_of(name) in {*TABLE_SUFFIXES, ".txt"}:
        return _read_path(name, request)
    return read_table(arrow.hub_table(name, request), request)


def _read_object(data: Any, request: Request) -> Reading:
    if isinstance(data, Items):
        return Reading([*data.items, *data.skipped], IN_MEMORY)
    if _is_dataset(data):
        return read_table(arrow.dataset_table(data, IN_MEMORY, request), request)
    if hasattr(data, "itertuples"):
        return read_table(frame_table(data, IN_MEMORY), request)
    if is_open_file(data) and request.labelled:
        return _read_open_file(data, request)
    if isinstance(data, Mapping) and request.kind == "text":
        data = rows_of_columns(data, "text") or data
    if isinstance(data, Mapping) and (request.labelled or not _is_single(data)):
        classes = (_read_class(name, inputs, request) for name, inputs in data.items())
        return Reading(chain.from_iterable(classes), "the classes that were named")
    given = type(data).__name__
    if not _is_single(data):
        rest = iter(data)
        first = list(islice(rest, 1))
        data = chain(first, rest)
        if first and isinstance(first[0], Mapping) and not _is_single(first[0]):
            return read_table(Table(IN_MEMORY, numbered(IN_MEMORY, data)), request)
        if first and request.labelled and isinstance(first[0], Item) and first[0].label is not None:
            return Reading(data, IN_MEMORY)
    if request.labelled:
        raise WarpeditError(
            f"Cannot read classes from a {given}. Pass a folder, a zip, a table, a Hub dataset id, "
            f'a datasets.Dataset or {{"name": [{request.noun}s]}}.'
        )
    return Reading(_read_inputs(data, "sentence" if request.kind == "text" else "image", request), IN_MEMORY)


def _is_dataset(data: Any) -> bool:
    datasets = sys.modules.get("datasets")
    kinds = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
    return any(isinstance(data, getattr(datasets, kind, ())) for kind in kinds)


def _is_single(value: Any) -> bool:
    if is_array(value):
        return not holds_many(value)
    if isinstance(value, Mapping):
        return bool(value) and value.keys() <= {"bytes", "path"}
    return isinstance(value, (str, *BYTES, Image.Image)) or is_open_file(value) or not isinstance(value, Iterable)


def _read_path(source: Any, request: Request) -> Reading:
    """A folder, an archive, a table, a file of sentences or one photo."""
    if not exists(source):
        raise WarpeditError(f"No such folder or file: {os.fspath(source)[:1000]}")
    path = Path(source).expanduser()
    origin = os.fspath(source)
    if path.is_dir():
        return read_folder(Folder(str(path)), request)
    if is_archive(path.name):
        return read_folder(files.open_archive(path, origin), request)
    file = file_at(path)
    if _is_table(file, request):
        return read_table(open_table(file, request), request, file)
    if request.labelled:
        raise WarpeditError(f"{origin} has no classes. Give a folder, a zip or a table, or give it as one named class.")
    if request.kind == "text":
        return Reading(sentences_in(file.lines(), origin, blanks=request.streaming), origin)
    return Reading([Item(origin, holding(path))], origin)


def _read_open_file(file: Any, request: Request, position: str = "the file") -> Reading:
    """One photo, unless its name says that it is an archive. For text, a table or one sentence a line."""
    name = files.name_of(file)
    origin = name or position
    is_photo = request.kind == "image" and not is_archive(origin)
    if is_photo and not request.labelled:
        try:
            fetch = holding(files.contents_of(file))  # at once: the caller may close it
        except WarpeditError as error:
            fetch = failing(str(error))
        return Reading([Item(origin, fetch, in_memory=not name)], origin)
    if is_photo and suffix_of(origin) in TABLE_SUFFIXES and exists(origin):
        return _read_path(origin, request)  # the photos that it names lie beside it
    if is_photo or is_archive(origin):
        return read_folder(_archive_in(file, origin), request)
    stream = files.stream_of(file)
    if getattr(stream, "closed", False):
        raise WarpeditError(f"{origin} is closed. Give it while it is open, or give its path.")
    if suffix_of(origin) in WORKBOOK_SUFFIXES:
        return read_table(workbook_table(_contents(file, origin), origin, request), request)
    lines = files.text_lines(stream, origin)
    if request.labelled or suffix_of(origin) in TABLE_SUFFIXES:
        return read_table(text_table(lines, origin, request), request)
    return Reading(sentences_in(lines, origin, blanks=request.streaming), origin)


def _read_inputs(values: Any, noun: str, request: Request) -> Iterator[Found]:
    """One input or several, in order. `noun` and a position stand for one that has no name."""
    position = 0
    for value in [values] if _is_single(values) else values:
        for one in value if is_array(value) and holds_many(value) else [value]:
            yield from _input(one, f"{noun} {position}", request)
            position += 1


def _input(value: Any, position: str, request: Request) -> Iterable[Found]:
    if isinstance(value, Item):
        return [value if value.kind == request.kind else replace(value, kind=request.kind)]
    if is_path(value, request.kind):
        try:
            return _read_path(value, request).found
        except WarpeditError as error:
            if not request.streaming:
                raise
            reason = str(error) if exists(value) else "No such folder or file"
            return [Item(os.fspath(value), failing(reason), kind=request.kind)]
    if is_open_file(value):
        return _read_open_file(value, request, position).found
    is_sentence = isinstance(value, str) and value.strip() and len(value) <= MAX_SENTENCE_LENGTH
    return [Item(str(value) if is_sentence else position, holding(value), kind=request.kind, in_memory=True)]


def _contents(file: Any, origin: str) -> bytes:
    try:
        return files.contents_of(file)
    except WarpeditError as error:
        raise WarpeditError(f"{origin}: {error}.") from error


def _archive_in(file: Any, origin: str) -> Folder:
    data = _contents(file, origin)
    if not is_archive(origin) and not data.startswith(b"PK"):
        raise WarpeditError(f'{origin} is one file, with no classes. Pass a zip, a path or {{"name": [images]}}.')
    return files.open_archive(io.BytesIO(data), origin)


def _is_table(file: File, request: Request) -> bool:
    """Labelled sentences can be nothing else. A JSON file among photos is more often a stray than a table of them."""
    if request.labelled:
        return file.suffix in {*TABLE_SUFFIXES, ".txt"} or request.kind == "text"
    if file.suffix != ".json" or request.kind == "text":
        return file.suffix in TABLE_SUFFIXES
    try:
        return bool(open_table(file, request).file_columns())
    except WarpeditError:
        return False


def _read_class(name: Any, inputs: Any, request: Request) -> Iterator[Found]:
    label = class_name(name) if request.labelled else None
    own = replace(request.with_split(None), labelled=False)
    count = 0
    for one in _read_inputs(inputs, f"{name!r} {'sentence' if request.kind == 'text' else 'image'}", own):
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


def _scaled(one: Found, depth: SharedDepth) -> Found:
    return replace(one, depth=depth) if isinstance(one, Item) and one.kind == "image" and not one.depth else one


def _gathered(found: Iterable[Found], white: int = 0) -> Items:
    members = list(found)
    depth = SharedDepth(members.copy, white)
    scaled = [_scaled(one, depth) for one in members]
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
