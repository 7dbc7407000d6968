"""The model's own head with rows for new classes below it. docs/explanation/methods.md explains the rule."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import brentq
from scipy.spatial.distance import cdist
from scipy.special import expit, log_softmax, ndtr

from warpedit.catalogue.heads.head import Head, Readout
from warpedit.catalogue.heads.statistics import Array, Precision, chunks, class_sums, folds, ranks_in_class, with_rows

MOST_REFERENCES = 4096

_MOST_VALUES = 2**20  # inputs × width in each part of a fit, which bounds its time however many there are
_SHARPNESS = 7.0  # logistic units to a typical margin
_RIVALS = 3  # for each example that is left out, the added classes that are fitted again beside its own
_FAINT = 0.3  # the head ignores a direction in which its rows have less than this share of their usual energy
_USAGE_POWER = 1.5
_SUREST = 16
_FOLDS = 3  # of the examples and the references, to see how the rows treat inputs that they were not fitted on
_BLUR = 0.1  # margins; each lead is spread by this much, so that the shift changes smoothly with the examples
_HALF_COVER = 100  # own classes whose rows show half of where their inputs lie
_HALF_TRUST = 20  # likewise, of unlabelled inputs
_STEPS = 14
_LINE_STEPS = 4


@dataclass(frozen=True)
class Constants:
    """`recipes/measure/photos/own_classes.py choose` compares each with its neighbours. Leads are in margins."""

    shared: float = 0.15  # how much of what a small head ignores in the examples all inputs are taken to have
    shared_by_many: float = 0.75  # the same, for a head of very many classes
    within: float = 0.4  # the weight of variation within a class, beside the identity
    lead: float = 1.5  # of a typical class's mean on its own row, before the correction
    stand_in: float = 1.2  # the lead of each own class on the point that stands in for its inputs
    room: float = 0.3  # by how much more an example should win, since fresh inputs will do worse
    ridge: float = 0.02
    referenced: float = 0.3  # further room where there are references, which show what is safe
    taken: float = 0.012  # the share of the own classes' inputs that the added classes may be expected to take
    missed: float = 0.21  # the share of their own inputs that they give up for that, at most, on a mere guess
    kept: float = 0.3  # and of those that they would win, the share that they keep whatever the evidence
    slack: float = 0.7  # how far a fresh input falls short of n examples of its class, at least, times √n
    scatter: float = 1.9  # of own inputs about their stand-ins, in each direction, over the radius / √width
    unseen: float = 7.0  # further scatter where nothing shows where they lie


def surest(vectors: Array, weight: Array, bias: Array) -> Array:
    """For each class of a head, the few inputs that it wins most clearly. The rest resemble anything new as much.

    Args:
        vectors: (count, width).
        weight: The head's rows, (classes, width).
        bias: (classes,).
    """
    chances = log_softmax(vectors @ weight.T + bias, axis=1)
    winners = chances.argmax(1)
    ranks = ranks_in_class(winners, -chances.max(1))
    order = np.lexsort([ranks, winners])
    return vectors[order[ranks[order] < _SUREST]]


@dataclass(frozen=True, eq=False)
class OwnClasses:
    """What a model's own head says about the inputs that it was trained on, none of which are at hand.

    Heads share this from session to session, and with it what has been computed.
    """

    weight: Array  # (classes, width)
    bias: Array  # (classes,)
    references: Array  # (inputs, width); may be empty
    made_up: Array  # likewise, of inputs that mean nothing, which show where the model puts its surest answers

    @cached_property
    def rows(self) -> Array:
        """Less their mean, so that they give each logit's lead over the mean logit."""
        return self.weight - self.weight.mean(0)

    @cached_property
    def lengths(self) -> Array:
        return np.linalg.norm(self.rows, axis=1).clip(min=1e-12)

    def leads(self, vectors: Array) -> Array:
        return vectors @ self.rows.T + (self.bias - self.bias.mean())

    def margins(self, vectors: Array) -> Array:
        """The best logit less the mean logit, for vectors (..., width). A new class wins by leading further."""
        flat = vectors.reshape(-1, vectors.shape[-1])
        margins = np.zeros(len(flat), np.float32)
        for part in chunks(len(flat)):
            margins[part] = self.leads(flat[part]).max(1)
        return margins.reshape(vectors.shape[:-1])

    @cached_property
    def unlabelled(self) -> list[tuple[Array, Array]]:
        """The references and the made-up inputs, each with their margins."""
        return [(inputs, self.margins(inputs)) for inputs in (self.references, self.made_up)]

    @property
    def cover(self) -> float:
        """From 0 to 1: how well the rows alone show where the inputs lie."""
        return len(self.rows) / (len(self.rows) + _HALF_COVER)

    @cached_property
    def usage(self) -> Array:
        """(width,), with a sum of one: how much the rows use each feature."""
        sizes = np.linalg.norm(self.rows, axis=0) ** _USAGE_POWER + 1e-18
        return sizes / sizes.sum()

    @cached_property
    def ignored(self) -> Precision:
        """Gives the part of a vector that tells none of the classes from another."""
        return Precision.of(with_rows(self.rows[:0], self.rows), 1 / self._faint_energy, 1.0)

    def imbalance(self, point: Array) -> Array:
        """What to take from `point` (width,) so that every class has about the same logit there."""
        return self.ignored(self.leads(point) @ self.rows) / self._faint_energy

    @property
    def _faint_energy(self) -> float:
        return _FAINT * float(np.square(self.lengths).sum()) / min(self.rows.shape)


