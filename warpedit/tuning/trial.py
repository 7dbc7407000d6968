"""Held-out trials, which judge one backbone against another by rehearsing few-shot learning on a session's photos."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import softmax
from torch import Tensor

from warpedit.catalogue.examples import ranks_in_class
from warpedit.catalogue.heads import WhitenedHead
from warpedit.catalogue.heads.statistics import fit_scale
from warpedit.records import LARGE_SESSION
from warpedit.tuning.samples import spread_over_classes

_DRAWS = 16
_MOST_PHOTOS = 640
_MOST_SHOTS = 5
_CLASSES_PER_SHOT = 2  # among few classes, five shots leave too few mistakes to compare
_MOST_TOLD = 0.65  # how often a turned photo may be told from an upright one, where guessing gives a half
_LEAST_KEPT = 0.85  # of the upright photos' accuracy, by turned ones
_MOST_AGREEMENT = 0.4  # the mean cosine between the ways in which turning moves the photos of a class with no up


class Gain(NamedTuple):
    """A difference in accuracy, as a fraction, with its standard error."""

    mean: float
    error: float

    @classmethod
    def of(cls, differences: Tensor) -> Self:
        """From one difference for each photo. NaN marks a photo that was not tested."""
        known = differences[~differences.isnan()]
        return cls(float(known.mean()), float(known.std()) / len(known) ** 0.5)

    def blended(self, other: "Gain", share: float) -> "Gain":
        """The weighted mean of two independent gains, in which `other` has this share."""
        mean = (1 - share) * self.mean + share * other.mean
        return Gain(mean, float(np.hypot((1 - share) * self.error, share * other.error)))

    def beyond(self, errors: float) -> bool:
        return self.mean > errors * self.error

    def __str__(self) -> str:
        return f"{100 * self.mean:+.1f} ± {100 * self.error:.1f} points"


@dataclass(frozen=True)
class Trial:
    """Each class is taught from a few of its validation photos, and tested on the others, over many draws.

    Attributes:
        validation: Indices into the session.
        labels: Of the validation photos, from 0.
        unseen: Which of them are of classes that training must not see.
        held_out: Which of them training must not see: those, and some of every other class.
        training: Indices into the session.
    """

    validation: list[int]
    labels: Tensor
    unseen: Tensor
    held_out: Tensor
    training: list[int]

    @classmethod
    def of(cls, labels: Tensor) -> Self:
        """For the labels of a large session."""
        generator = torch.Generator().manual_seed(0)
        counts = torch.bincount(labels)
        able = (counts >= LARGE_SESSION.each).nonzero()[:, 0]
        classes = able[torch.randperm(len(able), generator=generator)][: _MOST_PHOTOS // LARGE_SESSION.each]
        pool = torch.isin(labels, classes).nonzero()[:, 0]
        validation = pool[spread_over_classes(labels[pool], _MOST_PHOTOS)]
        theirs = labels[validation]
        unseen_classes = classes[: max(2, len(classes) // 4)]
        unseen = torch.isin(theirs, unseen_classes)
        held_out = unseen | (random_ranks(theirs, generator) < counts[theirs] // 2)
        barred = torch.isin(labels, unseen_classes).index_fill(0, validation[held_out], True)
        training = (~barred).nonzero()[:, 0].tolist()
        return cls(validation.tolist(), theirs.unique(return_inverse=True)[1], unseen, held_out, training)

    def hits(self, features: Tensor, among: Tensor | None = None, queries: Tensor | None = None) -> Tensor:
        """The share of draws in which each validation photo is named rightly, or NaN for one that is never tested.

        Args:
            features: (validation photos, 1, width).
            among: A mask of the photos that take part. By default all do.
            queries: What stands for each photo when it is tested, if not `features`.
        """
        generator = torch.Generator().manual_seed(0)
        rows = torch.arange(len(features)) if among is None else among.nonzero()[:, 0]
        labels = self.labels[rows]
        counts = torch.bincount(labels)
        shots = (counts // 2).clamp(max=min(_MOST_SHOTS, len(counts) // _CLASSES_PER_SHOT))[labels]
        queries = features if queries is None else queries
        right = torch.zeros(len(features))
        tested = torch.zeros(len(features))
        for _ in range(_DRAWS):
            taught = random_ranks(labels, generator) < shots
            test = rows[~taught]
            right[test] += _answers(features[rows[taught]], labels[taught], queries[test, 0]) == self.labels[test]
            tested[test] += 1
        return right / tested

    def training_gain(self, before: Tensor, after: Tensor) -> Gain:
        """The unseen classes count as much as the trained ones, whose near copies in training flatter it."""
        more = self.hits(after, self.held_out) - self.hits(before, self.held_out)
        return Gain.of(more[self.unseen]).blended(Gain.of(more[~self.unseen]), 0.5)

    def has_no_up(self, among: Tensor, upright: Tensor, sideways: Tensor) -> bool:
        """Whether these are photos like those from the air or under a microscope, which may be turned.

        Turned photos must look like the others, and must keep their class, which arrows, say, do not. They are told
        apart on other classes than those learnt from, since photos of one place share a direction without an up.

        Args:
            among: A mask of the validation photos to judge by.
            upright: The features of all validation photos, (photos, 1, width).
            sideways: The same, with those `among` turned by a quarter.
        """
        pairs = torch.stack([upright[among], sideways[among]], dim=1)
        sides = torch.arange(2)
        odd = self.labels[among] % 2 == 1
        told = []
        for fit, test in ((pairs[odd], pairs[~odd]), (pairs[~odd], pairs[odd])):
            answers = _answers(fit.flatten(0, 1), sides.repeat(len(fit)), test.flatten(0, 2))
            told.append(answers == sides.repeat(len(test)))
        kept = self.hits(upright, among, sideways).nanmean() / self.hits(upright, among).nanmean()
        return bool(torch.cat(told).float().mean() < _MOST_TOLD and kept >= _LEAST_KEPT)


def classes_with_no_up(labels: Tensor, upright: Tensor, sideways: Tensor) -> set[int]:
    """The labels of the classes whose photos may be turned, from their features (photos, width) both ways.

    Where all of a class's photos point the same way, as arrows do, turning moves all their features the same way.
    A single photo cannot show that, so it stays upright.
    """
    moves = F.normalize(sideways - upright)
    found = set()
    for label in labels.unique().tolist():
        its = moves[labels == label]
        pairs = len(its) * (len(its) - 1)
        if pairs and (its.sum(0).square().sum() - its.square().sum()) / pairs < _MOST_AGREEMENT:
            found.add(label)
    return found


def right_chances(logits: np.ndarray, truth: np.ndarray) -> Tensor:
    """The probability that `logits` (count, classes) give to each input's true class.

    The logits are first scaled to fit these very inputs, so that neither mere confidence nor a change in how well
    other inputs are answered counts as a gain.

    Args:
        logits: (count, classes).
        truth: (count, up to as many classes): the probability that each class is the true one.
    """
    likely_labels = torch.multinomial(torch.from_numpy(truth), 1, generator=torch.Generator().manual_seed(0))
    chances = softmax(fit_scale(logits, likely_labels[:, 0].numpy()) * logits, axis=1)
    return torch.from_numpy((chances[:, : truth.shape[1]] * truth).sum(1))


def random_ranks(labels: Tensor, generator: torch.Generator) -> Tensor:
    """Each one's place in its class, in a random order."""
    order = torch.randperm(len(labels), generator=generator)
    return torch.empty_like(labels).index_copy(0, order, torch.from_numpy(ranks_in_class(labels[order].numpy())))


def _answers(features: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """The labels that a whitened head of these examples gives to `queries` (count, width)."""
    head = WhitenedHead.of(features.numpy(), labels.numpy())
    return torch.from_numpy(head.logits(queries.numpy()).argmax(1))
