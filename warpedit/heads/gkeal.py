"""GKEAL (Zhuang et al., CVPR 2023): ridge regression on a Gaussian kernel embedding, updated exactly."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpedit.heads.head import Head, summed_into
from warpedit.heads.statistics import CHUNK, fit_scale, grown, validation_split

# By default, this many new photos weigh as much as an average base class.
_USUAL_SHOTS = 5
_KERNELS, _BETA, _GAMMA = 2048, 1.0, 0.1
_DAMPING = 0.5
_RECURSION_ROWS = 512


def embed(features: Tensor, centres: Tensor, beta: Tensor) -> Tensor:
    """φᵢ(f) = exp(−β‖f − cᵢ‖²) on unit-length features, or those features themselves without centres."""
    unit = F.normalize(features, dim=-1)
    return torch.exp(2 * beta * (unit @ centres.T - 1)) if centres.shape[0] else unit


class KernelClassifier(nn.Module):
    def __init__(self, centres: Tensor, beta: Tensor, weight: Tensor) -> None:
        super().__init__()
        # The ridge weights are large and cancel, so this head alone computes in float64.
        self.centres, self.beta, self.weight = (nn.Parameter(t.double(), False) for t in (centres, beta, weight))

    def forward(self, features: Tensor) -> Tensor:
        return (embed(features.double(), self.centres, self.beta) @ self.weight.T).float()


@dataclass(frozen=True, eq=False)
class GkealHead(Head):
    """W minimises ‖Y − XW‖² + γ‖W‖² over all sessions, and R = (XᵀX + γI)⁻¹.

    Augmented feature concatenation rebalances the few shots. Each counts as `copies` augmented copies whose
    embeddings are scaled by ξ. The copies are drawn from a few real views, each weighted by its share.
    Without a large base set there is nothing to rebalance against, so every class weighs the same.
    """

    tunable = False

    centres: Tensor  # (kernels, width)
    beta: Tensor
    R: Tensor  # (kernels, kernels)
    W: Tensor  # (classes, kernels)
    shots: Tensor  # (classes,): photos counted after the base session
    copies: Tensor  # zero turns the augmentation off
    xi: Tensor
    class_size: Tensor  # the mean over the base classes
    scale: Tensor
    balance: Tensor | None = None  # (classes,): the weight of one example, where all classes weigh the same

    @classmethod
    def fit(
        cls,
        features: Tensor,
        labels: Tensor,
        *,
        kernels: int = _KERNELS,
        beta: float = _BETA,
        gamma: float = _GAMMA,
        copies: float | None = None,
        xi: float = 1.0,
        **options: Any,
    ) -> Self:
        """`kernels=0` is plain ridge regression, and `copies=0` leaves out the augmentation."""
        classes, flat = int(labels.max()) + 1, features.flatten(0, 1)
        drawn = torch.randperm(len(flat), generator=torch.Generator().manual_seed(0))[:kernels]
        centres, width = F.normalize(flat[drawn].double(), dim=1), torch.tensor(beta, dtype=torch.float64)
        size = len(centres) or features.shape[-1]
        gram, targets = gamma * torch.eye(size, dtype=torch.float64), centres.new_zeros(classes, size)

        def solve_with(photos: Tensor) -> tuple[Tensor, Tensor]:
            return _solve(gram, targets, centres, width, features[photos], labels[photos], torch.ones(classes))

        kept, held = validation_split(features, labels)
        held_out = KernelClassifier(centres, width, solve_with(kept)[1])(features[held, 0]).detach()
        factor, W = solve_with(torch.ones(len(labels), dtype=torch.bool).index_fill(0, kept, False).nonzero()[:, 0])
        class_size = len(labels) / classes
        copies = max(1, class_size / (_USUAL_SHOTS * xi)) if copies is None else copies
        settings = torch.tensor([copies, xi, class_size, fit_scale(held_out, labels[held])], dtype=torch.float64)
        R = torch.cholesky_inverse(factor)
        head = cls(centres, width, R, W, W.new_zeros(classes), *(value.clone() for value in settings))
        return head if len(held) else replace(head, scale=head.scale * head.fitting_factor(features, labels))

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, earlier: Self | None, fresh: Tensor) -> Self:
        counts, one = labels.bincount().double(), torch.ones((), dtype=torch.float64)
        centres, balance = F.normalize(features.flatten(0, 1)[:_KERNELS].double(), dim=1), counts.mean() / counts
        gram, targets = _GAMMA * torch.eye(len(centres)).double(), centres.new_zeros(len(counts), len(centres))
        factor, W = _solve(gram, targets, centres, _BETA * one, features, labels, balance)
        R = torch.cholesky_inverse(factor)
        head = cls(centres, _BETA * one, R, W, 0 * counts, 0 * one, one, counts.mean(), one, balance)
        return replace(head, scale=one * head.fitting_factor(features, labels))

    def updated(self, features: Tensor, labels: Tensor) -> Self:
        """The supplement's recursion, equation (e). It equals the joint fit on a frozen backbone."""
        features, xi = (features, float(self.xi)) if self.copies else (features[:, :1], 1.0)
        root = (float(self.copies or 1) / features.shape[1]) ** 0.5  # a row of weight w is the row times √w
        R, W = self.R, grown(self.W, max(len(self), int(labels.max()) + 1))
        shots = grown(self.shots, len(W)) + labels.bincount(minlength=len(W))
        rows, labels = features.flatten(0, 1), labels.repeat_interleave(features.shape[1])
        for part, targets in zip(rows.split(_RECURSION_ROWS), labels.split(_RECURSION_ROWS), strict=True):
            X = root * xi * embed(part.double(), self.centres, self.beta)
            XR = X @ R
            inner = torch.eye(len(X), dtype=torch.float64) + XR @ X.T
            gain = torch.cholesky_solve(XR, torch.linalg.cholesky(inner))  # X Rₖ, by Woodbury's identity
            R = R - XR.T @ gain
            R = (R + R.T) / 2  # rounding would otherwise build up over hundreds of sessions
            W = W + (root * F.one_hot(targets, len(W)).double() - X @ W.T).T @ gain
        return replace(self, R=R, W=W, shots=shots)

    def regrouped(self, rows: Tensor, classes: int) -> Self:
        """A dropped class's examples stay in R, as examples of no remaining class."""
        return replace(self, W=summed_into(rows, classes, self.W), shots=summed_into(rows, classes, self.shots))

    def left_out(self, features: Tensor, labels: Tensor, base: bool = False) -> Tensor:
        """The recursion, run backwards for each example."""
        weights, xi = torch.ones(len(labels), dtype=torch.float64), 1.0
        if self.balance is not None:
            weights = self.balance[labels]
        elif not base and self.copies:
            weights, xi = weights * self.copies, float(self.xi)
        elif not base:
            features = features[:, :1]
        root, embedded = (weights / features.shape[1]).sqrt(), embed(features.double(), self.centres, self.beta)
        X, plain = root[:, None, None] * xi * embedded, embedded[:, :1]
        XR, errors = X @ self.R, (root[:, None] * F.one_hot(labels, len(self)))[:, None] - X @ self.W.T
        undone = plain @ XR.mT @ torch.linalg.solve(torch.eye(X.shape[1]).double() - XR @ X.mT, errors)
        return ((plain @ self.W.T - undone)[:, 0] * self._gains).float()

    def landmarks(self) -> Tensor:
        return (self.centres if len(self.centres) else self.W).float()

    def __len__(self) -> int:
        return len(self.W)

    def build(self) -> nn.Module:
        return KernelClassifier(self.centres, self.beta, self._gains[:, None] * self.W)

    @property
    def _gains(self) -> Tensor:
        # The copies that five shots need would let a class of twenty swamp the base classes. Each photo's
        # weight is fixed once it is in R, so such a class is damped here instead.
        return self.scale / (self.shots * self.copies * self.xi / self.class_size).clamp(min=1) ** _DAMPING


def _solve(
    gram: Tensor, targets: Tensor, centres: Tensor, beta: Tensor, features: Tensor, labels: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Count these examples into `gram` and `targets`, each at its class's weight. The Cholesky factor, and W."""
    views = features.shape[1]
    for part, rows in zip(features.split(CHUNK // views), labels.split(CHUNK // views), strict=True):
        X = embed(part.double(), centres, beta)
        weighted = X * weights[rows, None, None]
        gram.addmm_(weighted.flatten(0, 1).T, X.flatten(0, 1), alpha=1 / views)
        targets.index_add_(0, rows, weighted.mean(1))
    factor = torch.linalg.cholesky(gram)
    return factor, torch.cholesky_solve(targets.T, factor).T
