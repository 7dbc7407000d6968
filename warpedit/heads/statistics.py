"""The arithmetic that heads share: class sums, whitening, folds and temperatures."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

CHUNK = 2048  # photos at a time, so that float64 copies stay small
_MOST_HELD_OUT_LOGITS = 20_000_000


def class_sums(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Each class's sum of photos (classes, width) and count (classes,). A photo is the mean of its views."""
    sums = torch.zeros(classes, features.shape[-1], dtype=torch.float64)
    for part, rows in zip(features.split(CHUNK), labels.split(CHUNK), strict=True):
        sums.index_add_(0, rows, part.double().mean(1))
    return sums, torch.bincount(labels, minlength=classes).double()


def scatter_about(means: Tensor, features: Tensor, labels: Tensor) -> Tensor:
    """Σ (f − μ)(f − μ)ᵀ over photos, averaged over each photo's views: (width, width)."""
    total = means.new_zeros(means.shape[1], means.shape[1])
    for part, rows in zip(features.split(CHUNK), labels.split(CHUNK), strict=True):
        deviations = (part - means[rows, None]).flatten(0, 1)
        total.addmm_(deviations.T, deviations, alpha=1 / features.shape[1])
    return total


def grown(tensor: Tensor, rows: int) -> Tensor:
    """`tensor` with zero rows added to make `rows`."""
    return torch.cat([tensor, tensor.new_zeros(rows - len(tensor), *tensor.shape[1:])])


def unit_trace(matrix: Tensor) -> Tensor:
    """`matrix` scaled to a mean diagonal of one; zero stays zero."""
    return matrix / matrix.diagonal().mean().clamp(min=1e-30)


def whitener(covariance: Tensor) -> Tensor:
    """L with L Lᵀ = covariance⁻¹, so that `x @ L` is white."""
    identity = torch.eye(len(covariance), dtype=covariance.dtype)
    return torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), identity, upper=False).T


def folds(features: Tensor, labels: Tensor, most: int) -> Iterator[Tensor]:
    """Masks of held-out photos. With at most `most` photos in a class, each is left out alone.

    A class's only photo is never held out. Photos are dealt by the length of their features, which does not
    depend on the order in which they came.
    """
    order = features[:, 0].norm(dim=1).argsort(stable=True)
    order = order[labels[order].argsort(stable=True)]
    counts = torch.bincount(labels)
    rank = torch.empty_like(labels)
    rank[order] = torch.arange(len(labels)) - (counts.cumsum(0) - counts)[labels[order]]
    for fold in range(most):
        held = (rank % most == fold) & (counts[labels] > 1)
        if held.any():
            yield held


def validation_split(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Indices to fit on, and indices of about a third of the photos to choose settings on."""
    held = next(folds(features, labels, 3), torch.zeros_like(labels, dtype=torch.bool))
    chosen = held.nonzero()[:, 0]
    step = math.ceil(len(chosen) * (int(labels.max()) + 1) / _MOST_HELD_OUT_LOGITS)
    return (~held).nonzero()[:, 0], chosen[:: max(1, step)]


def fit_scale(logits: Tensor, labels: Tensor) -> float:
    """The factor on `logits` that minimises cross-entropy, or 1 where nothing can be learnt.

    The targets are smoothed by one photo's worth, so that a perfect score does not send it to infinity.
    """
    spread = float(logits.std(dim=1).mean()) if logits.shape[1] > 1 and len(logits) else 0.0
    if not spread > 0:
        return 1.0

    unit, smoothing = logits / spread, 1 / (len(labels) + 2)
    target = float((1 - smoothing) * unit.gather(1, labels[:, None]).mean() + smoothing * unit.mean())
    low, high = math.log(0.05), math.log(50)
    for _ in range(24):  # the loss is convex, and its slope is the expected logit less the target's
        middle = (low + high) / 2
        rising = float(((unit * math.exp(middle)).softmax(1) * unit).sum(1).mean()) > target
        low, high = (low, middle) if rising else (middle, high)
    return math.exp((low + high) / 2) / spread
