"""The heads of format 1, which stored statistics and not the classifier.

This is the arithmetic that gave that format's answers, with its constants. It must never be retuned, and so it
borrows nothing from `catalogue/heads/`.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from warpedit.catalogue.examples import Block
from warpedit.store.codec import Arrays


def answering_arrays(head: str, arrays: Arrays) -> dict[str, np.ndarray]:
    """The readout that these statistics gave, under the names that later formats store it by."""
    readout = _readout(head, {key: torch.from_numpy(array) for key, array in arrays.items()})
    return {f"head.{key}": tensor.numpy() for key, tensor in readout.items()}


def appended_block(state: Arrays, class_ids: Sequence[int]) -> Block:
    """The added examples of an appended head, which have no hashes. `class_ids` are those of all its rows."""
    owners = np.array(class_ids)[len(state["weight"]) + state["owners"]]
    blank = [""] * len(owners)
    return Block(state["shots"], owners, np.zeros_like(owners), blank, blank, [None] * len(owners))


def _readout(head: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    if head == "gkeal":
        excess = (state["shots"] * state["copies"] * state["xi"] / state["class_size"]).clamp(min=1)
        weight = state["scale"] * state["W"] / excess[:, None] ** 0.5
        return {"centres": state["centres"].double(), "beta": state["beta"].double(), "weight": weight.double()}
    if head == "prototype":
        weight = state["scale"] * F.normalize(state["sums"], dim=1)
        bias = torch.zeros(len(weight))
    else:
        weight, bias = {"whitened": _whitened, "appended": _appended}[head](**state)  # type: ignore[operator]
    return {"weight": weight.float(), "bias": bias.float()}


def _whitened(
    sums: Tensor, counts: Tensor, scatter: Tensor, photos: Tensor, shrinkage: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor]:
    means = sums / counts[:, None]
    covariance = scatter / photos
    centre = means.mean(0) * (len(means) > 1)
    level = covariance.diagonal().mean().clamp(min=1e-6 * float(means.square().mean()) + 1e-30)
    inverse = _inverse((1 - shrinkage) * covariance + shrinkage * level * torch.eye(len(covariance)).double())
    rows = (means - centre) @ inverse
    squares = (rows * (means - centre)).sum(1).clamp(min=1e-30)
    squares *= 1 - 0.35 * ((covariance * inverse).sum() / counts / squares).clamp(max=0.8)
    weight = scale * rows / squares.sqrt()[:, None]
    return weight, -weight @ centre


def _appended(weight: Tensor, bias: Tensor, references: Tensor, shots: Tensor, owners: Tensor) -> tuple[Tensor, Tensor]:
    if not len(owners):
        return weight, bias
    prior = torch.eye(weight.shape[1]).double()
    if len(references) > 1:
        prior += 0.75 * _unit_trace(references.double().T.cov())

    def directions(kept: Tensor) -> tuple[Tensor, Tensor]:
        views = shots[kept].double()
        rows = owners[kept]
        means = views.new_zeros(int(owners.max()) + 1, views.shape[2]).index_add_(0, rows, views.mean(1))
        means /= rows.bincount()[:, None]
        deviations = (views - means[rows, None]).flatten(0, 1)
        centre = references.double().mean(0) if len(references) else means.mean().expand(means.shape[1])
        centre = centre.lerp(means.mean(0), 0.3 * (1 - 1 / len(means)))
        pulled = (means - centre) @ _inverse(prior + 0.6 * _unit_trace(deviations.T @ deviations))
        return pulled / (pulled * (means - centre)).sum(1, keepdim=True).sqrt().clamp(min=1e-12), centre

    def leads(features: Tensor, scores: Tensor) -> Tensor:
        logits = F.linear(features, weight, bias)
        return scores / (logits.amax(1) - logits.mean(1)).clamp(min=1e-12)

    def own_leads(chosen: Tensor, rows: Tensor, centre: Tensor) -> Tensor:
        return leads(shots[chosen, 0], ((shots[chosen, 0] - centre) * rows[owners[chosen]]).sum(1))

    rows, centre = directions(owners >= 0)
    threshold = typical = max(float(own_leads(owners >= 0, rows, centre).quantile(0.5)), 1e-12) / 1.85
    if left_out := [own_leads(held, *directions(~held)) for held in _folds(shots, owners)]:
        logs = torch.cat(left_out).clamp(min=threshold / 10).log()
        middle = logs.quantile(0.5)
        spread = (1.48 * (logs - middle).abs().quantile(0.5)).clamp(min=0.25)
        typical = max(typical, float(middle.exp()))
        threshold = max(threshold, float((middle - 1.85 * spread).exp()))
    if len(references):
        safe = float(leads(references, ((references - centre) @ rows.T).amax(1)).quantile(1 - 0.006))
        threshold = min(max(safe, threshold / 1.45 ** min(1.0, len(references) * 0.003)), typical)
    rows = rows / threshold
    return torch.cat([weight, (rows + weight.mean(0)).float()]), torch.cat(
        [bias, (bias.mean() - rows @ centre).float()]
    )


def _folds(shots: Tensor, owners: Tensor) -> list[Tensor]:
    """Five masks. Each class's examples are dealt to them by the length of their features."""
    lengths = shots[:, 0].norm(dim=1)
    turn = torch.full_like(owners, -1)
    for members in ((owners == owner).nonzero()[:, 0] for owner in owners.unique()):
        if len(members) > 1:
            turn[members[lengths[members].argsort(stable=True)]] = torch.arange(len(members)) % 5
    return [turn == fold for fold in range(5) if (turn == fold).any()]


def _inverse(matrix: Tensor) -> Tensor:
    return torch.cholesky_inverse(torch.linalg.cholesky(matrix))


def _unit_trace(matrix: Tensor) -> Tensor:
    return matrix / matrix.diagonal().mean().clamp(min=1e-30)
