"""Routes for the page alone. They are not in the spec, and change with the page."""

import asyncio
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request
from pydantic import StringConstraints
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from warpedit.data.images import IMAGE_SUFFIXES
from warpedit.data.items import Item, class_name
from warpedit.serve import assets, schemas, teaching, uploads
from warpedit.serve.drops import read_drop
from warpedit.serve.library import Scan
from warpedit.serve.overview import UNKNOWN_LEVELS, Overview
from warpedit.serve.replies import Reply
from warpedit.serve.schemas import EXAMPLE_ID, MAX_BODY_BYTES, MAX_INPUTS
from warpedit.serve.service import Library, Served, Service, admit_change
from warpedit.serve.thumbnails import thumbnail

router = APIRouter(include_in_schema=False)

_PAGE = 20  # classes or mix-ups, until more are asked for
_EXAMPLES = 15  # the newest of a class, until it is opened
_CHOICES = 50
_PATIENCE_SECONDS = 1  # for the library, before its progress is the reply


async def _current(service: Served) -> Overview:
    return await service.live.current()


Current = Annotated[Overview, Depends(_current)]
Count = Annotated[int, Query(ge=0)]
Opened = Annotated[str, StringConstraints(pattern=r"^\d{1,9}:\d{1,9}$")]


@router.get("/")
async def page() -> Response:
    return assets.file("index.html")


@router.get("/docs")
async def docs() -> Response:
    return assets.file("docs.html")


@router.get("/page/state")
def state(
    service: Served,
    overview: Current,
    search: str = "",
    count: Count = _PAGE,
    builtin_count: Count = _PAGE,
    rejected_count: Count = _EXAMPLES,
    pinned: Annotated[list[int], Query()] = [],  # noqa: B006 (FastAPI copies it)
    named: Annotated[list[str], Query()] = [],  # noqa: B006
    opened: Annotated[list[Opened], Query()] = [],  # noqa: B006
) -> Reply:
    """One page of the classes that match `search`, with those whose ids are `pinned` or whose names are `named`.

    `opened` holds "id:count" for each class that shows more than its newest examples.
    """
    found = overview.search(search)
    taught = [entry for entry in found if entry["examples"]]
    builtin = [entry for entry in found if not entry["examples"]]
    wanted = {entry["id"] for entry in taught[:count]}
    wanted.update(class_id for class_id in pinned if class_id in overview.classes)
    namesakes = {name: entry["id"] for name in named if (entry := overview.only(name))}
    wanted.update(namesakes.values())
    matching = {entry["id"] for entry in found}
    shown_counts = {int(class_id): int(shown) for class_id, shown in (one.split(":") for one in opened)}

    def card(class_id: int) -> dict[str, Any]:
        entry = overview.classes[class_id]
        held = overview.examples.get(entry["name"], []) if entry["examples"] else []
        newest = held[-max(_EXAMPLES, shown_counts.get(class_id, 0)) :]
        return {**entry, "matches": class_id in matching, "listed": len(held), "shown": _pictured(service, newest)}

    everything = overview.classes.values()
    return Reply(
        {
            "name": service.live.work.name,
            "kind": overview.editor.kind,
            "library": service.library and service.library.source.name,
            "read_only": service.read_only,
            "limits": {"bytes": MAX_BODY_BYTES, "inputs": MAX_INPUTS},
            "photo_suffixes": sorted(IMAGE_SUFFIXES),
            "created": overview.log[0]["created"],
            "session": overview.session,
            "unknown": {
                "levels": UNKNOWN_LEVELS,
                "calibration": overview.log[-1]["calibration"],
                "awaited": overview.awaits_unknown,
            },
            "totals": {
                "classes": len(everything),
                "builtin": sum(not entry["examples"] for entry in everything),
                "examples": sum(entry["examples"] for entry in everything),
                "rejected": len(overview.rejected),
            },
            "found": {"taught": len(taught), "builtin": len(builtin)},
            "cards": [card(class_id) for class_id in sorted(wanted)],
            "namesakes": list(namesakes.items()),
            "builtin": builtin[:builtin_count],
            "rejected": _pictured(service, overview.rejected[::-1][:rejected_count]),
        }
    )


