"""A library of photos or sentences: its inputs, and their vectors, each of which is computed once."""

import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from warpedit.catalogue.examples import Examples
from warpedit.catalogue.library import Library
from warpedit.catalogue.results import Failure
from warpedit.data.items import Item, Items, digest_of
from warpedit.data.sources import HELD_OUT_SPLITS, Columns, exists, is_path, read_items, stream_items
from warpedit.editing.version import Version
from warpedit.errors import WarpeditError, listing
from warpedit.progress import track
from warpedit.store.library_cache import Entry, LibraryCache, short_hash

logger = logging.getLogger(__name__)

_INPUTS_IN_A_FILE = 256  # a killed run loses no more than these


@dataclass(frozen=True)
class Source:
    """Where a library's inputs come from."""

    data: Any  # a path or a Hub dataset id, which can be read again, or else the `Items` themselves
    columns: Columns

    @classmethod
    def of(cls, data: Any, columns: Columns, kind: str, white: int) -> "Source":
        if is_path(data):
            return cls(data, columns)
        if isinstance(data, (list, tuple)):  # a missing file among them is then listed, and is no error
            return cls(Items(list(stream_items(data, columns, kind=kind, white=white))), Columns())
        return cls(read_items(data, columns, kind=kind, labelled=False, usual=HELD_OUT_SPLITS, white=white), Columns())

    @property
    def name(self) -> str | None:
        """What its vectors are kept under, whichever way its path is spelt. Inputs in memory have no name."""
        if isinstance(self.data, Items):
            return None
        return f"{Path(self.data).expanduser().resolve() if exists(self.data) else self.data} {self.columns}"

    def read(self, kind: str, white: int) -> Items:
        if isinstance(self.data, Items):
            return self.data
        return read_items(self.data, self.columns, kind=kind, labelled=False, usual=HELD_OUT_SPLITS, white=white)


class InputLibrary(Library):
    """What `Editor.library` gives: a library that knows the photo or sentence in each row.

    Attributes:
        inputs: What results call each: the file's path, or the sentence.
        items: The inputs themselves.
        failures: `{"input", "error"}` for each input that could not be read, and so has no row.
    """

    def __init__(
        self, source: Source, encoder: str, items: list[Item], entries: list[Entry], failures: list[Failure]
    ) -> None:
        super().__init__([entry.vector for entry in entries])
        self.source = source
        self.encoder = encoder
        self.items = items
        self.inputs = [item.open() if item.kind == "text" else item.origin for item in items]
        self.failures = failures
        self._stamps = [entry.stamp for entry in entries]

    @property
    def entries(self) -> list[Entry]:
        rows = zip(self._stamps, self.items, self.vectors, strict=True)
        return [Entry(stamp, item.digest, vector) for stamp, item, vector in rows]

    def row_of(self, input: str) -> int:
        """The row of the `"input"` of a result. That of a repeated sentence is its first."""
        if input not in self._rows_by_input:
            raise WarpeditError(f"{input!r:.200} is not in the library. Give the `input` of one of its results.")
        return self._rows_by_input[input]

    def copies(self, inputs: Examples) -> tuple[np.ndarray, np.ndarray]:
        """By their content too, since a stored vector only approximates the present one once the encoder is tuned."""
        stored = [(one.digest, one.class_id) for one in inputs.at(inputs.places)] + inputs.pooled
        pairs = [(row, class_id) for digest, class_id in stored for row in self._rows_by_digest.get(digest, ())]
        by_content = np.array(pairs, np.int64).reshape(-1, 2).T
        rows, class_ids = np.unique(np.concatenate([by_content, super().copies(inputs)], axis=1), axis=1)
        return rows, class_ids

    @cached_property
    def _rows_by_input(self) -> dict[str, int]:
        return {name: row for row, name in reversed(list(enumerate(self.inputs)))}

    @cached_property
    def _rows_by_digest(self) -> Mapping[str, list[int]]:
        rows = defaultdict(list)
        for row, item in enumerate(self.items):
            rows[item.digest].append(row)
        return rows


def read_library(version: Version, data: Any, columns: Columns, last: InputLibrary | None) -> InputLibrary:
    """The library of `data`, with the vectors of this version's encoder.

    Args:
        version: Its workspace keeps the vectors, if it has been saved or loaded.
        data: Unlabelled DATA, or a library that this function gave.
        columns: How to read a table.
        last: The library that the editor used last, whose vectors need not be computed again.
    """
    kind = version.backbone.kind
    if isinstance(data, InputLibrary):
        if columns != Columns():
            raise WarpeditError("This library has been read already, so there is no `split` or column to choose.")
        if data.encoder == version.encoder:
            return data
        source = data.source
    elif isinstance(data, Library):
        raise WarpeditError("A library of vectors has no inputs to encode. Search it with `editor.catalogue()`.")
    else:
        source = Source.of(data, columns, kind, version.session.white)
    last = last if last is not None and last.encoder == version.encoder else None
    found = _read(version, source, last)
    if last is not None and np.array_equal(last.vectors, found.vectors):
        found.adopt_statistics(last)
    return found


