"""From scores to masks: the top share of all rotated weights, chosen across layers together."""

import logging
import math
from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from warpedit.errors import WarpeditError
from warpedit.rotation.subspace import Subspace

logger = logging.getLogger(__name__)

MaskShape = Literal["element", "column", "filter", "channel"]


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
