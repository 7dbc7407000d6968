"""`protect_adapter`: LoRA that leaves a model's old answers alone."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from warpedit.errors import WarpeditError
from warpedit.rotation.anchor import LogitsFunction, answer
from warpedit.rotation.batches import Batch, as_batch
from warpedit.rotation.calibration import Calibration, calibrate, default_directions
from warpedit.rotation.coordinates import rotated_layers
from warpedit.rotation.lora import trainable_factors
from warpedit.rotation.modes import (
    checkpointed,
    deterministic,
    freeze_statistics,
    keep_differentiable,
    release_statistics,
)
from warpedit.rotation.processes import gathered, whole
from warpedit.rotation.scaling import scale_steps
from warpedit.rotation.wrappers import is_sharded, refuse_offloaded, unwrapped

STRENGTH = 2.0


def protect_adapter(
    model: nn.Module,
    old: Iterable[Any],
    *,
    strength: float = STRENGTH,
    directions: int | None = None,
    logits_fn: LogitsFunction | None = None,
) -> "Guard":
    """Hold a LoRA model to the answers that it now gives, an earlier adapter's included, while it trains.

    Two things protect them. Every optimizer step on the adapter is shrunk along the directions that the old inputs
    use, and the guard adds a loss for changing the answers to those inputs. The model stays a stock PEFT model, so
    it is saved, resumed and merged as usual. Its BatchNorm statistics are frozen.

    Under torch.distributed every process calls this, each with old inputs of its own or all with the same.

    Args:
        model: A model with trainable PEFT LoRA layers. Its outputs do not change.
        old: Batches of inputs whose answers must stay, such as `sample_inputs` gives: tensors, `(inputs, ...)`
            tuples or dicts for `model(**batch)`. They are kept in memory, and each step uses the next one. They
            need no labels, but a token whose label is -100 is left free.
        strength: The weight of the guard's loss. More keeps more, and learns more slowly.
        directions: How many directions are shrunk on each side of a layer. The default is 256, or as many as fit
            in 1 GiB. With 0, only the loss protects.
        logits_fn: Takes the model's outputs and returns the scores to keep, with the classes last. The default
            takes its logits.

    Returns:
        The guard. Give it to a `Trainer` as a callback, or add `guard.loss()` to the loss in your own loop.
    """
    plain = unwrapped(model)
    if rotated_layers(plain):
        raise WarpeditError("This model is rotated. Call fold_model(model) first, and then add the adapter.")
    if any(hasattr(module, "_flat_param") for module in model.modules()):
        raise WarpeditError("FullyShardedDataParallel hides the adapter's weights. Shard with fully_shard (FSDP2).")
    refuse_offloaded(plain)
    check_strength(strength)
    if directions is not None and (type(directions) is not int or directions < 0):
        raise WarpeditError(f"`directions` is {directions!r}. Use a whole number that is 0 or more.")
    layers = trainable_factors(plain)
    if directions is None:
        directions = default_directions(layers)
    keep_differentiable(plain)
    calibration = calibrate(plain, layers, _old_batches(plain, old), directions, logits_fn)
    return Guard(plain, calibration, strength, logits_fn)


def check_strength(strength: float) -> None:
    if isinstance(strength, bool) or not isinstance(strength, (int, float)) or not 0 <= strength < math.inf:
        raise WarpeditError(f"`strength` is {strength!r}. Use a number that is 0 or more, such as {STRENGTH:g}.")


def _old_batches(model: nn.Module, old: Iterable[Any]) -> list[Batch]:
    if isinstance(old, (Tensor, Mapping, str)):
        raise WarpeditError(f"`old` is one {type(old).__name__}. Give a list or a loader of batches.")
    batches = [as_batch(item) for item in old]
    fewest = min(gathered(len(batches)))
    if not fewest:
        raise WarpeditError("`old` is empty. It must yield at least one batch, in every process.")
    if any(map(is_sharded, model.modules())):  # sharded processes must all run the model equally often
        return batches[:fewest]
    return batches


class Guard(TrainerCallback):
    """What `protect_adapter` returns: the loss that holds a model to its old answers, and a `Trainer` callback.

    Attributes:
        strength: The weight of the loss. It may be changed between steps.
    """

    def __init__(
        self, model: nn.Module, calibration: Calibration, strength: float, logits_fn: LogitsFunction | None = None
    ) -> None:
        self.strength = strength
        self._model = model
        self._anchors = calibration.anchors
        self._logits_fn = logits_fn
        self._step = 0
        self._layers = trainable_factors(model)
        for layer, (scale_A, scale_B) in zip(self._layers, calibration.scales, strict=True):
            scale_steps(layer.A, scale_A)
            scale_steps(layer.B, scale_B)
            # While B is zero, the random start of A can be scaled too without changing any output.
            if scale_A is not None and not whole(layer.B.weight).any():
                with torch.no_grad():
                    layer.A.weight.copy_(scale_A.apply(layer.A.weight))
        freeze_statistics(model)

    def loss(self, step: int | None = None) -> Tensor:
        """`strength` times the KL divergence from the old answers, on one batch of the old inputs.

        Args:
            step: Chooses the batch. By default each call takes the next. Pass the step's number to make a resumed
                loop exact.
        """
        if step is not None:
            self._step = step
        anchor = self._anchors[self._step % len(self._anchors)]
        self._step += 1
        with deterministic(self._model), checkpointed(self._model):
            logits = answer(self._model, anchor.batch, self._logits_fn).logits
        return self.strength * anchor.divergence(logits)

    def remove(self) -> None:
        """End the protection, so that later training is plain LoRA. What was learnt stays."""
        for layer in self._layers:
            scale_steps(layer.A, None)
            scale_steps(layer.B, None)
        release_statistics(self._model)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model = kwargs["model"]
        if args.deepspeed or any(hasattr(module, "_flat_param") for module in model.modules()):
            raise WarpeditError(
                "DeepSpeed and the first FSDP step on copies of the adapter, which cannot be protected. "
                "Use FSDP2 or DistributedDataParallel."
            )
        if not any(module is self._layers[0].A for module in model.modules()):
            raise WarpeditError("The guard belongs to another model. Call protect_adapter on the one that trains.")

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The gradient is added before the step's own, so it is clipped and averaged over processes with them."""
        loss = self.loss(state.global_step)
        scaler = getattr(kwargs["optimizer"], "scaler", None)  # under fp16
        (loss if scaler is None else scaler.scale(loss)).backward()
