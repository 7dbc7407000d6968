"""What the routes share: the editor in use, kept equal to the workspace on disk, and the workers."""

import copy
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, TypeVar

from fastapi import Depends, HTTPException, Request
from starlette.concurrency import run_in_threadpool

from warpedit.data.items import Item
from warpedit.editor import Editor
from warpedit.errors import WarpeditError
from warpedit.serve.library import ServedLibrary
from warpedit.serve.metrics import Metrics
from warpedit.serve.overview import Overview
from warpedit.serve.schemas import MAX_CHANGES, MAX_EXPORTS, MAX_PREDICTIONS
from warpedit.serve.thumbnails import Thumbnails
from warpedit.serve.workers import Batcher, Worker
from warpedit.store.manifest import MANIFEST
from warpedit.store.workspace import locked

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_BETWEEN_RETRIES = 2


class LiveWorkspace:
    """A published editor is never changed. A change is made on a copy, saved, and only then published.

    Args:
        work: The workspace's folder.
        device: Where the model runs.

    Attributes:
        problem: Why the folder cannot be read, while the last good session answers. Otherwise None.
    """

    def __init__(self, work: Path, device: str | None = None) -> None:
        self.work = work.expanduser().absolute()
        self.thumbnails = Thumbnails(self.work)
        self.problem: str | None = None
        self._publishing = threading.Lock()
        self._retry_at = 0.0
        self._stamp_read = self._stamp()
        self._published = Overview(Editor.load(self.work, device=device))

    async def current(self) -> Overview:
        """The session in use, with whatever a command has saved since the last request."""
        if self._stamp() == self._stamp_read:
            self.problem = None
        elif time.monotonic() >= self._retry_at:
            try:
                await run_in_threadpool(self._catch_up)
            except (WarpeditError, OSError) as error:
                if self.problem != str(error):
                    logger.warning("Answering from the last state that could be read. %s", error)
                self.problem = str(error)
                self._retry_at = time.monotonic() + _SECONDS_BETWEEN_RETRIES
        return self._published

    async def editor(self) -> Editor:
        return (await self.current()).editor

    def change(self, edit: Callable[[Editor], T], expected_session: int | None, inputs: Sequence[Item] = ()) -> T:
        """Make a change, and block until it is on disk. If it fails, no reader has seen any of it.

        Args:
            edit: Changes the editor that it is given. Its result is returned.
            expected_session: If the last session is another, the change is refused.
            inputs: Checked inputs. The photos among them that the change keeps get thumbnails.
        """
        self._catch_up()  # the lock would make a deleted folder again
        with locked(self.work):
            self._catch_up()
            session = self._published.session
            if expected_session not in (None, session):
                cause = f"The request expects session {expected_session}, and the workspace is at session {session}."
                raise HTTPException(409, f"{cause} Nothing was changed. Look at what is new, and try again.")
            editor = copy.copy(self._published.editor)
            result = edit(editor)
            with self._publishing:
                editor.save(self.work)
                changed = Overview(editor)
                self.thumbnails.keep(inputs, changed)
                self._publish(changed, self._stamp())
        return result

    def _catch_up(self) -> None:
        with self._publishing:
            stamp = self._stamp()
            if stamp != self._stamp_read:
                editor = copy.copy(self._published.editor)
                editor.refresh(self.work)
                self._publish(Overview(editor), stamp)

    def _publish(self, overview: Overview, stamp: tuple[int, int, int] | None) -> None:
        self._published = overview
        self._stamp_read = stamp
        self._retry_at = 0.0
        self.problem = None

    def _stamp(self) -> tuple[int, int, int] | None:
        try:
            status = (self.work / MANIFEST).stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size


class Service:
    def __init__(self, live: LiveWorkspace, read_only: bool, library: Path | None) -> None:
        self.live = live
        self.read_only = read_only
        self.predictions = Worker("predictions", MAX_PREDICTIONS)
        self.changes = Worker("changes", MAX_CHANGES)
        self.exports = Worker("exports", MAX_EXPORTS)
        self.batcher = Batcher(self.predictions)
        self.metrics = Metrics()
        self.library = None if library is None else ServedLibrary(library)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with ExitStack() as stack:
            for worker in (self.predictions, self.changes, self.exports):
                stack.enter_context(worker.running())
            if self.library:
                stack.enter_context(self.library.worker.running())
                self.library.read(await self.live.editor())
            yield

    async def change(self, edit: Callable[[Editor], T], expected_session: int | None, inputs: Sequence[Item] = ()) -> T:
        """`LiveWorkspace.change`, in its turn."""
        return await self.changes.run(partial(self.live.change, edit, expected_session, inputs))


async def _service(request: Request) -> Service:
    return request.app.state.service


Served = Annotated[Service, Depends(_service)]


async def _library(service: Served) -> ServedLibrary:
    if service.library is None:
        raise HTTPException(404, "This server has no library. Start it with --library and a folder.")
    return service.library


Library = Annotated[ServedLibrary, Depends(_library)]


async def admit_change(service: Served) -> AsyncIterator[None]:
    """The dependency of every route that makes a change. It holds a place in the queue."""
    if service.read_only:
        raise HTTPException(403, "This server is read-only. Start it without --read-only to make changes.")
    with service.changes.reserve():
        yield
