"""What gives an input's familiarity, and says whether it is known. Its answers depend on its arrays alone.

`unknown.py` fits detectors. Everything here works on NumPy arrays and on torch tensors, so that the app export
traces the very code that `predict` runs.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

if TYPE_CHECKING:
    from warpedit.catalogue.classifier import Calibration

NO_KEY = -1  # of an anchor that cannot be reused
_POINTS_AT_ONCE = 256  # so that their offsets stay in the processor's cache


def margin(logits: Any, xp: Any = np) -> Any:
    """The top logit less the mean logit. The top probability would hide that no class fits at all."""
    return (xp.amax(logits, 1) - logits.mean(1)).clip(min=0)


def lengths(vectors: Any, xp: Any = np) -> Any:
    return xp.sqrt((vectors * vectors).sum(-1)).clip(min=1e-12)


def rooted(vectors: Any, xp: Any = np) -> Any:
    """Signed square roots at unit length, so that a few strong features cannot make two inputs alike."""
    roots = xp.sign(vectors) * xp.sqrt(xp.abs(vectors))
    return roots / lengths(roots, xp)[..., None]


def _sigmoid(level: Any, xp: Any) -> Any:
    return 1 / (1 + xp.exp(-level.clip(min=-80)))


@dataclass(frozen=True, eq=False)
class Detector(ABC):
    """Its fields are arrays, and whole numbers that decide which steps it takes."""

    @abstractmethod
    def __call__(self, vectors: Any, logits: Any, xp: Any = np) -> tuple[Any, Any]:
        """Each input's familiarity, from 0 to 1, and whether it is known.

        Args:
            vectors: (count, width), in float32.
            logits: (count, classes), with the temperature folded in.
            xp: The library that these and the detector's arrays belong to: `numpy` or `torch`.
        """

    def state(self) -> dict[str, np.ndarray]:
        """The arrays from which `detector_from` makes this detector again."""
        return {field.name: np.asarray(getattr(self, field.name), order="C") for field in fields(self)}

    def arrays(self) -> dict[str, Any]:
        """The fields that are arrays, by name."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if hasattr(value, "ndim")}

    def mapped(self, convert: Callable[[Any], Any]) -> Self:
        """This detector with `convert`, such as `torch.tensor`, applied to each of its arrays."""
        return replace(self, **{name: convert(array) for name, array in self.arrays().items()})


@dataclass(frozen=True, eq=False)
class MarginDetector(Detector):
    """The rule that needs only logits. Workspaces of format 1 answer with it."""

    threshold: float

    def __call__(self, vectors: Any, logits: Any, xp: Any = np) -> tuple[Any, Any]:
        lead = margin(logits, xp)
        return lead / (lead + (self.threshold or 1.0)), lead >= self.threshold

    def state(self) -> dict[str, np.ndarray]:
        """The calibration holds the threshold."""
        return {}