@dataclass(frozen=True, eq=False)
class AppendedHead(Head):
    """An added class's logit is the mean own logit, plus a whitened cosine score, plus a correction, less a shift.

    The scores alone decide among the added classes. The correction is the same for all of them, and is fitted so
    that every example beats its best own logit and the own classes' inputs do not. So each class gets what it
    needs, whatever the others need. The shift then hands doubtful inputs back to the own classes. All is measured
    in own logits, and multiplying those changes no winner.
    """

    spares_views = False
    from_examples = False
    borrowed = ("weight", "bias")

    own: OwnClasses
    shots: Array  # (examples, views, width)
    labels: Array  # (examples,); one of the own rows marks an example that tops that class up
    margins: Array  # (examples, views), of the own head
    constants: Constants = Constants()

    @classmethod
    def on(cls, weight: Array, bias: Array, references: Array | None = None, made_up: Array | None = None) -> Self:
        """A model's own head, with no examples yet.

        Args:
            weight: Its rows, (classes, width).
            bias: (classes,).
            references: (count, width): unlabelled inputs of the model's own classes.
            made_up: (count, width): inputs that mean nothing, as `surest` chooses them.
        """
        none = np.zeros((0, weight.shape[1]), np.float32)
        parts = (none if part is None else np.asarray(part, np.float32) for part in (weight, bias, references, made_up))
        return cls(OwnClasses(*parts), none[:, None], np.zeros(0, np.int64), np.zeros((0, 1), np.float32))

    @classmethod
    def from_state(cls, state: Mapping[str, Array]) -> Self:
        return cls.on(state["weight"], state["bias"], state.get("references"), state.get("made_up"))

    def state(self) -> dict[str, Array]:
        """The model's own part. The examples are never pooled."""
        return {name: getattr(self.own, name) for name in ("weight", "bias", "references", "made_up")}

    @property
    def references(self) -> Array:
        return self.own.references

    @property
    def own_lengths(self) -> Array:
        return self.own.lengths

    def reference_takers(self) -> Array:
        if len(self) == len(self.own.weight):
            return super().reference_takers()
        fresh = self._fresh
        return np.where(fresh.reference_leads * self._fit.unit > self._shift, fresh.rivals, -1)

    def updated(self, vectors: Array, labels: Array) -> Self:
        views = math.lcm(self.shots.shape[1], vectors.shape[1])

        def joined(old: Array, new: Array) -> Array:
            """Repeating all of an example's views equally often changes nothing about it."""
            return np.concatenate([part[:, np.arange(views) % part.shape[1]] for part in (old, new)], dtype=np.float32)

        shots = joined(self.shots, vectors)
        margins = joined(self.margins, self.own.margins(vectors))
        return replace(self, shots=shots, labels=np.concatenate([self.labels, labels]), margins=margins)

    def regrouped(self, rows: Array, classes: int) -> Self:
        """Only the model's own classes are ever pooled. They keep their order, and are never merged."""
        kept = rows >= 0
        if kept.all():
            return self
        return replace(self, own=replace(self.own, weight=self.own.weight[kept], bias=self.own.bias[kept]))

    def rescaled(self, vectors: Array, labels: Array, alone: bool = False) -> Self:
        """The model's own logits set the scale."""
        return self

    def left_out(self, vectors: Array, labels: Array, base: bool = False) -> Array:
        """A fifth of each class at a time. Added classes that none of the examples comes near are not fitted again."""
        count = len(self.own.weight)
        plain = vectors[:, 0]
        logits = self.logits(plain)
        rivals = np.argsort(-logits[:, count:], axis=1)[:, :_RIVALS].ravel() + count
        rows = np.unique(np.concatenate([np.arange(count), rivals, labels]))
        near = self._only(np.isin(self.labels, rows))
        near = replace(near, labels=np.searchsorted(rows, near.labels))
        places = cdist(plain, near.shots[:, 0], "sqeuclidean").argmin(1)
        logits[:] = logits.min(1, keepdims=True)
        for held in folds(near.shots, near.labels, 5):
            asked = np.flatnonzero(held[places])
            if len(asked):
                logits[np.ix_(asked, rows)] = near._only(~held)._layer(self._shift)(plain[asked])
        return logits

    def landmarks(self) -> Array:
        return _means(self.shots, np.unique(self.labels, return_inverse=True)[1])

    @property
    def width(self) -> int:
        return self.own.weight.shape[1]

    def __len__(self) -> int:
        return max(len(self.own.weight), int(self.labels.max(initial=-1)) + 1)

    def build(self) -> Readout:
        return self._layer(self._shift)

    def _layer(self, shift: float) -> Readout:
        weight = self.own.weight
        bias = self.own.bias
        if not len(self.labels):
            return Readout.linear(weight, bias)
        fit = self._fit
        if len(self) > len(weight):
            rows = fit.rows
            weight = np.concatenate([weight, rows + weight.mean(0)])
            bias = np.concatenate([bias, bias.mean() - rows @ fit.centre - shift])
        return Readout.linear(*fit.topped_up(weight, bias))

    @cached_property
    def _fit(self) -> "_Fit":
        return _Fit(self, np.ones(len(self.references), bool))

    @cached_property
    def _shift(self) -> float:
        """The least at which the added classes take few own inputs, unless they would miss too many of their own.

        The better it is known where the own inputs lie, the more the added classes give up to spare them.
        """
        if len(self) == len(self.own.weight):
            return 0.0
        fit = self._fit
        fresh = self._fresh
        constants = self.constants
        trust = _trust(len(self.references))
        members = fresh.members(self.own.cover * fit.stand_ins_taken(0))

        def spared(shift: float) -> float:
            found = max(1 - fresh.missed(shift), 1e-6)
            shown = fresh.references_taken(shift) - members * found
            # Rows that find few of their own inputs take more of the others than the stand-ins alone show.
            guessed = fit.stand_ins_taken(shift) / found ** (1 - trust)
            return 1 - trust * shown - (1 - trust) * guessed

        found = 1 - fresh.missed(0)
        excused = min(1.0, members * found / (fresh.references_taken(0) + 1e-9))
        evidence = (1 - (1 - self.own.cover) * (1 - trust)) ** 2 * (1 - excused)
        most_missed = constants.missed + evidence * (1 - constants.kept * found - constants.missed)
        return fit.unit * _reached(spared, 1 - constants.taken, fresh.shift_missing(most_missed))

    @cached_property
    def _fresh(self) -> "_Fresh":
        fit = self._fit
        sizes = np.bincount(fit.places)[fit.places]
        # A burst of near twins, or a single example, shows too little of how fresh inputs differ.
        usual = np.bincount(fit.places, fit.leads(fit.vectors, fit.margins))[fit.places] / sizes
        leads = usual - self.constants.slack * fit.unit / np.sqrt(np.bincount(self.labels)[fit.labels])
        references, margins = self.own.unlabelled[0]
        reference_leads = fit.leads(references, margins)
        rivals = fit.best_added(references)
        turns = np.linalg.norm(references, axis=1).argsort().argsort() % _FOLDS
        for fold, held in enumerate(folds(self.shots, self.labels, _FOLDS)):
            trial = _Fit(self._only(~held), turns != fold)
            its = held[fit.examples]
            leads[its] = np.minimum(leads[its], trial.leads(fit.vectors[its], fit.margins[its]))
            reference_leads[turns == fold] = trial.leads(references[turns == fold], margins[turns == fold])
            rivals[turns == fold] = trial.best_added(references[turns == fold])
        added = fit.labels >= fit.count
        weights = 1 / sizes[added]
        return _Fresh(leads[added] / fit.unit, weights / weights.sum(), reference_leads / fit.unit, rivals)

    def _only(self, kept: Array) -> Self:
        return replace(self, shots=self.shots[kept], labels=self.labels[kept], margins=self.margins[kept])


