"""GKEAL (Zhuang et al., CVPR 2023): ridge regression on a Gaussian kernel embedding, updated exactly."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import linalg
from scipy.ndimage import gaussian_filter1d

from warpedit.catalogue.heads.head import Head, Readout, embed
from warpedit.catalogue.heads.statistics import (
    CHUNK,
    Array,
    chunks,
    class_sums,
    first_as_good,
    fit_scale,
    grown,
    inverse,
    normalized,
    one_hot,
    ranks_in_class,
    summed_into,
    validation_split,
)

_KERNELS = 2048
_DAMPING = 0.5
_RECURSION_ROWS = 512

# What a base set chooses among, with the usual value first.
_SHARPNESSES = (0.5, 0.25, 1.0)  # β times the mean squared distance between examples
_RIDGES = (1e-3, 1e-4, 1e-2)  # γ over the variance of an example's embedding
_WEIGHTS = (0.5, 1.0, 0.25)  # of a new class in the regression, against a base class
_BALANCES = np.geomspace(0.25, 4, 33)  # that weight times the gain on its logit

_USUAL_SHOTS = 5
_TRIAL_CLASSES = 100
_TRIAL_EXAMPLES = 8000
_TRIAL_KERNELS = 768
_VARIANCE_EXAMPLES = 256


class Settings(NamedTuple):
    """GKEAL's settings, as the paper names them."""

    beta: float
    gamma: float
    copies: float
    xi: float


