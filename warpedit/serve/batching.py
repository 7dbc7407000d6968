"""Predictions that arrive together go through the model together."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from warpedit.data.items import Item
from warpedit.editor import Editor
from warpedit.serve.lanes import Lane

_BATCH = 32
_PATIENCE, _LONGEST_WAIT = 0.1, 0.02  # a share of the last batch's time, and seconds


@dataclass(eq=False)
class _Job:
    question: tuple[Editor, int, int]  # the editor, top and explain, which a batch must share
    inputs: list[Item]
    answers: asyncio.Future[list[Any]]


class Batcher:
    """Lives on the event loop. A lone client never waits for company."""

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._waiting: list[_Job] = []
        self._arrived = asyncio.Event()
        self._worker: asyncio.Task[None] | None = None

    async def predict(self, editor: Editor, inputs: list[Item], top: int, explain: int) -> list[Any]:
        """As `editor.predict` with `on_error="report"`. A long request lets others in between its batches."""
        answers = []
        for first in range(0, len(inputs), _BATCH):
            job = _Job((editor, top, explain), inputs[first : first + _BATCH], asyncio.Future())
            self._waiting.append(job)
            self._arrived.set()
            if self._worker is None or self._worker.done():
                self._worker = asyncio.create_task(self._work())
            answers += await job.answers
        return answers

    async def _work(self) -> None:
        while self._waiting:
            jobs, started = self._next_batch(), time.monotonic()
            await self._answer(jobs)
            # Clients that were just answered tend to ask again at once. Without a short wait for them, they
            # split into two groups that take turns, and every batch is half the size.
            expected = len(jobs) + len(self._waiting)
            with suppress(TimeoutError):
                async with asyncio.timeout(min(_LONGEST_WAIT, _PATIENCE * (time.monotonic() - started))):
                    while len(self._waiting) < expected and sum(len(job.inputs) for job in self._waiting) < _BATCH:
                        self._arrived.clear()
                        await self._arrived.wait()

    def _next_batch(self) -> list[_Job]:
        jobs, room = [], _BATCH
        for job in self._waiting:
            if job.question == self._waiting[0].question and len(job.inputs) <= room:
                jobs.append(job)
                room -= len(job.inputs)
        self._waiting = [job for job in self._waiting if job not in jobs]
        return jobs

    async def _answer(self, jobs: list[_Job]) -> None:
        editor, top, explain = jobs[0].question
        inputs = [item for job in jobs for item in job.inputs]
        try:
            answers = await self._lane.run(partial(editor.predict, inputs, top=top, explain=explain, on_error="report"))
        except Exception as error:
            for job in jobs:
                if len(jobs) > 1:  # one request must not fail its neighbours
                    await self._answer([job])
                elif not job.answers.cancelled():
                    job.answers.set_exception(error)
            return
        for job in jobs:
            own, answers = answers[: len(job.inputs)], answers[len(job.inputs) :]
            if not job.answers.cancelled():
                job.answers.set_result(own)
