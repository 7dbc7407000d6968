"""What the routes take and give, as the OpenAPI spec shows it, and their limits."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

MAX_BODY_BYTES = 100 * 10**6
MAX_INPUTS = 1000  # photos or sentences in one request
MAX_PREDICTIONS = 256  # requests under way at once, and likewise below
MAX_CHANGES = 32
MAX_EXPORTS = 4
MAX_NEAREST = 100
MAX_MATCHES = 100_000
MAX_STALL_SECONDS = 15  # that an upload may fall behind the rate below
MIN_BYTES_PER_SECOND = 1000

EXAMPLE_ID = "^[0-9a-f]{12}(-[0-9]{1,9})?$"

Name = Annotated[str, Field(min_length=1, max_length=1000, description="A class's name, or '#' and its id.")]
Ids = Annotated[
    list[Annotated[str, Field(pattern=EXAMPLE_ID)]],
    Field(min_length=1, max_length=MAX_INPUTS, description="Ids from /examples."),
]
Erase = Annotated[bool, Field(description="Also take it out of every local file. That cannot be undone.")]


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Remove(Arguments):
    name: Name
    erase: Erase = False


class Rename(Arguments):
    old: Name
    new: Name


class Forget(Arguments):
    examples: Ids
    erase: Erase = False


class Move(Arguments):
    examples: Ids
    to: Name


class Merge(Arguments):
    name: Name
    into: Name


class Rollback(Arguments):
    session: int = Field(ge=0, description="A number from /log.")


class Calibrate(Arguments):
    reject_rate: float = Field(default=0.05, ge=0, lt=1, description="The share of known inputs to call unknown.")


class Inputs(Arguments):
    inputs: str | list[str] = Field(description="Sentences, or photos in base64.")


class LabelledInputs(Inputs):
    label: Name


class RejectedInputs(Inputs):
    label: Name | None = Field(default=None, description="The class that they are not. Without it, they are of none.")


class Parameters(Arguments):
    top_k: int | None = Field(default=5, ge=1, description="How many classes to rank; null ranks them all.")
    function_to_apply: Literal["softmax", "sigmoid", "none"] | None = Field(
        default=None, description="What turns the logits into scores. The default is softmax."
    )
    truncation: bool | Literal["longest_first", "only_first"] | None = Field(
        default=None, description="A sentence is always cut to the length that the model reads."
    )
    padding: bool | str | None = Field(default=None, description="Padding never changes an answer.")


class Inference(Inputs):
    parameters: Parameters | None = None
    options: dict[str, Any] | None = Field(
        default=None, description="Such as wait_for_model and use_cache. The model is loaded, and nothing is cached."
    )


class Drop(Arguments):
    """From the page, beside the dropped files that it sends."""

    names: list[str]  # of those that it does not send
    labelled: bool


class Teach(Arguments):
    """From the page, beside its photos."""

    labels: list[Name] = Field(max_length=MAX_INPUTS)  # one for each input
    texts: list[str] = []
    move: bool = False
    top_up: bool = False


class Answers(Arguments):
    """From the page, about rows of the library."""

    scan: str
    rows: list[Annotated[int, Field(ge=0)]] = Field(min_length=1, max_length=MAX_INPUTS)
    label: Name
    is_yes: bool


class Failure(BaseModel):
    error: str


class Score(BaseModel):
    label: str
    score: float


class Ranked(Score):
    id: int


class Neighbour(BaseModel):
    id: str
    label: str
    source: str | None
    similarity: float


class Answer(BaseModel):
    input: str
    label: str | None = Field(description="Null is unknown.")
    score: float
    top: list[Ranked]
    familiarity: float
    session: int = Field(description="The session that answered.")
    nearest: list[Neighbour] = []


class Question(Score):
    input: str


class Match(Question):
    match: bool


class Unreadable(Failure):
    input: str


def body_of_inputs(json: type[Inputs]) -> dict[str, Any]:
    """The spec of a body that `uploads.read` takes. FastAPI describes only one media type a route."""
    schema = json.model_json_schema()
    binary = {"type": "string", "format": "binary"}
    if inner := schema.pop("$defs", None):
        schema["properties"]["parameters"] = inner["Parameters"]
    fields: dict[str, Any] = {
        "files": {"type": "array", "items": binary, "description": "Photos, or text files with a sentence a line."},
        "texts": {"type": "array", "items": {"type": "string"}, "description": "Sentences."},
    }
    form: dict[str, Any] = {"type": "object", "properties": fields}
    content = {"multipart/form-data": form, "application/json": schema}
    if "label" in json.model_fields:
        fields["label"] = schema["properties"]["label"]
    if json is LabelledInputs:
        form["required"] = ["label"]
    else:
        content["application/octet-stream"] = binary | {"description": "One photo."}
        content["text/plain"] = {"type": "string", "description": "One sentence."}
    return {"requestBody": {"required": True, "content": {kind: {"schema": one} for kind, one in content.items()}}}
