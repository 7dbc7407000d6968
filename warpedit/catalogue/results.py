"""What a catalogue or an editor returns, and the command line prints as JSON. At run time these are plain dicts."""

from typing import Any, Literal, NotRequired, TypedDict


class Ranked(TypedDict):
    id: int
    label: str
    score: float


class Neighbour(TypedDict):
    id: str
    label: str
    source: str | None
    similarity: float


class Prediction(TypedDict):
    input: Any  # a file name or a sentence; from a catalogue, the row number
    label: str | None  # None where a calibrated model does not know the input
    score: float
    familiarity: float
    top: list[Ranked]
    session: int  # the one that answered
    nearest: NotRequired[list[Neighbour]]


class Question(TypedDict):
    input: Any  # as in a prediction
    label: str
    score: float  # from 0 to 1


class Found(Question):
    match: bool  # whether the score is at least one half


class Failure(TypedDict):
    input: str
    error: str


class ExampleInfo(TypedDict):
    id: str
    label: str
    session: int
    source: str | None


class NegativeInfo(TypedDict):
    id: str
    label: str | None  # the class that it is not, or None for "none of the classes"
    session: int
    source: str | None


class ClassInfo(TypedDict):
    id: int
    name: str
    session: int
    examples: int


class AddedClass(TypedDict):
    id: int
    name: str
    new: bool
    added: int
    examples: int
    leave_one_out: float | None
    nearest: list[str]


class Taken(TypedDict):
    input: str
    label: str
    taken_by: str


class Forgetting(TypedDict):
    """On the photos of old classes. `before` and `after` are fractions, and `drop` is in points."""

    measured_on: str
    count: int
    before: float
    after: float
    drop: float
    taken: list[Taken]
    retired: list[str]  # classes in the data that the model no longer has


class Added(TypedDict):
    session: int | None  # None where nothing changed
    classes: list[AddedClass]
    examples: list[ExampleInfo]
    skipped: int


class AddReport(Added):
    frozen_share: float | None
    frozen_of_freezable: float | None
    forgetting: Forgetting | Literal["not measured"]
    calibration_stale: bool
    adaptation: str | None  # how a large session changed the backbone, in words


class Rejected(TypedDict):
    session: int | None  # None where all had been rejected before
    summary: str
    negatives: list[NegativeInfo]
    skipped: int


class Correction(TypedDict):
    session: int | None  # None where there was nothing to change
    summary: str
    examples: int
    removed: list[str]  # classes that are gone
    exact: bool  # whether the model is the one that no mistake would have made
    note: str | None  # why not


class Erasure(Correction):
    erased: int  # how many inputs leave the local files
    cannot_reach: list[str]  # sentences about what still holds them, or a trace of them


class Pruned(TypedDict):
    session: int
    summary: str
    first_kept: int
    freed_bytes: int


class Rebuilt(TypedDict):
    session: int
    summary: str
    examples: int
    missing: int


class Scores(TypedDict):
    """Accuracies as fractions; None where no input belongs to the group."""

    count: int
    accuracy: float
    base_accuracy: float | None
    novel_accuracy: float | None
    harmonic_mean: float | None
    per_class: dict[str, float]


class Mistake(TypedDict):
    input: Any  # as in a prediction
    label: str
    predicted: str


class Evaluation(Scores):
    confusion: dict[str, dict[str, int]]  # [true class][predicted class]; pairs that never occur are left out
    mistakes: list[Mistake]
    # Where inputs of no class were given too. An answer is a label that is not "unknown".
    negatives: NotRequired[int]
    precision: NotRequired[float | None]  # the share of all answers that are right
    recall: NotRequired[float]  # the share of the labelled inputs that get the right answer


class Confusion(TypedDict):
    label: str
    taken_for: str
    count: int
    of: int
    examples: list[str]  # the ids of those that were mistaken


class LogEntry(TypedDict):
    session: int
    action: str
    summary: str
    created: str
    classes: int
    frozen_share: float | None
    frozen_of_freezable: float | None
    accuracy: dict[str, Any] | None
    calibration: dict[str, Any] | None
    restores: int | None
    pruned: bool
