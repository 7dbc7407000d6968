"""The model's own head with rows for new classes below it. docs/own-classes.md explains the rule."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpedit.heads.boundary import Side, correction
from warpedit.heads.head import Head, linear
from warpedit.heads.own import OwnClasses
from warpedit.heads.scatter import Precision, with_rows
from warpedit.heads.statistics import folds

MOST_REFERENCES = 4096

_MOST_VALUES = 2**20  # inputs × width in each part of a fit, which bounds its time however many there are
_SHARPNESS = 7.0  # logistic units to a typical margin
_RIVALS = 3  # for each example that is left out, the added classes that are fitted again beside its own


@dataclass(frozen=True)
class Constants:
    """`recipes/measure/photos/own_classes.py choose` compares each with its neighbours. Leads are in margins."""

    shared: float = 0.8  # how much of what the head ignores in the examples all inputs are taken to have
    within: float = 0.4  # the weight of variation within a class, beside the identity
    lead: float = 1.5  # of a typical class's mean on its own row, before the correction
    stand_in: float = 1.2  # the lead of each own class on the point that stands in for its inputs
    room: float = 0.3  # by how much more an example should win, since fresh inputs will do worse
    ridge: float = 0.02
    referenced: float = 0.3  # further room where there are references, which show what is safe


@dataclass(frozen=True, eq=False)
class AppendedHead(Head):
    """An added class's logit is the mean own logit, plus a whitened cosine score, plus a correction.

    The scores alone decide among the added classes. The correction is the same for all of them, and is fitted so
    that every example beats its best own logit and the own classes' inputs do not. So each class gets what it
    needs, whatever the others need. All is measured in own logits, and multiplying those changes no winner.
    """

    own: OwnClasses
    shots: Tensor  # (examples, views, width)
    labels: Tensor  # (examples,); one of the own rows marks an example that tops that class up
    margins: Tensor  # (examples, views), of the own head
    constants: Constants = Constants()

    @classmethod
    def on(cls, weight: Tensor, bias: Tensor, references: Tensor | None = None, made_up: Tensor | None = None) -> Self:
        width = weight.shape[1]
        inputs = (torch.zeros(0, width) if some is None else some for some in (references, made_up))
        own = OwnClasses(weight.cpu(), bias.cpu(), *inputs)
        return cls(own, torch.zeros(0, 1, width), torch.zeros(0).long(), torch.zeros(0, 1))

    @property
    def references(self) -> Tensor:
        return self.own.references

    def updated(self, features: Tensor, labels: Tensor) -> Self:
        parts = features, labels, self.own.margins(features)
        if len(self.labels):
            parts = (
                torch.cat([self.shots, features]),
                torch.cat([self.labels, labels]),
                torch.cat([self.margins, parts[2]]),
            )
        return replace(self, shots=parts[0], labels=parts[1], margins=parts[2])

    def regrouped(self, rows: Tensor, classes: int) -> Self:
        """Only the model's own classes are ever pooled. They keep their order, and are never merged."""
        own, kept = self.own, rows >= 0
        return self if kept.all() else replace(self, own=replace(own, weight=own.weight[kept], bias=own.bias[kept]))

    def left_out(self, features: Tensor, labels: Tensor, base: bool = False) -> Tensor:
        """A fifth of each class at a time. Added classes that none of the examples comes near are not fitted again."""
        count, plain = len(self.own.weight), features[:, 0]
        logits = self.logits(plain)
        rivals = logits[:, count:].topk(min(_RIVALS, len(self) - count)).indices.flatten() + count
        rows = torch.cat([torch.arange(count), rivals, labels]).unique()
        near = self._only(torch.isin(self.labels, rows))
        near = replace(near, labels=torch.searchsorted(rows, near.labels))
        places = torch.cdist(plain, near.shots[:, 0], compute_mode="donot_use_mm_for_euclid_dist").argmin(1)
        logits = logits.amin(1, keepdim=True).expand_as(logits).clone()
        for held in folds(near.shots, near.labels, 5):
            if len(asked := held[places].nonzero()):
                logits[asked, rows] = near._only(~held).logits(plain[asked[:, 0]])
        return logits

    def landmarks(self) -> Tensor:
        return _means(self.shots, self.labels.unique(return_inverse=True)[1])

    def __len__(self) -> int:
        return max(len(self.own.weight), int(self.labels.max()) + 1 if len(self.labels) else 0)

    def build(self) -> nn.Module:
        weight, bias = self.own.weight, self.own.bias
        if not len(self.labels):
            return linear(weight, bias)
        fit = _Fit(self)
        if len(self) > len(weight):
            rows = fit.added_rows()
            weight, bias = (
                torch.cat([weight, rows + weight.mean(0)]),
                torch.cat([bias, bias.mean() - rows @ fit.centre]),
            )
        return linear(*fit.topped_up(weight, bias))

    def _only(self, kept: Tensor) -> Self:
        return replace(self, shots=self.shots[kept], labels=self.labels[kept], margins=self.margins[kept])


