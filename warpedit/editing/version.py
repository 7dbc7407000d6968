"""A snapshot together with the history that stores it. The editor holds one, and replaces it in one assignment."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch

from warpedit.catalogue.classifier import Classifier
from warpedit.encoders.backbone import Backbone
from warpedit.encoders.embedding import Embedder
from warpedit.records import Tuning
from warpedit.runtime import device_of
from warpedit.snapshot import Snapshot
from warpedit.store.files import Files
from warpedit.store.index import Index, read_index
from warpedit.store.manifest import Accuracy, Action, FrozenShares, Manifest, Session
from warpedit.store.origin import Origin
from warpedit.store.reading import read_snapshot
from warpedit.store.workspace import Workspace, locked
from warpedit.store.writing import put_snapshot

if TYPE_CHECKING:
    from warpedit.tuning.change import Change
    from warpedit.tuning.plan import Plan


@dataclass(frozen=True)
class Version:
    workspace: Workspace
    session: Session  # the workspace's last, except in what `at` returns
    index: Index
    origin: Origin
    snapshot: Snapshot

    @classmethod
    def open(
        cls, workspace: Workspace, device: torch.device, number: int | None = None, near: "Version | None" = None
    ) -> Self:
        """The last session, or session `number`. What `near` has in common with it is not loaded again."""
        session = workspace.current if number is None else workspace.session(number)
        setup = workspace.manifest.setups[session.setup]
        index = read_index(workspace, session)
        near = near if near and near.origin.setup == setup else None
        origin = near.origin if near else Origin.read(workspace, setup, device)
        snapshot = read_snapshot(workspace, session, index, origin, (near.index, near.backbone) if near else None)
        return cls(workspace, session, index, origin, snapshot)

    @classmethod
    def first(
        cls, snapshot: Snapshot, tuning: Tuning, plan: "Plan | None", summary: str, white: int = 0, **provenance: Any
    ) -> "Version":
        """Session 0 of a new history."""
        workspace = Workspace(Manifest(setups=[], sessions=[]), Files())
        origin = Origin.put(workspace, snapshot, tuning, plan, **provenance)
        return started(workspace, origin, snapshot, "init", summary, white)

    @property
    def backbone(self) -> Backbone:
        return self.snapshot.backbone

    @property
    def classifier(self) -> Classifier:
        return self.snapshot.classifier

    @property
    def device(self) -> torch.device:
        return device_of(self.backbone)

    @property
    def next_number(self) -> int:
        return self.session.number + 1

    @property
    def started_empty(self) -> bool:
        return not self.workspace.manifest.sessions[0].class_count

    @cached_property
    def embedder(self) -> Embedder:
        setup = self.origin.setup
        return Embedder(self.backbone, setup.tuning.views_for(setup.spec), setup.tuning.turned, setup.seed)

    @property
    def encoder(self) -> str:
        """A name for the backbone with its present weights and preprocessing."""
        setup = self.origin.setup
        scale = f" {self.session.white}" if self.session.white else ""
        digest = hashlib.sha256(f"{setup.description.sha256} {self.index.lineage(setup)}{scale}".encode()).hexdigest()
        return f"{setup.model or setup.library}@{digest[:16]}"

    def at(self, number: int) -> "Version":
        if number == self.session.number:
            return self
        return Version.open(self.workspace, self.device, number, self)

    def then(
        self,
        snapshot: Snapshot,
        action: Action,
        summary: str,
        *,
        change: "Change | None" = None,
        report: Mapping[str, Any] | None = None,
        accuracy: Mapping[str, Any] | None = None,
        origin: Origin | None = None,
        white: int = 0,
    ) -> "Version":
        """With `snapshot`, which came from this one's, as the next session. `origin` is its own, if that is new."""
        workspace = self.workspace
        origin = origin or self.origin
        index = put_snapshot(workspace, origin, snapshot, [change] if change else [], self.index, self.snapshot)
        shares = self.frozen_shares(snapshot)._asdict()
        fields = {"action": action, "summary": summary, "accuracy": as_accuracy(accuracy), **shares}
        fields["white"] = max(white, self.session.white)
        stored = workspace.files.put_json("report", report).name if report else None
        return _appended(workspace, index, origin, snapshot, origin is not self.origin, report=stored, **fields)

    def with_classifier(self, classifier: Classifier, action: Action, summary: str, **records: Any) -> "Version":
        """`then`, for a session that leaves the backbone alone."""
        return self.then(self.snapshot.with_classifier(classifier), action, summary, **records)

    def frozen_shares(self, snapshot: Snapshot) -> FrozenShares:
        """Of a snapshot that came from this one's."""
        if self.origin.tuned and snapshot.spaces is not self.snapshot.spaces:
            return self.origin.tuned.frozen_shares(snapshot.spaces())
        return FrozenShares(*(getattr(self.session, key) for key in FrozenShares._fields))

    def restored(self, number: int) -> "Version":
        """With the state after session `number` as the next session."""
        earlier = self.at(number)
        if earlier is self:
            return self
        fields = dict(earlier.session) | {"next_id": self.session.next_id, "report": None, "restores": number}
        fields |= {"action": "rollback", "summary": f"Rolled back to session {number}"}
        fields |= {"erases": False, "withheld": False}
        workspace = self.workspace.appended([], fields)
        return replace(earlier, workspace=workspace, session=workspace.current)

    def save(self, path: str | os.PathLike[str]) -> None:
        folder = Path(path).expanduser().absolute()
        files = self.workspace.files
        tuned = self.origin.tuned
        self.workspace.save(path)
        with locked(folder):
            key = self.index.lineage(self.origin.setup) if tuned else None
            files.local.keep_weights(folder, key, lambda: tuned.whole(self.backbone) if tuned else b"")
        files.release(folder, self.workspace.listed)


def started(
    workspace: Workspace,
    origin: Origin,
    snapshot: Snapshot,
    action: Action,
    summary: str,
    white: int,
    changes: Sequence["Change"] = (),
) -> Version:
    """With `snapshot` as the next session, and the first of a new setup."""
    empty = Snapshot.empty(origin.backbone, origin.setup.spec)
    index = put_snapshot(workspace, origin, snapshot, changes, Index(), empty)
    shares = origin.tuned.frozen_shares(snapshot.spaces()) if origin.tuned else FrozenShares()
    fields = {"action": action, "summary": summary, "white": white, **shares._asdict()}
    return _appended(workspace, index, origin, snapshot, new_setup=True, report=None, **fields)


def as_accuracy(record: Mapping[str, Any] | None) -> Accuracy | None:
    return Accuracy(**{key: record[key] for key in Accuracy.model_fields}) if record else None


def _appended(
    workspace: Workspace,
    index: Index,
    origin: Origin,
    snapshot: Snapshot,
    new_setup: bool,
    report: str | None,
    **fields: Any,
) -> Version:
    state = index.put(workspace)
    needs = [*(one.name for one in origin.setup.files), *index.names(), state, *filter(None, [report])]
    fields |= {"state": state, "report": report, "calibration": snapshot.classifier.calibration}
    fields |= {"class_count": len(snapshot.classes), "next_id": snapshot.classes.next_id}
    workspace = workspace.appended(needs, fields, origin.setup if new_setup else None)
    return Version(workspace, workspace.current, index, origin, snapshot)
