"""Progress of long steps, sent through logging so that the library never prints."""

import logging
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

logger = logging.getLogger("warpedit.progress")

T = TypeVar("T")


def track(items: Iterable[T], task: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, logging a record with a `progress = (task, done, total)` attribute after each.

    The first and last tenths of a task, and each tenth between, are logged at INFO; the rest at DEBUG.
    """
    if total is None and isinstance(items, Sized):
        try:
            total = len(items)
        except TypeError:  # a DataLoader over a stream defines __len__ and raises
            total = None
    every = max(1, (total or 500) // 10)
    for done, item in enumerate(items, start=1):
        yield item
        level = logging.INFO if done % every == 0 or done == total else logging.DEBUG
        logger.log(level, "%s: %d/%s", task, done, total or "?", extra={"progress": (task, done, total)})
