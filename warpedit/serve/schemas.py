"""What the routes take and give, as the OpenAPI spec shows it."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from warpedit.serve.limits import MAX_INPUTS

EXAMPLE_ID = "^[0-9a-f]{12}(-[0-9]{1,9})?$"

Name = Annotated[str, Field(min_length=1, max_length=1000, description="A class's name, or '#' and its id.")]
Ids = Annotated[
    list[Annotated[str, Field(pattern=EXAMPLE_ID)]],
    Field(min_length=1, max_length=MAX_INPUTS, description="Ids from /examples."),
]


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Remove(Arguments):
    name: Name


class Rename(Arguments):
    old: Name
    new: Name


class Forget(Arguments):
    examples: Ids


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


class Parameters(Arguments):
    top_k: int | None = Field(default=5, ge=1, description="How many classes to rank; null ranks them all.")
    function_to_apply: Literal["softmax"] | None = None


class Inference(Inputs):
    parameters: Parameters | None = None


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
    nearest: list[Neighbour] = []


class Unreadable(Failure):
    input: str


def body_of_inputs(json: type[Inputs], *, labelled: bool = False) -> dict[str, Any]:
    """The spec of a body that `uploads.read` takes. FastAPI describes only one media type a route."""
    schema, binary = json.model_json_schema(), {"type": "string", "format": "binary"}
    if inner := schema.pop("$defs", None):
        schema["properties"]["parameters"] = inner["Parameters"]
    fields: dict[str, Any] = {
        "files": {"type": "array", "items": binary, "description": "Photos, or text files with a sentence a line."},
        "texts": {"type": "array", "items": {"type": "string"}, "description": "Sentences."},
    }
    form: dict[str, Any] = {"type": "object", "properties": fields}
    content = {"multipart/form-data": form, "application/json": schema}
    if labelled:
        fields["label"], form["required"] = schema["properties"]["label"], ["label"]
    else:
        content["application/octet-stream"] = binary | {"description": "One photo."}
        content["text/plain"] = {"type": "string", "description": "One sentence."}
    return {"requestBody": {"required": True, "content": {kind: {"schema": one} for kind, one in content.items()}}}
