"""Exports and pushes of a version."""

import logging
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import warpedit
from warpedit.editing.answers import warn_if_stale
from warpedit.editing.version import Version
from warpedit.errors import WarpeditError, listing
from warpedit.export import hub
from warpedit.export.card import write_card
from warpedit.export.formats import export as write_export
from warpedit.export.formats import write_stock
from warpedit.export.shipment import Model, Shipment
from warpedit.snapshot import Snapshot
from warpedit.store.erasing import without_forgotten
from warpedit.store.manifest import Accuracy, Manifest

logger = logging.getLogger(__name__)


def export(version: Version, out: str | os.PathLike[str], kind: str, int8: bool) -> dict[str, Any]:
    snapshot, manifest = version.snapshot, version.workspace.manifest
    snapshot.classifier.require_classes()
    warn_if_stale(snapshot.classifier)
    return write_export(_shipment(version), out, kind, lambda at: write_card(at, manifest, snapshot, kind), int8)


def push(
    version: Version, repo: str, private: bool, accuracy: Accuracy | None, model_only: bool, last_only: bool
) -> dict[str, Any]:
    workspace = without_forgotten(version.workspace)
    manifest = workspace.manifest
    sessions = [number for number in manifest.kept if not manifest.sessions[number].withheld]
    if last_only:
        sessions = sessions[-1:]
    if model_only:
        _check_model_only(version.snapshot)
        sessions = [number for number in sessions if _has_stock_export(manifest, number)]
    past = version

    def write_root(number: int, folder: Path) -> None:
        nonlocal past
        past = past.at(number)
        kind = "stock" if _has_stock_export(manifest, number) else "state"
        if kind == "stock":
            write_stock(_shipment(past), folder)
        latest = accuracy if number == version.session.number else None
        write_card(folder, manifest.up_to(number), past.snapshot, kind, repo, latest)

    warn_if_stale(version.classifier)
    return hub.push(workspace, repo, private, write_root, sessions, model_only)


def _has_stock_export(manifest: Manifest, number: int) -> bool:
    session = manifest.sessions[number]
    return session.class_count > 0 and manifest.setups[session.setup].head != "gkeal"


def _check_model_only(snapshot: Snapshot) -> None:
    snapshot.classifier.require_classes()
    if not snapshot.classifier.tempered.is_linear:
        raise WarpeditError(
            "The gkeal head is made of its examples' vectors, so it cannot go up without them. Push it to a private "
            "repo without `model_only`, or start a workspace with the whitened head."
        )
    if lone := [entry.name for entry in snapshot.classes.entries if entry.examples == 1 and not entry.builtin]:
        logger.warning("These classes have one example, whose vector their weights give away:%s", listing(lone, 10))


def _shipment(version: Version) -> Shipment:
    snapshot = version.snapshot
    notes = {
        "version": warpedit.__version__,
        "session": version.session.number,
        "session_id": version.session.id,
        "class_ids": [entry.id for entry in snapshot.classes.entries],
        "calibration": version.classifier.calibration and asdict(version.classifier.calibration),
        "encoder": version.encoder,
    }
    return Shipment(Model(snapshot), snapshot.classes.names, notes)
