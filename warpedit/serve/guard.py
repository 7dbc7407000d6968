"""Who may ask, how much they may send, and how slowly. It runs before any route."""

import asyncio
import hmac
import ipaddress
import re
import time

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warpedit.serve import assets
from warpedit.serve.replies import failure
from warpedit.serve.schemas import MAX_BODY_BYTES, MAX_STALL_SECONDS, MIN_BYTES_PER_SECOND

TOKEN_VARIABLE = "WARPEDIT_TOKEN"

_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; img-src 'self' blob:; base-uri 'none'; frame-ancestors 'none'"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def marking(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        app = self._refusal(scope["method"], scope["path"], Headers(scope=scope)) or self._app
        return await app(scope, _BoundedBody(receive), marking)

    def _refusal(self, method: str, path: str, headers: Headers) -> ASGIApp | None:
        is_page = method == "GET" and path == "/"
        is_static = method == "GET" and path in assets.PUBLIC
        if self._token is None:
            # Another site can point its own name at 127.0.0.1, and then its pages count as this server's.
            if not is_loopback(re.sub(r":\d+$", "", headers.get("host", ""))):
                return _forbidden(f"Ask for this server as localhost. Any other name needs {TOKEN_VARIABLE} set.")
        elif not (is_static or _bears(headers, self._token)):
            if is_page and "text/html" in headers.get("accept", ""):
                return assets.file("index.html", status=403)  # it holds no data, and asks for the token
            return _forbidden(f"The token is missing or wrong. Send {TOKEN_VARIABLE} as 'Authorization: Bearer ...'.")
        if _from_another_site(headers) and not (is_page or is_static):
            return _forbidden("Requests from another site's page are refused.")
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return failure(_too_large())
        return None


class _BoundedBody:
    """Receives a request, and refuses a body that grows too large or falls too far behind the lowest rate."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._size = 0  # a chunked body states no length
        self._seconds_left: float = MAX_STALL_SECONDS
        self._is_complete = False

    async def __call__(self) -> Message:
        if self._is_complete:  # the reply is listening for a disconnection
            return await self._receive()
        started = time.monotonic()
        try:
            message = await asyncio.wait_for(self._receive(), self._seconds_left)
        except TimeoutError:
            raise HTTPException(408, "The upload stalled. Nothing was changed.", {"Connection": "close"}) from None
        size = len(message.get("body", b""))
        gained = size / MIN_BYTES_PER_SECOND - (time.monotonic() - started)
        self._seconds_left = min(MAX_STALL_SECONDS, self._seconds_left + gained)
        self._is_complete = not message.get("more_body")
        self._size += size
        if self._size > MAX_BODY_BYTES:
            raise _too_large()
        return message


def _bears(headers: Headers, token: str) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), token.encode())


def _from_another_site(headers: Headers) -> bool:
    if site := headers.get("sec-fetch-site"):  # set by the browser, and still right behind a proxy
        return site not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")


def _forbidden(cause: str) -> ASGIApp:
    return failure(HTTPException(403, cause))


def _too_large() -> HTTPException:
    return HTTPException(413, f"The request is past the limit of {MAX_BODY_BYTES // 10**6} MB. Send less at a time.")
