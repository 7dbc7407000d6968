"""Routes that leave the workspace as it is."""

import tempfile
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Annotated, Literal

from fastapi import APIRouter, Query, Request
from starlette.concurrency import run_in_threadpool
from starlette.responses import StreamingResponse

from warpedit.editor import Editor
from warpedit.errors import WarpeditError, listing
from warpedit.limits import MAX_CLASSES
from warpedit.serve import uploads
from warpedit.serve.limits import MAX_NEAREST
from warpedit.serve.replies import Reply
from warpedit.serve.schemas import Answer, Inference, Inputs, Parameters, Score, Unreadable, body_of_inputs
from warpedit.serve.service import Served

router = APIRouter()


@router.post("/predict", response_model=list[Answer | Unreadable], openapi_extra=body_of_inputs(Inputs))
async def predict(
    request: Request,
    service: Served,
    top: Annotated[int, Query(ge=1, description="How many classes to rank.")] = 5,
    explain: Annotated[int, Query(ge=0, le=MAX_NEAREST, description="How many nearest examples to list.")] = 0,
    keep_going: Annotated[bool, Query(description="Report an unreadable input, and answer the rest.")] = False,
) -> Reply:
    """Classify photos or sentences. The reply has one answer for each, in order."""
    with service.predictions.place():
        editor = await service.live.current()
        async with uploads.read(request, editor.kind, Inputs) as upload:
            answers = await service.batcher.predict(editor, upload.inputs, top, explain)
    return Reply(answers if keep_going else _all_read(answers))


@router.post("/", response_model=list[Score] | list[list[Score]], openapi_extra=body_of_inputs(Inference))
async def infer(request: Request, service: Served) -> Reply:
    """Classify by the Hugging Face inference protocol, as InferenceClient does."""
    with service.predictions.place():
        editor = await service.live.current()
        async with uploads.read(request, editor.kind, Inference) as upload:
            parameters = getattr(upload.json, "parameters", None) or Parameters()
            answers = await service.batcher.predict(editor, upload.inputs, parameters.top_k or MAX_CLASSES, 0)
    ranks = [[{"label": one["label"], "score": one["score"]} for one in answer["top"]] for answer in _all_read(answers)]
    listed = len(ranks) > 1 or (upload.json is not None and isinstance(upload.json.inputs, list))
    return Reply(ranks if listed or editor.kind == "text" else ranks[0])


@router.get("/health")
async def health(service: Served) -> Reply:
    """The session in use, and the progress of the change that is being made, if any."""
    change, editor = service.changes.progress, await service.live.current()
    latest, problem = editor.log()[-1], service.live.problem
    status = {"status": "stale" if problem else "ok", "problem": problem, "read_only": service.read_only}
    return Reply(
        status | {"kind": editor.kind, "change": change} | {key: latest[key] for key in ("session", "classes")}
    )


@router.get("/classes")
async def classes(service: Served) -> Reply:
    """List the classes."""
    return Reply((await service.live.current()).classes())


@router.get("/log")
async def log(service: Served) -> Reply:
    """List the sessions, oldest first."""
    return Reply((await service.live.current()).log())


@router.get("/examples")
async def examples(service: Served, name: Annotated[str | None, Query(description="Only this class.")] = None) -> Reply:
    """List the examples."""
    return Reply(await run_in_threadpool((await service.live.current()).examples, name))


@router.get("/confusions")
async def confusions(service: Served) -> Reply:
    """List the classes whose examples, when left out, are taken for another class. The worst come first."""
    return Reply(await run_in_threadpool((await service.live.current()).confusions))


@router.get("/export", response_class=StreamingResponse, responses={200: {"content": {"application/zip": {}}}})
async def export(
    service: Served,
    format: Literal["stock", "onnx", "app"] = "stock",
    int8: Annotated[bool, Query(description="Quantise the app format.")] = False,
) -> StreamingResponse:
    """Download an ordinary model, as a zip."""
    with service.exports.place():
        editor = await service.live.current()
        archive = await service.exports.run(partial(_zipped, editor, format, int8))
    name = f"model-{format}{'-int8' * int8}-session-{editor.log()[-1]['session']}.zip"
    headers = {"Content-Disposition": f'attachment; filename="{name}"', "Content-Length": str(archive.tell())}
    return StreamingResponse(_drained(archive), headers=headers, media_type="application/zip")


def _all_read(answers: list[dict]) -> list[dict]:
    if faults := [f"{answer['input']:.100}: {answer['error']}" for answer in answers if "error" in answer]:
        raise WarpeditError(f"{len(faults)} input(s) cannot be read:{listing(faults, most=20)}")
    return answers


def _zipped(editor: Editor, format: str, int8: bool) -> IO[bytes]:
    """In a file with no name, which goes when it is closed, however the download ends."""
    with tempfile.TemporaryDirectory(prefix="warpedit-") as scratch:
        out = Path(scratch) / "model"
        editor.export(out, format=format, int8=int8)
        file = tempfile.TemporaryFile()  # noqa: SIM115
        with zipfile.ZipFile(file, "w") as archive:  # weights hardly compress
            for path in sorted(out.rglob("*")):
                archive.write(path, path.relative_to(out))
    return file


def _drained(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        yield from iter(partial(file.read, 2**20), b"")
