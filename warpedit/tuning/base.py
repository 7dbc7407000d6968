"""Training a whole model on the base classes, from scratch, as the papers do."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, MultiStepLR

from warpedit.errors import WarpeditError
from warpedit.progress import track
from warpedit.records import BaseTraining
from warpedit.runtime import evaluating, full_precision, has_native_bf16, too_small_for_bf16
from warpedit.tuning.processes import Processes
from warpedit.tuning.training import relative_adam, warm_cosine
from warpedit.tuning.weights import trainable

logger = logging.getLogger(__name__)

# Augmented inputs for these sample indices in this pass over them. They must depend on nothing else, so that a
# resumed run, or one on more processes, sees the same pixels.
Draw = Callable[[Tensor, int], Tensor]


def train_base(
    model: nn.Module,
    draw: Draw,
    labels: Tensor,
    settings: BaseTraining,
    processes: Processes,
    *,
    accelerator: Any = None,
    weights: Sequence[Tensor],
    checkpoint: Path | None = None,
    seed: int = 0,
) -> None:
    """Train a model in place under a temporary head, and keep the last epoch.

    Args:
        model: From a batch of inputs to features (batch, width).
        draw: Gives the inputs.
        labels: (samples,), from 0.
        settings: The optimizer, the schedule and the loss.
        processes: They share each batch.
        accelerator: It brings its mixed precision and its trackers. None is made here, since its state is global.
        weights: The parameters to train.
        checkpoint: A file to which each epoch is saved, and from which a later call goes on.
        seed: Of the head and of the order of the samples.
    """
    device = processes.device
    bf16 = (not accelerator or accelerator.mixed_precision == "no") and has_native_bf16(device)
    steps = math.ceil(len(labels) / settings.batch_size)
    if len(labels) // steps < processes.count:
        raise WarpeditError(f"A batch of {len(labels) // steps} cannot feed {processes.count} processes.")
    with evaluating(model), trainable(model, weights):
        rows = _random_rows(model, draw(torch.arange(1), 0).to(device), labels, settings, seed)
        network = BaseLoss(model.train(), rows, settings).to(device)
        optimizer = _optimizer(weights, network.rows, settings)
        scheduler = _scheduler(optimizer, settings, steps)
        stateful = {"network": network, "optimizer": optimizer, "scheduler": scheduler}
        first = _resume(checkpoint, stateful, settings)
        parallel, optimizer = accelerator.prepare(network, optimizer) if accelerator else (network, optimizer)

        for epoch in range(first, settings.epochs):
            total = torch.zeros(())
            for inputs, targets, size in _batches(draw, labels, settings, processes, epoch, seed):
                with torch.autocast(device.type, torch.bfloat16, enabled=bf16 and not too_small_for_bf16(inputs)):
                    loss = len(targets) / _views(settings) * parallel(inputs, targets)
                if accelerator:
                    accelerator.backward(loss * processes.count / size)  # it averages the processes' gradients
                else:
                    (loss / size).backward()
                    processes.sum_gradients([*weights, network.rows])
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                total += loss.detach().cpu()
            mean = float(processes.sum(total)) / len(labels)
            logger.info("Base epoch %d: loss %.4f", epoch + 1, mean)
            if accelerator:
                accelerator.log({"base/loss": mean}, step=epoch + 1)
            if checkpoint and processes.rank == 0:
                _save(checkpoint, stateful, settings, epoch + 1)
    if accelerator:
        accelerator.free_memory()


class BaseLoss(nn.Module):
    """Cross-entropy alone squeezes out whatever does not separate the base classes, which new classes need.

    Two optional terms, after CLOSER, keep more of it.
    """

    def __init__(self, model: nn.Module, rows: Tensor, settings: BaseTraining) -> None:
        super().__init__()
        self.model = model
        self.settings = settings
        self.rows = nn.Parameter(rows)

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """The mean loss. With `contrast`, the second half of the batch is another view of the first."""
        settings = self.settings
        features = self.model(inputs).float()
        with full_precision(features.device):
            unit = F.normalize(features, dim=1)
            if settings.cosine_scale is None:
                return F.cross_entropy(features @ self.rows.T, labels)
            loss = F.cross_entropy(settings.cosine_scale * unit @ F.normalize(self.rows, dim=1).T, labels)
            cosines = unit @ unit.T
            if settings.contrast:
                loss = loss + settings.contrast * find_other_view(settings.cosine_scale * cosines)
            if settings.closeness:
                differ = labels[:, None] != labels
                loss = loss - settings.closeness * (cosines * differ).sum() / differ.sum().clamp(min=1)
            return loss


def find_other_view(similarities: Tensor) -> Tensor:
    """Cross-entropy of picking, for each input, the other view of its photo from the rest of the batch."""
    indices = torch.arange(len(similarities), device=similarities.device)
    others = similarities.masked_fill(indices[:, None] == indices, -torch.inf)
    return F.cross_entropy(others, indices.roll(len(indices) // 2))


def _views(settings: BaseTraining) -> int:
    return 2 if settings.contrast else 1


def _turns(settings: BaseTraining) -> int:
    return 4 if settings.rotations else 1


@torch.no_grad()
def _random_rows(model: nn.Module, example: Tensor, labels: Tensor, settings: BaseTraining, seed: int) -> Tensor:
    width = model(example).shape[1]
    classes = (int(labels.max()) + 1) * _turns(settings)
    return torch.randn(classes, width, generator=torch.Generator().manual_seed(seed)) / (3 * width) ** 0.5


def _batches(
    draw: Draw, labels: Tensor, settings: BaseTraining, processes: Processes, epoch: int, seed: int
) -> Iterator[tuple[Tensor, Tensor, int]]:
    """This process's inputs and targets for each step, with the size of the whole batch."""
    views = _views(settings)
    classes = int(labels.max()) + 1
    generator = torch.Generator().manual_seed((seed * 100_003 + epoch) % 2**64)
    order = torch.randperm(len(labels), generator=generator)
    quarters = torch.randint(_turns(settings), (len(labels),), generator=generator)
    # Equal batches, so that none is too small for BatchNorm or leaves a process idle.
    batches = order.tensor_split(math.ceil(len(labels) / settings.batch_size))
    for batch in track(batches, f"Base epoch {epoch + 1}/{settings.epochs}"):
        shard = processes.shard(batch)
        inputs = torch.cat([draw(shard, views * epoch + view) for view in range(views)]).to(processes.device)
        turned = quarters[shard].repeat(views)
        for turn in range(1, _turns(settings)):
            inputs[turned == turn] = inputs[turned == turn].rot90(turn, (2, 3))
        targets = labels[shard].repeat(views) + classes * turned
        yield inputs, targets.to(processes.device), len(batch)


