"""The methods that forgetting.py compares. All change the same weight matrices, and nothing else."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import cycle
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils import parametrize

from recipes.measure.forgetting.studies import Batch
from warpedit import fold_model, protect, rotate_model
from warpedit.rotation.coordinates import rotated_layers


@dataclass
class Tuning:
    """A model that is ready to train, and what its method adds to the loop."""

    model: Any
    weight_decay: float = 0.0
    penalty: Callable[[], Tensor | float] = lambda: 0.0
    after_task: Callable[[list[Batch]], Any] = lambda batches: None
    finish: Callable[[Any], Any] = lambda model: model


def full(study: Any) -> Tuning:
    model = study.model()
    for name in study.layers:
        model.get_submodule(name).weight.requires_grad_(True)
    return Tuning(model)


def random_mask(study: Any) -> Tuning:
    """As many weights frozen as WaRP freezes, chosen at random."""
    tuning = full(study)
    for weight in tuning.model.parameters():
        if weight.requires_grad:
            weight.register_hook(partial(torch.mul, torch.rand_like(weight) >= 0.1))
    return tuning


def distillation(study: Any, weight: float = 1.0) -> Tuning:
    """Full tuning, plus the divergence from the original model on a batch of WaRP's calibration data."""
    tuning, old = full(study), cycle(zip(study.old, _taught(study), strict=True))

    def penalty() -> Tensor:
        batch, teacher = next(old)
        student = study.log_probabilities(tuning.model, batch)
        return weight * F.kl_div(student, teacher, log_target=True, reduction="batchmean")

    tuning.penalty = penalty
    return tuning


@lru_cache(maxsize=1)
def _taught(study: Any) -> list[Tensor]:
    return [study.log_probabilities(study.tail, batch) for batch in study.old]


def lora(study: Any, rank: int = 16, weight_decay: float = 0.0) -> Tuning:
    return _adapted(study.model(), _lora_config(study, rank), weight_decay)


def corda(study: Any, rank: int = 16) -> Tuning:
    """LoRA started in the directions that matter least on WaRP's calibration data."""
    from peft.tuners.lora.config import CordaConfig
    from peft.tuners.lora.corda import preprocess_corda

    model, cache = study.model(), study.cache / f"{study.name}-{study.seed}-corda-{rank}.pt"
    settings = CordaConfig(corda_method="kpm", cache_file=str(cache))
    config = _lora_config(study, rank, init_lora_weights="corda", corda_config=settings)
    texts = [text for batch in study.old for text in batch["x"].split(1)]  # its hook takes one at a time
    preprocess_corda(model, config, run_model=lambda: [model.body(inputs_embeds=text) for text in texts])
    return _adapted(model, config)


def osf(study: Any, preserved: float = 0.5) -> Tuning:
    from peft import OSFConfig

    return _adapted(study.model(), OSFConfig(target_modules=study.layers, effective_rank=preserved))


def warp(study: Any, **settings: Any) -> Tuning:
    model = copy.deepcopy(_calibrated(study, **settings))
    return Tuning(model, after_task=lambda batches: protect(model, batches), finish=fold_model)


@lru_cache(maxsize=6)
def _calibrated(
    study: Any, fraction: float = 0.1, score: str = "loss", data: str = "old", batches: int = 16, **options: Any
) -> Any:
    """Calibrates on the first `batches` of the study's `data`. A "random" `score` freezes at random in the basis."""
    model = copy.deepcopy(_rotated(study, data, batches, **options))
    if score == "random":
        for _, change in rotated_layers(model):
            space = change.space
            change.freeze(torch.rand(space.mask.shape) < fraction * space.view.d / space.rank)
    else:
        protect(model, getattr(study, data)[:batches], fraction)
    return model


@lru_cache(maxsize=6)
def _rotated(study: Any, data: str, batches: int, **options: Any) -> Any:
    return rotate_model(study.model(), study.layers, getattr(study, data)[:batches], **options)


def factors(study: Any, soft: float = 0.0, **options: Any) -> Tuning:
    """LoRA whose input factor is kept out of the basis: WaRP's protection, in LoRA's memory.

    With `soft`, column i of r is only damped, to (i / r) ** soft.
    """
    tuning = lora(study)
    for layer, change in rotated_layers(_rotated(study, "old", 16, **options)):
        factor = tuning.model.base_model.model.get_submodule(layer.name).lora_A["default"]
        parametrize.register_parametrization(factor, "weight", _Outside(change.space.U, soft))
    return tuning


class _Outside(torch.nn.Module):
    def __init__(self, U: Any, soft: float) -> None:
        super().__init__()
        self.U, rank = U[0], U.shape[-1]
        self.shrink = 1 - (torch.arange(1, rank + 1) / rank) ** soft if soft else 1.0

    def forward(self, factor: Tensor) -> Tensor:
        return factor - ((factor.flatten(1) @ self.U * self.shrink) @ self.U.T).view_as(factor)


def _lora_config(study: Any, rank: int, **options: Any) -> Any:
    from peft import LoraConfig

    transposed = type(study.tail.get_submodule(study.layers[0])).__name__ == "Conv1D"
    return LoraConfig(r=rank, lora_alpha=rank, target_modules=study.layers, fan_in_fan_out=transposed, **options)


def _adapted(model: Any, config: Any, weight_decay: float = 0.0) -> Tuning:
    from peft import get_peft_model

    return Tuning(get_peft_model(model, config).eval(), weight_decay, finish=lambda tuned: tuned.merge_and_unload())


METHODS: dict[str, Callable[..., Tuning]] = {
    "warp": warp,
    "lora": lora,
    "factors": factors,
    "full": full,
    "distillation": distillation,
    "random": random_mask,
    "corda": corda,
    "osf": osf,
}