@router.get("/page/classes")
def choices(overview: Current, search: str = "") -> Reply:
    """Classes to choose among: those that go by that name, and others that match it, taught ones first."""
    name = class_name(search)
    named = overview.named(name)
    is_free = not named and not (name and teaching.names_builtin(overview, name))
    named = named or [entry for entry in overview.search(name) if entry["name"].casefold() == name.casefold()]
    others = [entry for entry in overview.search(name) if entry not in named]
    others.sort(key=lambda entry: not entry["examples"])
    return Reply({"named": named, "others": others[:_CHOICES], "count": len(others), "is_free": is_free})


@router.get("/page/classes/{class_id}")
def one_class(overview: Current, class_id: int) -> Reply:
    return Reply(_class(overview, class_id))


@router.get("/page/mixups")
def mixups(service: Served, overview: Current, count: Count = _PAGE) -> Reply:
    def described(confusion: Mapping[str, Any]) -> dict[str, Any]:
        mistaken = [overview.by_id[one] for one in confusion["examples"] if one in overview.by_id]
        return {
            **confusion,
            "label": overview.by_handle.get(confusion["label"], {"name": confusion["label"]}),
            "taken_for": overview.by_handle.get(confusion["taken_for"], {"name": confusion["taken_for"]}),
            "examples": _pictured(service, mistaken[:_CHOICES]),
        }

    return Reply({"count": len(overview.confusions), "shown": [described(one) for one in overview.confusions[:count]]})


@router.get("/page/history")
def history(overview: Current, count: Count = _CHOICES) -> Reply:
    """Newest first."""
    return Reply({"count": len(overview.history), "shown": overview.history[::-1][:count]})


@router.post("/page/read", dependencies=[Depends(admit_change)])
async def read(request: Request, overview: Current) -> Reply:
    """What dropped files mean. It changes nothing."""
    async with uploads.read_page_form(request, schemas.Drop) as (drop, files):
        contents = {item.origin: item.fetch() for item in files}
    return Reply(await run_in_threadpool(read_drop, contents, drop.names, overview.editor.kind, drop.labelled))


@router.post("/page/teach", dependencies=[Depends(admit_change)])
async def teach(request: Request, service: Served, overview: Current, expected_session: int) -> Reply:
    async with uploads.read_page_form(request, schemas.Teach) as (given, files):
        inputs = _inputs(overview, given, files)
        if len(inputs) != len(given.labels):
            raise HTTPException(422, f"The request has {len(inputs)} inputs and {len(given.labels)} labels.")
        labelled = [replace(item, label=class_name(label)) for item, label in zip(inputs, given.labels, strict=True)]
        batch = await service.changes.run(partial(teaching.check, labelled))
        edit = partial(teaching.teach, batch=batch, move=given.move, top_up=given.top_up)
        return Reply(await service.change(edit, expected_session, batch.items))


@router.post("/page/reject", dependencies=[Depends(admit_change)])
async def reject(request: Request, service: Served, overview: Current, expected_session: int) -> Reply:
    async with uploads.read_page_form(request, schemas.Teach) as (given, files):
        batch = await service.changes.run(partial(teaching.check, _inputs(overview, given, files)))
        edit = partial(teaching.reject, batch=batch, label=None)
        return Reply(await service.change(edit, expected_session, batch.items))


@router.get("/page/library")
async def ranking(
    library: Library,
    overview: Current,
    class_id: int | None = None,
    order: Literal["best", "questions"] = "best",
    count: Annotated[int, Query(ge=1, le=MAX_INPUTS)] = _CHOICES,
) -> Reply:
    """One class's unanswered inputs, or the `progress` of reading the library."""
    try:
        scan = await asyncio.wait_for(library.scan_for(overview.editor), _PATIENCE_SECONDS)
    except TimeoutError:
        return Reply({"progress": library.worker.progress or {"done": 0, "total": None}})
    return Reply(await run_in_threadpool(_ranking, overview, scan, library.source, class_id, order, count))


