"""GKEAL (Zhuang et al., CVPR 2023): ridge regression on a Gaussian kernel embedding, updated exactly."""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpedit.heads.head import Head, drop_row
from warpedit.heads.statistics import CHUNK, fit_scale, grown, validation_split

# By default, this many new photos weigh as much as an average base class.
_USUAL_SHOTS = 5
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
        self.centres, self.beta, self.weight = (nn.Parameter(t.double()) for t in (centres, beta, weight))

    def forward(self, features: Tensor) -> Tensor:
        return (embed(features.double(), self.centres, self.beta) @ self.weight.T).float()


@dataclass(frozen=True, eq=False)
class GkealHead(Head):
    """W minimises ‖Y − XW‖² + γ‖W‖² over all sessions, and R = (XᵀX + γI)⁻¹.

    Augmented feature concatenation rebalances the few shots. Each counts as `copies` augmented copies whose
    embeddings are scaled by ξ. The copies are drawn from a few real views, each weighted by its share.
    """

    centres: Tensor  # (kernels, width)
    beta: Tensor
    R: Tensor  # (kernels, kernels)
    W: Tensor  # (classes, kernels)
    shots: Tensor  # (classes,): photos counted after the base session
    copies: Tensor  # zero turns the augmentation off
    xi: Tensor
    class_size: Tensor  # the mean over the base classes
    scale: Tensor

    @classmethod
    def fit(
        cls,
        features: Tensor,
        labels: Tensor,
        *,
        kernels: int = 2048,
        beta: float = 1.0,
        gamma: float = 0.1,
        copies: float | None = None,
        xi: float = 1.0,
    ) -> Self:
        """`kernels=0` is plain ridge regression, and `copies=0` leaves out the augmentation."""
        classes, views = int(labels.max()) + 1, features.shape[1]
        flat = features.flatten(0, 1)
        drawn = torch.randperm(len(flat), generator=torch.Generator().manual_seed(0))[:kernels]
        centres, width = F.normalize(flat[drawn].double(), dim=1), torch.tensor(beta, dtype=torch.float64)
        size = len(centres) or features.shape[-1]
        gram, targets = gamma * torch.eye(size, dtype=torch.float64), centres.new_zeros(classes, size)

        def solve_with(photos: Tensor) -> tuple[Tensor, Tensor]:
            for part in photos.split(CHUNK // views):
                X = embed(features[part].double(), centres, width)
                gram.addmm_(X.flatten(0, 1).T, X.flatten(0, 1), alpha=1 / views)
                targets.index_add_(0, labels[part], X.mean(1))
            factor = torch.linalg.cholesky(gram)
            return factor, torch.cholesky_solve(targets.T, factor).T

        kept, held = validation_split(features, labels)
        held_out = KernelClassifier(centres, width, solve_with(kept)[1])(features[held, 0]).detach()
        factor, W = solve_with(torch.ones(len(labels), dtype=torch.bool).index_fill(0, kept, False).nonzero()[:, 0])
        class_size = len(labels) / classes
        copies = max(1, class_size / (_USUAL_SHOTS * xi)) if copies is None else copies
        settings = torch.tensor([copies, xi, class_size, fit_scale(held_out, labels[held])], dtype=torch.float64)
        R = torch.cholesky_inverse(factor)
        return cls(centres, width, R, W, W.new_zeros(classes), *(value.clone() for value in settings))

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

    def without(self, row: int) -> Self:
        """The class's photos stay in R, as examples of no remaining class."""
        return replace(self, W=drop_row(self.W, row), shots=drop_row(self.shots, row))

    def __len__(self) -> int:
        return len(self.W)

    def build(self) -> nn.Module:
        # The copies that five shots need would let a class of twenty swamp the base classes. Each photo's
        # weight is fixed once it is in R, so such a class is damped here instead.
        excess = (self.shots * self.copies * self.xi / self.class_size).clamp(min=1)
        return KernelClassifier(self.centres, self.beta, self.scale * self.W / excess[:, None] ** _DAMPING)
