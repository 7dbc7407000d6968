"""Training the tuned layers on a large session: Adam on small batches, for a few epochs."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, CosineAnnealingLR, LinearLR, LRScheduler

from warpedit.catalogue.heads import Head
from warpedit.catalogue.heads.head import COSINE_SCALE
from warpedit.catalogue.heads.statistics import class_sums
from warpedit.progress import track
from warpedit.snapshot import Spaces
from warpedit.tuning.features import Cache, Extractor
from warpedit.tuning.few_shot import Logits
from warpedit.tuning.plan import Plan
from warpedit.tuning.replay import Replay
from warpedit.tuning.samples import ItemSamples, spread_over_classes
from warpedit.tuning.weights import M, trainable

_LEARNING_RATE = 0.01  # relative to the size of each layer's weights
_BATCH = 32
_WARM_UP = 0.05  # of the steps
_PHOTOS_PER_MEAN = 8

View = Callable[[int, int], int]  # which view of the sample with this index an epoch trains on


def train_alone(plan: Plan, model: M, samples: ItemSamples, epochs: int, cache: Cache) -> M:
    """A copy of `model` trained on these classes and no others, under a cosine head that is then thrown away.

    No view is used twice, and none is one that a head counts.
    """
    present, labels = samples.labels.unique(return_inverse=True)
    few = spread_over_classes(labels, _PHOTOS_PER_MEAN * len(present))
    features = plan.reader(model, cache).features(samples.subset(few), 1, "Reading examples", keep=False)
    sums, counts = class_sums(features.numpy(), labels[few].numpy(), len(present))
    head = _CosineHead(torch.tensor(sums / counts[:, None], dtype=torch.float32))

    tuner = plan.tuner(model, cache)
    _train(plan, tuner, samples, labels, epochs, head, fresh_view, keep=False, learnt=[head.rows])
    return tuner.model  # type: ignore[return-value]


def train_beside(
    plan: Plan,
    model: M,
    samples: ItemSamples,
    epochs: int,
    cache: Cache,
    logits: Logits,
    spaces: Spaces,
    replay: Replay | None,
) -> M:
    """A copy of `model` trained on these classes beside earlier ones, whose photos are not at hand.

    Args:
        plan: It names the layers.
        model: It is left as it is.
        samples: Their labels are columns of `logits`.
        epochs: Each takes another of the views that the head counts.
        cache: For the prefix's outputs.
        logits: Of a head over all the classes, which is held fixed.
        spaces: Their frozen coordinates do not move.
        replay: Its inputs are held to the features that they have now.
    """
    views = plan.tuning.views or Head.views

    def counted_view(index: int, epoch: int) -> int:
        return (index + epoch) % views

    tuner = plan.tuner(model, cache)
    _train(plan, tuner, samples, samples.labels, epochs, logits, counted_view, spaces=spaces, replay=replay)
    return tuner.model  # type: ignore[return-value]


def fresh_view(index: int, epoch: int) -> int:
    """A view that no head counts and no other epoch takes. Its four kinds are spread evenly over the samples."""
    return 4 * (epoch + 2) + (epoch + index) % 4


def relative_adam(parameters: Sequence[Tensor], lr: float, weight_decay: float = 0) -> Optimizer:
    """AdamW whose rate for each parameter is `lr` times that parameter's root mean square."""
    groups = [{"params": [one], "lr": lr * float(one.detach().square().mean().sqrt())} for one in parameters]
    return AdamW(groups, weight_decay=weight_decay, fused=True)


def warm_cosine(optimizer: Optimizer, steps: int) -> LRScheduler:
    """A short linear warm-up, times a cosine from the full rate to zero."""
    warm_steps = max(1, round(_WARM_UP * steps))
    warm_up = LinearLR(optimizer, start_factor=0.5 / warm_steps, total_iters=warm_steps)
    return ChainedScheduler([warm_up, CosineAnnealingLR(optimizer, max(1, steps))])


class _CosineHead(nn.Module):
    def __init__(self, means: Tensor) -> None:
        super().__init__()
        self.centre = means.mean(0)
        self.rows = nn.Parameter(means - self.centre)

    def forward(self, features: Tensor) -> Tensor:
        return COSINE_SCALE * F.normalize(features.cpu() - self.centre) @ F.normalize(self.rows).T


def _train(
    plan: Plan,
    tuner: Extractor,
    samples: ItemSamples,
    labels: Tensor,
    epochs: int,
    logits: Logits,
    view: View,
    *,
    keep: bool = True,
    learnt: Sequence[Tensor] = (),
    spaces: Spaces | None = None,
    replay: Replay | None = None,
) -> None:
    """Change the tuner's own weights, and `learnt` with them. The model stays in eval mode, so BatchNorm holds."""
    processes = plan.processes
    weights = plan.weights_in(tuner.model)
    masks = _Masks(weights, spaces or {})
    generator = torch.Generator().manual_seed(samples.seed % 2**64)
    steps = math.ceil(len(labels) / max(_BATCH, 2 * processes.count))
    orders = (torch.randperm(len(labels), generator=generator) for _ in range(epochs))
    batches = [(epoch, batch) for epoch, order in enumerate(orders) for batch in order.tensor_split(steps)]
    with trainable(tuner.model, list(weights.values())):
        optimizer = relative_adam([*weights.values(), *learnt], _LEARNING_RATE)
        scheduler = warm_cosine(optimizer, len(batches))
        for epoch, batch in track(batches, "Training"):
            shard = processes.shard(batch.tolist())
            activations = tuner.activations(samples, [(index, view(index, epoch)) for index in shard], keep)
            replayed = replay.drawn(generator) if replay else None
            features = tuner.finish(replayed.after(activations) if replayed else activations).cpu()
            loss = F.cross_entropy(logits(features[: len(shard)]), labels[shard], reduction="sum") / len(batch)
            if replayed:
                loss = loss + replayed.penalty(features[len(shard) :]) / processes.count
            loss.backward()
            processes.sum_gradients([*weights.values(), *learnt])
            masks.project_gradients()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            masks.project_weights()


class _Masks:
    """Adam scales each weight's step on its own, which leaves the free subspace, so the weights are put back too."""

    def __init__(self, weights: dict[str, Tensor], spaces: Spaces) -> None:
        self._layers = [(weights[name], weights[name].detach().clone(), one.trimmed()) for name, one in spaces.items()]

    @torch.no_grad()
    def project_gradients(self) -> None:
        for weight, _, space in self._layers:
            if weight.grad is not None:
                weight.grad.copy_(space.free_part(weight.grad))

    @torch.no_grad()
    def project_weights(self) -> None:
        for weight, start, space in self._layers:
            torch.add(start, space.free_part(weight - start), out=weight)
