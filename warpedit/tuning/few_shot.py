"""A session of a few shots: full-batch SGD on the tuned weights, with a step size that is read from the loss.

Under SGD, taking the frozen part out of each gradient holds those coordinates exactly, at half the products of a
parametrization.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from warpedit.catalogue.heads import Head
from warpedit.progress import track
from warpedit.records import Tuning
from warpedit.snapshot import Spaces
from warpedit.tuning.features import Extractor, chunks
from warpedit.tuning.plan import Plan
from warpedit.tuning.samples import Samples
from warpedit.tuning.weights import trainable

# Each step aims to take this share off the loss. Near a fit, that widens the shots' margins by a fixed
# number of logits, whatever the backbone's scale, which no fixed learning rate does.
_LOSS_SHARE = 0.75
# A loss that stays high must not buy a long step.
_MOST_LOSS = 0.5
_LONGEST_STEP = 0.005  # of the weights' norm
# That share suits a session of this shape. With fewer classes, a step mostly pulls everything toward them.
# With more shots, their gradients cancel and the same share of the loss takes a far longer step, although the
# class means have less left to gain. Either way the old classes pay, so the share shrinks.
_WAYS = 5
_SHOTS = 5

Logits = Callable[[Tensor], Tensor]


def tune(plan: Plan, tuner: Extractor, spaces: Spaces, samples: Samples, head: Head) -> list[float]:
    """Step the tuner's own weights against `head`, which is held fixed. Returns the loss at each step."""
    tuning = plan.tuning
    weights = list(plan.weights_in(tuner.model).values())
    logits = training_logits(head, tuning.cosine_scale)
    optimizer = PolyakSGD(weights, tuning, samples.labels)
    trimmed = [space.trimmed() for space in spaces.values()]
    views = (tuning.views or Head.views) if tuning.augment and samples.augmented else 1
    losses = []
    for step in track(range(tuning.steps), "Tuning"):
        loss, gradients = _full_batch(tuner, weights, samples, (step + 1) % views, logits)
        if trimmed:
            gradients = [space.free_part(gradient) for space, gradient in zip(trimmed, gradients, strict=True)]
        optimizer.step(loss, gradients)
        losses.append(loss)
    return losses


def _full_batch(
    tuner: Extractor, weights: list[Tensor], samples: Samples, view: int, logits: Logits
) -> tuple[float, list[Tensor]]:
    """The mean loss on one view of all samples, and its gradients, summed over the processes."""
    processes = tuner.processes
    count = len(samples.labels)
    loss = torch.zeros(())
    gradients: list[Tensor] = []
    for indices in chunks(processes.shard(samples.by_length(range(count))), tuner.batch_size):
        activations = tuner.activations(samples, [(index, view) for index in indices])
        with trainable(tuner.model, weights):
            part = F.cross_entropy(logits(tuner.finish(activations)), samples.labels[indices], reduction="sum") / count
            more = list(torch.autograd.grad(part, weights))
        gradients = [a.add_(b) for a, b in zip(gradients, more, strict=True)] if gradients else more
        loss += part.detach()
    gradients = gradients or [torch.zeros_like(weight) for weight in weights]
    return float(processes.sum(loss)), [processes.sum(gradient) for gradient in gradients]


def training_logits(head: Head, scale: float | None) -> Logits:
    """The head's `objective` as a function that gradients pass through, from features to logits on the CPU."""
    objective = head.objective(scale)
    weight, bias, centre = (torch.tensor(part, dtype=torch.float64) for part in objective[:3])
    precision = None if objective.precision is None else torch.tensor(objective.precision, dtype=torch.float64)

    def logits(features: Tensor) -> Tensor:
        centred = features.cpu().double() - centre
        scores = centred @ weight.T
        if objective.cosine:
            pulled = centred if precision is None else centred @ precision
            scores = scores / (pulled * centred).sum(1, keepdim=True).clamp(min=1e-24).sqrt()
        return (scores + bias).float()

    return logits


class PolyakSGD:
    """SGD whose learning rate, unless one is given, follows Polyak's rule: the loss over the squared gradient."""

    def __init__(self, weights: Sequence[Tensor], tuning: Tuning, labels: Tensor) -> None:
        self.weights = weights
        self.tuning = tuning
        ways = len(labels.unique())
        self.share = _LOSS_SHARE * min(1, ways / _WAYS) * min(1, _SHOTS * ways / len(labels))
        self.velocities: list[Tensor] = []
        self.longest = _LONGEST_STEP * _norm(weights)

    @torch.no_grad()
    def step(self, loss: float, gradients: list[Tensor]) -> None:
        lr = self.tuning.lr
        if lr is None:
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