@dataclass(frozen=True, eq=False)
class AnchorDetector(Detector):
    """An input's support is its nearness to the nearest anchor, less a penalty for being near a negative.

    Nearness is −log(1 − cosine), about `centre`, where the main `axes` of variation within a class count for less.
    A model's own classes may have no anchors. An input that one of them wins is then supported by their logits.
    """

    centre: Any  # (width,)
    axes: Any  # (count, width): A, where the metric is I − AᵀA
    anchors: Any  # (count, width), rooted
    negatives: Any  # (count, width), rooted
    negative_rows: Any  # (count,): the class that each counts against, or −1 for all
    floor: Any  # added to 1 − cosine, so that rounding does not show
    slack: Any  # the penalty starts where a negative's nearness is within this of the anchor's
    penalty: Any  # its slope
    own: int  # how many of the first classes are judged by their logits
    own_scale: Any  # makes a cosine of their margin over the vector's length
    own_reach: Any  # the nearness to a negative at which their penalty starts
    # Each of these is a pair: for the anchors, and for the logits.
    thresholds: Any  # the support at which familiarity is one half
    spreads: Any
    least: Any  # the familiarity from which an input is known: one half, or zero where all are
    # (count, 1): what each anchor and negative was made from, so that the next detector can reuse it.
    anchor_keys: Any
    negative_keys: Any

    def __call__(self, vectors: Any, logits: Any, xp: Any = np) -> tuple[Any, Any]:
        winners = logits.argmax(1)
        support, to_negative = self.by_anchors(rooted(vectors, xp), winners, xp)
        level = (support - self.thresholds[0]) / self.spreads[0]
        least = self.least[0]
        if self.own:
            wins = winners < self.own
            support = self.by_logits(vectors, logits, to_negative, xp)
            level = xp.where(wins, (support - self.thresholds[1]) / self.spreads[1], level)
            least = xp.where(wins, self.least[1], least)
        familiarity = _sigmoid(level, xp)
        return familiarity, familiarity >= least

    def by_anchors(self, points: Any, winners: Any, xp: Any = np) -> tuple[Any, Any]:
        """The support of rooted `points` whose best classes are `winners`, and their nearness to a negative."""
        to_negative = xp.full_like(points[:, 0], -math.log(2))
        support = to_negative
        if len(self.anchors):
            support = self._nearness(self.cosines(points, xp), xp)
        if len(self.negatives):
            applies = (self.negative_rows < 0) | (self.negative_rows == winners[:, None])
            cosines = self._cosines(points, self.negatives, self._lengths("negatives"), xp)
            to_negative = self._nearness(xp.where(applies, cosines, -1.0), xp)
            support = support - self.penalty * (to_negative - support + self.slack).clip(min=0)
        return support, to_negative

    def by_logits(self, vectors: Any, logits: Any, to_negative: Any, xp: Any = np) -> Any:
        """The support (count,) of inputs that the model's own classes win."""
        cosine = self.own_scale * margin(logits[:, : self.own], xp) / lengths(vectors, xp)
        return xp.log(cosine + self.floor) - self.penalty * (to_negative - self.own_reach).clip(min=0)

    def cosines(self, points: Any, xp: Any = np) -> Any:
        """(count, anchors), of rooted `points`."""
        return self._cosines(points, self.anchors, self._lengths("anchors"), xp)

    def _cosines(self, points: Any, others: Any, other_lengths: Any, xp: Any) -> Any:
        offsets = points - self.centre
        duals = offsets - offsets @ self.axes.T @ self.axes if len(self.axes) else offsets
        duals = duals / xp.sqrt((duals * offsets).sum(1).clip(min=1e-12))[:, None]
        return (duals @ others.T - (duals * self.centre).sum(1)[:, None]) / other_lengths

    def _nearness(self, cosines: Any, xp: Any) -> Any:
        return -xp.log((1 - xp.amax(cosines, 1)).clip(min=0) + self.floor)

    def _lengths(self, name: str) -> Any:
        """In the metric, from the centre. They are kept for NumPy arrays alone, since a trace must not leave state."""
        points = getattr(self, name)
        if not isinstance(points, np.ndarray):
            return self._lengths_of(points)
        if f"_{name}_lengths" not in vars(self):
            parts = np.split(points, range(_POINTS_AT_ONCE, len(points), _POINTS_AT_ONCE))
            vars(self)[f"_{name}_lengths"] = np.concatenate([self._lengths_of(part) for part in parts])
        return vars(self)[f"_{name}_lengths"]

    def _lengths_of(self, points: Any) -> Any:
        offsets = points - self.centre
        squares = (offsets * offsets).sum(1)
        if len(self.axes):
            squares = squares - ((offsets @ self.axes.T) ** 2).sum(1)
        return squares.clip(min=1e-12) ** 0.5


def detector_from(state: Mapping[str, np.ndarray], calibration: "Calibration | None") -> Detector:
    """The detector whose `state()` this is, whichever format stored it. Sessions of format 1 have an empty one."""
    if not state:
        return MarginDetector(calibration.threshold if calibration else 0.0)
    format_2 = {
        "negative_rows": np.full(len(state["negatives"]), -1),
        "penalty": np.array(1, np.float32),
        "anchor_keys": np.full((len(state["anchors"]), 1), NO_KEY),
        "negative_keys": np.full((len(state["negatives"]), 1), NO_KEY),
    }
    parts: dict[str, Any] = {**format_2, **state, "own": int(state["own"])}
    return AnchorDetector(**{field.name: parts[field.name] for field in fields(AnchorDetector)})
