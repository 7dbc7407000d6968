"""Inputs that are given one by one: paths, open files, images, arrays and sentences."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from warpedit.data.files import File, Folder, file_at, is_archive, open_archive, suffix_of, text_lines
from warpedit.data.folders import sentences_in
from warpedit.data.formats import TABLE_SUFFIXES, WORKBOOK_SUFFIXES, text_table, workbook_table
from warpedit.data.images import BYTES, holds_many, is_array
from warpedit.data.items import Item, failing, holding
from warpedit.data.layouts import read_folder
from warpedit.data.request import Found, Reading, Request
from warpedit.data.tables import open_table, read_table
from warpedit.data.uploads import contents_of, is_open_file, name_of, stream_of
from warpedit.errors import WarpeditError
from warpedit.limits import MAX_SENTENCE_LENGTH


def is_path(value: Any, kind: str = "image") -> bool:
    """To a model that reads text, a string is a sentence."""
    return isinstance(value, os.PathLike) or (isinstance(value, str) and kind == "image")


def exists(path: Any) -> bool:
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111 (Path raises for a name that is too long)


def is_single(value: Any) -> bool:
    if is_array(value):
        return not holds_many(value)
    if isinstance(value, Mapping):
        return bool(value) and value.keys() <= {"bytes", "path"}
    return isinstance(value, (str, *BYTES, Image.Image)) or is_open_file(value) or not isinstance(value, Iterable)


def read_path(source: Any, request: Request) -> Reading:
    """A folder, an archive, a table, a file of sentences or one photo."""
    if not exists(source):
        raise WarpeditError(f"No such folder or file: {os.fspath(source)[:1000]}")
    path = Path(source).expanduser()
    origin = os.fspath(source)
    if path.is_dir():
        return read_folder(Folder(str(path)), request)
    if is_archive(path.name):
        return read_folder(open_archive(path, origin), request)
    file = file_at(path)
    if _is_table(file, request):
        return read_table(open_table(file, request), request, file)
    if request.labelled:
        raise WarpeditError(f"{origin} has no classes. Give a folder, a zip or a table, or give it as one named class.")
    if request.kind == "text":
        return Reading(sentences_in(file.lines(), origin, blanks=request.streaming), origin)
    return Reading([Item(origin, holding(path))], origin)


def read_open_file(file: Any, request: Request, position: str = "the file") -> Reading:
    """One photo, unless its name says that it is an archive. For text, a table or one sentence a line."""
    name = name_of(file)
    origin = name or position
    is_photo = request.kind == "image" and not is_archive(origin)
    if is_photo and not request.labelled:
        try:
            fetch = holding(contents_of(file))  # at once: the caller may close it
        except WarpeditError as error:
            fetch = failing(str(error))
        return Reading([Item(origin, fetch, in_memory=not name)], origin)
    if is_photo and suffix_of(origin) in TABLE_SUFFIXES and exists(origin):
        return read_path(origin, request)  # the photos that it names lie beside it
    if is_photo or is_archive(origin):
        return read_folder(_archive_in(file, origin), request)
    stream = stream_of(file)
    if getattr(stream, "closed", False):
        raise WarpeditError(f"{origin} is closed. Give it while it is open, or give its path.")
    if suffix_of(origin) in WORKBOOK_SUFFIXES:
        return read_table(workbook_table(_contents(file, origin), origin, request), request)
    lines = text_lines(stream, origin)
    if request.labelled or suffix_of(origin) in TABLE_SUFFIXES:
        return read_table(text_table(lines, origin, request), request)
    return Reading(sentences_in(lines, origin, blanks=request.streaming), origin)


def read_inputs(values: Any, noun: str, request: Request) -> Iterator[Found]:
    """One input or several, in order. `noun` and a position stand for one that has no name."""
    position = 0
    for value in [values] if is_single(values) else values:
        for one in value if is_array(value) and holds_many(value) else [value]:
            yield from _input(one, f"{noun} {position}", request)
            position += 1


def _input(value: Any, position: str, request: Request) -> Iterable[Found]:
    if isinstance(value, Item):
        return [value if value.kind == request.kind else replace(value, kind=request.kind)]
    if is_path(value, request.kind):
        try:
            return read_path(value, request).found
        except WarpeditError as error:
            if not request.streaming:
                raise
            reason = str(error) if exists(value) else "No such folder or file"
            return [Item(os.fspath(value), failing(reason), kind=request.kind)]
    if is_open_file(value):
        return read_open_file(value, request, position).found
    is_sentence = isinstance(value, str) and value.strip() and len(value) <= MAX_SENTENCE_LENGTH
    return [Item(str(value) if is_sentence else position, holding(value), kind=request.kind, in_memory=True)]


def _contents(file: Any, origin: str) -> bytes:
    try:
        return contents_of(file)
    except WarpeditError as error:
        raise WarpeditError(f"{origin}: {error}.") from error


def _archive_in(file: Any, origin: str) -> Folder:
    data = _contents(file, origin)
    if not is_archive(origin) and not data.startswith(b"PK"):
        raise WarpeditError(f'{origin} is one file, with no classes. Pass a zip, a path or {{"name": [images]}}.')
    return open_archive(io.BytesIO(data), origin)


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
