"""From a request's body to inputs. A client's string is only ever content, never a path or a URL."""

import base64
import io
from collections.abc import AsyncIterator, Iterable, Sized
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PureWindowsPath
from typing import TypeVar

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from python_multipart.exceptions import FormParserError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request

from warpedit.data.items import Item, SharedDepth
from warpedit.data.sources import read_items
from warpedit.errors import WarpeditError
from warpedit.limits import MAX_NAME_LENGTH
from warpedit.serve.schemas import MAX_INPUTS, Arguments, Inference, Inputs, LabelledInputs

Given = TypeVar("Given", bound=Arguments)


@dataclass(frozen=True)
class Upload:
    inputs: list[Item]
    label: str | None = None
    json: Inputs | None = None


@asynccontextmanager
async def read(request: Request, kind: str, json: type[Inputs]) -> AsyncIterator[Upload]:
    """The inputs of a multipart form, of JSON in the form `json`, or of a bare body, for a model of that `kind`."""
    media = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media == "multipart/form-data":
        form = await _form(request)
        try:
            parse = partial(_from_form, form, kind, json)
            yield await run_in_threadpool(parse) if kind == "text" else parse()  # a table may take long to read
        finally:
            await form.close()
        return
    if not (body := await request.body()):
        raise WarpeditError(f"The request is empty. Send {'sentences' if kind == 'text' else 'photos'} in its body.")
    if kind == "image":
        bare = media != "application/json" and not body.startswith(b"{")
    elif media.startswith("image/"):
        raise WarpeditError("This model reads text, and the request holds a photo.")
    else:
        bare = media == "text/plain" or (not media and json is not Inference)
    if not bare:
        yield _from_json(body, kind, json)
    elif json is LabelledInputs:
        raise WarpeditError("Send a multipart form with a label and files, or JSON with a label and inputs.")
    else:
        yield Upload([_photo(0, body) if kind == "image" else _sentence(0, _text(body))])


@asynccontextmanager
async def read_page_form(request: Request, json: type[Given]) -> AsyncIterator[tuple[Given, list[Item]]]:
    """The page's form: `arguments`, a file of JSON in the form `json`, and `files`, named by their relative paths."""
    form = await _form(request, MAX_INPUTS + 1)
    try:
        arguments = form.get("arguments")
        files = [value for value in form.getlist("files") if isinstance(value, UploadFile)]
        if not isinstance(arguments, UploadFile):
            raise HTTPException(422, "The form needs a file called arguments.")
        try:
            given = json.model_validate_json(_content(arguments))
        except ValidationError as error:
            raise RequestValidationError(error.errors()) from error
        yield given, _on_one_scale([Item(file.filename or "photo", partial(_content, file)) for file in files])
    finally:
        await form.close()


def named_file(name: str, content: bytes) -> io.BytesIO:
    """The readers tell a table from a list of sentences by a file's name."""
    file = io.BytesIO(content)
    file.name = name
    return file


def sentences(texts: Iterable[str]) -> list[Item]:
    return [_sentence(index, text) for index, text in enumerate(texts)]


async def _form(request: Request, max_files: int = MAX_INPUTS) -> FormData:
    try:
        return await request.form(max_files=max_files, max_fields=MAX_INPUTS + 1)
    except HTTPException as error:
        if error.detail.startswith("Too many"):
            raise _too_many() from error
        raise
    except FormParserError as error:  # older versions of Starlette let it through
        raise HTTPException(400, f"The form cannot be read: {error}") from error


def _from_form(form: FormData, kind: str, json: type[Inputs]) -> Upload:
    fields = ["label"] * ("label" in json.model_fields) + ["files"] + ["texts"] * (kind == "text")
    inputs: list[Item] = []
    labels = []
    for field, value in form.multi_items():
        if field not in fields:
            raise WarpeditError(f"The form has a field {field[:100]!r}. It takes only {' and '.join(fields)}.")
        if isinstance(value, str) == (field == "files"):
            raise WarpeditError(f"The field {field!r} must {'be' if field == 'files' else 'not be'} an uploaded file.")
        if isinstance(value, str):
            if field == "label":
                labels.append(value)
            else:
                inputs.append(_sentence(len(inputs), value))
            continue
        name = PureWindowsPath(value.filename or "").name[-MAX_NAME_LENGTH:] or f"file {len(inputs)}"
        if kind == "image":
            inputs.append(Item(name, partial(_content, value)))
        else:
            lines = read_items([named_file(name, _content(value))], kind=kind, labelled=False).items
            _check_count([*inputs, *lines])
            inputs += map(_named_by_itself, lines)
    if len(labels) > 1 or (json is LabelledInputs and not labels):
        raise WarpeditError(f"The form needs one label, the class's name, and has {len(labels)}.")
    _check_count(inputs)
    return Upload(_on_one_scale(inputs), labels[0] if labels else None)


def _from_json(body: bytes, kind: str, json: type[Inputs]) -> Upload:
    try:
        given = json.model_validate_json(body)
    except ValidationError as error:
        if error.errors()[0]["type"] == "json_invalid":
            hint = "A bare sentence needs Content-Type: text/plain." if kind == "text" else "Check its Content-Type."
            raise WarpeditError(f"The body is not JSON. {hint}") from error
        raise RequestValidationError(error.errors()) from error
    values = [given.inputs] if isinstance(given.inputs, str) else given.inputs
    _check_count(values)
    if kind == "text":
        inputs = sentences(values)
    else:
        inputs = _on_one_scale([_photo(index, _base64(index, value)) for index, value in enumerate(values)])
    return Upload(inputs, getattr(given, "label", None), given)


def _on_one_scale(inputs: list[Item]) -> list[Item]:
    """The 16-bit frames of one request share a scale, as those of one folder do."""
    depth = SharedDepth(inputs.copy)
    return [replace(item, depth=depth) if item.kind == "image" else item for item in inputs]


def _base64(index: int, value: str) -> bytes:
    encoded = value.partition(",")[2] if value.startswith("data:") else value
    try:
        return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError as error:
        raise WarpeditError(f"Input {index} is not a photo in base64. The server reads no paths or URLs.") from error


def _text(body: bytes) -> str:
    try:
        return body.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise WarpeditError("The body is not UTF-8 text, which is what this model reads.") from error


def _content(upload: UploadFile) -> bytes:
    upload.file.seek(0)
    return upload.file.read()


def _photo(index: int, data: bytes) -> Item:
    return Item(f"image {index}", lambda: data, in_memory=True)


def _sentence(index: int, text: str) -> Item:
    return Item(text if text.strip() else f"sentence {index}", lambda: text, kind="text")


def _named_by_itself(line: Item) -> Item:
    """An answer quotes its sentence. An error names the line."""
    try:
        return replace(line, origin=line.open())
    except WarpeditError:
        return line


def _check_count(inputs: Sized) -> None:
    if not inputs:
        raise WarpeditError("The request holds nothing to read. Send at least one photo or sentence.")
    if len(inputs) > MAX_INPUTS:
        raise _too_many()


def _too_many() -> HTTPException:
    return HTTPException(413, f"The request is past the limit of {MAX_INPUTS:,} inputs. Send fewer at a time.")
