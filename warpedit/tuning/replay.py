"""Replay without photos: inputs to the tuned layers that are made up to give the old classes' stored vectors.

Each starts as the prefix's output for new photos, and a few gradient steps move it until the suffix turns it into one
stored vector. The tuned layers then treat it much as they treat the photo that the vector came from. It lasts for one
session, and is never stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LinearLR

from warpedit.catalogue.heads import WhitenedHead
from warpedit.progress import track
from warpedit.tuning.features import Extractor
from warpedit.tuning.samples import Samples

INVERSION_STEPS = 6
_INVERSION_RATE = 0.3  # of the activations' standard deviation
_REPLAYED = 12  # with each batch
_PENALTY = 2.0
_LOGITS_WEIGHT = 5.0  # of a move in the held logits, beside the same move in the head's metric


@dataclass(frozen=True, eq=False)
class Replay:
    """Made-up activations, and the features that they had before the session.

    Attributes:
        activations: The prefix's outputs, each (inputs, ...), on the CPU.
        features: (inputs, width).
        precision: (width, width): the metric in which a feature's move is measured.
    """

    activations: Sequence[Tensor]
    features: Tensor
    precision: Tensor

    @classmethod
    def inverted(cls, reader: Extractor, samples: Samples, vectors: np.ndarray, metric: WhitenedHead) -> Self:
        """One input for each of `vectors` (count, width), made from `samples`.

        Moves are measured as the head `metric` measures them, against the vectors' own distance from its centre.
        """
        generator = torch.Generator().manual_seed(0)
        parts = []
        for targets in track(torch.from_numpy(vectors).split(reader.batch_size), "Recalling the old classes"):
            first, second = torch.randint(len(samples.labels), (2, len(targets)), generator=generator).tolist()
            starts = (reader.activations(samples, [(index, 0) for index in some]) for some in (first, second))
            blends = [(a + b) / 2 if a.is_floating_point() else a for a, b in zip(*starts, strict=True)]
            parts.append(_inverted(reader, blends, targets))
        objective = metric.objective()
        precision = _relative(torch.tensor(objective.precision), torch.from_numpy(vectors - objective.centre))
        replay = cls([torch.cat(tensors) for tensors in zip(*parts, strict=True)], torch.from_numpy(vectors), precision)
        return replace(replay, features=replay.features_under(reader))

    def holding_logits(self, weight: np.ndarray) -> Self:
        """With a move counted also by how much it changes the logits of a layer with this `weight` (classes, width)."""
        rows = torch.from_numpy(weight - weight.mean(0))
        precision = _relative(rows.T @ rows, self.features - self.features.mean(0))
        return replace(self, precision=self.precision + _LOGITS_WEIGHT * precision)

    def __len__(self) -> int:
        return len(self.features)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return replace(self, activations=[one[rows] for one in self.activations], features=self.features[rows])

    @torch.no_grad()
    def features_under(self, reader: Extractor) -> Tensor:
        """(inputs, width) with the reader's weights, the same in every process."""
        device = reader.processes.device
        batches = zip(*(one.split(reader.batch_size) for one in self.activations), strict=True)
        parts = [reader.finish([one.to(device, copy=True) for one in batch]).cpu() for batch in batches]
        return reader.processes.mean(torch.cat(parts))

    def drawn(self, generator: torch.Generator) -> Self:
        """Those to replay with one batch."""
        return self[torch.randint(len(self), (_REPLAYED,), generator=generator)]

    def after(self, batch: Sequence[Tensor]) -> list[Tensor]:
        """A batch of real activations, followed by these."""
        pairs = zip(batch, self.activations, strict=True)
        return [torch.cat([real, made_up.to(real.device)]) for real, made_up in pairs]

    def penalty(self, features: Tensor) -> Tensor:
        """On how far these inputs have moved, if `features` are theirs now."""
        moves = features - self.features
        return _PENALTY * ((moves @ self.precision) * moves).sum(1).mean()


def _relative(precision: Tensor, offsets: Tensor) -> Tensor:
    """The metric `precision`, scaled so that `offsets` (count, width) have a mean square of one in it."""
    return precision / ((offsets @ precision) * offsets).sum(1).mean().clamp(min=1e-30)


@torch.enable_grad()
def _inverted(reader: Extractor, starts: list[Tensor], targets: Tensor) -> list[Tensor]:
    """Adam on the activations. They stay within the range that they had, so rectified ones stay positive."""
    values = [one.float().requires_grad_() if one.is_floating_point() else one for one in starts]
    leaves = [one for one in values if one.requires_grad]
    ranges = [one.detach().aminmax() for one in leaves]
    groups = [{"params": [one], "lr": _INVERSION_RATE * float(one.detach().std())} for one in leaves]
    optimizer = torch.optim.Adam(groups, betas=(0.5, 0.9), eps=1e-20)
    scheduler = LinearLR(optimizer, start_factor=1, end_factor=0, total_iters=INVERSION_STEPS)
    dtypes = [one.dtype for one in starts]
    for _ in range(INVERSION_STEPS):
        features = reader.finish([one.to(dtype, copy=True) for one, dtype in zip(values, dtypes, strict=True)])
        (features.cpu() - targets).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        for one, (lowest, highest) in zip(leaves, ranges, strict=True):
            one.detach().clamp_(lowest, 2 * highest)
    return [one.detach().to("cpu", dtype) for one, dtype in zip(values, dtypes, strict=True)]
