"""The library that was named on the command line. It is read in the background, and the page knows it by rows."""

import asyncio
import hashlib
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fastapi import HTTPException

from warpedit.editing.finding import InputLibrary
from warpedit.editor import Editor
from warpedit.serve.workers import Worker

_LARGE = 1000


@dataclass(frozen=True)
class Scan:
    """One reading of the library. `name` changes whenever a row would mean another input."""

    library: InputLibrary
    name: str


class ServedLibrary:
    """Lives on the event loop.

    Args:
        source: The library's folder or file.
    """

    def __init__(self, source: Path) -> None:
        self.source = source.expanduser().absolute()
        self.worker = Worker("library", 1, resumable=True)
        self._scan: Scan | None = None
        self._reading: asyncio.Task[Scan] | None = None
        self._reader: Editor | None = None

    async def scan_for(self, editor: Editor) -> Scan:
        """The library with `editor`'s vectors. Cancelling the wait does not stop the reading."""
        while True:
            if self._reader is not editor:
                self.read(editor)
            reading = self._reading
            is_wanted = self._reader is editor
            assert reading is not None
            await asyncio.wait([reading])
            if is_wanted:
                return reading.result()

    def read(self, editor: Editor, *, rescan: bool = False) -> None:
        """Begin to read the library, unless that is under way. Only `rescan` looks for new and changed files."""
        if self._reading is not None and not self._reading.done():
            return
        self._reader = editor
        self._reading = asyncio.create_task(self.worker.run(partial(self._read, editor, rescan)))
        self._reading.add_done_callback(lambda task: task.cancelled() or task.exception())  # `scan_for` reports it

    def with_rows(self, scan: str, rows: list[int]) -> InputLibrary:
        """The library, if the page's `rows` still mean what they did in the scan of that name."""
        if self._scan is None or self._scan.name != scan or max(rows) >= len(self._scan.library):
            raise HTTPException(404, "The library has changed since that was shown. Look at it again.")
        return self._scan.library

    def _read(self, editor: Editor, rescan: bool) -> Scan:
        earlier = None if rescan else self._scan
        library = editor.library(earlier.library if earlier else self.source)
        if earlier is not None and library is earlier.library:
            return earlier
        if len(library) >= _LARGE:
            _ = library.space  # now, and not while the user waits for the first ranking
        self._scan = Scan(library, hashlib.sha256(json.dumps(library.inputs).encode()).hexdigest()[:16])
        return self._scan