class _Fit:
    """Within it, features are less `centre`, and leads are over the mean own logit."""

    def __init__(self, head: AppendedHead) -> None:
        self.own, self.constants, self.count = head.own, head.constants, len(head.own.weight)
        self.most = _MOST_VALUES // head.shots.shape[2]
        self.classes, places = head.labels.unique(return_inverse=True)
        self.means = _means(head.shots, places)
        # Every example, with as many views as fit, in an order that does not depend on how they came.
        examples, views = head.margins.shape
        order = head.shots[:, 0].norm(dim=1).argsort(stable=True)
        picks = torch.arange(min(examples * views, max(examples, self.most)))
        chosen, view = order[picks % examples], (picks // examples + picks % examples) % views
        self.features, self.places, self.margins = head.shots[chosen, view], places[chosen], head.margins[chosen, view]
        self.labels, self.points = self.classes[self.places], self.features - self.centre
        self.unit, self.radius = _typical(self.margins), _typical(self.features.norm(dim=1))

    @cached_property
    def centre(self) -> Tensor:
        """The mean of the own classes' inputs, or a guess at it.

        A constant vector is near the mean of rectified features, and near zero for signed ones. What the head
        ignores is mostly what all its inputs share, so there the examples are a better guide.
        """
        weights = self.means.square().sum(1) + 1e-30
        mean = weights @ self.means / weights.sum()
        level = mean.mean()
        guess = level + self.constants.shared * self.own.ignored((mean - level)[None])[0]
        return guess.lerp(self.own.typical.mean(0), self._trust) if self._trust else guess

    @property
    def _trust(self) -> float:
        """In the typical inputs, since a few show little."""
        return len(self.own.typical) / (len(self.own.typical) + 20)

    def added_rows(self) -> Tensor:
        added = self.labels >= self.count
        rows, points = self._directions(), self.points[added]
        sizes = self.places.bincount()[self.places[added]]
        leads = (points * rows[self.labels[added] - self.count]).sum(1) - self.margins[added]
        room = self.constants.room + self.constants.referenced * self._trust
        sides = [Side(points, leads - room * self.unit, 1 / (sizes * len(rows))).hardest(4 * self.most)]
        for others, margins in self._own_inputs():
            sides.append(self._against(others, margins - (others @ rows.T).amax(1)))
        return rows + self._correction(sides, -rows.mean(0))

    def topped_up(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """With a correction to each own row that loses one of its examples."""
        if self.classes[0] >= self.count:
            return weight, bias
        logits = F.linear(self.features, weight, bias)
        lost = (logits.argmax(1) != self.labels) & (self.labels < self.count)
        groups = [self.points, self._stand_ins[0], self.own.references - self.centre]
        answers = [F.linear(points + self.centre, weight, bias) for points in groups]
        changes = torch.zeros_like(weight)
        for row in self.labels[lost].unique().tolist():
            leads = [one[:, row] - one.index_fill(1, torch.tensor(row), -torch.inf).amax(1) for one in answers]
            its = self.labels == row
            wanted = leads[0][its] - self.constants.room * self.unit
            sides = [Side(self.points[its], wanted, torch.full_like(wanted, 1 / len(wanted)))]
            for points, lead, other in zip(groups, leads, [~its, leads[1] < 0, leads[2] < 0], strict=True):
                sides.append(self._against(points[other], -lead[other]))
            changes[row] = self._correction(sides, changes[row])
        return weight + changes, bias - changes @ self.centre

    def _directions(self) -> Tensor:
        """The added classes' means, each of one length where variation within a class is white."""
        deviations = (self.features - self.means[self.places])[: self.most]
        # The floor keeps rounding from passing for variation when all of a class's examples are alike.
        energy = max(float(deviations.square().sum()), 1e-6 * len(deviations) * self.radius**2) / deviations.shape[1]
        precision = Precision.of(with_rows(deviations[:0], deviations), self.constants.within / energy, 1.0)
        means = self.means[self.classes >= self.count] - self.centre
        rows = precision(means)
        lengths = (rows * means).sum(1).clamp(min=1e-8 * self.radius**2).sqrt()
        return rows / lengths[:, None] * (self.constants.lead * self.unit / _typical(lengths))

    @cached_property
    def _stand_ins(self) -> tuple[Tensor, Tensor]:
        """For each own class, the nearest point to the centre where it has a modest lead, and that lead."""
        own, lead = self.own, self.constants.stand_in * self.unit
        start = own.leads(self.centre)
        return own.rows * (lead / own.lengths.square())[:, None], (start + lead).clamp(min=start.max())

    def _own_inputs(self) -> list[tuple[Tensor, Tensor]]:
        """Each kind of evidence for the own classes, with its margins."""
        topping = self.labels < self.count
        unlabelled = [(inputs - self.centre, margins) for inputs, margins in self.own.unlabelled]
        return [self._stand_ins, *unlabelled, (self.points[topping], self.margins[topping])]

    def _against(self, points: Tensor, leads: Tensor) -> Side:
        side = Side(points, leads, torch.full_like(leads, 1 / max(1, len(leads)))).hardest(self.most)
        return side._replace(points=-side.points)

    def _correction(self, sides: list[Side], rest: Tensor) -> Tensor:
        scale = _SHARPNESS / self.unit
        sides = [side._replace(leads=scale * side.leads) for side in sides]
        return correction(sides, self.constants.ridge * (self.radius / _SHARPNESS) ** 2, scale * rest) / scale


def _typical(sizes: Tensor) -> float:
    """The mean with each weighted by its square, so that blank inputs, which give small ones, count for little."""
    weights = (sizes.double() + 1e-12).square()
    return float(weights @ sizes.double() / weights.sum()) + 1e-12


def _means(shots: Tensor, places: Tensor) -> Tensor:
    counts = places.bincount()
    return torch.zeros(len(counts), shots.shape[2]).index_add_(0, places, shots.mean(1)) / counts[:, None]
