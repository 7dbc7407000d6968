"""The manifest: the one file that says what a workspace holds. docs/reference/workspace.md describes it."""

import hashlib
import json
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, model_validator

from warpedit.catalogue.classifier import Calibration, HeadSpec
from warpedit.errors import WarpeditError
from warpedit.records import Record, Share, TuneMode, Tuning, parse

FORMAT = 3
MANIFEST = "warpedit.json"
STATE = "state"
# The only names that a manifest may give, so that it cannot point outside its folder.
STORED_NAME = r"[a-z]+-[0-9a-f]{16}\.(json|safetensors)"
Name = Annotated[str, Field(pattern=f"^{STORED_NAME}$")]
Action = Literal[
    "init", "add", "remove", "rename", "calibrate", "rollback", "forget", "move", "merge", "rebuild", "reject"
]


class Stored(Record):
    """A file in the state folder. It is named after its content, and never changes."""

    name: Name
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    size: int = Field(ge=0)


class TunedLayer(Record):
    name: str
    fingerprint: str  # of its starting weight, which finds it again when a library renames its modules


class Setup(Record):
    """What `init` or `rebuild` fixed, or the first examples of an empty workspace that is tuned."""

    library: str
    model: str | None  # a Hub id; never a local path
    licence: dict[str, str] = {}  # the base model's, as its card gives it
    head: str
    head_options: dict[str, int | float | None] = {}
    tune: TuneMode
    tuning: Tuning
    seed: int
    base_epochs: int | None = 0  # None leaves it to trials on the base set
    adaptation: str | None = None  # what they chose, in words
    layers: list[TunedLayer]
    versions: dict[str, str]
    description: Stored
    weights: Stored
    bases: Stored | None
    text_tower: Stored | None = None

    @property
    def spec(self) -> HeadSpec:
        return HeadSpec(self.head, self.head_options)

    @property
    def files(self) -> list[Stored]:
        return [one for one in (self.description, self.weights, self.bases, self.text_tower) if one]


class Accuracy(Record):
    count: int
    accuracy: Share
    base_accuracy: Share | None
    novel_accuracy: Share | None
    harmonic_mean: Share | None


class FrozenShares(NamedTuple):
    """How much of the tuned layers is protected. The fields are those of a `Session`."""

    frozen_share: float | None = None  # of all their weights
    frozen_of_freezable: float | None = None  # of the coordinates that the bases give, and so can be frozen
    frozen_by_layer: dict[str, float] = {}


class Format1State(Record):
    """The files in which format 1 kept a session's state."""

    classes: Name
    head: Name
    tuned: Name | None
    masks: Name | None


class Session(Record):
    id: str  # a hash over this session and all before it, which pruning and erasing leave alone
    number: int
    action: Action
    summary: str
    created: str
    class_count: int
    next_id: int
    setup: int = Field(default=0, ge=0)
    state: Name | Format1State | None  # None once pruned
    report: Name | None = None
    files: list[Stored] = []  # those that it needs and no earlier session does
    calibration: Calibration | None = None
    frozen_share: Share | None = None
    frozen_of_freezable: Share | None = None
    frozen_by_layer: dict[str, Share] = {}
    accuracy: Accuracy | None = None  # on the photos given to `check` or `calibrate`
    restores: int | None = None
    white: int = Field(default=0, ge=0, le=65535)  # the scale of the 16-bit frames that were learnt, if any were
    erases: bool = False  # whether it also took inputs out of the sessions before it
    withheld: bool = False  # whether it lacks forgotten inputs, which the workspace that pushed it still has


class Manifest(Record):
    setups: list[Setup]
    sessions: list[Session]

    @model_validator(mode="after")
    def _in_order(self) -> "Manifest":
        if [session.number for session in self.sessions] != list(range(len(self.sessions))):
            raise ValueError("sessions must be numbered 0, 1, 2, ...")
        if any(session.setup >= len(self.setups) for session in self.sessions):
            raise ValueError("a session names a setup that is not there")
        return self

    @property
    def setup(self) -> Setup:
        """That of the last session."""
        return self.setups[self.sessions[-1].setup]

    @property
    def kept(self) -> list[int]:
        """The numbers of the sessions that can be opened."""
        return [session.number for session in self.sessions if session.state]

    def files(self) -> dict[str, Stored]:
        return {stored.name: stored for session in self.sessions for stored in session.files}

    def up_to(self, number: int) -> "Manifest":
        sessions = self.sessions[: number + 1]
        return Manifest(setups=self.setups[: max(session.setup for session in sessions) + 1], sessions=sessions)

    def continues(self, earlier: "Manifest") -> bool:
        """Whether this history is `earlier` followed by zero or more sessions, whatever either has pruned."""
        last = earlier.sessions[-1]
        return last.number < len(self.sessions) and self.sessions[last.number].id == last.id

    def to_bytes(self) -> bytes:
        content = self.model_dump(mode="json")
        return json.dumps({"format": FORMAT, "checksum": _checksum(content), **content}).encode()


def read_manifest(data: bytes, origin: str) -> Manifest:
    try:
        content = json.loads(data)
        version = content.pop("format")
        newer = version > FORMAT
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise WarpeditError(f"{origin} is damaged: it is not a warpedit manifest. Restore it.") from error
    if newer:
        raise WarpeditError(
            f"{origin} has format version {version}, and this warpedit reads up to {FORMAT}. Upgrade warpedit."
        )
    if content.pop("checksum", None) != _checksum(content) or not content.get("sessions"):
        raise WarpeditError(f"{origin} is damaged or was edited: its checksum does not match. Restore it.")
    try:
        content = _from_format_1(content) if version == 1 else content
    except (KeyError, TypeError) as error:
        raise WarpeditError(f"{origin} is damaged: it is not a manifest of format 1. Restore it.") from error
    return parse(Manifest, content, origin)


def _from_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """A manifest of format 1 as one of today's. Its files stay as they are, and format1.py reads those.

    The ids come from the stored text alone, so that every copy of a history gets the same ones.
    """
    setup = content["setup"]
    parts = tuple(Format1State.model_fields)
    sessions = []
    seen: set[str] = set()
    chain: Any = setup
    for old in content["sessions"]:
        chain = hashlib.sha256(json.dumps([chain, old], sort_keys=True).encode()).hexdigest()[:16]
        needed = [setup[key] for key in ("description", "weights", "bases")] + [old[k] for k in (*parts, "report")]
        files = {one["name"]: one for one in needed if one and one["name"] not in seen}
        seen.update(files)
        names = {key: old[key] and old[key]["name"] for key in (*parts, "report")}
        session = {key: value for key, value in old.items() if key not in parts}
        session |= {"id": chain, "report": names.pop("report"), "state": names, "files": list(files.values())}
        if old["action"] == "rollback":
            session["restores"] = old["summary"].rpartition(" ")[2]
        sessions.append(session)
    return {"setups": [setup], "sessions": sessions}


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
