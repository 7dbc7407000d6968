"""Exports and pushes of a version."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

import warpedit
from warpedit.editing.answers import warn_if_stale
from warpedit.editing.version import Version
from warpedit.errors import WarpeditError
from warpedit.shipping import hub
from warpedit.shipping.card import write_card
from warpedit.shipping.export import Shipment, write_stock
from warpedit.shipping.export import export as write_export
from warpedit.store.manifest import Accuracy


def export(version: Version, out: str | os.PathLike[str], kind: str, int8: bool) -> dict[str, Any]:
    snapshot = version.snapshot
    snapshot.require_classes()
    warn_if_stale(snapshot)
    card = partial(write_card, manifest=version.workspace.manifest, catalogue=snapshot.catalogue, kind=kind)
    return write_export(_shipment(version), out, kind, card, int8)


def push(
    version: Version, repo: str, private: bool, accuracy: Accuracy | None, model_only: bool, last_only: bool
) -> dict[str, Any]:
    if model_only or last_only:
        raise WarpeditError("Only the whole history can be pushed.")
    workspace, past = version.workspace, version

    def write_root(number: int, folder: Path) -> None:
        nonlocal past
        past = past.at(number)
        snapshot = past.snapshot
        kind = "stock" if isinstance(snapshot.readout, nn.Linear) and len(snapshot.catalogue) else "state"
        if kind == "stock":
            write_stock(_shipment(past), folder)
        latest = accuracy if number == workspace.current.number else None
        write_card(folder, workspace.manifest.up_to(number), snapshot.catalogue, kind, repo, latest)

    warn_if_stale(version.snapshot)
    return hub.push(workspace, repo, private, write_root)


def _shipment(version: Version) -> Shipment:
    snapshot = version.snapshot
    notes = {
        "version": warpedit.__version__,
        "session": version.session.number,
        "class_ids": [entry.id for entry in snapshot.catalogue.entries],
        "calibration": snapshot.calibration and snapshot.calibration.model_dump(),
    }
    return Shipment(snapshot.classifier, snapshot.catalogue.names, notes)
