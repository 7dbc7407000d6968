"""Fitting the detector and the calibration, which together say whether an input is like anything that was taught."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from warpedit.catalogue.classifier import Calibration, Classifier
from warpedit.catalogue.detector import AnchorDetector, MarginDetector, margin, rooted
from warpedit.catalogue.examples import ranks_in_class, rounded, spread_over_classes
from warpedit.catalogue.heads import AppendedHead
from warpedit.catalogue.heads.statistics import fit_scale, summed_into
from warpedit.errors import WarpeditError

logger = logging.getLogger(__name__)

FEWEST = 10  # inputs to set a threshold on
MOST_NEGATIVES = 1024

_MOST_LEFT_OUT = 256
_MOST_REFERENCES = 512
_MOST_ANCHORS = 512
_MOST_DEVIATIONS = 256
_MOST_AXES = 32
_FOLDS = 5
_ENOUGH_FOR_BINS = 200
_USUAL_RATE = 0.05  # the share of known inputs whose familiarity is below one half, where no other was asked for
_USUAL_SPREAD = 0.15
_PULL = 0.48
_WITHIN = 0.8
_SLACK = 0.4


def judged(classifier: Classifier) -> Classifier:
    """`classifier`, whose readout is fresh, with a detector to match, and its calibration fitted again."""
    calibration = classifier.calibration
    if not len(classifier.classes):
        return classifier.keeping_head(detector=None)
    if calibration is None:
        return classifier.keeping_head(detector=_judgement(classifier, None).detector)
    if isinstance(classifier.detector, MarginDetector) and classifier.examples.pooled:
        # Format 1 kept no vectors, so its threshold on the logits is all there is.
        return classifier.keeping_head(calibration=replace(calibration, stale=True))
    if not isinstance(classifier.head, AppendedHead):
        calibration = _on_logits(calibration, *_fresh_logits(classifier))
    found = _judgement(classifier, calibration)
    calibration = replace(calibration, stale=found.inputs < FEWEST)
    return classifier.keeping_head(detector=found.detector, calibration=calibration)


def calibrated(classifier: Classifier, reject_rate: float, session: int) -> tuple[Classifier, dict[str, Any]]:
    """`classifier` with a new calibration, and the report on it.

    Args:
        classifier: With its held-out inputs and negatives. Without the former, examples are left out in turn.
        reject_rate: The share of known inputs that may be called unknown.
        session: The number that the calibration's session will have.
    """
    classifier.require_classes()
    if not 0 <= reject_rate < 1:
        raise WarpeditError(f"`reject_rate` is {reject_rate}. It is a share, such as 0.05 for 5%.")
    logits, rows = _fresh_logits(classifier)
    calibration = _on_logits(Calibration(session, 1.0, 0.0, reject_rate), logits, rows)
    found = _judgement(classifier, calibration)
    if reject_rate and found.inputs < FEWEST:
        raise WarpeditError(
            f"Calibration needs at least {FEWEST} examples to leave out, in classes of two or more, and there are "
            f"{len(rows)}. Add more, or give `data` that the model was not trained on."
        )
    if reject_rate and found.detector.own and not found.detector.least[1]:
        logger.warning("The model's own classes are never unknown, because `data` has no inputs of them.")
    labelled = rows >= 0
    earlier = classifier.calibration.temperature if classifier.calibration else 1.0
    report = {
        "session": session,
        "count": len(rows),
        "temperature": calibration.temperature,
        "threshold": calibration.threshold,
        "rejected": found.rejected / max(1, found.inputs),
        "calibration_error_before": _error(logits[labelled] / earlier, rows[labelled]),
        "calibration_error": _error(logits[labelled] / calibration.temperature, rows[labelled]),
        "negatives": len(classifier.negatives),
    }
    return classifier.keeping_head(detector=found.detector, calibration=calibration), report


def unpooled(classifier: Classifier) -> list[str]:
    """The names of the classes whose single example an export of the detector would reveal."""
    classes = classifier.classes
    return [classes.unique_name(row) for row in np.flatnonzero(classes.counts == 1)]


def calibration_error(confidence: np.ndarray, right: np.ndarray, bins: int = 15) -> float:
    """The expected calibration error over bins of equal width."""
    which = (confidence * bins).astype(np.int64).clip(max=bins - 1)
    gaps = right.astype(np.float64) - confidence
    return float(np.abs(np.bincount(which, gaps)).sum() / len(confidence))


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The temperature at which the top probability best matches the accuracy.

    Cross-entropy gives the neighbourhood, but a few confident mistakes sway it. Given enough inputs to fill
    the bins, the calibration error itself then decides.
    """
    scale = fit_scale(logits, labels)
    right = logits.argmax(1) == labels

    def error(factor: float) -> float:
        confidence = softmax(logits * (scale * factor), axis=1).max(1)
        return sum(calibration_error(confidence, right, bins) for bins in (7, 10, 15))

    if len(labels) < _ENOUGH_FOR_BINS:
        return 1 / scale
    return 1 / (scale * min((1.03**step for step in range(-14, 15)), key=error))


