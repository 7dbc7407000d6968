"""The methods that the benchmark compares. All are given the same old inputs, and all but `protect` the same layers."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora.config import CordaConfig
from peft.tuners.lora.corda import preprocess_corda
from torch import Tensor, nn

from recipes.measure.forgetting.task import CPU, Task
from warpedit import fold_model, protect, rotate_model
from warpedit.finetuning.training import mixed_precision, train
from warpedit.rotation.adapter import Guard
from warpedit.rotation.batches import as_batch
from warpedit.rotation.calibration import Calibration, calibrate, default_directions
from warpedit.rotation.lora import trainable_factors

RANK = 16


@dataclass
class Tuning:
    """A model that is ready to train, the term that its method adds to each step's loss, and a last step."""

    model: Any
    penalty: Callable[[], Tensor] | None = None
    finish: Callable[[Any], Any] = lambda model: model


def trained(task: Task, run: str) -> nn.Module:
    """`run` is "method rate", or "method rate strength" for a method that adds a loss."""
    method, rate, *strength = run.split()
    torch.manual_seed(task.seed)
    tuning = METHODS[method](task, *map(float, strength))

    def losses(batch: Any) -> Iterator[Tensor]:
        yield task.loss(tuning.model, batch)
        if tuning.penalty is not None:
            yield tuning.penalty()

    with mixed_precision(CPU):
        train(tuning.model, task.new(), float(rate), losses)
    return tuning.finish(tuning.model).float().eval()


def lora(task: Task) -> Tuning:
    return Tuning(get_peft_model(task.model(), _config(task)))


def replay(task: Task, strength: float) -> Tuning:
    """LoRA, which also learns one batch of the old inputs each step."""
    model = lora(task).model
    old = cycle(task.old)
    return Tuning(model, lambda: strength * task.replay_loss(model, next(old)))


def anchor(task: Task, strength: float) -> Tuning:
    """LoRA with the guard's loss alone, as `protect_adapter(..., directions=0)` gives."""
    model = lora(task).model
    calibration = _calibration(task, model)
    unscaled = Calibration(calibration.anchors, [(None, None)] * len(calibration.scales))
    return Tuning(model, Guard(model, unscaled, strength).loss)


def protected(task: Task, strength: float) -> Tuning:
    """`protect_adapter`."""
    model = lora(task).model
    return Tuning(model, Guard(model, _calibration(task, model), strength).loss)


def _calibration(task: Task, model: nn.Module) -> Calibration:
    """What `protect_adapter` computes. It does not depend on the adapter's random start, so the runs share it."""
    layers = trainable_factors(model)
    batches = [as_batch(batch) for batch in task.old]
    with mixed_precision(CPU):
        return task.stored(
            f"{task.name}-calibration", lambda: calibrate(model, layers, batches, default_directions(layers))
        )


def corda(task: Task) -> Tuning:
    """PEFT's CorDA in its knowledge-preserving mode: LoRA started in the directions that old inputs use least."""
    model = task.model().float()
    settings = CordaConfig(corda_method="kpm", cache_file=str(task.cache / f"{task.name}-corda.pt"))
    config = _config(task, init_lora_weights="corda", corda_config=settings)

    def read_old_inputs() -> None:
        for batch in task.old:
            for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True):  # it takes one at a time
                model.base_model(input_ids=ids[None, mask.bool()])

    preprocess_corda(model, config, run_model=read_old_inputs)
    return Tuning(get_peft_model(model, config))


def masked(task: Task) -> Tuning:
    """`rotate_model` and `protect`, with their defaults."""
    if "_rotated" not in vars(task):
        model = rotate_model(task.model().float(), "auto", task.old)
        protect(model, task.old)
        vars(task)["_rotated"] = model
    return Tuning(copy.deepcopy(vars(task)["_rotated"]), finish=fold_model)


def _config(task: Task, **options: Any) -> LoraConfig:
    transposed = type(task.base.get_submodule(task.layers[0])).__name__ == "Conv1D"
    return LoraConfig(r=RANK, lora_alpha=RANK, target_modules=task.layers, fan_in_fan_out=transposed, **options)


METHODS: dict[str, Callable[..., Tuning]] = {
    "lora": lora,
    "replay": replay,
    "anchor": anchor,
    "corda": corda,
    "protect": masked,
    "protect_adapter": protected,
}
