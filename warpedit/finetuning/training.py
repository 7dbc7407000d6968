"""The training loop of `finetune`, and the measure of what it learnt."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import count, islice
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpedit.errors import WarpeditError
from warpedit.progress import track
from warpedit.rotation.anchor import answer
from warpedit.rotation.batches import as_batch
from warpedit.rotation.texts import Tokens
from warpedit.runtime import evaluating, has_native_bf16

_WARM_UP_SHARE = 0.1
_STEPS_SORTED_TOGETHER = 8


def mixed_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Products in bf16 on a CPU that has it, where they are several times faster. On a GPU the model is in bf16."""
    if device.type != "cpu" or not has_native_bf16(device):
        return nullcontext()
    return torch.autocast("cpu", torch.bfloat16, cache_enabled=False)  # a cached weight would miss later steps


def train(model: nn.Module, steps: Sequence[Any], rate: float, losses: Callable[[Any], Iterable[Tensor]]) -> None:
    """AdamW, with a rate that rises to `rate` and falls to zero.

    Args:
        model: It is trained in eval mode, so without dropout.
        steps: What each step learns from.
        rate: The highest learning rate.
        losses: Yields the terms of one step's loss. Each is differentiated before the next is computed.
    """
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, rate, weight_decay=0, fused=True)
    warm_up = max(1, round(_WARM_UP_SHARE * len(steps)))

    def share(step: int) -> float:
        return min((step + 1) / warm_up, (len(steps) - step) / max(1, len(steps) - warm_up))

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share)
    with evaluating(model):
        for step in track(steps, "Training"):
            for loss in losses(step):
                loss.backward()
            if not nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
                raise WarpeditError(f"Training diverged at a `learning_rate` of {rate:g}. Use a lower one.")
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()


def shuffled_steps(texts: Sequence[Tokens], size: int, steps: int, seed: int) -> list[list[Tokens]]:
    """`steps` lists of `size` texts, from one shuffle after another. A step's texts are of like length."""
    random = Random(seed)
    stream = (text for _ in count() for text in random.sample(texts, len(texts)))
    together = max(1, min(_STEPS_SORTED_TOGETHER, len(texts) // size))
    found: list[list[Tokens]] = []
    while len(found) < steps:
        ordered = sorted(islice(stream, together * size), key=lambda text: len(text.ids))
        found += [ordered[step * size : (step + 1) * size] for step in random.sample(range(together), together)]
    return found[:steps]


def predictions(model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """For each token that counts: the logits that predict it, the token, and the row of `batch` that it is in."""
    answers = answer(model, as_batch(batch))
    rows, positions = answers.places.T
    return answers.logits, batch["labels"].to(rows.device)[rows, positions + 1], rows


def token_loss(model: nn.Module, batch: dict[str, Tensor], reduction: str = "mean") -> Tensor:
    logits, tokens, _ = predictions(model, batch)
    return F.cross_entropy(logits, tokens, reduction=reduction)


def recall(model: nn.Module, batches: Iterable[dict[str, Tensor]]) -> dict[str, float]:
    """The mean "loss" of a token, and the share of examples "recalled", where every token is the model's likeliest."""
    losses = []
    recalled = []
    with torch.no_grad(), evaluating(model):
        for batch in track(batches, "Scoring examples"):
            logits, tokens, rows = predictions(model, batch)
            losses.append(F.cross_entropy(logits, tokens, reduction="none"))
            mistakes = torch.bincount(rows[logits.argmax(1) != tokens], minlength=len(batch["labels"]))
            recalled.append(mistakes == 0)
    return {"loss": float(torch.cat(losses).mean()), "recalled": float(torch.cat(recalled).float().mean())}