def _error(logits: np.ndarray, rows: np.ndarray) -> float:
    return calibration_error(softmax(logits, axis=1).max(1), logits.argmax(1) == rows) if len(rows) else 0.0


def _fresh_logits(classifier: Classifier) -> tuple[np.ndarray, np.ndarray]:
    """Logits and true rows of inputs that the head has not counted. References have no true rows, and get −1."""
    assert classifier.readout is not None
    vectors, rows = classifier.held_out_inputs()
    if len(rows) >= FEWEST:
        return classifier.readout(vectors), rows
    left = classifier.left_out(_MOST_LEFT_OUT)
    references = classifier.readout(classifier.head.references[:_MOST_REFERENCES])
    return np.concatenate([left.logits, references]), np.concatenate([left.labels, np.full(len(references), -1)])


def _on_logits(calibration: Calibration, logits: np.ndarray, rows: np.ndarray) -> Calibration:
    """With the temperature, and the threshold that stock exports use, fitted where the inputs are enough."""
    if len(rows) < FEWEST:
        return calibration
    labelled = rows >= 0
    rate = calibration.reject_rate
    temperature = fit_temperature(logits[labelled], rows[labelled]) if labelled.sum() >= FEWEST else 1.0
    threshold = float(np.quantile(margin(logits / temperature), rate)) if rate else 0.0
    return replace(calibration, temperature=temperature, threshold=threshold)


class _Judgement(NamedTuple):
    detector: AnchorDetector
    inputs: int  # the known ones that set its thresholds
    rejected: int  # of those


