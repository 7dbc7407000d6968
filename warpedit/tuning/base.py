"""Training on the base classes: from scratch as the papers do, or a few epochs on pretrained layers."""

import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from warpedit.errors import WarpeditError
from warpedit.progress import track
from warpedit.records import BaseTraining
from warpedit.runtime import evaluating, has_native_bf16, too_small_for_bf16
from warpedit.tuning.base_loss import BaseLoss
from warpedit.tuning.prefix import trainable
from warpedit.tuning.processes import Processes

logger = logging.getLogger(__name__)

# Augmented inputs for these sample indices in this pass over them. They must depend on nothing else, so that a
# resumed run, or one on more processes, sees the same pixels.
Draw = Callable[[Tensor, int], Tensor]


def light_training(epochs: int) -> BaseTraining:
    """What `--base-epochs` runs on the last blocks of a pretrained model."""
    return BaseTraining(
        epochs=epochs,
        optimizer="adam",
        lr=0.01,
        weight_decay=0,
        batch_size=32,
        schedule="cosine",
        cosine_scale=16,
        augmentation="views",
    )


def train_base(
    model: nn.Module,
    draw: Draw,
    labels: Tensor,
    settings: BaseTraining,
    processes: Processes,
    *,
    accelerator: Any = None,
    weights: Sequence[Tensor],
    means: Tensor | None = None,
    checkpoint: Path | None = None,
    seed: int = 0,
) -> None:
    """Train `weights` of `model` under a temporary head, and keep the last epoch.

    With class `means`, the head starts from them and the model stays in eval mode, so BatchNorm statistics
    hold. With `checkpoint`, each epoch is saved there and a later call goes on from it. An `accelerator`
    brings its mixed precision and its trackers; none is made here, since its state is global.
    """
    device, classes, turns = processes.device, int(labels.max()) + 1, 4 if settings.rotations else 1
    views = 2 if settings.contrast else 1
    bf16 = (not accelerator or accelerator.mixed_precision == "no") and has_native_bf16(device)
    with evaluating(model), trainable(model, weights):
        if means is None:
            with torch.no_grad():
                width = model(draw(torch.arange(1), 0).to(device)).shape[1]
            rows = torch.randn(classes * turns, width, generator=torch.Generator().manual_seed(seed))
            network = BaseLoss(model.train(), rows / (3 * width) ** 0.5, torch.zeros(width), settings)
        else:
            centre = means.mean(0) * (classes > 1)
            network = BaseLoss(model, means - centre, centre, settings)
        optimizer = _optimizer(weights, network.to(device).rows, settings)
        rates = [group["lr"] for group in optimizer.param_groups]
        first = _resume(checkpoint, network, optimizer, settings)
        parallel, optimizer = accelerator.prepare(network, optimizer) if accelerator else (network, optimizer)

        for epoch in range(first, settings.epochs):
            generator = torch.Generator().manual_seed((seed * 100_003 + epoch) % 2**64)
            order = torch.randperm(len(labels), generator=generator)
            quarter = torch.randint(turns, (len(labels),), generator=generator)
            # Equal batches, so that none is too small for BatchNorm or leaves a process idle.
            batches = order.tensor_split(math.ceil(len(labels) / settings.batch_size))
            if len(batches[-1]) < processes.count:
                raise WarpeditError(f"A batch of {len(batches[-1])} cannot feed {processes.count} processes.")
            total = torch.zeros(())
            for step, batch in enumerate(track(batches, f"Base epoch {epoch + 1}/{settings.epochs}")):
                for group, rate in zip(optimizer.param_groups, rates, strict=True):
                    group["lr"] = rate * _schedule(settings, epoch + (step + 0.5) / len(batches))
                mine = processes.mine(batch)
                inputs = torch.cat([draw(mine, views * epoch + view) for view in range(views)]).to(device)
                turned = quarter[mine].repeat(views)
                for turn in range(1, turns):
                    inputs[turned == turn] = inputs[turned == turn].rot90(turn, (2, 3))
                with torch.autocast(device.type, torch.bfloat16, enabled=bf16 and not too_small_for_bf16(inputs)):
                    loss = len(mine) * parallel(inputs, (labels[mine].repeat(views) + classes * turned).to(device))
                if accelerator:
                    accelerator.backward(loss * processes.count / len(batch))  # it averages processes' gradients
                else:
                    (loss / len(batch)).backward()
                    for weight in (*weights, network.rows):
                        weight.grad = None if weight.grad is None else processes.sum(weight.grad)
                optimizer.step()
                optimizer.zero_grad()
                total += loss.detach().cpu()
            mean = float(processes.sum(total)) / len(labels)
            logger.info("Base epoch %d: loss %.4f", epoch + 1, mean)
            if accelerator:
                accelerator.log({"base/loss": mean}, step=epoch + 1)
            if checkpoint and processes.rank == 0:
                state = {"network": network.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(state | {"epoch": epoch + 1, "settings": settings.model_dump()}, f"{checkpoint}.new")
                Path(f"{checkpoint}.new").replace(checkpoint)
    if accelerator:
        accelerator.free_memory()


def _optimizer(weights: Sequence[Tensor], rows: Tensor, settings: BaseTraining) -> torch.optim.Optimizer:
    parameters = [*weights, rows]
    if settings.optimizer == "muon":
        from timm.optim import Muon

        # Muon steps the weight matrices. The rest fall back to AdamW, which needs a lower rate.
        rest = {"params": [*(w for w in weights if w.ndim < 2), rows], "use_muon": False, "lr": settings.lr / 5}
        matrices = {"params": [w for w in weights if w.ndim >= 2]}
        return Muon([matrices, rest], settings.lr, settings.weight_decay, 0.9, nesterov=True, adjust_lr_fn="original")
    if settings.optimizer == "sgd":
        return torch.optim.SGD(parameters, settings.lr, 0.9, weight_decay=settings.weight_decay, nesterov=True)
    groups = [{"params": [p], "lr": settings.lr * float(p.detach().square().mean().sqrt())} for p in parameters]
    return torch.optim.AdamW(groups, weight_decay=settings.weight_decay)


def _schedule(settings: BaseTraining, epoch: float) -> float:
    if settings.schedule == "drops":
        return 0.1 ** sum(0 < settings.epochs - before <= epoch for before in settings.drops_before_end)
    done = epoch / settings.epochs
    return min(1, done / 0.05) * (1 + math.cos(math.pi * done)) / 2


def _resume(checkpoint: Path | None, network: nn.Module, optimizer: Any, settings: BaseTraining) -> int:
    if checkpoint is None or not checkpoint.exists():
        return 0
    state = torch.load(checkpoint, map_location="cpu", weights_only=True)
    if state["settings"] != settings.model_dump():
        raise WarpeditError(f"{checkpoint} comes from other training settings. Use another --out folder.")
    network.load_state_dict(state["network"])
    optimizer.load_state_dict(state["optimizer"])
    logger.info("Resuming base training after epoch %d", state["epoch"])
    return state["epoch"]
