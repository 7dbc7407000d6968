"""Exports and pushes of the running model."""

import os
from pathlib import Path
from typing import Any

import warpedit
from warpedit.editing.answers import warn_if_stale
from warpedit.editing.state import State
from warpedit.errors import WarpeditError
from warpedit.store import hub
from warpedit.store.card import write_card
from warpedit.store.export import WRITERS, Shipment, staged, write_stock
from warpedit.store.manifest import Accuracy


def export(state: State, out: str | os.PathLike[str], kind: str) -> None:
    if kind not in WRITERS:
        raise WarpeditError(f"There is no export format {kind!r}. Choose {' or '.join(WRITERS)}.")
    warn_if_stale(state)
    with staged(out, kind) as folder:
        WRITERS[kind](_shipment(state, state.workspace.current.number), folder)
        write_card(folder, state.workspace.manifest, state.catalogue, kind)


def push(state: State, repo: str, private: bool, accuracy: Accuracy | None) -> dict[str, Any]:
    workspace = state.workspace
    kind = "state" if workspace.manifest.setup.head == "gkeal" else "stock"

    def write_root(number: int, folder: Path) -> None:
        state.checkout(workspace.session(number))
        if kind == "stock":
            write_stock(_shipment(state, number), folder)
        latest = accuracy if number == workspace.current.number else None
        write_card(folder, workspace.manifest.up_to(number), state.catalogue, kind, repo, latest)

    warn_if_stale(state)
    with state.transaction():
        return hub.push(workspace, repo, private, write_root)


def _shipment(state: State, session: int) -> Shipment:
    notes = {
        "version": warpedit.__version__,
        "session": session,
        "class_ids": [entry.id for entry in state.catalogue.entries],
        "calibration": state.calibration and state.calibration.model_dump(),
    }
    return Shipment(state.backbone, state.classifier, state.catalogue.names, notes)
