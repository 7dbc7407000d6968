"""SGD on the tuned weights, with a step size that is read from the loss."""

from collections.abc import Sequence

import torch
from torch import Tensor

from warpedit.records import Tuning

# Each step aims to take this share off the loss. Near a fit, that widens the shots' margins by a fixed
# number of logits, whatever the backbone's scale, which no fixed learning rate does.
_LOSS_SHARE = 0.75
# A loss that stays high must not buy a long step.
_MOST_LOSS = 0.5
_LONGEST_STEP = 0.005  # of the weights' norm
# That share suits a session of this shape. With fewer classes, a step mostly pulls everything toward them.
# With more shots, their gradients cancel and the same share of the loss takes a far longer step, although the
# class means have less left to gain. Either way the old classes pay, so the share shrinks.
_WAYS, _SHOTS = 5, 5


class Stepper:
    def __init__(self, weights: Sequence[Tensor], tuning: Tuning, labels: Tensor) -> None:
        self.weights, self.tuning = weights, tuning
        ways = len(labels.unique())
        self.share = _LOSS_SHARE * min(1, ways / _WAYS) * min(1, _SHOTS * ways / len(labels))
        self.velocities: list[Tensor] = []
        self.longest = _LONGEST_STEP * _norm(weights)

    @torch.no_grad()
    def step(self, loss: float, gradients: list[Tensor]) -> None:
        lr = self.tuning.lr
        if lr is None:  # Polyak's rule
            length = _norm(gradients)
            if not length > 1e-12:
                return
            lr = min(self.share * min(loss, _MOST_LOSS) / length, self.longest) / length
        if self.tuning.momentum:
            for gradient, velocity in zip(gradients, self.velocities, strict=False):
                gradient.add_(velocity, alpha=self.tuning.momentum)
            self.velocities = gradients
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.sub_(gradient, alpha=lr)


def _norm(tensors: Sequence[Tensor]) -> float:
    return float(torch.stack([tensor.detach().norm() for tensor in tensors]).norm())
