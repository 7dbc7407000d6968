"""Which coordinates to freeze.

A coordinate's score is Σ over batches of |∂L/∂W̃|, as if nothing were frozen. The masks hold the top share of all
rotated weights, chosen across layers together.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from warpedit.errors import WarpeditError
from warpedit.rotation.basis import Reduce
from warpedit.rotation.capture import Call, watching, with_gradients
from warpedit.rotation.subspace import Subspace
from warpedit.rotation.views import Layer
from warpedit.runtime import full_precision

logger = logging.getLogger(__name__)

MaskShape = Literal["element", "column", "filter", "channel"]

# A function that runs the model and returns a loss, and the number of equal parts of its batch that are
# scored separately. The loss of a batch in several parts must be the sum of its parts' losses.
Probe = tuple[Callable[[], Tensor], int]


def gradient_scores(
    model: nn.Module,
    layers: Sequence[Layer],
    spaces: Mapping[str, Subspace],
    probes: Iterable[Probe],
    reduce: Reduce = lambda tensor: tensor,
) -> dict[str, Tensor]:
    """Scores shaped like each layer's mask.

    Gradients are built from each layer's inputs X and output gradients δ, so masks cannot hide them, no
    parameter's `.grad` is touched, and one backward pass scores every photo of a batch separately.
    """
    scores = {name: torch.zeros_like(space.mask, dtype=torch.float32) for name, space in spaces.items()}
    for compute_loss, parts in probes:
        calls: list[Call] = []
        with watching(model, layers, calls.append, gradients=True):
            loss = compute_loss()
        by_layer = defaultdict(list)
        for call, gradient in with_gradients(calls, loss):
            by_layer[call.layer.name].append((call, gradient))
        for name, uses in by_layer.items():
            with torch.no_grad(), full_precision(scores[name].device):
                _accumulate(scores[name], spaces[name], uses, parts)
    scores = {name: reduce(score) for name, score in scores.items()}
    if not all(score.isfinite().all() for score in scores.values()):
        raise WarpeditError("The loss gave NaN or infinite gradients. Check the data and the loss function.")
    return scores


def _accumulate(score: Tensor, space: Subspace, uses: list[tuple[Call, Tensor]], parts: int) -> None:
    dtype = score.dtype if space.U is None else space.U.dtype
    pairs = [(call.inputs().to(dtype), gradient.to(dtype)) for call, gradient in uses]
    if any(x.shape[1] % parts for x, _ in pairs):  # inputs that are not per sample, such as a position table
        parts = 1
    X, delta = (_in_parts(side, parts) for side in zip(*pairs, strict=True))
    if space.V is not None:
        delta = delta @ space.V[:, None]
    # Rotate the rows or the gradient, whichever takes fewer multiplications.
    _, _, rows, d = X.shape
    _, out, rank = space.mask.shape
    U = space.U
    if U is not None and rows * rank * (d + out) < out * d * (rows + rank):
        X = (X.flatten(1, 2) @ U).unflatten(1, (parts, rows))
        U = None
    for part in range(parts):
        gradient = delta[:, part].mT @ X[:, part]
        score += (gradient if U is None else gradient @ U).abs_()


def _in_parts(uses: Sequence[Tensor], parts: int) -> Tensor:
    """(groups, parts, rows, width), with the rows of a layer that is called several times joined."""
    split = [rows.unflatten(1, (parts, -1)) for rows in uses]
    return split[0] if len(split) == 1 else torch.cat(split, dim=2)


def check_fraction(fraction: float) -> None:
    if not 0 <= fraction <= 1:
        raise WarpeditError(f"fraction is {fraction}. It is the share of weights to freeze, from 0 to 1.")


def top_masks(
    scores: Mapping[str, Tensor], spaces: Mapping[str, Subspace], fraction: float, shape: MaskShape = "element"
) -> dict[str, Tensor]:
    """Masks that hold exactly round(fraction × weights) coordinates, ties or not.

    `fraction` counts against all weights, including those outside a compact basis. With a coarser `shape`,
    the coordinates of a column, filter or input channel share their mean score.
    """
    pooled = [_pooled(scores[name], space, shape).flatten() for name, space in spaces.items()]
    flat = torch.cat([score.to(pooled[0].device) for score in pooled])  # the layers may be on several devices
    weights = sum(space.view.size for space in spaces.values())
    count = round(fraction * weights)
    if count > len(flat):
        logger.warning(
            "The compact basis has coordinates for %.1f%% of the weights, so that share is frozen instead "
            "of %.1f%%. Rotate with a higher rank to freeze more.",
            100 * len(flat) / weights,
            100 * fraction,
        )
        count = len(flat)
    chosen = torch.zeros_like(flat, dtype=torch.bool)
    if count:
        threshold = flat.kthvalue(len(flat) - count + 1).values
        chosen = flat > threshold
        if shape == "element":
            chosen[(flat == threshold).nonzero()[: count - int(chosen.sum()), 0]] = True
        elif int((flat >= threshold).sum()) - count <= count - int(chosen.sum()):
            chosen = flat >= threshold  # a structure is frozen whole or not at all
    parts = chosen.split([space.mask.numel() for space in spaces.values()])
    return {
        name: part.view_as(space.mask).to(space.mask.device)
        for (name, space), part in zip(spaces.items(), parts, strict=True)
    }


def _pooled(score: Tensor, space: Subspace, shape: MaskShape) -> Tensor:
    if shape == "element":
        return score
    if shape == "channel":
        by_channel = score.unflatten(2, (-1, math.prod(space.view.shape[2:])))
        return by_channel.mean((1, 3), keepdim=True).expand_as(by_channel).flatten(2)
    return score.mean(1 if shape == "column" else 2, keepdim=True).expand_as(score)
