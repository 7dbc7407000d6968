"""Fitting the detector and the calibration, which together say whether an input is like anything that was taught.

An input is known if it lies within a radius of an anchor. Held-out inputs set that radius where there are enough.
Otherwise it is a multiple of the distance at which a typical left-out example lies. That multiple is about the same
for every backbone, so a few examples are enough, and no single example decides it. The radius is kept
above what a burst of near copies would give, and below the distance of an input that is alike only by chance.
"""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtri, softmax

from warpedit.catalogue import anchors
from warpedit.catalogue.anchors import FEWEST_POOLED, Anchors
from warpedit.catalogue.classifier import Calibration, Classifier
from warpedit.catalogue.detector import NO_KEY, AnchorDetector, MarginDetector, margin, rooted
from warpedit.catalogue.examples import Block, Examples, rounded
from warpedit.catalogue.heads.statistics import fit_scale
from warpedit.errors import WarpeditError

logger = logging.getLogger(__name__)

FEWEST = 10  # inputs to fit a temperature on, or held-out ones to set a threshold on

_MOST_LEFT_OUT = 256
_MOST_REFERENCES = 512
_MOST_GROUPS = 16  # anchors of one class
_MOST_POOLED = 128  # examples of one class
_MOST_NEGATIVE_GROUPS = 512
# The metric and the radius come from a sample, so that their cost does not grow with the classes.
_SAMPLED_CLASSES = 64
_SAMPLED_EXAMPLES = 1024
_MOST_DEVIATIONS = 192
_MOST_AXES = 32
_FOLDS = 5  # so that a class of five leaves out one at a time
_LARGE_FOLDS = 4  # of a larger class, where a fold must hold all the photos of a scene
_ENOUGH_FOR_BINS = 200
_FLOOR = 1e-3
_USUAL_RATE = 0.05  # the share of known inputs whose familiarity is below one half, where no other was asked for
_USUAL_SPREAD = 0.15
_USUAL_GAP = 0.7  # the distance between classes, where there is only one
_TYPICAL = 0.7  # the quantile of the left-out distances that is taken as typical
_BURST = 0.4  # of the narrowest radius
_COPIES = (0.02, 0.045)  # shares of the gap: examples this near to their class are copies, and no longer copies
_SHARE_OF_COPIES = 0.55
_LEAST_REACH = 1.1
_FEWEST_BEYOND = 2  # inputs past a quantile, for it to be believed
_REJECTED_REACH = 0.3  # the distance from a negative within which a model's own class is doubted, with no references


@dataclass(frozen=True)
class Constants:
    """`recipes/measure/unknown/rejection.py choose` compares each with its neighbours."""

    pull: float = 0.6  # the centre is this far from the origin to the mean of the classes
    within: float = 0.3  # the weight of variation within a class, beside the identity
    slack: float = 0.2  # how much further than the anchor a negative may be, in logarithms, and still count
    penalty: float = 3.0
    reach: float = 1.55  # the radius that holds 95% of a class, over a typical example's distance
    below_chance: float = 0.28  # the radius stays this far inside the distance of an input that is alike by chance
    gap_share: float = 0.3  # the radius is at least this share of the distance between classes


USUAL = Constants()


def judged(classifier: Classifier) -> Classifier:
    """`classifier`, whose readout is fresh, with a detector to match, and its calibration fitted again."""
    calibration = classifier.calibration
    if not len(classifier.classes):
        return classifier.keeping_head(detector=None)
    if calibration is None:
        return classifier.keeping_head(detector=judgement(classifier, None).detector)
    if isinstance(classifier.detector, MarginDetector) and classifier.examples.pooled:
        # Format 1 kept no vectors, so its threshold on the logits is all there is.
        return classifier.keeping_head(calibration=replace(calibration, stale=True))
    if not _own_count(classifier):
        calibration = _on_logits(calibration, *_fresh_logits(classifier))
    detector = judgement(classifier, calibration).detector
    return classifier.keeping_head(detector=detector, calibration=replace(calibration, stale=False))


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
    found = judgement(classifier, calibration)
    if reject_rate and found.detector.own and found.detector.least[1] < 0.5:
        logger.warning(
            "The model's own classes are never unknown, except for inputs like a negative, because `data` has no "
            "inputs of them."
        )
    if reject_rate and classifier.examples.pooled and len(classifier.held_out) < FEWEST:
        logger.warning("Pooled examples cannot be left out. To set the threshold by their classes too, give `data`.")
    labelled = rows >= 0
    earlier = classifier.calibration.temperature if classifier.calibration else 1.0
    report = {
        "session": session,
        "count": len(rows),
        "temperature": calibration.temperature,
        "threshold": calibration.threshold,
        "rejected": found.rejected,
        "calibration_error_before": _error(logits[labelled] / earlier, rows[labelled]),
        "calibration_error": _error(logits[labelled] / calibration.temperature, rows[labelled]),
        "negatives": len(classifier.negatives),
    }
    return classifier.keeping_head(detector=found.detector, calibration=calibration), report


