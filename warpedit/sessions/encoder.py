"""From samples to features, through the frozen prefix, in batches and over processes."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor, nn

from warpedit.errors import WarpeditError
from warpedit.progress import track
from warpedit.sessions.prefix import Prefix
from warpedit.sessions.processes import Processes
from warpedit.sessions.samples import Samples
from warpedit.sessions.spool import Spool

Pair = tuple[int, int]  # a sample's index and a view of it

_VALUES_PER_BATCH = 32 * 3 * 224 * 224


def batch_size_for(example: Tensor) -> int:
    return max(2, min(256, _VALUES_PER_BATCH // example.numel()))


def chunks(items: Sequence, size: int) -> list[Sequence]:
    return [items[start : start + size] for start in range(0, len(items), size)]


class Memo:
    """Prefix outputs by sample and view. They stay valid for as long as the prefix is the same."""

    def __init__(self, spool: Spool | None = None) -> None:
        self.spool = spool or Spool()
        self.rows: dict[tuple[str, int], int] = {}


class Encoder:
    def __init__(
        self, model: nn.Module, weights: Sequence[Tensor], example: Tensor, processes: Processes, bf16: bool
    ) -> None:
        self.processes, self.bf16 = processes, bf16
        self.prefix = Prefix(model, weights, example.to(processes.device))
        self.batch_size = batch_size_for(example[0])

    def records(self, samples: Samples, pairs: Sequence[Pair], memo: Memo | None) -> list[Tensor]:
        """The prefix's outputs for these pairs, computing only those that `memo` lacks."""
        if memo is None:
            return self._record(samples, pairs)
        keys = [(samples.key(index), view) for index, view in pairs]
        missing = {key: pair for key, pair in zip(keys, pairs, strict=True) if key not in memo.rows}
        if missing:
            records = self._record(samples, list(missing.values()))
            memo.rows.update(zip(missing, memo.spool.append(records), strict=True))
            if len(missing) == len(keys):
                return records
        return [record.to(self.processes.device) for record in memo.spool.read(memo.rows[key] for key in keys)]

    def finish(self, records: Sequence[Tensor]) -> Tensor:
        with self._precision():
            features = self.prefix.finish(records)
        if not isinstance(features, Tensor) or features.ndim != 2:
            raise WarpeditError("The model must return one feature vector for each input: (batch, width).")
        return features.float()

    def batches(self, indices: Sequence[int], views: Sequence[int]) -> Iterator[list[Pair]]:
        """Batches of pairs that keep a sample's views together, so that it is decoded once."""
        for part in chunks(indices, max(1, self.batch_size // len(views))):
            yield [(index, view) for index in part for view in views]

    @torch.no_grad()
    def features(self, samples: Samples, views: int, memo: Memo | None, task: str) -> Tensor:
        """(samples, views, width) on the CPU, the same in every process."""
        total = len(samples.labels)
        batches = list(self.batches(self.processes.mine(range(total)), range(views)))
        parts = [self.finish(self.records(samples, pairs, memo)).cpu() for pairs in track(batches, task)]
        features = self.processes.gather(torch.cat(parts).unflatten(0, (-1, views)) if parts else None, total)
        if not features.isfinite().all():
            raise WarpeditError("The model gave NaN or infinite features. Check its weights and the inputs.")
        return features

    def _record(self, samples: Samples, pairs: Sequence[Pair]) -> list[Tensor]:
        by_sample = groupby(pairs, key=lambda pair: pair[0])
        inputs = torch.cat([samples.inputs(index, [view for _, view in group]) for index, group in by_sample])
        with self._precision():
            return self.prefix.record(inputs.to(self.processes.device))

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.processes.device.type, torch.bfloat16, enabled=self.bf16)
