"""SGD on the tuned weights, with a step size that is read from the loss."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from warpedit.catalogue.heads import Head
from warpedit.progress import track
from warpedit.records import Tuning
from warpedit.snapshot import Spaces
from warpedit.tuning.encoder import Encoder
from warpedit.tuning.plan import Plan
from warpedit.tuning.prefix import trainable
from warpedit.tuning.samples import Samples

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


def tune(plan: Plan, encoder: Encoder, spaces: Spaces, samples: Samples, head: Head) -> list[float]:
    """Step the encoder's own weights against `head`, which is held fixed. Returns the loss at each step."""
    tuning, processes, total = plan.tuning, plan.processes, len(samples.labels)
    weights = list(plan.weights_in(encoder.model).values())
    logits, stepper = training_logits(head, tuning.cosine_scale), Stepper(weights, tuning, samples.labels)
    trimmed, losses = [space.trimmed() for space in spaces.values()], []
    mine = processes.mine(samples.by_length(range(total)))
    for step in track(range(tuning.steps), "Tuning"):
        view = (step + 1) % (tuning.views or Head.views) if tuning.augment and samples.augmented else 0
        loss = torch.zeros(())
        gradients: list[Tensor] = []
        for pairs in encoder.batches(mine, [view]):
            records, labels = encoder.records(samples, pairs), samples.labels[[index for index, _ in pairs]]
            with trainable(encoder.model, weights):
                part = F.cross_entropy(logits(encoder.finish(records)), labels, reduction="sum") / total
                more = list(torch.autograd.grad(part, weights))
            gradients = [a.add_(b) for a, b in zip(gradients, more, strict=True)] if gradients else more
            loss += part.detach()
        gradients = [processes.sum(g) for g in gradients or map(torch.zeros_like, weights)]
        if trimmed:
            gradients = [space.free_part(g) for space, g in zip(trimmed, gradients, strict=True)]
        losses.append(float(processes.sum(loss)))
        stepper.step(losses[-1], gradients)
    return losses


def training_logits(head: Head, scale: float | None) -> Callable[[Tensor], Tensor]:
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