def unpooled(classifier: Classifier) -> list[str]:
    """What an export of the detector would reveal a single input of: classes by name, and negatives in words."""
    classes = classifier.classes
    names = [classes.unique_name(row) for row in np.flatnonzero(classes.counts == 1).tolist()]
    rows, counts = np.unique(classifier.negative_inputs()[1], return_counts=True)
    for row in rows[counts == 1]:
        names.append("the one negative" if row < 0 else f"the one negative of {classes.unique_name(row)}")
    return names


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
    if len(rows) < FEWEST or logits.shape[1] < 2:
        return replace(calibration, temperature=1.0, threshold=0.0)
    labelled = rows >= 0
    rate = calibration.reject_rate
    temperature = fit_temperature(logits[labelled], rows[labelled]) if labelled.sum() >= FEWEST else 1.0
    threshold = float(np.quantile(margin(logits / temperature), rate)) if rate else 0.0
    return replace(calibration, temperature=temperature, threshold=threshold)


class Judgement(NamedTuple):
    detector: AnchorDetector
    rejected: float  # the share of the known inputs that set its thresholds


class _Cut(NamedTuple):
    threshold: float
    spread: float
    supports: np.ndarray  # of the known inputs that set it


def judgement(classifier: Classifier, calibration: Calibration | None, constants: Constants = USUAL) -> Judgement:
    """The detector for the examples, held-out inputs and negatives of `classifier`, whose readout is fresh."""
    assert classifier.readout is not None
    rate = calibration.reject_rate if calibration else 0.0
    examples, own = _with_own_inputs(classifier)
    sample = _Sample.of(examples, classifier, constants)
    detector = sample.in_metric(_unfitted(classifier, examples, constants))

    vectors, rows = classifier.held_out_inputs()
    if examples is not classifier.examples:  # those of the model's own classes have become anchors
        vectors = vectors[rows >= _own_count(classifier)]
    winners = rows[:0]
    supports = np.zeros(0, np.float32)
    if len(vectors):  # even for no inputs, the detector would measure every anchor
        winners = classifier.best_rows(vectors)
        supports = detector.by_anchors(rooted(vectors), winners)[0][winners >= own]
    if len(supports) >= FEWEST and calibration:
        supports = np.append(supports, _untried_supports(classifier, calibration, sample, detector, len(supports)))
        cuts = [_held_out_cut(supports, rate or _USUAL_RATE, constants)]
    else:
        cuts = [sample.cut(detector, rate or _USUAL_RATE)]
    least = [0.5, 0.0]
    cuts.append(_Cut(0.0, 1.0, supports[:0]))
    if own:
        theirs = vectors[winners < own] if (rows < own).sum() >= FEWEST else classifier.head.references
        detector, cuts[1] = _by_logits(classifier, calibration, replace(detector, own=own), theirs, constants)
        # With no inputs of these classes, only the penalty for a negative can bring one so low.
        least[1] = 0.5 if len(cuts[1].supports) else 1e-3 * bool(len(detector.negatives))

    detector = replace(
        detector,
        thresholds=np.array([cut.threshold for cut in cuts], np.float32),
        spreads=np.array([cut.spread for cut in cuts], np.float32),
        least=np.array(least if rate else [0, 0], np.float32),
    )
    below = np.concatenate([cut.supports < cut.threshold for cut in cuts])
    return Judgement(detector, float(below.mean()) if rate and len(below) else 0.0)


