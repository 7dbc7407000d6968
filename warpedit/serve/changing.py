"""Routes that make a session. Each replies once its change is on disk."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Request

from warpedit.classifier.examples import ID_LENGTH
from warpedit.data.items import Item, Items, checked, class_name
from warpedit.editor import Editor
from warpedit.serve import schemas, uploads
from warpedit.serve.replies import Reply
from warpedit.serve.service import Served, Service
from warpedit.serve.thumbnails import Thumbnails, thumbnail


async def _writable(service: Served) -> None:
    if service.read_only:
        raise HTTPException(403, "This server is read-only. Start it without --read-only to make changes.")


router = APIRouter(dependencies=[Depends(_writable)])


@router.post("/add", openapi_extra=schemas.body_of_inputs(schemas.LabelledInputs, labelled=True))
async def add(
    request: Request,
    service: Served,
    move: Annotated[bool, Query(description="Move an input that another class holds, instead of refusing.")] = False,
) -> Reply:
    """Teach a new class, or give a known one more examples. Sending the same ones again counts nothing twice."""
    with service.changes.place():
        kind = (await service.live.current()).kind
        async with uploads.read(request, kind, schemas.LabelledInputs) as upload:
            edit = partial(_add, class_name(upload.label), upload.inputs, move, service.thumbnails)
            return Reply(await service.changes.run(partial(service.live.change, edit)))


@router.post("/remove")
async def remove(given: schemas.Remove, service: Served) -> Reply:
    """Retire a class."""
    return await _changed(service, lambda editor: editor.remove(given.name))


@router.post("/rename")
async def rename(given: schemas.Rename, service: Served) -> Reply:
    """Rename a class. It keeps its id."""
    return await _changed(service, lambda editor: editor.rename(given.old, given.new))


@router.post("/forget")
async def forget(given: schemas.Forget, service: Served) -> Reply:
    """Take examples back."""
    return await _changed(service, lambda editor: editor.forget(given.examples))


@router.post("/move")
async def move(given: schemas.Move, service: Served) -> Reply:
    """Move examples to another class."""
    return await _changed(service, lambda editor: editor.move(given.examples, to=given.to))


@router.post("/merge")
async def merge(given: schemas.Merge, service: Served) -> Reply:
    """Give one class's examples to another, and retire it."""
    return await _changed(service, lambda editor: editor.merge(given.name, into=given.into))


@router.post("/rollback")
async def rollback(given: schemas.Rollback, service: Served) -> Reply:
    """Go back to the state after an earlier session. The history is kept."""
    return await _changed(service, lambda editor: editor.rollback(given.session))


@router.post("/calibrate")
async def calibrate(service: Served, given: schemas.Calibrate | None = None) -> Reply:
    """Set the threshold for "unknown", from left-out examples."""
    rate = (given or schemas.Calibrate()).reject_rate
    return await _changed(service, lambda editor: editor.calibrate(reject_rate=rate))


async def _changed(service: Service, edit: Callable[[Editor], Any]) -> Reply:
    with service.changes.place():
        change = partial(service.live.change, lambda editor: edit(editor) or editor.log()[-1])
        return Reply(await service.changes.run(change))


def _add(label: str, inputs: list[Item], move: bool, thumbnails: Thumbnails, editor: Editor) -> Any:
    given = {item.digest[:ID_LENGTH]: item for item in checked(Items(inputs)).items}
    strays = [one["id"] for one in editor.examples() if one["id"] in given and one["label"] != label] if move else []
    moved = editor.move(strays, to=label) if strays else None
    report = editor.add({label: inputs})
    if editor.kind == "image":
        for example, item in given.items():
            thumbnails.keep(example, thumbnail(item.open()))
    if not move:
        return report
    return report | {"moved": len(strays), "session": report["session"] or (moved and moved["session"])}
