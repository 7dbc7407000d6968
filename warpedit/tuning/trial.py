"""A rehearsal of few-shot learning on base photos, which judges one backbone against another."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from warpedit.catalogue.heads import WhitenedHead
from warpedit.tuning.samples import spread_over_classes

_SHOTS, _DRAWS = 5, 16
_LEAST_CLASSES, _LEAST_PHOTOS, _MOST_PHOTOS = 4, 100, 640
_LEAST_EACH = 10  # photos of a class, in a trial


class Gain(NamedTuple):
    mean: float  # of accuracy
    error: float

    def beyond(self, errors: float) -> bool:
        return self.mean > errors * self.error


@dataclass(frozen=True)
class Trial:
    """Each class is taught from five of its judged photos, and tested on the others, over many draws."""

    judged: list[int]  # indices into the base set
    labels: Tensor  # of those, from 0
    strangers: Tensor  # which of them are of classes that training must not see
    withheld: Tensor  # which of them training must not see: those, and some of every other class
    trainable: list[int]  # indices into the base set

    @classmethod
    def of(cls, labels: Tensor) -> Self | None:
        """None for a base set that is too small to tell anything."""
        counts, generator = torch.bincount(labels), torch.Generator().manual_seed(0)
        able = (counts >= _LEAST_EACH).nonzero()[:, 0]
        classes = able[torch.randperm(len(able), generator=generator)][: _MOST_PHOTOS // _LEAST_EACH]
        pool = torch.isin(labels, classes).nonzero()[:, 0]
        if len(classes) < _LEAST_CLASSES or len(pool) < _LEAST_PHOTOS:
            return None
        judged = pool[spread_over_classes(labels[pool], _MOST_PHOTOS)]
        theirs, strange = labels[judged], classes[: max(2, len(classes) // 4)]
        strangers = torch.isin(theirs, strange)
        withheld = strangers | (_ranks(theirs, generator) < counts[theirs] // 2)
        unseen = torch.isin(labels, strange).index_fill(0, judged[withheld], True)
        trainable = (~unseen).nonzero()[:, 0].tolist()
        return cls(judged.tolist(), theirs.unique(return_inverse=True)[1], strangers, withheld, trainable)

    def hits(self, features: Tensor, among: Tensor | None = None, asked: Tensor | None = None) -> Tensor:
        """The share of draws in which each judged photo is named rightly, or NaN for one that is never tested.

        `features` are (judged, 1, width). Only photos `among` take part, and are tested as `asked` if given.
        """
        rows = torch.arange(len(features)) if among is None else among.nonzero()[:, 0]
        labels, generator = self.labels[rows], torch.Generator().manual_seed(0)
        shots = (torch.bincount(labels) // 2).clamp(max=_SHOTS)[labels]
        right, tested = torch.zeros(len(features)), torch.zeros(len(features))
        for _ in range(_DRAWS):
            taught = _ranks(labels, generator) < shots
            test = rows[~taught]
            questions = (features if asked is None else asked)[test, 0]
            right[test] += answers(features[rows[taught]], labels[taught], questions) == self.labels[test]
            tested[test] += 1
        return right / tested

    def training_gain(self, before: Tensor, after: Tensor) -> Gain:
        """The strangers count as much as the trained classes, whose near twins in training flatter it."""
        more = self.hits(after, self.withheld) - self.hits(before, self.withheld)
        new, old = gain(more[self.strangers]), gain(more[~self.strangers])
        return Gain((new.mean + old.mean) / 2, (new.error**2 + old.error**2) ** 0.5 / 2)


def gain(differences: Tensor) -> Gain:
    known = differences[~differences.isnan()]
    return Gain(float(known.mean()), float(known.std()) / len(known) ** 0.5)


def answers(features: Tensor, labels: Tensor, questions: Tensor) -> Tensor:
    """The labels that a whitened head of these examples gives to `questions` (count, width)."""
    head = WhitenedHead.of(features.numpy(), labels.numpy())
    return torch.from_numpy(head.logits(questions.numpy()).argmax(1))


def _ranks(labels: Tensor, generator: torch.Generator) -> Tensor:
    """Each one's place in its class, in a random order."""
    order = torch.randperm(len(labels), generator=generator)
    order, counts = order[labels[order].argsort(stable=True)], torch.bincount(labels)
    return torch.empty_like(labels).index_copy(
        0, order, torch.arange(len(labels)) - (counts.cumsum(0) - counts)[labels[order]]
    )