class _Fresh(NamedTuple):
    """How far the added classes lead, in margins, on inputs that their rows were not fitted on."""

    leads: Array  # on the examples' views
    weights: Array  # of those, so that each class counts alike
    reference_leads: Array  # (references,)
    rivals: Array  # (references,): the row of the best added class

    def missed(self, shift: float) -> float:
        """The share of their own inputs that the added classes would leave to the own classes."""
        return float(self.weights @ ndtr((shift - self.leads) / _BLUR))

    def shift_missing(self, share: float) -> float:
        return _reached(self.missed, share, float(self.leads.max()) + 1)

    def references_taken(self, shift: float) -> float:
        return float(ndtr((self.reference_leads - shift) / _BLUR).sum()) / max(1, len(self.reference_leads))

    def members(self, expected: float) -> float:
        """The share of references that show an added class. They lead as far as its examples, and look-alikes less.

        That is believed only where far more references are taken than the share `expected` from the own rows.
        """
        most = min(self.references_taken(self.shift_missing(share)) / (1 - share) for share in (0.5, 0.97))
        return most * float(np.interp(self.references_taken(0) / (expected + 1e-9), (1, 2), (0, 1)))


class _Side(NamedTuple):
    """Inputs that should all fall on one side of the boundary."""

    points: Array  # (inputs, width), negated for inputs that the correction should lower
    leads: Array  # (inputs,): by how much each is on its right side without the correction
    weights: Array  # (inputs,)

    def hardest(self, most: int) -> "_Side":
        if len(self.leads) <= most:
            return self
        kept = np.argpartition(self.leads, most)[:most]
        return _Side(self.points[kept], self.leads[kept], self.weights[kept])