def _own_count(classifier: Classifier) -> int:
    return len(classifier.head.own_lengths)


def _with_own_inputs(classifier: Classifier) -> tuple[Examples, int]:
    """What the anchors are made from, and how many classes are judged by their logits instead.

    References and held-out inputs stand as examples of a model's own classes, if each class has enough of them.
    """
    assert classifier.readout is not None
    own = _own_count(classifier)
    if not own or len(classifier.head.references) + len(classifier.held_out) < FEWEST_POOLED * own:
        return classifier.examples, own
    references = classifier.head.references
    vectors, rows = classifier.held_out_inputs()
    vectors = np.concatenate([vectors[rows < own], references])
    rows = np.concatenate([rows[rows < own], classifier.readout(references)[:, :own].argmax(1)])
    if np.bincount(rows, minlength=own).min() < FEWEST_POOLED:
        return classifier.examples, own
    unnamed = [""] * len(rows)
    block = Block.of(vectors[:, None], classifier.classes.ids[rows], 0, digests=unnamed, ids=unnamed)
    return classifier.examples.with_block(block), 0


def _landmarks(classifier: Classifier) -> np.ndarray:
    """Rooted points that stand for the examples which an old workspace summed up."""
    if classifier.examples.pooled and not _own_count(classifier):
        return rooted(classifier.head.landmarks())
    return np.zeros((0, classifier.width or 0), np.float32)


def _unfitted(classifier: Classifier, examples: Examples, constants: Constants) -> AnchorDetector:
    """A detector with its anchors and negatives, whose metric and thresholds are yet to be set."""
    none = np.zeros((0, classifier.width or 0), np.float32)
    earlier = earlier_negatives = Anchors(none, np.zeros(0, np.int64))
    last = classifier.detector
    if isinstance(last, AnchorDetector) and len(last.centre) == classifier.width:
        earlier = Anchors(last.anchors, last.anchor_keys[:, 0])
        earlier_negatives = Anchors(last.negatives, last.negative_keys[:, 0])
    known = anchors.pooled(examples, earlier, _MOST_GROUPS, _MOST_POOLED)
    negatives = anchors.pooled(classifier.negatives, earlier_negatives, _MOST_NEGATIVE_GROUPS)
    if len(landmarks := _landmarks(classifier)):
        known = Anchors(np.concatenate([landmarks, known.means]), np.append([NO_KEY] * len(landmarks), known.keys))
    numbers = {
        "floor": _FLOOR,
        "slack": constants.slack,
        "penalty": constants.penalty,
        "own_scale": 1.0,
        "own_reach": -math.log(_REJECTED_REACH),
        "thresholds": [0.0, 0.0],
        "spreads": [1.0, 1.0],
        "least": [0.0, 0.0],
    }
    return AnchorDetector(
        centre=none.sum(0),
        axes=none,
        anchors=known.means,
        anchor_keys=known.keys[:, None],
        negatives=negatives.means,
        negative_keys=negatives.keys[:, None],
        negative_rows=classifier.classes.rows_of(negatives.class_ids),
        own=0,
        **{name: np.array(value, np.float32) for name, value in numbers.items()},
    )


class _LeftOut(NamedTuple):
    rows: np.ndarray
    supports: np.ndarray  # each from a detector that lacks the example
    distances: np.ndarray  # to the nearest anchor, whatever the negatives
    view_distances: np.ndarray  # likewise, of the examples' varied views