@router.post("/page/library/rescan", dependencies=[Depends(admit_change)])
async def rescan(library: Library, overview: Current) -> Reply:
    library.read(overview.editor, rescan=True)
    return Reply({})


@router.post("/page/library/answer", dependencies=[Depends(admit_change)])
async def answer(given: schemas.Answers, service: Served, library: Library, expected_session: int) -> Reply:
    opened = library.with_rows(given.scan, given.rows)
    inputs = [replace(opened.items[row], label=given.label) for row in given.rows]
    batch = await service.changes.run(partial(teaching.check, inputs))
    if given.is_yes:
        edit = partial(teaching.teach, batch=batch, move=True, top_up=True)
    else:
        edit = partial(teaching.reject, batch=batch, label=given.label)
    outcome = await service.change(edit, expected_session, batch.items)
    for refusal in outcome["refused"]:
        refusal["input"] = _within(library.source, inputs[refusal["place"]].origin)
    return Reply(outcome)


@router.get("/page/library/{scan}/{row}")
def library_thumbnail(library: Library, scan: str, row: Annotated[int, Path(ge=0)]) -> Response:
    item = library.with_rows(scan, [row]).items[row]
    if item.kind != "image":
        raise HTTPException(404, "A sentence has no thumbnail.")
    return Response(thumbnail(item), media_type="image/jpeg")


@router.get("/page/thumbnails/{example}")
def example_thumbnail(service: Served, example: Annotated[str, Path(pattern=EXAMPLE_ID)]) -> Response:
    try:
        return Response(service.live.thumbnails.path(example).read_bytes(), media_type="image/jpeg")
    except FileNotFoundError:
        raise HTTPException(404, "Only photos that were given through the server have thumbnails.") from None


@router.get("/page/{name}")
async def file(name: str) -> Response:
    return assets.file(name)


def _ranking(
    overview: Overview, scan: Scan, source: os.PathLike[str], class_id: int | None, order: str, count: int
) -> dict[str, Any]:
    library = scan.library
    entry = None if class_id is None else _class(overview, class_id)
    found: list[Any] = []
    if entry and order == "best":
        found = overview.editor.find(library, label=entry["handle"], top=MAX_INPUTS + 1, answered=False)
    elif entry:
        found = overview.editor.review(library, label=entry["handle"], count=count)
    matches = sum(one.get("match", False) for one in found)

    def described(one: Mapping[str, Any]) -> dict[str, Any]:
        return {**one, "input": _within(source, one["input"])}

    return {
        "session": overview.session,
        "scan": scan.name,
        "size": len(library),
        "class_id": class_id,
        "shown": [described(one) | {"row": library.row_of(one["input"])} for one in found[:count]],
        "matches": min(matches, MAX_INPUTS),
        "has_more_matches": matches > MAX_INPUTS,
        "taught": entry and entry["examples"],
        "rejected": entry and sum(one["label"] == entry["name"] for one in overview.rejected),
        "unreadable": {"count": len(library.failures), "shown": list(map(described, library.failures[:_CHOICES]))},
    }


def _within(folder: os.PathLike[str], name: str) -> str:
    return name.removeprefix(os.fspath(folder) + os.sep)


def _class(overview: Overview, class_id: int) -> dict[str, Any]:
    if class_id not in overview.classes:
        raise HTTPException(404, "That class has been removed.")
    return overview.classes[class_id]


def _inputs(overview: Overview, given: schemas.Teach, files: list[Item]) -> list[Item]:
    inputs = uploads.sentences(given.texts) if overview.editor.kind == "text" else files
    if not inputs:
        raise HTTPException(422, "The request holds nothing to read.")
    return inputs


def _pictured(service: Service, examples: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    return [{**example, "pictured": service.live.thumbnails.path(example["id"]).exists()} for example in examples]
