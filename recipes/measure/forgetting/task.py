"""What a task of the benchmark gives: a model, old inputs, training steps, and the measures of a trained model."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpedit.rotation.anchor import answer
from warpedit.rotation.batches import as_batch
from warpedit.rotation.views import weight_attribute
from warpedit.runtime import has_native_bf16

CPU = torch.device("cpu")
SPLITS = ("valid", "test")


@dataclass
class Task:
    """A trained model is measured on two splits: "valid", which chooses among a method's runs, and "test"."""

    data: Path
    cache: Path
    seed: int = 0

    steps = 200

    @property
    def layers(self) -> list[str]:
        """The layers that LoRA adapts: every matrix but the head."""
        names = [name for name, module in self.base.named_modules() if weight_attribute(module)]
        return names[:-1]

    @cached_property
    def base(self) -> Any:
        raise NotImplementedError

    @cached_property
    def old(self) -> list[Any]:
        """What the methods may protect."""
        raise NotImplementedError

    def new(self) -> list[Any]:
        """A batch for each step."""
        raise NotImplementedError

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        raise NotImplementedError

    def replay_loss(self, model: nn.Module, batch: Any) -> Tensor:
        return self.loss(model, batch)

    def measure(self, model: nn.Module, split: str) -> dict[str, float]:
        raise NotImplementedError

    def model(self) -> Any:
        """A copy of `base` to put an adapter on. Its matrices are in bf16 where that is faster, which loses nothing."""
        model = copy.deepcopy(self.base)
        if has_native_bf16(CPU):
            for weight in _matrices(model):
                weight.data = weight.data.bfloat16()
        return model

    def stored(self, name: str, compute: Callable[[], Any]) -> Any:
        """Computed once for all the runs of a sweep."""
        path = self.cache / f"{name}.pt"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(compute(), path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
        return torch.load(path, weights_only=False)

    @property
    def name(self) -> str:
        return f"{type(self).__name__}-{self.seed}"

    def drift(self, model: nn.Module, name: str, batches: Iterable[Any]) -> tuple[float, float]:
        """The KL divergence from the base model, and the share of top answers that are the same."""
        batches = [as_batch(batch) for batch in batches]
        originals = vars(self).setdefault("_originals", {})
        divergences = []
        same = []
        with torch.no_grad():
            if name not in originals:
                originals[name] = [answer(self.base, batch).logits.log_softmax(1) for batch in batches]
            for batch, before in zip(batches, originals[name], strict=True):
                after = answer(model, batch).logits.log_softmax(1)
                divergences.append(F.kl_div(after, before, log_target=True, reduction="none").sum(1))
                same.append(after.argmax(1) == before.argmax(1))
        return float(torch.cat(divergences).mean()), float(torch.cat(same).float().mean())


def rounded(model: nn.Module) -> Any:
    """`model`, frozen, with matrices that bf16 holds exactly. So only training sets a tuned model apart from it."""
    for weight in _matrices(model.eval().requires_grad_(False)):
        weight.copy_(weight.bfloat16())
    return model


def _matrices(model: Any) -> list[Tensor]:
    return [getattr(module, name) for module in model.modules() if (name := weight_attribute(module))]