@dataclass(frozen=True, eq=False)
class GkealHead(Head):
    """W minimises ‖Y − XW‖² + γ‖W‖² over all sessions, and R = (XᵀX + γI)⁻¹.

    Augmented feature concatenation rebalances the few shots. Each counts as `copies` augmented copies whose
    embeddings are scaled by ξ. The copies are drawn from a few real views, each weighted by its share.
    Without a large base set there is nothing to rebalance against, so every class weighs the same.
    """

    tunable = False
    incremental = False

    centres: Array  # (kernels, width)
    beta: float
    R: Array  # (kernels, kernels)
    W: Array  # (classes, kernels)
    shots: Array  # (classes,): photos counted after the base session
    copies: float  # zero turns the augmentation off
    xi: float
    class_size: float  # a new class is damped once its examples outweigh this
    scale: float
    balance: Array | None = None  # (classes,): the weight of one example, where all classes weigh the same

    @classmethod
    def fit(
        cls,
        vectors: Array,
        labels: Array,
        *,
        kernels: int = _KERNELS,
        beta: float | None = None,
        gamma: float | None = None,
        copies: float | None = None,
        xi: float | None = None,
        **options: Any,
    ) -> Self:
        """Settings that are None are chosen by a trial in which half of the base classes arrive as new ones.

        Args:
            vectors: (examples, views, width).
            labels: (examples,).
            kernels: How many centres to draw from the examples. 0 is plain ridge regression.
            beta: The kernel's sharpness.
            gamma: The ridge.
            copies: How many augmented copies a shot counts as. 0 leaves out the augmentation.
            xi: The factor on the copies' embeddings. It is chosen only together with `copies`, and is otherwise 1.
            **options: Other heads' settings.
        """
        classes = int(labels.max()) + 1
        centres = _drawn_centres(vectors, kernels)
        class_size = len(labels) / classes
        balance = None
        if copies is not None or xi is not None:
            xi = 1.0 if xi is None else xi
            balance = max(1, class_size / (_USUAL_SHOTS * xi)) if copies is None else copies, xi
        beta, gamma, copies, xi = _chosen_settings(vectors, labels, centres, beta, gamma, balance)
        if balance is None:  # the trial has judged five shots as they are
            class_size = max(class_size, _USUAL_SHOTS * copies * xi)
        kept, held = validation_split(vectors, labels)
        gram, targets = _moments(centres, beta, vectors[kept], labels[kept], np.ones(classes))
        gram[np.diag_indices_from(gram)] += gamma
        held_out = Readout(targets @ inverse(gram), centres=centres, beta=beta)(vectors[held, 0])
        more_gram, more_targets = _moments(centres, beta, vectors[~kept], labels[~kept], np.ones(classes))
        R = inverse(gram + more_gram)
        scale = fit_scale(held_out, labels[held])
        W = (targets + more_targets) @ R
        head = cls(centres, float(beta), R, W, np.zeros(classes), float(copies), float(xi), class_size, scale)
        return head if len(held) else head._rescaled_on_all(vectors, labels)

    @classmethod
    def of(cls, vectors: Array, labels: Array) -> Self:
        counts = np.bincount(labels)
        centres = normalized(vectors.reshape(-1, vectors.shape[-1])[:_KERNELS].astype(np.float64))
        balance = counts.mean() / counts
        beta = _SHARPNESSES[0] / _spread(vectors)
        gram, targets = _moments(centres, beta, vectors, labels, balance)
        gram[np.diag_indices_from(gram)] += _RIDGES[0] * _variance(vectors, centres, beta)
        R = inverse(gram)
        return cls(centres, beta, R, targets @ R, np.zeros(len(counts)), 0.0, 1.0, counts.mean(), 1.0, balance)

    def updated(self, vectors: Array, labels: Array) -> Self:
        """The supplement's recursion, equation (e). It equals the joint fit on a frozen backbone."""
        vectors = vectors if self.copies else vectors[:, :1]
        xi = float(self.xi) if self.copies else 1.0
        root = math.sqrt((float(self.copies) or 1) / vectors.shape[1])  # a row of weight w is the row times √w
        R = self.R
        W = grown(self.W, max(len(self), int(labels.max()) + 1))
        shots = grown(self.shots, len(W)) + np.bincount(labels, minlength=len(W))
        rows = vectors.reshape(-1, self.width)
        owners = labels.repeat(vectors.shape[1])
        for part in chunks(len(rows), _RECURSION_ROWS):
            X = root * xi * embed(rows[part].astype(np.float64), self.centres, self.beta)
            XR = X @ R
            inner = linalg.cho_factor(np.eye(len(X)) + XR @ X.T)
            gain = linalg.cho_solve(inner, XR)  # X Rₖ, by Woodbury's identity
            R = R - XR.T @ gain
            R = (R + R.T) / 2  # rounding would otherwise build up over hundreds of sessions
            W = W + (root * one_hot(owners[part], len(W)).astype(np.float64) - X @ W.T).T @ gain
        return replace(self, R=R, W=W, shots=shots)

    def regrouped(self, rows: Array, classes: int) -> Self:
        """A dropped class's examples stay in R, as examples of no remaining class."""
        return replace(self, W=summed_into(rows, classes, self.W), shots=summed_into(rows, classes, self.shots))

    def left_out(self, vectors: Array, labels: Array, base: bool = False) -> Array:
        """The recursion, run backwards for each example."""
        weights = np.ones(len(labels))
        xi = 1.0
        if self.balance is not None:
            weights = self.balance[labels]
        elif not base and self.copies:
            weights *= self.copies
            xi = float(self.xi)
        elif not base:
            vectors = vectors[:, :1]
        root = np.sqrt(weights / vectors.shape[1])
        embedded = embed(vectors.reshape(-1, self.width).astype(np.float64), self.centres, self.beta)
        embedded = embedded.reshape(*vectors.shape[:2], -1)
        plain = embedded[:, :1]
        X = root[:, None, None] * xi * embedded
        RX = np.tensordot(X, self.R, axes=1).swapaxes(1, 2)
        errors = (root[:, None] * one_hot(labels, len(self)))[:, None] - X @ self.W.T
        undone = plain @ RX @ np.linalg.solve(np.eye(X.shape[1]) - X @ RX, errors)
        return ((plain @ self.W.T - undone)[:, 0] * self._gains()).astype(np.float32)

    def landmarks(self) -> Array:
        return (self.centres if len(self.centres) else self.W).astype(np.float32)

    @property
    def width(self) -> int:
        return self.centres.shape[1]

    def __len__(self) -> int:
        return len(self.W)

    def build(self) -> Readout:
        return Readout(self._gains()[:, None] * self.W, centres=self.centres, beta=np.asarray(self.beta, np.float64))

    def _gains(self) -> Array:
        # The copies that five shots need would let a class of twenty swamp the base classes. Each photo's
        # weight is fixed once it is in R, so such a class is damped here instead.
        return self.scale / (self.shots * self.copies * self.xi / self.class_size).clip(min=1) ** _DAMPING


