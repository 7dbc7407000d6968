"""The documented routes. Those that make a change reply once it is on disk."""

import json
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from scipy.special import expit
from starlette.concurrency import run_in_threadpool
from starlette.responses import PlainTextResponse, StreamingResponse

from warpedit.data.items import Item, Items, checked, class_name
from warpedit.editor import Editor
from warpedit.errors import WarpeditError, listing
from warpedit.limits import MAX_CLASSES
from warpedit.serve import schemas, uploads
from warpedit.serve.overview import Overview, example_id
from warpedit.serve.replies import Reply
from warpedit.serve.schemas import MAX_NEAREST, Answer, Inference, Inputs, Parameters, Score, Unreadable, body_of_inputs
from warpedit.serve.service import Library, Served, Service, admit_change
from warpedit.serve.teaching import names_builtin
from warpedit.store.disk import scratch_folder

SESSION_HEADER = "Warpedit-Session"
UNPOOLED_HEADER = "Warpedit-Unpooled"

reading = APIRouter()
changing = APIRouter(dependencies=[Depends(admit_change)])

Expected = Annotated[int | None, Query(ge=0, description="Refuse with 409 unless this is the last session.")]


@reading.post("/predict", response_model=list[Answer | Unreadable], openapi_extra=body_of_inputs(Inputs))
async def predict(
    request: Request,
    service: Served,
    top: Annotated[int, Query(ge=1, description="How many classes to rank.")] = 5,
    explain: Annotated[int, Query(ge=0, le=MAX_NEAREST, description="How many nearest examples to list.")] = 0,
    keep_going: Annotated[bool, Query(description="Report an unreadable input, and answer the rest.")] = False,
) -> Reply:
    """Classify photos or sentences. The reply has one answer for each, in order."""
    with service.predictions.reserve():
        current = await service.live.current()
        async with uploads.read(request, current.editor.kind, Inputs) as upload:
            answers = await service.batcher.predict(current.editor, upload.inputs, top, explain)
    if not keep_going:
        _refuse_unreadable(answers)
    service.metrics.count_answers(answers)
    return Reply(answers, headers={SESSION_HEADER: str(current.session)})


@reading.post("/", response_model=list[Score] | list[list[Score]], openapi_extra=body_of_inputs(Inference))
async def infer(request: Request, service: Served) -> Reply:
    """Classify by the Hugging Face inference protocol, as InferenceClient does."""
    with service.predictions.reserve():
        current = await service.live.current()
        editor = current.editor
        async with uploads.read(request, editor.kind, Inference) as upload:
            parameters = getattr(upload.json, "parameters", None) or Parameters()
            top = parameters.top_k or MAX_CLASSES
            function = parameters.function_to_apply or "softmax"
            if function == "softmax":
                answers = await service.batcher.predict(editor, upload.inputs, top, 0)
            else:
                job = partial(_scored_otherwise, editor, upload.inputs, top, function)
                answers = await service.predictions.run(job)
    _refuse_unreadable(answers)
    service.metrics.count_answers(answers)
    ranks = [[{"label": one["label"], "score": one["score"]} for one in answer["top"]] for answer in answers]
    listed = len(ranks) > 1 or (upload.json is not None and isinstance(upload.json.inputs, list))
    return Reply(ranks if listed or editor.kind == "text" else ranks[0], headers={SESSION_HEADER: str(current.session)})


@reading.get("/health")
async def health(service: Served) -> Reply:
    """The session in use, and the progress of the change that is being made, if any."""
    change = service.changes.progress  # first, so that a change that has just ended is in the session
    current = await service.live.current()
    return Reply(
        {
            "status": "stale" if service.live.problem else "ok",
            "problem": service.live.problem,
            "read_only": service.read_only,
            "kind": current.editor.kind,
            "change": change,
            "session": current.session,
            "classes": current.log[-1]["classes"],
        }
    )


