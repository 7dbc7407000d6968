"""Routes for the page alone. They are not in the spec, and change with the page."""

from collections import defaultdict
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Path, Query
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from warpedit.editor import Editor
from warpedit.serve import assets
from warpedit.serve.limits import MAX_BODY_BYTES, MAX_INPUTS
from warpedit.serve.replies import Reply
from warpedit.serve.schemas import EXAMPLE_ID
from warpedit.serve.service import Served, Service

router = APIRouter(include_in_schema=False)

_SHOWN = 15  # the newest examples of a class, until it is opened


@router.get("/")
async def page() -> Response:
    return assets.file("index.html")


@router.get("/docs")
async def docs() -> Response:
    return assets.file("docs.html")


@router.get("/page/state")
async def state(service: Served, opened: Annotated[list[int] | None, Query()] = None) -> Reply:
    """All that the page shows, from one session."""
    return Reply(await run_in_threadpool(_state, service, await service.live.current(), opened or []))


@router.get("/page/thumbnails/{example}")
def thumbnail(service: Served, example: Annotated[str, Path(pattern=EXAMPLE_ID)]) -> Response:
    try:
        return Response(service.thumbnails.path(example).read_bytes(), media_type="image/jpeg")
    except FileNotFoundError:
        raise HTTPException(404, "Only photos that were given through the server have thumbnails.") from None


@router.get("/page/{name}")
async def file(name: str) -> Response:
    return assets.file(name)


def _state(service: Service, editor: Editor, opened: list[int]) -> dict[str, Any]:
    held = defaultdict(list)
    for example in sorted(editor.examples(), key=lambda example: example["session"]):
        held[example["label"]].append(example)
    classes = []
    for entry in editor.classes():
        own = held[entry["name"]]
        classes.append({**entry, "listed": len(own), "shown": own if entry["id"] in opened else own[-_SHOWN:]})
    return {
        "name": service.live.work.name,
        "kind": editor.kind,
        "read_only": service.read_only,
        "limits": {"bytes": MAX_BODY_BYTES, "inputs": MAX_INPUTS},
        "classes": classes,
        "thumbnails": sorted(service.thumbnails.ids()),
        "confusions": editor.confusions()[:5],
        "log": editor.log(),
    }