class _Rehearsal:
    """Some base classes as the base, and the others as new classes of five shots, with held-out examples of both.

    It is smaller than the real problem, so its examples and its ridge are weighted to match.
    """

    def __init__(self, vectors: Array, labels: Array, is_new: Array, kernels: int, class_size: float) -> None:
        """`is_new` is a mask of the classes, and `class_size` is the mean size of a real base class."""
        kept, held = validation_split(vectors, labels)
        ranks = ranks_in_class(labels, np.where(kept, np.arange(len(labels)), np.inf))
        old = kept & ~is_new[labels]
        shots = kept & is_new[labels] & (ranks < _USUAL_SHOTS)
        self.is_new = is_new
        self.old = vectors[old], labels[old], np.full(len(is_new), class_size * (~is_new).sum() / old.sum())
        self.shots = vectors[shots], labels[shots], _USUAL_SHOTS / np.bincount(labels[shots], None, len(is_new)).clip(1)
        self.held = vectors[held, 0].astype(np.float64)
        self.truth = labels[held]
        self.centres = _drawn_centres(vectors[old], min(kernels, _TRIAL_KERNELS))
        self.ridge_share = len(self.centres) / kernels if kernels else 1.0

    def accuracies(self, beta: float, gammas: list[float], weights: Array, gains: Array) -> Array:
        """(gammas, weights, gains), for the `weights` (count,) of a shot and each one's `gains` (count, gains)."""
        old_gram, old_targets = _moments(self.centres, beta, *self.old)
        new_gram, new_targets = _moments(self.centres, beta, *self.shots)
        held = embed(self.held, self.centres, beta)
        found = np.zeros((len(gammas), *gains.shape))
        for (row, gamma), (column, weight) in itertools.product(enumerate(gammas), enumerate(weights)):
            gram = old_gram + weight * new_gram
            gram[np.diag_indices_from(gram)] += gamma * self.ridge_share
            logits = held @ linalg.cho_solve(linalg.cho_factor(gram), (old_targets + weight * new_targets).T)
            old = np.where(self.is_new, -np.inf, logits)
            new = np.where(self.is_new, logits, -np.inf)
            answers = np.where(gains[column, :, None] * new.max(1) > old.max(1), new.argmax(1), old.argmax(1))
            found[row, column] = (answers == self.truth).mean(1)
        return found


