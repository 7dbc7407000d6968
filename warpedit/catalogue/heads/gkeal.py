"""GKEAL (Zhuang et al., CVPR 2023): ridge regression on a Gaussian kernel embedding, updated exactly."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import linalg

from warpedit.catalogue.heads.head import Head, Readout, embed
from warpedit.catalogue.heads.statistics import (
    CHUNK,
    Array,
    chunks,
    fit_scale,
    grown,
    inverse,
    normalized,
    one_hot,
    summed_into,
    validation_split,
)

# By default, this many new photos weigh as much as an average base class.
_USUAL_SHOTS = 5
_KERNELS = 2048
_BETA = 1.0
_GAMMA = 0.1
_DAMPING = 0.5
_RECURSION_ROWS = 512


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
    class_size: float  # the mean over the base classes
    scale: float
    balance: Array | None = None  # (classes,): the weight of one example, where all classes weigh the same

    @classmethod
    def fit(
        cls,
        vectors: Array,
        labels: Array,
        *,
        kernels: int = _KERNELS,
        beta: float = _BETA,
        gamma: float = _GAMMA,
        copies: float | None = None,
        xi: float = 1.0,
        **options: Any,
    ) -> Self:
        """`kernels=0` is plain ridge regression, and `copies=0` leaves out the augmentation."""
        classes = int(labels.max()) + 1
        flat = vectors.reshape(-1, vectors.shape[-1])
        drawn = np.random.RandomState(0).permutation(len(flat))[:kernels]
        centres = normalized(flat[drawn].astype(np.float64))
        kept, held = validation_split(vectors, labels)
        gram, targets = _moments(centres, beta, vectors[kept], labels[kept], np.ones(classes))
        gram[np.diag_indices_from(gram)] += gamma
        held_out = Readout(targets @ inverse(gram), centres=centres, beta=beta)(vectors[held, 0])
        more_gram, more_targets = _moments(centres, beta, vectors[~kept], labels[~kept], np.ones(classes))
        R = inverse(gram + more_gram)
        class_size = len(labels) / classes
        copies = max(1, class_size / (_USUAL_SHOTS * xi)) if copies is None else copies
        scale = fit_scale(held_out, labels[held])
        W = (targets + more_targets) @ R
        head = cls(centres, float(beta), R, W, np.zeros(classes), float(copies), float(xi), class_size, scale)
        return head if len(held) else head._rescaled_on_all(vectors, labels)

    @classmethod
    def of(cls, vectors: Array, labels: Array) -> Self:
        counts = np.bincount(labels)
        centres = normalized(vectors.reshape(-1, vectors.shape[-1])[:_KERNELS].astype(np.float64))
        balance = counts.mean() / counts
        gram, targets = _moments(centres, _BETA, vectors, labels, balance)
        gram[np.diag_indices_from(gram)] += _GAMMA
        R = inverse(gram)
        return cls(centres, _BETA, R, targets @ R, np.zeros(len(counts)), 0.0, 1.0, counts.mean(), 1.0, balance)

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