def _read(version: Version, source: Source, last: InputLibrary | None) -> InputLibrary:
    given = source.read(version.backbone.kind, version.session.white)
    given.warn_of_skips()
    if not given:
        return InputLibrary(source, version.encoder, [], [], [])
    folder = next((one for one in reversed(version.workspace.files.folders) if one.is_dir()), None)
    cache = LibraryCache(folder, source.name or "", version.encoder)
    cache.remember([] if last is None else last.entries)
    outcomes = _outcomes(version, given.items, cache)

    pairs = list(zip(given.items, outcomes, strict=True))
    items = [replace(item, digest=one.digest) for item, one in pairs if isinstance(one, Entry)]
    entries = [one for one in outcomes if isinstance(one, Entry)]
    failures = [
        Failure(input=item.origin, error=one.removeprefix(f"{item.origin}: "))
        for item, one in pairs
        if isinstance(one, str)
    ]
    if failures:
        lines = listing((f"{one['input']}: {one['error']}" for one in failures), most=20)
        if not items:
            raise WarpeditError(f"Nothing in the library can be read. Replace these inputs:{lines}")
        logger.warning("Skipped %d input(s) that cannot be read:%s", len(failures), lines)
    for start in range(0, len(entries), _INPUTS_IN_A_FILE):  # those that came from memory or from another library
        cache.store(entries[start : start + _INPUTS_IN_A_FILE])
    cache.keep_only(entries if source.name else None)
    return InputLibrary(source, version.encoder, items, entries, failures)


def _outcomes(version: Version, items: Sequence[Item], cache: LibraryCache) -> list[Entry | str]:
    """For each item, its entry or why it cannot be read. New entries are stored as they come."""
    stamps = [_stamp(item) for item in items]
    outcomes: dict[int, Entry | str] = {}
    for row, stamp in enumerate(stamps):
        if entry := cache.with_stamp(stamp):
            outcomes[row] = entry
    missing = [row for row in range(len(items)) if row not in outcomes]
    if version.backbone.kind == "text":  # batches of like lengths need the least padding
        missing.sort(key=lambda row: len(_contents(items[row]) or ""))

    unsaved: list[Entry] = []
    try:
        for batch in _batches(track(missing, "Reading the library"), version.embedder.batch_size):
            fresh = _encoded(version, [items[row] for row in batch], [stamps[row] for row in batch], cache)
            outcomes.update(zip(batch, fresh, strict=True))
            unsaved += [one for one in fresh if isinstance(one, Entry)]
            if len(unsaved) >= _INPUTS_IN_A_FILE:
                cache.store(unsaved)
                unsaved = []
    finally:
        cache.store(unsaved)
    return [outcomes[row] for row in range(len(items))]


def _encoded(version: Version, items: list[Item], stamps: list[str], cache: LibraryCache) -> list[Entry | str]:
    """One batch. An input that was only renamed, copied or touched is decoded, but does not go through the model."""
    digests: list[str | WarpeditError] = []
    vectors: dict[str, np.ndarray] = {}
    prepared: dict[str, Tensor] = {}
    for item in items:
        try:
            opened = item.open()
        except WarpeditError as error:
            digests.append(error.with_traceback(None))
            continue
        digests.append(digest := digest_of(opened))
        if known := cache.with_digest(digest):
            vectors[digest] = known.vector
        else:
            prepared[digest] = version.backbone.prepare(opened)
    if prepared:
        vectors.update(zip(prepared, version.embedder.encode(list(prepared.values())), strict=True))
    return [
        Entry(stamp, digest, vectors[digest]) if isinstance(digest, str) else str(digest)
        for stamp, digest in zip(stamps, digests, strict=True)
    ]


def _stamp(item: Item) -> str:
    """A hash that changes when the input does, and needs no decoding. It is "" where there is none."""
    contents = _contents(item)
    if item.kind == "text":
        return short_hash(f"text {contents}") if contents else ""
    if isinstance(contents, bytes):
        return short_hash(f"bytes {hashlib.sha256(contents).hexdigest()}")
    if isinstance(contents, (str, os.PathLike)):
        with suppress(OSError, ValueError, RuntimeError):
            path = Path(contents).expanduser().absolute()
            status = path.stat()
            return short_hash(f"file {path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
    return ""


def _contents(item: Item) -> Any:
    """The sentence, or the photo as it is stored. None for an input that is going to be reported as unreadable."""
    try:
        contents = item.open() if item.kind == "text" else item.fetch()
    except WarpeditError:
        return None
    return contents.get("bytes") or contents.get("path") if isinstance(contents, Mapping) else contents


def _batches(rows: Iterator[int], size: int) -> Iterator[list[int]]:
    return iter(lambda: list(islice(rows, size)), [])
