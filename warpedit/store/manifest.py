"""The manifest: the one file that says what a workspace holds. docs/format.md describes it."""

import hashlib
import json
from typing import Any, Literal

from pydantic import Field, model_validator

from warpedit.errors import WarpeditError
from warpedit.records import Calibration, HeadName, Record, Share, TuneMode, Tuning, parse

FORMAT = 1
MANIFEST = "warpedit.json"
STATE = "state"
# The only names that a manifest may give, so that it cannot point outside its folder.
STORED_NAME = r"[a-z]+-[0-9a-f]{16}\.(json|safetensors)"


class Stored(Record):
    """A file in the state folder. It is named after its content, and never changes."""

    name: str = Field(pattern=f"^{STORED_NAME}$")
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    size: int = Field(ge=0)


class TunedLayer(Record):
    name: str
    fingerprint: str  # of its starting weight, which finds it again when a library renames its modules


class Setup(Record):
    """What `init` fixed."""

    library: Literal["timm", "transformers"]
    model: str | None  # a Hub id; never a local path
    head: HeadName
    tune: TuneMode
    tuning: Tuning
    seed: int
    layers: list[TunedLayer]
    versions: dict[str, str]
    description: Stored
    weights: Stored
    bases: Stored | None


class Accuracy(Record):
    count: int
    accuracy: Share
    base_accuracy: Share | None
    novel_accuracy: Share | None
    harmonic_mean: Share | None


class Session(Record):
    """The whole state after one change, so that any session opens without the others."""

    number: int
    action: Literal["init", "add", "remove", "rename", "calibrate", "rollback"]
    summary: str
    created: str
    class_count: int
    next_id: int
    classes: Stored
    head: Stored
    tuned: Stored | None
    masks: Stored | None
    report: Stored | None
    calibration: Calibration | None
    frozen_share: Share | None
    frozen_by_layer: dict[str, Share]
    accuracy: Accuracy | None  # on the photos given to --check or calibrate


class Manifest(Record):
    setup: Setup
    sessions: list[Session]

    @model_validator(mode="after")
    def _numbered_in_order(self) -> "Manifest":
        if [session.number for session in self.sessions] != list(range(len(self.sessions))):
            raise ValueError("sessions must be numbered 0, 1, 2, ...")
        return self

    def files(self, sessions: list[Session] | None = None) -> dict[str, Stored]:
        """The files of the setup and of `sessions`, which default to all."""
        owners = [self.setup, *(self.sessions if sessions is None else sessions)]
        return {value.name: value for owner in owners for _, value in owner if isinstance(value, Stored)}

    def up_to(self, number: int) -> "Manifest":
        return Manifest(setup=self.setup, sessions=self.sessions[: number + 1])

    def continues(self, earlier: "Manifest") -> bool:
        """Whether this history is `earlier` followed by zero or more sessions."""
        return self.up_to(len(earlier.sessions) - 1) == earlier

    def to_bytes(self) -> bytes:
        content = self.model_dump(mode="json")
        return json.dumps({"format": FORMAT, "checksum": _checksum(content), **content}, indent=1).encode()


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
    return parse(Manifest, content, origin)


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
