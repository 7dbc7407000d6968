"""What `/metrics` reports: requests, their latency, and the share of answers that were unknown."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    """One server's figures, since it started. No label holds a class name or anything that a client chose."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "warpedit", "registry": self.registry}
        self.requests = Counter("requests", "Requests, by route and status.", ["route", "status"], **own)
        self.latency = Histogram("request_seconds", "Time to reply.", ["route"], buckets=_LATENCY_BUCKETS, **own)
        self.session = Gauge("session", "The session in use.", **own)
        self._answers = Counter("answers", "Inputs that were classified.", **own)
        self._unknown = Counter("unknown_answers", "Inputs that were unknown.", **own)
        self._unknown_share = Gauge("unknown_share", "The share of all answers that were unknown.", **own)
        self._answer_count = 0
        self._unknown_count = 0

    def count_answers(self, answers: Iterable[Mapping[str, Any]]) -> None:
        labels = [answer["label"] for answer in answers if "label" in answer]
        self._answers.inc(len(labels))
        self._unknown.inc(labels.count(None))
        self._answer_count += len(labels)
        self._unknown_count += labels.count(None)
        self._unknown_share.set(self._unknown_count / max(1, self._answer_count))


class RequestTimer:
    """Middleware that counts and times every request."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = time.monotonic()
        status = 500

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            return await self._app(scope, receive, noting_status)
        finally:
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.requests.labels(route, status).inc()
            self._metrics.latency.labels(route).observe(time.monotonic() - started)