@dataclass(frozen=True)
class _Sample:
    """Some examples of some classes. A class's examples come together, and alike ones next to each other."""

    views: np.ndarray  # (examples, views, width), rooted
    points: np.ndarray  # (examples, width)
    rows: np.ndarray  # the class of each
    groups: np.ndarray  # the anchor of each, in ascending order
    folds: np.ndarray  # which fold leaves each out, or −1 for the only example of a class
    landmarks: np.ndarray
    constants: Constants

    @classmethod
    def of(cls, examples: Examples, classifier: Classifier, constants: Constants) -> Self:
        landmarks = _landmarks(classifier)
        class_ids = anchors.sampled_classes(examples, _SAMPLED_CLASSES)
        if not len(class_ids):
            empty = np.zeros(0, np.int64)
            return cls(landmarks[:0, None], landmarks[:0], empty, empty, empty, landmarks, constants)
        classes = anchors.places_by_class(examples, class_ids, min(_MOST_POOLED, _SAMPLED_EXAMPLES // len(class_ids)))
        sizes = [len(places) for places in classes]
        views = rooted(examples.views(np.concatenate(classes)))
        points = anchors.points_of(views)
        members = np.split(np.arange(len(points)), np.cumsum(sizes)[:-1])
        groups = [some[group] for some in members for group in anchors.grouped(points[some], _MOST_GROUPS)]
        order = np.concatenate(groups)
        # A fold is a stretch of alike examples, so that an example's near copies leave with it.
        folds = [_folds_of(size) for size in sizes]
        return cls(
            views=views[order],
            points=points[order],
            rows=np.repeat(classifier.classes.rows_of(class_ids), sizes),
            groups=np.repeat(np.arange(len(groups)), [len(group) for group in groups]),
            folds=np.concatenate(folds),
            landmarks=landmarks,
            constants=constants,
        )

    def in_metric(self, detector: AnchorDetector) -> AnchorDetector:
        """`detector` with the centre and the axes that these examples give."""
        means, sizes = _run_means(self.points, self.rows)
        summaries = np.concatenate([means, self.landmarks])
        centre = self.constants.pull * summaries.sum(0) / max(1, len(summaries))
        # The mean and the one axis of a class of two would give both of its examples away.
        able = np.flatnonzero(np.repeat(sizes >= FEWEST_POOLED, sizes))
        if not len(able):
            return replace(detector, centre=centre, axes=self.points[:0])
        views = self.views.shape[1]
        picks = np.linspace(0, len(able) * views - 1, min(len(able) * views, _MOST_DEVIATIONS)).astype(np.int64)
        inputs = able[picks // views]
        deviations = self.views[inputs, (picks + inputs) % views] - np.repeat(means, sizes, axis=0)[inputs]
        return replace(detector, centre=centre, axes=_axes(deviations, self.constants.within))

    def left_out(self, detector: AnchorDetector) -> _LeftOut:
        """How each example would be judged if it had not been taught."""
        parts = [(self.rows[:0], *[np.zeros(0)] * 3)]
        for held, judge in self._folds(detector):
            plain = self.views[held, 0]
            supports = judge.by_anchors(plain, self.rows[held])[0]
            varied = self.views[held, 1:]
            # An input with fewer views than another has its plain one repeated.
            varied = varied[(varied != plain[:, None]).any(2)][:_MOST_LEFT_OUT]
            parts.append((self.rows[held], supports, _distances(judge, plain), _distances(judge, varied)))
        return _LeftOut(*(np.concatenate(column) for column in zip(*parts, strict=True)))

    def cut(self, detector: AnchorDetector, rate: float) -> _Cut:
        """The threshold for when there are no held-out inputs."""
        constants = self.constants
        if not len(detector.anchors):
            return _Cut(0.0, _USUAL_SPREAD, np.zeros(0))
        left = self.left_out(detector)
        judge = self._anchored(detector)
        gap = self._gap(judge)
        widest = self._chance(judge) - constants.below_chance
        narrowest = self._narrowest(left, gap or _USUAL_GAP, widest)
        tightest = _by_shape(narrowest / constants.reach, narrowest, rate)
        if not len(left.supports):
            radius = max(narrowest, min(widest, gap or math.inf))
            return _by_shape(radius / constants.reach, radius, rate)

        # Examples this near to their class are frames of a burst, and say nothing of how far the class reaches.
        supports = left.supports[left.distances > _BURST * narrowest]
        # An upper quantile follows the wider classes, and one wrong photo hardly moves it.
        typical = float(np.quantile(np.append(np.exp(-supports), narrowest / constants.reach), _TYPICAL))
        if len(supports) >= FEWEST:  # enough to show that the classes really are that wide
            widest = max(widest, _LEAST_REACH * typical)
        radius = max(narrowest, min(widest, constants.reach * typical))
        usual = _by_shape(radius / constants.reach, radius, rate)
        threshold = usual.threshold
        if (beyond := rate * len(supports)) > _FEWEST_BEYOND:  # their own tail counts for more as it fills
            trust = (1 - _FEWEST_BEYOND / beyond) * len(supports) / (len(supports) + 30)
            threshold += trust * (min(_quantile(supports, rate), tightest.threshold) - threshold)
        return _Cut(threshold, usual.spread, left.supports)

    def _narrowest(self, left: _LeftOut, gap: float, widest: float) -> float:
        """The least radius: a share of the `gap` between classes, and enough to hold an example's varied views."""
        wanted = [self.constants.gap_share * gap]
        if len(left.view_distances):
            wanted.append(min(widest, float(np.median(left.view_distances))))
        if len(left.distances):  # the nearer the examples are to copies, the more they count as one
            share = np.interp(np.median(left.distances) / gap, _COPIES, [_SHARE_OF_COPIES, self.constants.gap_share])
            wanted.append(min(widest, float(share) * gap))
        return max(wanted)

    def _folds(self, detector: AnchorDetector) -> Iterator[tuple[np.ndarray, AnchorDetector]]:
        for fold in range(_FOLDS):
            held = self.folds == fold
            if held.any():
                kept = {name: getattr(self, name)[~held] for name in ("views", "points", "rows", "groups", "folds")}
                rest = replace(self, **kept)
                yield held, rest._anchored(rest.in_metric(detector))

    def _anchored(self, detector: AnchorDetector) -> AnchorDetector:
        """`detector` with the anchors of these examples alone."""
        return replace(detector, anchors=np.concatenate([_run_means(self.points, self.groups)[0], self.landmarks]))

    def _chance(self, judge: AnchorDetector) -> float:
        """The distance of an input that has nothing in common with the examples: one with its features shuffled."""
        points = self.views[:, 0] if len(self.views) else self.landmarks
        dice = np.random.RandomState(0)  # a stream that NumPy keeps fixed
        shuffled = [dice.permutation(points[index]) for index in np.linspace(0, len(points) - 1, 32).astype(int)]
        return float(np.median(_distances(judge, np.stack(shuffled))))

    def _gap(self, judge: AnchorDetector) -> float | None:
        """The typical distance from an example to an anchor of another class, if there is another."""
        anchor_rows = self.rows[np.unique(self.groups, return_index=True)[1]]
        other = self.rows[:, None] != np.append(anchor_rows, [-1] * len(self.landmarks))
        if not other.any():
            return None
        return max(_FLOOR, 1 - float(np.median(judge.cosines(self.views[:, 0])[other])))


def _folds_of(size: int) -> np.ndarray:
    """The fold of each of a class's examples, or −1 for its only one."""
    if size == 1:
        return np.array([-1])
    return np.arange(size) if size <= _FOLDS else np.arange(size) * _LARGE_FOLDS // size


def _run_means(points: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the size of each run of equal labels."""
    if not len(labels):
        return points, labels
    starts = np.flatnonzero(np.append(True, labels[1:] != labels[:-1]))
    sizes = np.diff(np.append(starts, len(labels)))
    return np.add.reduceat(points, starts) / sizes[:, None].astype(np.float32), sizes


def _distances(detector: AnchorDetector, points: np.ndarray) -> np.ndarray:
    return (1 - detector.cosines(points).max(1)).clip(min=0) + _FLOOR


def _axes(deviations: np.ndarray, within: float) -> np.ndarray:
    """A, such that I − AᵀA inverts I + within × covariance along the covariance's main axes."""
    energy = float(np.square(deviations).sum()) + 1e-6 * len(deviations)  # identical inputs vary by rounding
    values, vectors = np.linalg.eigh((deviations @ deviations.T).astype(np.float64))
    # Taking off the largest value that is dropped keeps the metric from jumping when two change places.
    dropped = max(values[-_MOST_AXES - 1], 0) if len(values) > _MOST_AXES else 0
    values = values[-_MOST_AXES:].clip(min=1e-6 * energy)
    weights = (values - dropped).clip(min=0) * (within * deviations.shape[1] / energy)
    scaled = vectors[:, -_MOST_AXES:] * np.sqrt(weights / (1 + weights) / values)
    return rounded(scaled.T.astype(np.float32) @ deviations)


def _untried_supports(
    classifier: Classifier, calibration: Calibration, sample: _Sample, detector: AnchorDetector, held_out: int
) -> np.ndarray:
    """Of left-out examples of classes that no held-out input stands for, in proportion to those `held_out`."""
    classes = classifier.classes
    tried = np.unique(classifier.held_out_inputs()[1])
    untried = np.array([entry.session > calibration.session for entry in classes.entries])
    untried[: _own_count(classifier)] = True
    tried = tried[~untried[tried]]
    if not untried[sample.rows].any():
        return np.zeros(0)
    left = sample.left_out(detector)
    supports = np.sort(left.supports[untried[left.rows]])
    count = round(held_out * untried[classes.counts > 0].sum() / max(1, len(tried))) if len(supports) else 0
    return supports[((np.arange(count) + 0.5) * len(supports) / max(1, count)).astype(np.int64)]


def _by_logits(
    classifier: Classifier,
    calibration: Calibration | None,
    detector: AnchorDetector,
    theirs: np.ndarray,
    constants: Constants,
) -> tuple[AnchorDetector, _Cut]:
    """For a model's own classes, where `theirs` are known inputs of them, if there are any."""
    head = classifier.head
    temperature = calibration.temperature if calibration else 1.0
    detector = replace(detector, own_scale=np.array(temperature / head.own_lengths.mean(), np.float32))
    if len(theirs) < FEWEST:
        by_chance = math.sqrt(2 * math.log(max(2, detector.own)) / head.width)  # the best cosine of so many rows
        return detector, _Cut(math.log(by_chance), _USUAL_SPREAD, np.zeros(0))
    theirs = theirs[:_MOST_REFERENCES]
    logits = head.logits(theirs) / temperature
    to_negative = detector.by_anchors(rooted(theirs), logits.argmax(1))[1]
    reach = max(float(np.quantile(to_negative, 0.9)), 0.0)
    detector = replace(detector, own_reach=np.array(reach, np.float32))
    rate = calibration.reject_rate if calibration else 0.0
    return detector, _held_out_cut(detector.by_logits(theirs, logits, to_negative), rate or _USUAL_RATE, constants)


def _held_out_cut(supports: np.ndarray, rate: float, constants: Constants) -> _Cut:
    """The quantile itself, unless so few inputs lie beyond it that one wrong photo would decide it."""
    distances = np.exp(-supports.astype(np.float64))
    radius = constants.reach * float(np.quantile(distances, _TYPICAL))
    if _USUAL_RATE * (len(supports) + 1) >= _FEWEST_BEYOND:
        radius = math.exp(-_quantile(supports, _USUAL_RATE))
    usual = _by_shape(float(np.median(distances)), radius, rate)
    threshold = _quantile(supports, rate) if rate * (len(supports) + 1) >= _FEWEST_BEYOND else usual.threshold
    return _Cut(threshold, usual.spread, supports)


def _by_shape(median: float, radius: float, rate: float) -> _Cut:
    """For distances that are log-normal, with this median, and one in twenty beyond `radius`."""
    span = math.log(radius / median)
    threshold = -math.log(median) - span * float(ndtri(rate) / ndtri(_USUAL_RATE))
    spread = max(span / math.log(9), _USUAL_SPREAD / 2)  # so that the median has a familiarity of 0.9
    return _Cut(threshold - 1e-4, spread, np.zeros(0))


def _quantile(supports: np.ndarray, rate: float) -> float:
    """The value that a fresh input falls below with chance `rate`: the k-th of n does with chance k / (n + 1)."""
    # A little under, so that inputs which are all alike are not all on the line.
    return float(np.quantile(supports, rate, method="weibull")) - 1e-4
