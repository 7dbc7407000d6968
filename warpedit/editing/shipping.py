"""Exports and pushes of a version."""

import logging
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import warpedit
from warpedit.catalogue.classifier import Classifier
from warpedit.catalogue.detector import NO_KEY, AnchorDetector
from warpedit.catalogue.unknown import judgement, unpooled
from warpedit.editing.answers import warn_if_stale
from warpedit.editing.version import Version
from warpedit.errors import WarpeditError, listing
from warpedit.export import hub
from warpedit.export.card import write_card
from warpedit.export.formats import export as write_export
from warpedit.export.formats import write_stock
from warpedit.export.shipment import Shipment
from warpedit.snapshot import Snapshot
from warpedit.store.erasing import without_forgotten
from warpedit.store.manifest import Accuracy, Manifest

logger = logging.getLogger(__name__)

_CENTRES = "the gkeal head's centres, which are views of its examples"


def export(version: Version, out: str | os.PathLike[str], kind: str, int8: bool) -> dict[str, Any]:
    classifier = version.classifier
    manifest = version.workspace.manifest
    warn_if_stale(classifier)
    snapshot = version.snapshot.with_classifier(_with_pooled_anchors(classifier) if kind == "app" else classifier)
    shipment = _shipment(version, snapshot)
    result = write_export(shipment, out, kind, lambda folder: write_card(folder, manifest, snapshot, kind), int8)
    result["unpooled"] = _unpooled(classifier, with_detector=kind == "app")
    if result["unpooled"]:
        logger.warning("The export gives away single inputs' vectors, for:%s", listing(result["unpooled"], 10))
    if kind != "app" and classifier.calibration and classifier.calibration.reject_rate:
        better = '`format="app"`' if version.backbone.kind == "image" else "`predict`"
        logger.warning('This export gives only logits, so it never answers "unknown". %s does.', better)
    return result


def push(
    version: Version, repo: str, private: bool, accuracy: Accuracy | None, model_only: bool, last_only: bool
) -> dict[str, Any]:
    workspace = without_forgotten(version.workspace)
    manifest = workspace.manifest
    sessions = [number for number in manifest.kept if not manifest.sessions[number].withheld]
    if last_only:
        sessions = sessions[-1:]
    if model_only:
        _check_model_only(version.classifier)
        sessions = [number for number in sessions if _has_stock_export(manifest, number)]
    past = version

    def write_root(number: int, folder: Path) -> None:
        nonlocal past
        past = past.at(number)
        kind = "stock" if _has_stock_export(manifest, number) else "state"
        if kind == "stock":
            write_stock(_shipment(past, past.snapshot), folder)
        latest = accuracy if number == version.session.number else None
        write_card(folder, manifest.up_to(number), past.snapshot, kind, repo, latest)

    warn_if_stale(version.classifier)
    return hub.push(workspace, repo, private, write_root, sessions, model_only)


def _has_stock_export(manifest: Manifest, number: int) -> bool:
    session = manifest.sessions[number]
    return session.class_count > 0 and manifest.setups[session.setup].head != "gkeal"


def _check_model_only(classifier: Classifier) -> None:
    classifier.require_classes()
    if not classifier.tempered.is_linear:
        raise WarpeditError(
            "The gkeal head is made of its examples' vectors, so it cannot go up without them. Push it to a private "
            "repo without `model_only`, or start a workspace with the whitened head."
        )
    if lone := _unpooled(classifier, with_detector=False):
        logger.warning("These classes have one example, whose vector their weights give away:%s", listing(lone, 10))


def _unpooled(classifier: Classifier, with_detector: bool) -> list[str]:
    """The parts of an export that stand for a single input: classes by name, and the rest in words."""
    if not len(classifier.classes):
        return []
    if with_detector:
        parts = unpooled(classifier)
    else:
        parts = [entry.name for entry in classifier.classes.entries if entry.examples == 1 and not entry.builtin]
    return parts if classifier.tempered.is_linear else [_CENTRES, *parts]


def _with_pooled_anchors(classifier: Classifier) -> Classifier:
    """Format 2 judged "unknown" by single examples, which must not be shipped. Its anchors have no keys."""
    detector = classifier.detector
    if not isinstance(detector, AnchorDetector) or not len(classifier.examples) + len(classifier.negatives):
        return classifier
    if (detector.anchor_keys != NO_KEY).any() or (detector.negative_keys != NO_KEY).any():
        return classifier
    logger.warning(
        "An older release made this session, and judges what is unknown by single examples. The export uses their "
        "means instead, so it may differ from `predict` on borderline inputs until the next `add` or `calibrate`."
    )
    return classifier.keeping_head(detector=judgement(classifier, classifier.calibration).detector)


def _shipment(version: Version, snapshot: Snapshot) -> Shipment:
    calibration = snapshot.classifier.calibration
    notes = {
        "version": warpedit.__version__,
        "session": version.session.number,
        "session_id": version.session.id,
        "class_ids": [entry.id for entry in snapshot.classes.entries],
        "calibration": calibration and asdict(calibration),
        "encoder": version.encoder,
    }
    return Shipment(snapshot, notes)
