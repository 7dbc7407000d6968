"""Bytes that can be read only once, kept on disk so that they can be read again in any order."""

import mmap
import tempfile
import weakref
from collections.abc import Callable
from functools import cached_property, partial


class Shelf:
    """One nameless temporary file. Put everything first; then any thread may read."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="warpedit-")  # noqa: SIM115 (it lives as long as its items)
        weakref.finalize(self, self._file.close)

    def put(self, data: bytes) -> Callable[[], bytes]:
        start = self._file.tell()
        self._file.write(data)
        return partial(self._get, start, len(data))

    def _get(self, start: int, length: int) -> bytes:
        return self._view[start : start + length] if length else b""

    @cached_property
    def _view(self) -> mmap.mmap:
        self._file.flush()
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
