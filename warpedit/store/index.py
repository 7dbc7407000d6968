"""A session's state file: its classes, and which files hold the rest. Reading it needs no torch."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

from warpedit.catalogue.classes import ClassEntry, Classes
from warpedit.errors import WarpeditError
from warpedit.records import Record, parse
from warpedit.store import format2
from warpedit.store.manifest import Format1State, Name, Session, Setup
from warpedit.store.workspace import Workspace

Rows = list[tuple[Name, int, int]]  # a tensor as runs of rows: a file, the first row and the row after the last


class PoolFiles(Record):
    head: Name
    hashes: Name
    class_ids: list[int] | None = None  # where they are no longer those that `hashes` gives


class Inputs(Record):
    """The files of an `Examples`."""

    blocks: list[Name] = []
    moved: dict[int, list[int]] = {}
    drifts: list[tuple[int, Name]] = []


class Index(Record):
    own: Name | None = None  # the model's own classes, which seldom change
    classes: list[ClassEntry] = []
    retired: list[str] = []
    pool: PoolFiles | None = None
    examples: Inputs = Inputs()
    held_out: Inputs = Inputs()
    negatives: Inputs = Inputs()
    calibrated_on: Name | None = None  # format 2's one file of held-out inputs and negatives
    classifier: dict[str, Rows] = {}  # empty for format 1, where the pool's head gives it
    tuned: Name | None = None  # the tuned layers whole, in place of the starting ones
    changes: list[tuple[Name, Name | None]] = []  # to add to those, each under its masks
    masks: Name | None = None

    def collections(self) -> dict[str, Inputs]:
        return {"examples": self.examples, "held_out": self.held_out, "negatives": self.negatives}

    def names(self) -> Iterator[str]:
        pool = (self.pool.head, self.pool.hashes) if self.pool else ()
        rows = (name for runs in self.classifier.values() for name, _, _ in runs)
        changes = (name for pair in self.changes for name in pair)
        blocks = (name for inputs in self.collections().values() for name in inputs.blocks)
        drifts = (name for inputs in self.collections().values() for _, name in inputs.drifts)
        tuning = (self.tuned, *changes, self.masks)
        return filter(None, (self.own, *pool, *blocks, *drifts, self.calibrated_on, *rows, *tuning))

    def lineage(self, setup: Setup) -> str:
        """Equal for states whose tuned layers are equal."""
        parts = [setup.weights.name, [layer.fingerprint for layer in setup.layers], self.tuned, self.changes]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

    def put(self, workspace: Workspace) -> str:
        return workspace.files.put_json("state", self.model_dump(mode="json", exclude_defaults=True)).name


class _Classes(Record):
    classes: list[ClassEntry]


class _Hashes(Record):
    id: int
    photos: list[str] = []


class _Pooled(Record):
    classes: list[_Hashes]


def read_index(workspace: Workspace, session: Session) -> Index:
    state = workspace.session(session.number).state
    if not isinstance(state, Format1State):
        return parse(Index, format2.state(workspace.read_json(str(state))), str(state))
    entries = [
        {key: value for key, value in one.items() if key != "photos"} for one in _dicts(workspace, state.classes)
    ]
    classes = parse(_Classes, {"classes": entries}, state.classes).classes
    # The appended head kept its examples' features, though not which hash is whose.
    shots = any(one.builtin for one in classes) and not classes[-1].builtin
    pool = PoolFiles(head=state.head, hashes=state.classes)
    examples = Inputs(blocks=[state.head] if shots else [])
    return Index(classes=classes, pool=pool, examples=examples, tuned=state.tuned, masks=state.masks)


def read_classes(workspace: Workspace, index: Index) -> Classes:
    own = parse(_Classes, {"classes": workspace.read_json(index.own)}, index.own).classes if index.own else []
    return Classes(own + index.classes, workspace.current.next_id, index.retired)


def read_hashes(workspace: Workspace, name: str) -> dict[int, list[str]]:
    """The hashes of a pool's examples by class id, in the order of its rows."""
    entries = [{"id": one.get("id"), "photos": one.get("photos", [])} for one in _dicts(workspace, name)]
    return {one.id: one.photos for one in parse(_Pooled, {"classes": entries}, name).classes}


def _dicts(workspace: Workspace, name: str) -> list[dict[str, Any]]:
    entries = workspace.read_json(name)
    if not (isinstance(entries, list) and entries and all(isinstance(one, dict) for one in entries)):
        raise WarpeditError(f"{name} is not a list of classes.")
    return entries
