"""JSON replies. Every failure is `{"error": cause}` under a fitting status."""

import errno
import json
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from warpedit.errors import WarpeditError


class Reply(JSONResponse):
    def render(self, content: Any) -> bytes:
        # As ASCII, because an error may quote a string that UTF-8 cannot encode.
        return json.dumps(content, allow_nan=False, separators=(",", ":")).encode()


def explain_failures(app: FastAPI) -> None:
    for kind in (HTTPException, RequestValidationError, WarpeditError, ClientDisconnect, OSError, Exception):
        app.add_exception_handler(kind, _explain)


async def _explain(request: Request, error: Exception) -> Reply:
    return failure(error)


def failure(error: Exception) -> Reply:
    match error:
        case HTTPException():
            return Reply({"error": error.detail}, error.status_code, error.headers)
        case RequestValidationError():
            return Reply({"error": _invalid(error)}, 422)
        case WarpeditError():
            return Reply({"error": str(error)}, 400)
        case ClientDisconnect():
            return Reply({"error": "The upload was cut off. Nothing was changed."}, 400)
        case OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return Reply({"error": "The server's disk is full. Free some space, and try again."}, 507)
    # uvicorn logs an unforeseen error and then drops the connection, so the client must not use it again.
    return Reply({"error": f"The server failed with {type(error).__name__}: {error}"}, 500, {"Connection": "close"})


def _invalid(error: RequestValidationError) -> str:
    if isinstance(error.body, bytes):
        return "Send the arguments as JSON, with the header Content-Type: application/json."
    faults = (f"{'.'.join(map(str, one['loc']))[:100]}: {one['msg']}" for one in error.errors()[:10])
    return f"The request is not valid. {'; '.join(faults)}."
