"""Slow work leaves the event loop by a lane: one thread, and a queue of a stated length."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from starlette.exceptions import HTTPException

from warpedit import progress

T = TypeVar("T")


class Lane:
    """`progress` describes the work in hand, and is None between jobs."""

    def __init__(self, noun: str, length: int) -> None:
        self.progress: dict[str, Any] | None = None
        self._noun, self._length, self._taken = noun, length, 0
        self._pool = ThreadPoolExecutor(1, f"warpedit-{noun}")
        self._thread: int | None = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        progress.logger.addFilter(self._overhear)
        try:
            with self._pool:
                yield
        finally:
            progress.logger.removeFilter(self._overhear)

    @contextmanager
    def place(self) -> Iterator[None]:
        """A place in the queue. Take it before reading a large body, so that the queue bounds memory too."""
        if self._taken >= self._length:
            cause = f"The server is at its limit of {self._length} waiting {self._noun}. Try again in a moment."
            raise HTTPException(503, cause, {"Retry-After": "1"})
        self._taken += 1
        try:
            yield
        finally:
            self._taken -= 1

    async def run(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._pool, self._watched, work)

    def _watched(self, work: Callable[[], T]) -> T:
        self._thread, self.progress = threading.get_ident(), {"task": None, "done": 0, "total": None}
        try:
            return work()
        finally:
            self.progress = None

    def _overhear(self, record: logging.LogRecord) -> bool:
        """Keep this lane's progress for its clients, and off the terminal."""
        if threading.get_ident() != self._thread or not hasattr(record, "progress"):
            return True
        self.progress = dict(zip(("task", "done", "total"), record.progress, strict=True))
        return False