def _chosen_settings(
    vectors: Array,
    labels: Array,
    centres: Array,
    beta: float | None,
    gamma: float | None,
    balance: tuple[float, float] | None,
) -> Settings:
    """Those that do best in the rehearsals, among the ones that agree with what is given. `balance` is (copies, ξ).

    Copies scaled by ξ are the same as a weight of copies × ξ² in the regression and a gain of 1 / ξ on the logit.
    """
    class_size = len(labels) / (int(labels.max()) + 1)
    rehearsals = _rehearsals(vectors, labels, len(centres), class_size)
    betas = [sharpness / _spread(vectors) for sharpness in _SHARPNESSES] if beta is None else [beta]
    if balance is None:
        weights = np.array(_WEIGHTS) * class_size / _USUAL_SHOTS
        gains = _BALANCES / np.array(_WEIGHTS)[:, None]
    else:
        copies, xi = balance if balance[0] else (1.0, 1.0)
        weights = np.array([copies * xi**2])
        gains = np.array([[1 / xi]])
    tried = []
    for beta in betas if len(centres) else betas[:1]:
        gammas = [ridge * _variance(vectors, centres, beta) for ridge in _RIDGES] if gamma is None else [gamma]
        scores = np.zeros((len(gammas), *gains.shape))
        for rehearsal in rehearsals:
            scores += rehearsal.accuracies(beta, gammas, weights, gains) / len(rehearsals)
        # Smoothing finds the middle of a plateau, and a tie goes to the even balance.
        peaks = (gaussian_filter1d(scores, 2) - 1e-6 * np.abs(np.linspace(-1, 1, gains.shape[1]))).argmax(2)
        for (row, column), peak in np.ndenumerate(peaks):
            gain = gains[column, peak]
            settings = Settings(beta, gammas[row], *(balance or (weights[column] * gain**2, 1 / gain)))
            tried.append((settings, float(scores[row, column, peak])))
    return first_as_good(tried, len(rehearsals[0].truth) if rehearsals else 1)


def _rehearsals(vectors: Array, labels: Array, kernels: int, class_size: float) -> list[_Rehearsal]:
    """Two, in which each half of the classes is new in turn, or none where there is too little to hold out."""
    sums, counts = class_sums(vectors, labels, int(labels.max()) + 1)
    able = np.flatnonzero(counts > 1)
    if len(able) < 2:
        return []
    by_length = able[np.linalg.norm(sums[able] / counts[able, None], axis=1).argsort()]  # whatever their rows are
    classes = by_length[:: math.ceil(len(able) / _TRIAL_CLASSES)]
    places = np.full(len(counts), -1)
    places[classes] = np.arange(len(classes))
    early = ranks_in_class(labels, np.arange(len(labels))) < _TRIAL_EXAMPLES // len(classes)
    sample = (places[labels] >= 0) & early
    halves = (np.arange(len(classes)) % 2 == half for half in (0, 1))
    return [_Rehearsal(vectors[sample], places[labels[sample]], is_new, kernels, class_size) for is_new in halves]


def _drawn_centres(vectors: Array, count: int) -> Array:
    flat = vectors.reshape(-1, vectors.shape[-1])
    return normalized(flat[np.random.RandomState(0).permutation(len(flat))[:count]].astype(np.float64))


def _spread(vectors: Array) -> float:
    """The mean squared distance between examples of unit length. The floor keeps a kernel from resolving rounding."""
    return max(2 * float(normalized(vectors[:, 0]).var(0, dtype=np.float64).sum()), 0.1)


def _variance(vectors: Array, centres: Array, beta: float) -> float:
    """Of the examples' embeddings, summed over the kernels. The floor keeps the weights within float32's reach."""
    embedded = embed(vectors[:: math.ceil(len(vectors) / _VARIANCE_EXAMPLES), 0].astype(np.float64), centres, beta)
    return max(float(embedded.var(0).sum()), 1e-3 * max(1, len(centres)))


def _moments(centres: Array, beta: float, vectors: Array, labels: Array, weights: Array) -> tuple[Array, Array]:
    """XᵀX (kernels, kernels) and YᵀX (classes, kernels), with each example at its class's weight."""
    views, width = vectors.shape[1:]
    size = len(centres) or width
    gram = np.zeros((size, size))
    targets = np.zeros((len(weights), size))
    for part in chunks(len(labels), max(1, CHUNK // views)):
        owners = labels[part].repeat(views)
        roots = np.sqrt(weights[owners, None] / views)
        X = roots * embed(vectors[part].reshape(-1, width).astype(np.float64), centres, beta)
        gram += X.T @ X
        targets += summed_into(owners, len(weights), roots * X)
    return gram, targets
