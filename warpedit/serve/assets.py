"""The page's files."""

from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.responses import Response

# Stated here because some Windows machines register .js as plain text, which browsers will not run.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {path.name: path for path in Path(__file__).with_name("page").iterdir() if path.suffix in _TYPES}

# The same for every workspace, so they need no token.
PUBLIC = frozenset({"/docs", "/openapi.json", *(f"/page/{name}" for name in _FILES)})


def file(name: str, status: int = 200) -> Response:
    if name not in _FILES:
        raise HTTPException(404, "The page has no such file.")
    return Response(_FILES[name].read_bytes(), status, media_type=_TYPES[_FILES[name].suffix])
