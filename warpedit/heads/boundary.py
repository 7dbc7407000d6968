"""Logistic regression of one correction to some rows, on top of leads that the inputs already have."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_STEPS = 14
_LINE_STEPS = 4


class Side(NamedTuple):
    """Inputs that should all fall on one side of the boundary."""

    points: Tensor  # (inputs, width), negated for inputs that the correction should lower
    leads: Tensor  # (inputs,): by how much each is on its right side without the correction
    weights: Tensor  # (inputs,)

    def hardest(self, most: int) -> "Side":
        if len(self.leads) <= most:
            return self
        kept = self.leads.topk(most, largest=False).indices
        return Side(self.points[kept], self.leads[kept], self.weights[kept])


def correction(sides: Sequence[Side], ridge: float, rest: Tensor) -> Tensor:
    """The g (width,) that minimises Σ weight × softplus(−lead − point · g) + ridge / 2 × |g − rest|².

    Conjugate gradients with a fixed count of steps and no branch, so that the result is a smooth function of the
    inputs, and their order changes it only by rounding. A library's line search would branch.
    """
    points, leads, weights = (torch.cat(parts) for parts in zip(*sides, strict=True))
    found, direction, last = torch.zeros_like(rest), torch.zeros_like(rest), torch.ones_like(rest)
    for _ in range(_STEPS):
        descent = (weights * (-leads).sigmoid()) @ points - ridge * (found - rest)
        direction = descent + direction * (descent @ (descent - last) / (last @ last).clamp(min=1e-30)).clamp(min=0)
        rates, last = points @ direction, descent
        pull, stiffness = weights * rates, ridge * (direction @ direction) + 1e-30
        for _ in range(_LINE_STEPS):  # each minimises Jaakkola and Jordan's quadratic bound, so none overshoots
            size = leads.abs().clamp(min=1e-3)
            curvature = (pull * rates) @ ((size / 2).tanh() / (2 * size)) + stiffness
            step = (pull @ (-leads).sigmoid() - ridge * (direction @ (found - rest))) / curvature
            found, leads = found + step * direction, leads + step * rates
    return found