@reading.get("/metrics", response_class=PlainTextResponse)
async def metrics(service: Served) -> PlainTextResponse:
    """Requests, their latency and the share of unknown answers, for Prometheus."""
    service.metrics.session.set((await service.live.current()).session)
    return PlainTextResponse(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@reading.get("/classes")
async def classes(service: Served) -> Reply:
    """List the classes."""
    return Reply((await service.live.editor()).classes())


@reading.get("/log")
async def log(service: Served) -> Reply:
    """List the sessions, oldest first."""
    return Reply((await service.live.current()).log)


@reading.get("/examples")
async def examples(
    service: Served,
    name: Annotated[str | None, Query(description="Only this class.")] = None,
    rejected: Annotated[bool, Query(description="List the rejected inputs instead.")] = False,
) -> Reply:
    """List the examples."""
    return Reply(await run_in_threadpool((await service.live.editor()).examples, name, rejected=rejected))


@reading.get("/find", response_model=list[schemas.Match])
async def find(
    service: Served,
    library: Library,
    label: Annotated[str | None, Query(description="Only this class.")] = None,
    top: Annotated[int, Query(ge=1, le=schemas.MAX_MATCHES, description="How many to list.")] = 50,
) -> Reply:
    """List the best matches in the server's library. It waits until the library has been read."""
    with service.predictions.reserve():
        editor = await service.live.editor()
        scan = await library.scan_for(editor)
        return Reply(await run_in_threadpool(editor.find, scan.library, label=label, top=top))


@reading.get("/review", response_model=list[schemas.Question])
async def review(
    service: Served,
    library: Library,
    count: Annotated[int, Query(ge=1, le=schemas.MAX_INPUTS, description="How many to list.")] = 20,
) -> Reply:
    """List the questions about the server's library that are most worth asking."""
    with service.predictions.reserve():
        editor = await service.live.editor()
        scan = await library.scan_for(editor)
        return Reply(await run_in_threadpool(editor.review, scan.library, count=count))


@reading.get("/confusions")
async def confusions(service: Served) -> Reply:
    """List the classes whose examples, when left out, are taken for another class. The worst come first."""
    current = await service.live.current()
    return Reply(await run_in_threadpool(lambda: current.confusions))


@reading.get("/export", response_class=StreamingResponse, responses={200: {"content": {"application/zip": {}}}})
async def export(
    service: Served,
    format: Literal["stock", "onnx", "app"] = "stock",
    int8: Annotated[bool, Query(description="Quantise the app format.")] = False,
) -> StreamingResponse:
    """Download an ordinary model, as a zip."""
    with service.exports.reserve():
        current = await service.live.current()
        archive, unpooled = await service.exports.run(partial(_zipped, current.editor, format, int8))
    name = f"model-{format}{'-int8' * int8}-session-{current.session}.zip"
    headers = {"Content-Disposition": f'attachment; filename="{name}"', "Content-Length": str(archive.tell())}
    if unpooled:
        headers[UNPOOLED_HEADER] = json.dumps({"count": len(unpooled), "first": [one[:60] for one in unpooled[:5]]})
    return StreamingResponse(_drained(archive), headers=headers, media_type="application/zip")


@changing.post("/add", openapi_extra=body_of_inputs(schemas.LabelledInputs))
async def add(
    request: Request,
    service: Served,
    move: Annotated[bool, Query(description="Move an input that another class holds, instead of refusing.")] = False,
    top_up: Annotated[bool, Query(description="Let the label mean one of the model's own classes.")] = False,
    expected_session: Expected = None,
) -> Reply:
    """Teach a new class, or give a known one more examples. Sending the same ones again counts nothing twice."""
    kind = (await service.live.editor()).kind
    async with uploads.read(request, kind, schemas.LabelledInputs) as upload:
        inputs = (await service.changes.run(partial(checked, Items(upload.inputs)))).items
        edit = partial(_add, class_name(upload.label), inputs, move, top_up)
        return Reply(await service.change(edit, expected_session, inputs))


@changing.post("/reject", openapi_extra=body_of_inputs(schemas.RejectedInputs))
async def reject(request: Request, service: Served, expected_session: Expected = None) -> Reply:
    """Say that inputs belong to none of the classes, or not to the one that `label` names."""
    kind = (await service.live.editor()).kind
    async with uploads.read(request, kind, schemas.RejectedInputs) as upload:
        inputs = (await service.changes.run(partial(checked, Items(upload.inputs)))).items
        report = await service.change(lambda editor: editor.reject(inputs, upload.label), expected_session, inputs)
    return Reply(report)


@changing.post("/remove")
async def remove(given: schemas.Remove, service: Served, expected_session: Expected = None) -> Reply:
    """Retire a class."""
    return await _changed(service, expected_session, lambda editor: editor.remove(given.name, erase=given.erase))


@changing.post("/rename")
async def rename(given: schemas.Rename, service: Served, expected_session: Expected = None) -> Reply:
    """Rename a class. It keeps its id."""
    return await _changed(service, expected_session, lambda editor: editor.rename(given.old, given.new))


@changing.post("/forget")
async def forget(given: schemas.Forget, service: Served, expected_session: Expected = None) -> Reply:
    """Take back examples or rejected inputs."""
    return await _changed(service, expected_session, lambda editor: editor.forget(given.examples, erase=given.erase))


@changing.post("/move")
async def move(given: schemas.Move, service: Served, expected_session: Expected = None) -> Reply:
    """Move examples to another class."""
    return await _changed(service, expected_session, lambda editor: editor.move(given.examples, to=given.to))


@changing.post("/merge")
async def merge(given: schemas.Merge, service: Served, expected_session: Expected = None) -> Reply:
    """Give one class's examples to another, and retire it."""
    return await _changed(service, expected_session, lambda editor: editor.merge(given.name, into=given.into))


@changing.post("/rollback")
async def rollback(given: schemas.Rollback, service: Served, expected_session: Expected = None) -> Reply:
    """Go back to the state after an earlier session. The history is kept."""
    return await _changed(service, expected_session, lambda editor: editor.rollback(given.session))


@changing.post("/calibrate")
async def calibrate(
    service: Served, given: schemas.Calibrate | None = None, expected_session: Expected = None
) -> Reply:
    """Set the threshold for "unknown", from left-out examples."""
    rate = (given or schemas.Calibrate()).reject_rate
    return await _changed(service, expected_session, lambda editor: editor.calibrate(reject_rate=rate))


async def _changed(service: Service, expected_session: int | None, edit: Callable[[Editor], Any]) -> Reply:
    """Replies with the edit's report, or with the new session where it has none."""
    return Reply(await service.change(lambda editor: edit(editor) or editor.log()[-1], expected_session))


def _add(label: str, inputs: list[Item], move: bool, top_up: bool, editor: Editor) -> Any:
    if not move:
        return editor.add({label: inputs}, top_up=top_up)
    if not top_up and names_builtin(Overview(editor), label):
        raise WarpeditError(f"{label!r} is one of the model's own classes. If these are examples of it, pass `top_up`.")
    given = {example_id(item) for item in inputs}
    strays = [one["id"] for one in editor.examples() if one["id"] in given and one["label"] != label]
    moved_in = editor.move(strays, to=label)["session"] if strays else None
    report = editor.add({label: inputs}, top_up=top_up)
    return report | {"moved": len(strays), "session": report["session"] or moved_in}


def _scored_otherwise(editor: Editor, inputs: list[Item], top: int, function: str) -> list[Any]:
    """Predictions whose ranked scores are the logits, or with the `function` "sigmoid" the sigmoid of each."""
    catalogue = editor.catalogue()
    vectors = editor.embed(inputs)
    answers = catalogue.predict(vectors, top=top)
    logits = catalogue.logits(vectors)
    columns = {entry["id"]: column for column, entry in enumerate(catalogue.classes())}
    for answer, scores in zip(answers, expit(logits) if function == "sigmoid" else logits, strict=True):
        for ranked in answer["top"]:
            ranked["score"] = float(scores[columns[ranked["id"]]])
    return answers


def _refuse_unreadable(answers: list[dict]) -> None:
    if faults := [f"{answer['input']:.100}: {answer['error']}" for answer in answers if "error" in answer]:
        raise WarpeditError(f"{len(faults)} input(s) cannot be read:{listing(faults, most=20)}")


def _zipped(editor: Editor, format: str, int8: bool) -> tuple[IO[bytes], list[str]]:
    """The zip, and the export's `unpooled`. The file has no name, so it goes however the download ends."""
    with scratch_folder() as scratch:
        out = scratch / "model"
        report = editor.export(out, format=format, int8=int8)
        file = tempfile.TemporaryFile()  # noqa: SIM115
        with zipfile.ZipFile(file, "w") as archive:  # weights hardly compress
            for path in sorted(out.rglob("*")):
                archive.write(path, path.relative_to(out))
    return file, report["unpooled"]


def _drained(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        yield from iter(partial(file.read, 2**20), b"")