@dataclass(frozen=True)
class _Anchors:
    views: np.ndarray  # (inputs, views, width), rooted
    rows: np.ndarray
    landmarks: np.ndarray  # (count, width), rooted; they stand for examples that are pooled
    negatives: np.ndarray  # (count, width), rooted

    def detector(self) -> AnchorDetector:
        """One that takes every input for known, and whose thresholds are yet to be set."""
        points = self.views.mean(1)
        _, places, counts = np.unique(self.rows, return_inverse=True, return_counts=True)
        means = summed_into(places, len(counts), points) / counts[:, None].astype(np.float32)
        summaries = np.concatenate([means, self.landmarks])
        centre = _PULL * summaries.sum(0) / max(1, len(summaries))
        kept = spread_over_classes(self.rows, _MOST_ANCHORS)
        plain = self.views[kept, 0] if self.views.shape[1] > 1 else points[:0]
        anchors = rounded(np.concatenate([summaries, points[kept], plain]))
        axes = self._axes(means[places])

        def lengths(points: np.ndarray) -> np.ndarray:
            offsets = points - centre
            return np.sqrt((np.square(offsets).sum(1) - np.square(offsets @ axes.T).sum(1)).clip(min=1e-12))

        numbers = {"floor": 1e-3, "slack": _SLACK, "own_scale": 1.0, "own_reach": 10.0}
        pairs = {"thresholds": [0.0, 0.0], "spreads": [1.0, 1.0], "least": [0.0, 0.0]}
        return AnchorDetector(
            centre=centre,
            axes=axes,
            anchors=anchors,
            anchor_lengths=lengths(anchors),
            negatives=self.negatives,
            negative_lengths=lengths(self.negatives),
            own=0,
            **{name: np.array(value, np.float32) for name, value in (numbers | pairs).items()},
        )

    def left_out(self, wanted: int) -> np.ndarray:
        """The support of up to `wanted` inputs, each from anchors that lack it."""
        supports = [np.zeros(0, np.float32)]
        ranks = ranks_in_class(self.rows)
        able = np.bincount(self.rows)[self.rows] > 1
        for fold in range(_FOLDS):
            held = np.flatnonzero(able & (ranks % _FOLDS == fold))[:wanted]
            if len(held):
                rest = replace(self, views=np.delete(self.views, held, 0), rows=np.delete(self.rows, held))
                plain = self.views[held, 0]
                supports.append(rest.detector().by_anchors(plain * np.abs(plain))[0])
                wanted -= len(held)
        return np.concatenate(supports)

    def _axes(self, means: np.ndarray) -> np.ndarray:
        """A, such that I − AᵀA inverts I + within × covariance along the covariance's main axes."""
        count, views, width = self.views.shape
        if not count:
            return means
        picks = np.arange(min(count * views, _MOST_DEVIATIONS))
        inputs = picks % count
        deviations = self.views[inputs, (picks // count + inputs) % views] - means[inputs]
        energy = float(np.square(deviations).sum()) + 1e-6 * len(deviations)
        values, vectors = np.linalg.eigh((deviations @ deviations.T).astype(np.float64))
        dropped = max(values[-_MOST_AXES - 1], 0) if len(values) > _MOST_AXES else 0
        values = values[-_MOST_AXES:].clip(min=1e-6 * energy)
        weights = (values - dropped).clip(min=0) * (_WITHIN * width / energy)
        scaled = vectors[:, -_MOST_AXES:] * np.sqrt(weights / (1 + weights) / values)
        return scaled.T.astype(np.float32) @ deviations


def _judgement(classifier: Classifier, calibration: Calibration | None) -> _Judgement:
    head = classifier.head
    readout = classifier.readout
    assert readout is not None
    none = np.zeros((0, head.width), np.float32)
    places = classifier.examples.shuffled
    views = classifier.examples.views(places) if len(places) else none[:, None]
    own = sum(entry.builtin for entry in classifier.classes.entries)
    pooled = not own and classifier.classes.counts.sum() > len(places)
    negatives, excluded = classifier.negative_inputs()
    anchors = _Anchors(
        views=rooted(views),
        rows=classifier.labels(places),
        landmarks=rooted(head.landmarks()) if pooled else none,
        negatives=rooted(negatives[excluded < 0][:MOST_NEGATIVES]),
    )
    detector = anchors.detector()
    vectors, rows = classifier.held_out_inputs()
    supports = [detector.by_anchors(vectors)[0], np.zeros(0)]
    usual = [math.log(2), 0.0]
    if own and isinstance(head, AppendedHead):
        temperature = calibration.temperature if calibration else 1.0
        scale = np.array(temperature / head.own.lengths.mean(), np.float32)
        detector = replace(detector, own=own, own_scale=scale)
        wins = readout(vectors).argmax(1) < own
        theirs = vectors[wins] if (rows < own).sum() >= FEWEST else head.references[:_MOST_REFERENCES]
        to_negative = detector.by_anchors(theirs)[1]
        if len(anchors.negatives) and len(theirs):
            detector = replace(detector, own_reach=np.array(np.median(to_negative), np.float32))
        supports = [supports[0][~wins], detector.by_logits(theirs, readout(theirs) / temperature, to_negative)]
        usual[1] = math.log(2 * math.log(own) / head.width) / 2  # the best cosine of so many rows, by chance
    if len(supports[0]) < FEWEST:
        supports[0] = anchors.left_out(_MOST_LEFT_OUT if calibration else _MOST_LEFT_OUT // 4)
    return _with_thresholds(detector, supports, usual, calibration.reject_rate if calibration else 0.0)


def _with_thresholds(
    detector: AnchorDetector, supports: list[np.ndarray], usual: list[float], rate: float
) -> _Judgement:
    """Where known inputs are too few to show a tail, nothing is rejected."""
    thresholds = np.array(usual, np.float32)
    spreads = np.full(2, _USUAL_SPREAD, np.float32)
    least = np.zeros(2, np.float32)
    count = 0
    rejected = 0
    for side, support in enumerate(supports):
        if len(support) > 2:
            spreads[side] = max(0.55 * float(np.ptp(np.quantile(support, [0.25, 0.75]))), _USUAL_SPREAD / 2)
            thresholds[side] = _cut(support, rate or _USUAL_RATE, float(spreads[side]))
        if len(support) >= FEWEST:
            count += len(support)
            least[side] = 0.5 if rate else 0.0
            rejected += int((support < thresholds[side]).sum()) if rate else 0
    return _Judgement(replace(detector, thresholds=thresholds, spreads=spreads, least=least), count, rejected)


def _cut(support: np.ndarray, rate: float, spread: float) -> float:
    """The value that a fresh input falls below with chance `rate`: the k-th of n does with chance k / (n + 1)."""
    rank = rate * (len(support) + 1)
    if rank < 1:  # past the lowest one, the tail is taken to be logistic
        return float(support.min()) + spread * math.log(rank)
    # A little under, so that inputs which are all alike are not all on the line.
    return float(np.quantile(support, min(1.0, (rank - 1) / (len(support) - 1)))) - 1e-4
