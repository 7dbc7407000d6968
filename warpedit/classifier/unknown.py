"""Whether an input is like anything that the classifier knows. docs/unknown.md explains the rule."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from warpedit.classifier.anchors import Anchors, Constants, known_examples, known_inputs
from warpedit.classifier.detector import Detector
from warpedit.classifier.fitting import all_left_out
from warpedit.classifier.held_out import HeldOut
from warpedit.classifier.margin import MarginDetector, margin
from warpedit.classifier.metrics import fit_temperature
from warpedit.classifier.snapshot import Snapshot
from warpedit.heads import AppendedHead
from warpedit.lazy import Lazy
from warpedit.records import Calibration

FEWEST = 10  # inputs to set a threshold on
MOST_LEFT_OUT = 256
_MOST_REFERENCES = 512
_USUAL_RATE = 0.05  # the share of known inputs whose familiarity is below one half, where no other was asked for
_USUAL_SPREAD = 0.15


class Judgement(NamedTuple):
    detector: Detector
    inputs: int  # the known ones that set its thresholds
    rejected: int  # of those


def judged(snapshot: Snapshot, tuned: bool) -> Snapshot:
    """`snapshot`, whose head has just changed, with a detector and a calibration to match.

    `tuned` says that the backbone's weights changed too.
    """
    calibration = snapshot.calibration
    if calibration is None:
        return replace(snapshot, detector=judgement(snapshot).detector)
    if snapshot.held_out is None:  # format 1 kept no features, so its threshold on the logits is all there is
        calibration = calibration.model_copy(update={"stale": True})
        return replace(snapshot, detector=MarginDetector(calibration.threshold), calibration=calibration)
    held = HeldOut(**snapshot.held_out())
    features, rows = held.standing(snapshot)
    # A model's own logits do not change, and leaving examples out beside them would mean several more fits.
    if not isinstance(snapshot.head(), AppendedHead):
        calibration = on_logits(calibration, *fresh_logits(snapshot, features, rows))
    found = judgement(snapshot, calibration, features, rows, held.negatives)
    stale = calibration.stale or found.inputs < FEWEST or (tuned and bool(len(rows)))
    return replace(snapshot, detector=found.detector, calibration=calibration.model_copy(update={"stale": stale}))


def calibrated(snapshot: Snapshot, calibration: Calibration, held: HeldOut) -> tuple[Snapshot, Judgement]:
    """With this calibration, whose temperature is fitted already, and a detector to match."""
    found = judgement(snapshot, calibration, *held.standing(snapshot), held.negatives)
    return replace(snapshot, calibration=calibration, detector=found.detector, held_out=Lazy.of(held.stored())), found


def fresh_logits(snapshot: Snapshot, features: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Logits and true rows of inputs that the head has not counted: these, or if they are too few, the nearest thing.

    References have no true rows, and get −1.
    """
    if len(rows) >= FEWEST:
        return snapshot.readout(features), rows
    head = snapshot.fitted_head()
    _, rows, logits = all_left_out(head, snapshot.catalogue, snapshot.examples, MOST_LEFT_OUT)
    if isinstance(head, AppendedHead):
        logits = torch.cat([logits, snapshot.readout(head.references[:_MOST_REFERENCES])])
    return logits, torch.cat([rows, torch.full((len(logits) - len(rows),), -1)])


def on_logits(calibration: Calibration, logits: Tensor, rows: Tensor) -> Calibration:
    """With the temperature, and the threshold that stock exports use, fitted where the inputs are enough."""
    if len(rows) < FEWEST:
        return calibration
    labelled, rate = rows >= 0, calibration.reject_rate
    temperature = fit_temperature(logits[labelled], rows[labelled]) if labelled.sum() >= FEWEST else 1.0
    threshold = float(margin(logits / temperature).double().quantile(rate)) if rate else 0.0
    return calibration.model_copy(update={"temperature": temperature, "threshold": threshold})


