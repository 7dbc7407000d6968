"""The editor in use, kept equal to the workspace on disk."""

import copy
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from starlette.concurrency import run_in_threadpool

from warpedit.editor import Editor
from warpedit.errors import WarpeditError
from warpedit.store.manifest import MANIFEST
from warpedit.store.workspace import locked

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_BETWEEN_RETRIES = 2


class LiveWorkspace:
    """A published editor is never changed. A change is made on a copy, saved, and only then published."""

    def __init__(self, work: Path, device: str | None = None) -> None:
        self.work = work.expanduser().absolute()
        self.problem: str | None = None  # why the disk's state cannot be read, while the last good one answers
        self._publishing = threading.Lock()
        self._retry_at = 0.0
        self._seen = self._stamp()
        self._editor = Editor.load(self.work, device=device)

    async def current(self) -> Editor:
        """The editor, with whatever a command has saved since the last request."""
        if self._stamp() == self._seen:
            self.problem = None
        elif time.monotonic() >= self._retry_at:
            try:
                await run_in_threadpool(self._catch_up)
            except (WarpeditError, OSError) as error:
                if self.problem != str(error):
                    logger.warning("Answering from the last state that could be read. %s", error)
                self.problem, self._retry_at = str(error), time.monotonic() + _SECONDS_BETWEEN_RETRIES
        return self._editor

    def change(self, edit: Callable[[Editor], T]) -> T:
        """Blocks until the change is on disk. If it fails, no reader has seen any of it."""
        self._catch_up()  # the lock would make a deleted folder again
        with locked(self.work):
            self._catch_up()
            editor = copy.copy(self._editor)
            result = edit(editor)
            if len(editor.log()) > len(self._editor.log()):
                with self._publishing:
                    editor.save(self.work)
                    self._editor, self._seen = editor, self._stamp()
        return result

    def _catch_up(self) -> None:
        with self._publishing:
            if (stamp := self._stamp()) != self._seen:
                editor = copy.copy(self._editor)
                editor.refresh(self.work)
                self._editor, self._seen, self.problem, self._retry_at = editor, stamp, None, 0.0

    def _stamp(self) -> tuple[int, int, int] | None:
        try:
            status = (self.work / MANIFEST).stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size
