"""Slow work leaves the event loop for a worker thread. Predictions that arrive together go to it as one batch."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from starlette.exceptions import HTTPException

from warpedit import progress
from warpedit.data.items import Item
from warpedit.editor import Editor

T = TypeVar("T")

_BATCH_SIZE = 32
_WAIT_SHARE = 0.1  # of the last batch's time
_LONGEST_WAIT_SECONDS = 0.02


class Worker:
    """One thread, and a queue of a stated length.

    Args:
        jobs: What messages call its work, such as "predictions".
        queue_length: How many requests may be under way at once.
        resumable: Whether the job in hand may be cut short when the server stops.

    Attributes:
        progress: `{"task", "done", "total"}` for the job in hand, and None between jobs.
    """

    def __init__(self, jobs: str, queue_length: int, *, resumable: bool = False) -> None:
        self.progress: dict[str, Any] | None = None
        self._jobs = jobs
        self._queue_length = queue_length
        self._resumable = resumable
        self._reserved = 0
        self._stopping = False
        self._pool = ThreadPoolExecutor(1, f"warpedit-{jobs}")
        self._thread: int | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        progress.logger.addFilter(self._take_progress)
        try:
            yield
        finally:
            self._stopping = True
            self._pool.shutdown(cancel_futures=True)
            progress.logger.removeFilter(self._take_progress)

    @contextmanager
    def reserve(self) -> Iterator[None]:
        """A place in the queue. Take it before reading a large body, so that the queue bounds memory too."""
        if self._reserved >= self._queue_length:
            cause = f"The server is at its limit of {self._queue_length} waiting {self._jobs}. Try again in a moment."
            raise HTTPException(503, cause, {"Retry-After": "1"})
        self._reserved += 1
        try:
            yield
        finally:
            self._reserved -= 1

    async def run(self, job: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._pool, self._run_with_progress, job)

    def _run_with_progress(self, job: Callable[[], T]) -> T:
        self._thread = threading.get_ident()
        self.progress = {"task": None, "done": 0, "total": None}
        try:
            return job()
        finally:
            self.progress = None

    def _take_progress(self, record: logging.LogRecord) -> bool:
        """Keep this thread's progress for its clients, and off the terminal."""
        if threading.get_ident() != self._thread or not hasattr(record, "progress"):
            return True
        if self._stopping and self._resumable:
            raise CancelledError
        self.progress = dict(zip(("task", "done", "total"), record.progress, strict=True))
        return False


@dataclass(eq=False)
class _Request:
    options: tuple[Editor, int, int]  # the editor, top and explain, which a batch must share
    inputs: list[Item]
    answers: asyncio.Future[list[Any]]


class Batcher:
    """Lives on the event loop. A lone client never waits for company."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._waiting: list[_Request] = []
        self._arrived = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def predict(self, editor: Editor, inputs: list[Item], top: int, explain: int) -> list[Any]:
        """As `editor.predict` with `on_error="report"`. A long request lets others in between its batches."""
        answers = []
        for first in range(0, len(inputs), _BATCH_SIZE):
            request = _Request((editor, top, explain), inputs[first : first + _BATCH_SIZE], asyncio.Future())
            self._waiting.append(request)
            self._arrived.set()
            if self._task is None or self._task.done():
                self._task = asyncio.create_task(self._work())
            answers += await request.answers
        return answers

    async def _work(self) -> None:
        while self._waiting:
            started = time.monotonic()
            batch = self._next_batch()
            await self._answer(batch)
            seconds = min(_LONGEST_WAIT_SECONDS, _WAIT_SHARE * (time.monotonic() - started))
            await self._wait_for_requests(len(batch) + len(self._waiting), seconds)

    async def _wait_for_requests(self, expected: int, seconds: float) -> None:
        """Clients that were just answered tend to ask again at once.

        Without a short wait for them, they split into two groups that take turns, and every batch is half the size.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while len(self._waiting) < expected and sum(len(one.inputs) for one in self._waiting) < _BATCH_SIZE:
                    self._arrived.clear()
                    await self._arrived.wait()

    def _next_batch(self) -> list[_Request]:
        batch = []
        room = _BATCH_SIZE
        for request in self._waiting:
            if request.options == self._waiting[0].options and len(request.inputs) <= room:
                batch.append(request)
                room -= len(request.inputs)
        self._waiting = [request for request in self._waiting if request not in batch]
        return batch

    async def _answer(self, batch: list[_Request]) -> None:
        editor, top, explain = batch[0].options
        inputs = [item for request in batch for item in request.inputs]
        predict = partial(editor.predict, inputs, top=top, explain=explain, on_error="report")
        try:
            answers = iter(await self._worker.run(predict))
        except Exception as error:
            for request in batch:
                if len(batch) > 1:  # one request must not fail its neighbours
                    await self._answer([request])
                elif not request.answers.cancelled():
                    request.answers.set_exception(error)
            return
        for request in batch:
            own = [next(answers) for _ in request.inputs]
            if not request.answers.cancelled():
                request.answers.set_result(own)
