"""Exports and pushes of the running model."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import warpedit
from warpedit.classifier.classifier import Classifier
from warpedit.classifier.margin import MarginDetector
from warpedit.editing.answers import warn_if_stale
from warpedit.editing.state import State
from warpedit.shipping import hub
from warpedit.shipping.card import write_card
from warpedit.shipping.export import Shipment, write_stock
from warpedit.shipping.export import export as write_export
from warpedit.store.manifest import Accuracy


def export(state: State, out: str | os.PathLike[str], kind: str) -> None:
    warn_if_stale(state)
    card = partial(write_card, manifest=state.workspace.manifest, catalogue=state.catalogue, kind=kind)
    write_export(_shipment(state, state.workspace.current.number), out, kind, card)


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
    detector = MarginDetector(state.calibration.threshold if state.calibration else 0)
    return Shipment(Classifier(state.backbone, state.classifier, detector), state.catalogue.names, notes)
