"""A session's state file: its classes, and which files hold the rest. Reading it needs no torch."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

import numpy as np

from warpedit.catalogue.classes import ClassEntry, Classes
from warpedit.catalogue.examples import rehash
from warpedit.errors import WarpeditError
from warpedit.records import Record, parse
from warpedit.store import format2
from warpedit.store.codec import put_arrays, read_arrays
from warpedit.store.manifest import Format1State, Name, Session, Setup
from warpedit.store.workspace import Workspace

Rows = list[tuple[Name, int, int]]  # a tensor as runs of rows: a file, the first row and the row after the last
ClassIds = list[int] | Name  # one for each input of a block, or a file of many

CONCEALED = "sha256:"  # begins a retired name of which only a hash is kept

# Long lists are kept in files of their own, so that a session stores only the part that it changed.
_CLASSES_IN_A_FILE = 128
_MOST_LISTED_IDS = 128


class PoolFiles(Record):
    head: Name
    hashes: Name
    class_ids: list[int] | None = None  # where they are no longer those that `hashes` gives


class Inputs(Record):
    """The files of an `Examples`."""

    blocks: list[Name] = []
    moved: dict[int, ClassIds] = {}  # by the block's position
    drifts: list[tuple[int, Name]] = []

    def names(self) -> list[str]:
        moved = [one for one in self.moved.values() if isinstance(one, str)]
        return [*self.blocks, *moved, *(name for _, name in self.drifts)]


class Index(Record):
    class_files: list[Name] = []
    classes: list[ClassEntry] = []  # those that follow the files' classes
    retired: list[str] = []
    pool: PoolFiles | None = None
    examples: Inputs = Inputs()
    held_out: Inputs = Inputs()
    negatives: Inputs = Inputs()
    calibrated_on: Name | None = None  # format 2's one file of held-out inputs and negatives
    classifier: dict[str, Rows] = {}  # empty for format 1, where the pool's head gives it
    refit: bool = False  # whether the classifier is fitted on opening, because the stored one counted an erased input
    tuned: Name | None = None  # the tuned layers whole, in place of the starting ones
    changes: list[tuple[Name, Name | None]] = []  # to add to those, each under its masks
    masks: Name | None = None

    def collections(self) -> dict[str, Inputs]:
        return {"examples": self.examples, "held_out": self.held_out, "negatives": self.negatives}

    def names(self) -> Iterator[str]:
        pool = (self.pool.head, self.pool.hashes) if self.pool else ()
        rows = (name for runs in self.classifier.values() for name, _, _ in runs)
        changes = (name for pair in self.changes for name in pair)
        inputs = (name for collection in self.collections().values() for name in collection.names())
        tuning = (self.tuned, *changes, self.masks)
        return filter(None, (*self.class_files, *pool, *inputs, self.calibrated_on, *rows, *tuning))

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
    filed = [entry for name in index.class_files for entry in read_class_file(workspace, name)]
    return Classes(filed + index.classes, workspace.current.next_id, index.retired)


def read_class_file(workspace: Workspace, name: str) -> list[ClassEntry]:
    return parse(_Classes, {"classes": workspace.read_json(name)}, name).classes


def with_classes(workspace: Workspace, index: Index, classes: Classes, earlier: Classes) -> Index:
    """`index`, whose classes are `earlier`, with `classes` instead. A file whose classes are unchanged is kept."""
    groups = _grouped(classes)
    last = groups.popitem()[1] if groups and not classes.entries[-1].builtin else []
    earlier_groups = _grouped(earlier)
    earlier_files = dict(zip(earlier_groups, index.class_files, strict=False))
    files = []
    for key, entries in groups.items():
        if key in earlier_files and earlier_groups[key] == entries:
            files.append(earlier_files[key])
        else:
            files.append(workspace.files.put_json("classes", [asdict(entry) for entry in entries]).name)
    return index.model_copy(update={"class_files": files, "classes": last, "retired": classes.retired})


def concealed(name: str) -> str:
    return CONCEALED + rehash(name)


def revealed(classes: Classes, names: Iterable[str]) -> Classes:
    """`classes`, where those of `names` that are retired under their hashes are retired by name too."""
    retired = set(classes.retired)
    found = [name for name in names if concealed(name) in retired]
    return Classes(classes.entries, classes.next_id, classes.retired + found) if found else classes


def put_class_ids(workspace: Workspace, class_ids: np.ndarray) -> ClassIds:
    if len(class_ids) <= _MOST_LISTED_IDS:
        return class_ids.tolist()
    return put_arrays(workspace, "moved", {"class_ids": class_ids.astype(np.int32)})


def read_class_ids(workspace: Workspace, stored: ClassIds) -> np.ndarray:
    return np.array(read_arrays(workspace, stored)["class_ids"] if isinstance(stored, str) else stored, np.int64)


def put_hashes(workspace: Workspace, hashes: Mapping[int, Sequence[str]]) -> str:
    entries = [{"id": class_id, "photos": list(digests)} for class_id, digests in hashes.items()]
    return workspace.files.put_json("hashes", entries).name


def read_hashes(workspace: Workspace, name: str) -> dict[int, list[str]]:
    """The hashes of a pool's examples by class id, in the order of its rows."""
    entries = [{"id": one.get("id"), "photos": one.get("photos", [])} for one in _dicts(workspace, name)]
    return {one.id: one.photos for one in parse(_Pooled, {"classes": entries}, name).classes}


def _grouped(classes: Classes) -> dict[tuple[int, int], list[ClassEntry]]:
    """A model's own classes, and then the others by ranges of their ids, each under its range and its first id."""
    groups = groupby(classes.entries, lambda entry: -1 if entry.builtin else entry.id // _CLASSES_IN_A_FILE)
    listed = ((key, list(entries)) for key, entries in groups)
    return {(key, entries[0].id): entries for key, entries in listed}


def _dicts(workspace: Workspace, name: str) -> list[dict[str, Any]]:
    entries = workspace.read_json(name)
    if not (isinstance(entries, list) and entries and all(isinstance(one, dict) for one in entries)):
        raise WarpeditError(f"{name} is not a list of classes.")
    return entries
