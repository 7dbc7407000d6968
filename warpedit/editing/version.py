"""A snapshot together with the history that stores it. The editor holds one, and replaces it in one assignment."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from warpedit.classifier.snapshot import Snapshot, Spaces
from warpedit.encoders.backbone import Backbone
from warpedit.rotation.summary import summarise
from warpedit.store.codec import layer_tensors, to_bytes
from warpedit.store.files import Files
from warpedit.store.index import Index, read_index
from warpedit.store.manifest import Accuracy, Action, Manifest, Session
from warpedit.store.origin import Origin, shown
from warpedit.store.reading import read_snapshot
from warpedit.store.workspace import Workspace, locked
from warpedit.store.writing import put_snapshot
from warpedit.tuning.change import Change
from warpedit.tuning.plan import Plan
from warpedit.tuning.processes import Processes

_SHARES = ("frozen_share", "frozen_of_freezable", "frozen_by_layer")


@dataclass(frozen=True)
class Version:
    workspace: Workspace
    session: Session  # the workspace's last, except in what `at` returns
    index: Index
    origin: Origin
    snapshot: Snapshot

    @property
    def plan(self) -> Plan:
        return self.origin.plan

    @property
    def backbone(self) -> Backbone:
        return self.snapshot.backbone

    @classmethod
    def open(
        cls, workspace: Workspace, processes: Processes, number: int | None = None, near: "Version | None" = None
    ) -> Self:
        """The last session, or session `number`. What `near` has in common with it is not loaded again."""
        session = workspace.current if number is None else workspace.session(number)
        setup, index = workspace.manifest.setups[session.setup], read_index(workspace, session)
        near = near if near and near.origin.setup == setup else None
        origin = near.origin if near else Origin.read(workspace, setup, processes)
        snapshot = read_snapshot(workspace, session, index, origin, (near.index, near.backbone) if near else None)
        return cls(workspace, session, index, origin, snapshot)

    @classmethod
    def first(cls, snapshot: Snapshot, plan: Plan, summary: str, **provenance: Any) -> "Version":
        """Session 0 of a new history."""
        workspace = Workspace(Manifest(setups=[], sessions=[]), Files())
        return started(workspace, Origin.put(workspace, snapshot, plan, **provenance), snapshot, "init", summary)

    def at(self, number: int) -> "Version":
        if number == self.session.number:
            return self
        return Version.open(self.workspace, self.plan.processes, number, self)

    def then(
        self,
        snapshot: Snapshot,
        action: Action,
        summary: str,
        *,
        change: Change | None = None,
        report: Mapping[str, Any] | None = None,
        accuracy: Mapping[str, Any] | None = None,
    ) -> "Version":
        """With `snapshot`, which came from this one's, as the next session."""
        workspace = self.workspace
        index = put_snapshot(workspace, snapshot, [change] if change else [], self.index, self.snapshot)
        unchanged = snapshot.spaces is self.snapshot.spaces
        shares = {key: getattr(self.session, key) for key in _SHARES} if unchanged else frozen_shares(snapshot.spaces())
        fields = {"action": action, "summary": summary, "accuracy": as_accuracy(accuracy), **shares}
        stored = workspace.files.put_json("report", report).name if report else None
        return _appended(workspace, index, self.origin, snapshot, report=stored, **fields)

    def restored(self, number: int) -> "Version":
        """With the state after session `number` as the next session."""
        earlier = self.at(number)
        if earlier is self:
            return self
        fields = dict(earlier.session) | {"next_id": self.session.next_id, "report": None, "restores": number}
        workspace = self.workspace.appended(
            [], fields | {"action": "rollback", "summary": f"Rolled back to session {number}"}
        )
        return replace(earlier, workspace=workspace, session=workspace.current)

    def save(self, path: str | os.PathLike[str]) -> None:
        folder, files, weights = (
            Path(path).expanduser().absolute(),
            self.workspace.files,
            self.plan.weights_in(self.backbone),
        )
        self.workspace.save(path)
        with locked(folder):
            key = self.index.lineage(self.origin.setup) if weights else None
            files.local.keep_weights(folder, key, lambda: to_bytes(layer_tensors(weights)))
            files.local.drop_thumbnails(folder)
        files.release(folder, self.workspace.listed)


def started(
    workspace: Workspace,
    origin: Origin,
    snapshot: Snapshot,
    action: Action,
    summary: str,
    changes: Sequence[Change] = (),
) -> Version:
    """With `snapshot` as the next session, and the first of a new setup."""
    index = put_snapshot(workspace, snapshot, changes, Index(), Snapshot.empty(origin.backbone))
    fields = {"action": action, "summary": summary, **frozen_shares(snapshot.spaces())}
    return _appended(workspace, index, origin, snapshot, report=None, **fields)


def frozen_shares(spaces: Spaces) -> dict[str, Any]:
    """Of all the tuned weights, of the coordinates that the bases give and so can be frozen, and of each layer."""
    if not spaces:
        return dict(zip(_SHARES, (None, None, {}), strict=True))
    summary = summarise(spaces, {})
    by_layer = {shown(layer.name): layer.frozen_share for layer in summary.layers}
    return dict(zip(_SHARES, (summary.frozen_share, summary.frozen_of_freezable, by_layer), strict=True))


def as_accuracy(record: Mapping[str, Any] | None) -> Accuracy | None:
    return Accuracy(**{key: record[key] for key in Accuracy.model_fields}) if record else None


def _appended(
    workspace: Workspace, index: Index, origin: Origin, snapshot: Snapshot, report: str | None, **fields: Any
) -> Version:
    state, catalogue = index.put(workspace), snapshot.catalogue
    needs = [*(one.name for one in origin.setup.files), *index.names(), state, *filter(None, [report])]
    fields |= {"state": state, "report": report, "calibration": snapshot.calibration}
    fields |= {"class_count": len(catalogue), "next_id": catalogue.next_id}
    workspace = workspace.appended(needs, fields, origin.setup if fields["action"] in ("init", "rebuild") else None)
    return Version(workspace, workspace.current, index, origin, snapshot)
