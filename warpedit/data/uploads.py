"""Open files and the upload objects of web frameworks, known by their attributes."""

import io
import os
import threading
from typing import Any

from warpedit.errors import WarpeditError
from warpedit.limits import MAX_FILE_BYTES

_POSITION = threading.Lock()  # several threads may be handed one file


def is_open_file(value: Any) -> bool:
    return callable(getattr(value, "read", None)) or callable(getattr(stream_of(value), "read", None))


def stream_of(file: Any) -> Any:
    """Starlette and Django keep it in `file`, and Werkzeug in `stream`. Starlette's own `read` is a coroutine."""
    inner = (getattr(file, attribute, None) for attribute in ("file", "stream"))
    return next((stream for stream in inner if hasattr(stream, "read")), file)


def name_of(file: Any) -> str | None:
    """An upload's `name` may be that of its form field, so `filename` comes first."""
    name = file.filename if hasattr(file, "filename") else getattr(file, "name", None)
    return os.fsdecode(name) if name and isinstance(name, (str, bytes, os.PathLike)) else None


def contents_of(file: Any) -> bytes:
    """All of it, even if it was just written or read. It stays open, and where it was."""
    stream = stream_of(file)
    if isinstance(stream, io.TextIOBase):
        raise WarpeditError('it is open as text; open it with "rb"')
    try:
        if getattr(stream, "seekable", bool)():
            with _POSITION:
                position = stream.tell()
                stream.seek(0)
                data = _bounded(stream)
                stream.seek(position)
        else:
            data = _bounded(stream)
    except (OSError, ValueError, TypeError) as error:  # closed, write-only or asynchronous
        raise WarpeditError(f"it cannot be read: {error}") from error
    if len(data) > MAX_FILE_BYTES:
        raise WarpeditError(f"it is past the limit of {MAX_FILE_BYTES >> 30} GiB for an open file; give its path")
    return data


def _bounded(stream: Any) -> bytes:
    data = bytearray()
    while len(data) <= MAX_FILE_BYTES and (chunk := stream.read(2**20)):
        data += chunk
    return bytes(data)
