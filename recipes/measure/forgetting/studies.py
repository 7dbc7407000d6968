"""What forgetting.py tunes and measures. The frozen blocks run once, and every method gets the blocks after them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Batch = dict[str, Any]


@dataclass(eq=False)
class Study:
    """One model, one seed, and the split ("valid" or "test") that results are measured on."""

    name: str
    seed: int
    split: str
    data: Path
    cache: Path

    def log_probabilities(self, model: Any, batch: Batch) -> Tensor:
        """One row for each token or photo."""
        logits = model(**{key: value for key, value in batch.items() if key != "labels"})
        return logits.log_softmax(-1).flatten(0, -2)

    def loss(self, model: Any, batch: Batch) -> Tensor:
        return F.nll_loss(self.log_probabilities(model, batch), batch["labels"].flatten())

    def stored(self, key: str, compute: Callable[[], Any]) -> Any:
        path = self.cache / f"{self.name}-{key}.pt"
        if not path.exists():
            torch.save(compute(), path.with_suffix(".part"))
            path.with_suffix(".part").rename(path)
        return torch.load(path)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=torch.Generator().manual_seed(self.seed))


def mean(values: list[Tensor]) -> float:
    return float(torch.stack(values).double().mean())
