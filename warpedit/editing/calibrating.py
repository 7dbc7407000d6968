"""`calibrate`: a temperature, and a threshold for "unknown"."""

import logging
from dataclasses import replace
from typing import Any

import torch

from warpedit.classifier.fitting import all_left_out
from warpedit.classifier.margin import MarginDetector, margin
from warpedit.classifier.metrics import calibration_error, fit_temperature, scores
from warpedit.classifier.snapshot import Snapshot
from warpedit.data.items import Items
from warpedit.editing.measuring import TestSet, features_of
from warpedit.editing.version import Version
from warpedit.errors import WarpeditError
from warpedit.records import Calibration

logger = logging.getLogger(__name__)

_FEWEST = 10
_MOST_LEFT_OUT = 256
_MOST_LOGITS = 50_000_000


def calibrate(
    version: Version, items: Items | None, negatives: Items | None, reject_rate: float
) -> tuple[Version, dict[str, Any]]:
    """From held-out `items`, or without them from the examples, each left out in turn."""
    snapshot = version.snapshot
    snapshot.require_classes()
    if not 0 <= reject_rate < 1:
        raise WarpeditError(f"The reject rate is {reject_rate}. It is a share, such as 0.05 for 5%.")
    if negatives:
        raise WarpeditError("The threshold on logits has no use for negatives.")
    if items is None:
        _, rows, logits = all_left_out(snapshot.fitted_head(), snapshot.catalogue, snapshot.examples, _MOST_LEFT_OUT)
    else:
        test = TestSet.of(items, snapshot.catalogue)
        fresh = [index for index, seen in enumerate(test.trained_on(snapshot)) if not seen]
        if len(fresh) < len(test.items):
            logger.warning("Leaving out %d photo(s) that were used for training.", len(test.items) - len(fresh))
        fresh = fresh[:: 1 + len(fresh) * len(snapshot.catalogue) // _MOST_LOGITS]
        rows, logits = test.rows(snapshot.catalogue)[fresh], torch.zeros(0)
        if fresh:
            logits = snapshot.readout(features_of(version.plan, snapshot, [test.items[i] for i in fresh]))
    if len(rows) < _FEWEST:
        raise WarpeditError(
            f"Calibration needs at least {_FEWEST} photos that the model was not trained on, or as many examples "
            f"to leave out, and got {len(rows)}. A few hundred are better."
        )
    number, temperature = version.session.number + 1, fit_temperature(logits, rows)
    support, right = margin(logits / temperature).double(), logits.argmax(1) == rows
    threshold = float(support.quantile(reject_rate)) if reject_rate else 0.0
    earlier = snapshot.calibration.temperature if snapshot.calibration else 1.0
    before, after = (calibration_error((logits / t).softmax(1).amax(1).double(), right) for t in (earlier, temperature))
    report = {
        "session": number,
        "count": len(rows),
        "temperature": temperature,
        "threshold": threshold,
        "rejected": float((support < threshold).double().mean()),
        "calibration_error_before": before,
        "calibration_error": after,
    }
    fitted = Calibration(session=number, temperature=temperature, threshold=threshold, reject_rate=reject_rate)
    accuracy = scores(snapshot.catalogue, logits.argmax(1), rows) if items else None
    calibrated = replace(snapshot, calibration=fitted, detector=MarginDetector(threshold))
    summary = f"Calibrated on {len(rows)} {'photos' if items else 'left-out examples'}"
    return version.then(calibrated, "calibrate", summary, report=report, accuracy=accuracy), report


def carried_over(snapshot: Snapshot, calibration: Calibration) -> Snapshot:
    """A rebuilt `snapshot`, as near to `calibration` as can be without the photos that it was made on."""
    logger.warning("The calibration from session %d was for the old model. Run calibrate again.", calibration.session)
    return snapshot