def _optimizer(weights: Sequence[Tensor], rows: Tensor, settings: BaseTraining) -> Optimizer:
    if settings.optimizer == "muon":
        from timm.optim import Muon

        # Muon steps the weight matrices. The rest fall back to AdamW, which needs a lower rate.
        rest = {"params": [*(w for w in weights if w.ndim < 2), rows], "use_muon": False, "lr": settings.lr / 5}
        matrices = {"params": [w for w in weights if w.ndim >= 2]}
        return Muon([matrices, rest], settings.lr, settings.weight_decay, 0.9, nesterov=True, adjust_lr_fn="original")
    if settings.optimizer == "sgd":
        return torch.optim.SGD([*weights, rows], settings.lr, 0.9, weight_decay=settings.weight_decay, nesterov=True)
    return relative_adam([*weights, rows], settings.lr, settings.weight_decay)


def _scheduler(optimizer: Optimizer, settings: BaseTraining, steps_per_epoch: int) -> LRScheduler:
    if settings.schedule == "cosine":
        return warm_cosine(optimizer, settings.epochs * steps_per_epoch)
    drops = [settings.epochs - before for before in settings.drops_before_end if before < settings.epochs]
    return MultiStepLR(optimizer, [epoch * steps_per_epoch for epoch in drops], gamma=0.1)


def _save(checkpoint: Path, stateful: dict[str, Any], settings: BaseTraining, epochs: int) -> None:
    state = {name: part.state_dict() for name, part in stateful.items()}
    torch.save(state | {"epoch": epochs, "settings": settings.model_dump()}, f"{checkpoint}.new")
    Path(f"{checkpoint}.new").replace(checkpoint)


def _resume(checkpoint: Path | None, stateful: dict[str, Any], settings: BaseTraining) -> int:
    """The number of epochs that are done."""
    if checkpoint is None or not checkpoint.exists():
        return 0
    state = torch.load(checkpoint, map_location="cpu", weights_only=True)
    if state["settings"] != settings.model_dump() or not stateful.keys() <= state.keys():
        raise WarpeditError(f"{checkpoint} comes from other training settings. Delete it, or choose another `out`.")
    for name, part in stateful.items():
        part.load_state_dict(state[name])
    logger.info("Resuming base training after epoch %d", state["epoch"])
    return state["epoch"]
