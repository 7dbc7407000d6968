"""The socket, and uvicorn on it. Nothing here imports torch, so a taken port is refused at once."""

import os
import re
import socket

import uvicorn
from starlette.types import ASGIApp

from warpedit.errors import WarpeditError
from warpedit.serve.guard import TOKEN_VARIABLE, is_loopback
from warpedit.serve.schemas import MAX_STALL_SECONDS


def token_for(host: str) -> str | None:
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not token and not is_loopback(host):
        raise WarpeditError(
            f"--host {host} lets other machines in. Set {TOKEN_VARIABLE} to a long random secret, which clients "
            "then send as a bearer token, or leave --host out."
        )
    if not re.fullmatch("[!-~]*", token):
        raise WarpeditError(f"{TOKEN_VARIABLE} goes in a header, so it can hold only ASCII letters, digits and signs.")
    return token or None


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host.strip("[]"), port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise WarpeditError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Try another --port or --host."
        ) from error
    # Connections inherit this. Without it, a reply's body waits up to 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = "localhost" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    return f"http://{host}:{port}"


def server_for(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=2 * MAX_STALL_SECONDS,  # a change that has begun is still finished
    )
    return uvicorn.Server(config)