class _Fit:
    """Within it, points are vectors less `centre`, and leads are over the mean own logit."""

    def __init__(self, head: AppendedHead, referred: Array) -> None:
        """`referred` is a mask of the references to fit on."""
        self.own = head.own
        (references, margins), made_up = head.own.unlabelled
        self.unlabelled = [(references[referred], margins[referred]), made_up]
        self.typical = self.unlabelled[0 if referred.any() else 1][0]  # the best sample at hand of the model's inputs
        self.trust = _trust(len(self.typical))
        self.constants = head.constants
        self.count = len(head.own.weight)
        self.most = _MOST_VALUES // head.width
        self.classes, places = np.unique(head.labels, return_inverse=True)
        self.means = _means(head.shots, places)
        # Every example, with as many views as fit, in an order that does not depend on how they came.
        examples, views = head.margins.shape
        order = np.argsort(np.linalg.norm(head.shots[:, 0], axis=1), kind="stable")
        picks = np.arange(min(examples * views, max(examples, self.most)))
        self.examples = order[picks % examples]
        view = (picks // examples + picks % examples) % views
        self.vectors = head.shots[self.examples, view]
        self.margins = head.margins[self.examples, view]
        self.places = places[self.examples]
        self.labels = self.classes[self.places]
        self.points = self.vectors - self.centre
        self.unit = _typical(self.margins)
        self.radius = _typical(np.linalg.norm(self.vectors, axis=1))

    @cached_property
    def centre(self) -> Array:
        """The mean of the own classes' inputs, or a guess at it.

        A rectified feature is large on average where the rows use it much, and signed features sum to about zero.
        Part of what the head ignores is shared by all its inputs, so there the examples are a guide too. And a head
        of few classes favours none of them at the mean.
        """
        weights = np.square(self.means).sum(1) + 1e-30
        mean = weights @ self.means / weights.sum()
        level = mean.sum() * self.own.usage
        shared = self.constants.shared + self.own.cover * (self.constants.shared_by_many - self.constants.shared)
        guess = level + shared * self.own.ignored(mean - level)
        guess -= (1 - self.own.cover) * self.own.imbalance(guess)
        return guess + self.trust * (self.typical.mean(0) - guess) if self.trust else guess

    @cached_property
    def rows(self) -> Array:
        """The added classes' rows, with the correction."""
        added = self.labels >= self.count
        rows = self._directions()
        points = self.points[added]
        sizes = np.bincount(self.places)[self.places[added]]
        leads = (points * rows[self.labels[added] - self.count]).sum(1) - self.margins[added]
        room = self.constants.room + self.constants.referenced * self.trust
        sides = [_Side(points, leads - room * self.unit, 1 / (sizes * len(rows))).hardest(4 * self.most)]
        for others, margins in self._own_inputs():
            sides.append(self._against(others, margins - (others @ rows.T).max(1)))
        return rows + self._correction(sides, -rows.mean(0))

    def leads(self, vectors: Array, margins: Array) -> Array:
        """How far the best added class is ahead of the best own class, before any shift."""
        return ((vectors - self.centre) @ self.rows.T).max(1) - margins

    def best_added(self, vectors: Array) -> Array:
        return self.count + ((vectors - self.centre) @ self.rows.T).argmax(1)

    def stand_ins_taken(self, shift: float) -> float:
        """The share of own inputs that added classes would take, were they scattered about the stand-ins."""
        leads, spreads = self._stand_in_leads
        return float(ndtr((leads - shift) / spreads).sum(1).clip(max=1).mean())

    @cached_property
    def _stand_in_leads(self) -> tuple[Array, Array]:
        """In margins: (some own classes, added classes), and the spread of each added class's logit."""
        step = math.ceil(16 * self.count * len(self.rows) / _MOST_VALUES)
        points, margins = (part[::step] for part in self._stand_ins)
        blind = (1 - self.own.cover) ** 2 * (1 - _trust(len(self.unlabelled[0][0])))
        scatter = (self.constants.scatter + blind * self.constants.unseen) * self.radius / points.shape[1] ** 0.5
        spreads = scatter * np.linalg.norm(self.rows, axis=1) / self.unit
        return (points @ self.rows.T - margins[:, None]) / self.unit, spreads.clip(min=_BLUR)

    def topped_up(self, weight: Array, bias: Array) -> tuple[Array, Array]:
        """With a correction to each own row that loses one of its examples."""
        if self.classes[0] >= self.count:
            return weight, bias
        lost = ((self.vectors @ weight.T + bias).argmax(1) != self.labels) & (self.labels < self.count)
        groups = [self.points, self._stand_ins[0], self.own.references - self.centre]
        answers = [(points + self.centre) @ weight.T + bias for points in groups]
        changes = np.zeros_like(weight)
        for row in np.unique(self.labels[lost]):
            leads = [logits[:, row] - np.delete(logits, row, axis=1).max(1) for logits in answers]
            its = self.labels == row
            wanted = leads[0][its] - self.constants.room * self.unit
            sides = [_Side(self.points[its], wanted, np.full_like(wanted, 1 / len(wanted)))]
            for points, lead, other in zip(groups, leads, [~its, leads[1] < 0, leads[2] < 0], strict=True):
                sides.append(self._against(points[other], -lead[other]))
            changes[row] = self._correction(sides, changes[row])
        return weight + changes, bias - changes @ self.centre

    def _directions(self) -> Array:
        """The added classes' means, each of one length where variation within a class is white."""
        deviations = (self.vectors - self.means[self.places])[: self.most]
        # The floor keeps rounding from passing for variation when all of a class's examples are alike.
        energy = max(float(np.square(deviations).sum()), 1e-6 * len(deviations) * self.radius**2) / deviations.shape[1]
        precision = Precision.of(with_rows(deviations[:0], deviations), self.constants.within / energy, 1.0)
        means = self.means[self.classes >= self.count] - self.centre
        rows = precision(means)
        lengths = np.sqrt((rows * means).sum(1).clip(min=1e-8 * self.radius**2))
        return rows / lengths[:, None] * (self.constants.lead * self.unit / _typical(lengths))

    @cached_property
    def _stand_ins(self) -> tuple[Array, Array]:
        """For each own class, the nearest point to the centre where it has a modest lead, and that lead."""
        lead = self.constants.stand_in * self.unit
        start = self.own.leads(self.centre)
        return self.own.rows * (lead / np.square(self.own.lengths))[:, None], (start + lead).clip(min=start.max())

    def _own_inputs(self) -> list[tuple[Array, Array]]:
        """Each kind of evidence for the own classes, with its margins."""
        topping = self.labels < self.count
        unlabelled = [(inputs - self.centre, margins) for inputs, margins in self.unlabelled]
        return [self._stand_ins, *unlabelled, (self.points[topping], self.margins[topping])]

    def _against(self, points: Array, leads: Array) -> _Side:
        side = _Side(points, leads, np.full_like(leads, 1 / max(1, len(leads)))).hardest(self.most)
        return side._replace(points=-side.points)

    def _correction(self, sides: list[_Side], rest: Array) -> Array:
        """In units of the radius and of the sharpened margin, which keeps float32 in range for any model."""
        scale = _SHARPNESS / self.unit
        sides = [_Side(side.points / self.radius, scale * side.leads, side.weights) for side in sides]
        found = _logistic_step(sides, self.constants.ridge / _SHARPNESS**2, scale * self.radius * rest)
        return found / (scale * self.radius)


def _logistic_step(sides: Sequence[_Side], ridge: float, rest: Array) -> Array:
    """The g (width,) that minimises Σ weight × softplus(−lead − point · g) + ridge / 2 × |g − rest|².

    Conjugate gradients with a fixed count of steps and no branch, so that the result is a smooth function of the
    inputs, and their order changes it only by rounding. A library's line search would branch.
    """
    points, leads, weights = (np.concatenate(parts, dtype=np.float32) for parts in zip(*sides, strict=True))
    found = np.zeros_like(rest)
    direction = np.zeros_like(rest)
    last = np.ones_like(rest)
    for _ in range(_STEPS):
        descent = (weights * expit(-leads)) @ points - ridge * (found - rest)
        direction = descent + direction * max(0, descent @ (descent - last) / max(last @ last, 1e-30))
        last = descent
        rates = points @ direction
        pull = weights * rates
        stiffness = ridge * (direction @ direction) + 1e-30
        for _ in range(_LINE_STEPS):  # each minimises Jaakkola and Jordan's quadratic bound, so none overshoots
            size = np.abs(leads).clip(min=1e-3)
            curvature = (pull * rates) @ (np.tanh(size / 2) / (2 * size)) + stiffness
            step = float((pull @ expit(-leads) - ridge * (direction @ (found - rest))) / curvature)
            found = found + step * direction
            leads = leads + step * rates
    return found


def _reached(rising: Callable[[float], float], level: float, most: float) -> float:
    """Where a rising function reaches `level`, kept between 0 and `most`."""
    if most <= 0 or rising(0) >= level:
        return 0.0
    if rising(most) <= level:
        return most
    return brentq(lambda point: rising(point) - level, 0, most, xtol=1e-6)


def _trust(count: int) -> float:
    """In so many unlabelled inputs, from 0 to 1. A few show little."""
    return count / (count + _HALF_TRUST)


def _typical(sizes: Array) -> float:
    """The mean with each weighted by its square, so that blank inputs, which give small ones, count for little."""
    sizes = sizes.astype(np.float64)
    weights = np.square(sizes + 1e-12)
    return float(weights @ sizes / weights.sum()) + 1e-12


def _means(shots: Array, places: Array) -> Array:
    sums, counts = class_sums(shots, places, int(places.max(initial=-1)) + 1)
    return (sums / counts[:, None]).astype(np.float32)
