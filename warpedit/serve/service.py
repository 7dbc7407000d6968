"""What the routes share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import Depends, Request

from warpedit.serve.batching import Batcher
from warpedit.serve.lanes import Lane
from warpedit.serve.limits import MAX_CHANGES, MAX_EXPORTS, MAX_PREDICTIONS
from warpedit.serve.live import LiveWorkspace
from warpedit.serve.thumbnails import Thumbnails


class Service:
    def __init__(self, live: LiveWorkspace, read_only: bool) -> None:
        self.live, self.read_only = live, read_only
        self.predictions = Lane("predictions", MAX_PREDICTIONS)
        self.changes = Lane("changes", MAX_CHANGES)
        self.exports = Lane("exports", MAX_EXPORTS)
        self.batcher = Batcher(self.predictions)
        self.thumbnails = Thumbnails(live.work)

    @contextmanager
    def running(self) -> Iterator[None]:
        with self.predictions.opened(), self.changes.opened(), self.exports.opened():
            yield


async def _service(request: Request) -> Service:
    return request.app.state.service


Served = Annotated[Service, Depends(_service)]
