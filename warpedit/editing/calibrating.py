"""`calibrate`: a temperature, and a threshold for "unknown"."""

import logging
from typing import Any

import torch
from torch import Tensor

from warpedit.classifier.held_out import HeldOut
from warpedit.classifier.metrics import calibration_error, scores
from warpedit.classifier.snapshot import Snapshot
from warpedit.classifier.unknown import FEWEST, calibrated, fresh_logits, on_logits
from warpedit.data.items import Item, Items, checked
from warpedit.editing.measuring import TestSet, features_of
from warpedit.editing.version import Version
from warpedit.errors import WarpeditError, listing
from warpedit.records import Calibration

logger = logging.getLogger(__name__)

MOST_NEGATIVES = 1024
_MOST_LOGITS = 50_000_000


def calibrate(
    version: Version, items: Items | None, negatives: Items | None, reject_rate: float
) -> tuple[Version, dict[str, Any]]:
    """From held-out `items`, or without them from the examples, each left out in turn."""
    snapshot, number = version.snapshot, version.session.number + 1
    snapshot.require_classes()
    if not 0 <= reject_rate < 1:
        raise WarpeditError(f"The reject rate is {reject_rate}. It is a share, such as 0.05 for 5%.")
    if negatives and not reject_rate:
        raise WarpeditError("A reject rate of 0 rejects nothing, so negatives would be ignored. Raise the rate.")
    noun = "sentence" if version.backbone.kind == "text" else "photo"
    known, rows = _fresh(snapshot, items, noun) if items else ([], torch.zeros(0).long())
    strangers = _strangers(snapshot, negatives, known) if negatives else []
    features, others = (
        features_of(version.plan, snapshot, some) if some else _no_features(snapshot) for some in (known, strangers)
    )
    held = HeldOut.of(features, rows, [item.digest for item in known], others, snapshot.catalogue)
    logits, rows = fresh_logits(snapshot, features, rows)
    fitted = Calibration(session=number, temperature=1, threshold=0, reject_rate=reject_rate)
    fitted = on_logits(fitted, logits, rows)
    after, found = calibrated(snapshot, fitted, held)
    if reject_rate and found.inputs < FEWEST:
        raise WarpeditError(
            f"Calibration needs at least {FEWEST} examples to leave out, in classes of two or more, and there are "
            f"{len(rows)}. Add more, or give DATA: {noun}s that the model was not trained on."
        )
    if reject_rate:
        _warn_of_gaps(after, bool(known), noun)

    labelled, earlier = rows >= 0, snapshot.calibration.temperature if snapshot.calibration else 1.0
    before, error = (_error(logits[labelled] / t, rows[labelled]) for t in (earlier, fitted.temperature))
    report = {
        "session": number,
        "count": len(rows),
        "temperature": fitted.temperature,
        "threshold": fitted.threshold,
        "rejected": found.rejected / max(1, found.inputs),
        "calibration_error_before": before,
        "calibration_error": error,
        "negatives": len(strangers),
    }
    accuracy = scores(snapshot.catalogue, logits.argmax(1), rows) if known else None
    summary = f"Calibrated on {len(rows)} {f'{noun}s' if known else 'left-out examples'}"
    summary += f" and {len(strangers)} negatives" if strangers else ""
    return version.then(after, "calibrate", summary, report=report, accuracy=accuracy), report


def carried_over(snapshot: Snapshot, calibration: Calibration) -> Snapshot:
    """A rebuilt `snapshot`, as near to `calibration` as can be without the inputs that it was made on."""
    none, rows = _no_features(snapshot), torch.zeros(0).long()
    fresh = Calibration(session=calibration.session, temperature=1, threshold=0, reject_rate=calibration.reject_rate)
    fresh = on_logits(fresh, *fresh_logits(snapshot, none, rows))
    after, found = calibrated(snapshot, fresh, HeldOut.of(none, rows, [], none, snapshot.catalogue))
    if found.inputs < FEWEST:
        logger.warning("The calibration from session %d was for the old model. Run calibrate again.", fresh.session)
        return snapshot
    logger.warning("Calibrated again from left-out examples. If you had held-out data or negatives, run calibrate.")
    return after


def _fresh(snapshot: Snapshot, items: Items, noun: str) -> tuple[list[Item], Tensor]:
    """Those that are not examples, and their rows."""
    test = TestSet.of(items, snapshot.catalogue)
    fresh = [index for index, seen in enumerate(test.trained_on(snapshot)) if not seen]
    if len(fresh) < len(test.items):
        logger.warning("Leaving out %d %s(s) that were used for training.", len(test.items) - len(fresh), noun)
    if len(fresh) < FEWEST:
        raise WarpeditError(
            f"Calibration needs at least {FEWEST} {noun}s that the model was not trained on, and got {len(fresh)}. "
            "A few hundred are better. Without DATA, it leaves out examples instead."
        )
    fresh = fresh[:: 1 + len(fresh) * len(snapshot.catalogue) // _MOST_LOGITS]
    return [test.items[index] for index in fresh], test.rows(snapshot.catalogue)[fresh]


def _strangers(snapshot: Snapshot, negatives: Items, known: list[Item]) -> list[Item]:
    """Each once, in the order of their hashes."""
    negatives = checked(negatives)
    negatives.warn_of_skips()
    found = {item.digest: item for item in negatives.items}
    taken = {digest for digest, _ in snapshot.examples.held} | {item.digest for item in known}
    if both := [item.origin for digest, item in found.items() if digest in taken]:
        raise WarpeditError(f"These negatives are also examples or held-out data. Leave them out:{listing(both)}")
    if len(found) > MOST_NEGATIVES:
        logger.warning("Using %d of the %d negatives.", MOST_NEGATIVES, len(found))
    return [found[digest] for digest in sorted(found)[:MOST_NEGATIVES]]


def _warn_of_gaps(snapshot: Snapshot, held_out: bool, noun: str) -> None:
    own, (taught_guarded, own_guarded) = int(snapshot.detector.get_buffer("own")), snapshot.detector.get_buffer("least")
    if own and not own_guarded:
        logger.warning(
            "The model's own classes are never unknown, because there are no %ss of them. Give some in DATA.", noun
        )
    if own < len(snapshot.catalogue) and not taught_guarded:
        logger.warning("The added classes are never unknown, because they have fewer than %d %ss.", FEWEST, noun)
    if not held_out and snapshot.examples.pooled:
        logger.warning("Pooled examples cannot be left out, so their classes may be rejected more often. Give DATA.")


def _no_features(snapshot: Snapshot) -> Tensor:
    return snapshot.fitted_head().landmarks()[:0]


def _error(logits: Tensor, rows: Tensor) -> float:
    return calibration_error(logits.softmax(1).amax(1).double(), logits.argmax(1) == rows) if len(rows) else 0.0