def judgement(
    snapshot: Snapshot,
    calibration: Calibration | None = None,
    features: Tensor | None = None,
    rows: Tensor | None = None,
    negatives: Tensor | None = None,
    constants: Constants = Constants(),  # noqa: B008
) -> Judgement:
    """`features` are held out, and `rows` are their classes. Without them, examples are left out in turn."""
    head, entries = snapshot.fitted_head(), snapshot.catalogue.entries
    known, own = known_examples(snapshot.examples, snapshot.catalogue), sum(entry.builtin for entry in entries)
    pooled = not own and sum(entry.examples for entry in entries) > len(known)
    references = head.references[:_MOST_REFERENCES] if isinstance(head, AppendedHead) else None
    landmarks = head.landmarks() if pooled else (known[0].views if references is None else references)[:0]
    none = landmarks[:0]
    if features is None or rows is None or len(rows) < FEWEST:
        features, rows = none, torch.zeros(0).long()
    since = calibration.session if calibration and len(rows) else -1
    untried = torch.tensor([entry.session > since for entry in entries])  # classes that nothing was held out of

    if references is not None and 2 * own <= len(references) + len(rows):
        answers = snapshot.readout(references)[:, :own].argmax(1)
        inputs = torch.cat([features[rows < own], references]), torch.cat([rows[rows < own], answers])
        if inputs[1].bincount(minlength=own).min() > 1:  # enough to stand as the own classes' examples
            known += known_inputs(*inputs)
            untried[:own], features, rows, own = True, features[rows >= own], rows[rows >= own], 0

    anchors = Anchors.of(known, landmarks, none if negatives is None else negatives, constants)
    detector, temperature = anchors.detector(), calibration.temperature if calibration else 1.0
    supports = [detector.by_anchors(features)[0], torch.zeros(0)]
    usual = [-math.log(0.5), 0.0]  # thresholds where there is nothing to set them on
    if own and isinstance(head, AppendedHead):
        scale = temperature / head.own.lengths.mean()
        detector = detector.changed(own=torch.tensor(own), own_scale=scale)
        wins = detector.own_wins(snapshot.readout(features))
        theirs = features[wins] if (rows < own).sum() >= FEWEST else head.references[:_MOST_REFERENCES]
        to_negative = detector.by_anchors(theirs)[1]
        if len(anchors.negatives) and len(theirs):
            detector = detector.changed(own_reach=to_negative.quantile(0.5))
        supports = [supports[0][~wins], detector.by_logits(theirs, snapshot.readout(theirs) / temperature, to_negative)]
        usual[1] = math.log(2 * math.log(own) / none.shape[1]) / 2  # the best cosine of so many rows, by chance
        rows = rows[~wins]

    if len(rows) < FEWEST:
        untried[:] = True
    among = untried[anchors.rows]
    left = anchors.left_out(among, MOST_LEFT_OUT if calibration else MOST_LEFT_OUT // 4)
    if len(rows) >= FEWEST:  # in proportion to their classes
        share = len(anchors.rows[among].unique()) / len(rows.unique())
        left = left[torch.linspace(0, len(left) - 1, round(share * len(rows)) if len(left) else 0).long()]
    supports[0] = torch.cat([supports[0], left])
    return _with_thresholds(detector, supports, usual, calibration.reject_rate if calibration else 0.0)


def _with_thresholds(detector: Detector, supports: list[Tensor], usual: list[float], rate: float) -> Judgement:
    """Where known inputs are too few to show a tail, nothing is rejected."""
    thresholds, spreads, least, count, rejected = [], [], [], 0, 0
    for support, threshold in zip(supports, usual, strict=True):
        spread, enough = _USUAL_SPREAD, len(support) >= FEWEST
        if len(support) > 2:
            # So that a typical known input has a familiarity of about 0.9.
            spread = max(0.55 * float(support.quantile(0.75) - support.quantile(0.25)), _USUAL_SPREAD / 2)
            threshold = _cut(support, rate or _USUAL_RATE, spread)
        thresholds.append(threshold)
        spreads.append(spread)
        least.append(0.5 if rate and enough else 0.0)
        count += len(support) * enough
        rejected += int((support < threshold).sum()) if least[-1] else 0
    pairs = {"thresholds": thresholds, "spreads": spreads, "least": least}
    return Judgement(detector.changed(**{name: torch.tensor(pair) for name, pair in pairs.items()}), count, rejected)


def _cut(support: Tensor, rate: float, spread: float) -> float:
    """The value that a fresh input falls below with chance `rate`: the k-th of n does with chance k / (n + 1)."""
    rank = rate * (len(support) + 1)
    if rank < 1:  # past the lowest one, the tail is taken to be logistic
        return float(support.min()) + spread * math.log(rank)
    # A little under, so that inputs which are all alike are not all on the line.
    return float(support.quantile(min(1.0, (rank - 1) / (len(support) - 1)))) - 1e-4


def detector_from(state: Mapping[str, Tensor], calibration: Calibration | None) -> nn.Module:
    """The inverse of a detector's `state_dict`. Sessions of format 1 have an empty one."""
    return Detector(state) if state else MarginDetector(calibration.threshold if calibration else 0.0)
