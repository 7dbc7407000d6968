"""From samples to features, through the frozen prefix, in batches and over processes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from warpedit.encoders.embedding import finite
from warpedit.errors import WarpeditError
from warpedit.progress import track
from warpedit.runtime import exact_float32
from warpedit.tuning.attention import quickest_attention
from warpedit.tuning.prefix import Prefix, Split
from warpedit.tuning.processes import Processes
from warpedit.tuning.ragged import TokenSpool, is_ragged
from warpedit.tuning.samples import Pair, Samples
from warpedit.tuning.spool import Spool
from warpedit.tuning.turning import turned


def chunks(items: Sequence, size: int) -> list[Sequence]:
    return [items[start : start + size] for start in range(0, len(items), size)]


class Memo:
    """Prefix outputs by sample and view."""

    def __init__(self, split: Split) -> None:
        self.spool = TokenSpool() if is_ragged(split) else Spool()
        self.rows: dict[tuple[str, int], int] = {}


class Cache:
    """Work that need not be done twice, for models that differ only in their tuned layers and for one seed.

    The editor has one for each call, and a benchmark one for all its methods and draws.
    """

    def __init__(self) -> None:
        self._memos: dict[tuple[Split, bool], Memo] = {}
        self._features: WeakKeyDictionary[nn.Module, dict[bool, dict[str, Tensor]]] = WeakKeyDictionary()

    def memo(self, split: Split, bf16: bool) -> Memo:
        if (split, bf16) not in self._memos:
            self._memos[split, bf16] = Memo(split)
        return self._memos[split, bf16]

    def features(self, model: nn.Module, bf16: bool) -> dict[str, Tensor]:
        """(views, width) by digest, for a model that never changes."""
        return self._features.setdefault(model, {}).setdefault(bf16, {})


class Encoder:
    """With `memo`, prefix outputs are kept. With `known`, so are features, and the weights must not change."""

    def __init__(
        self,
        prefix: Prefix,
        processes: Processes,
        batch_size: int,
        bf16: bool,
        memo: Memo | None,
        known: dict[str, Tensor] | None,
        turned: bool = False,
    ) -> None:
        self.prefix, self.processes, self.batch_size, self.bf16 = prefix, processes, batch_size, bf16
        self.model, self._memo, self._known, self._turned = prefix.model, memo, known, turned

    def records(self, samples: Samples, pairs: Sequence[Pair], keep: bool = True) -> list[Tensor]:
        """The prefix's outputs for these pairs, computing only those that the memo lacks."""
        memo = self._memo
        if memo is None or not keep:
            return self._record(samples, pairs)
        keys = [(samples.digests[index], view) for index, view in pairs]
        missing = {key: pair for key, pair in zip(keys, pairs, strict=True) if key not in memo.rows}
        if missing:
            records = self._record(samples, list(missing.values()))
            memo.rows.update(zip(missing, memo.spool.append(records), strict=True))
            if len(missing) == len(keys):
                return records
        return [record.to(self.processes.device) for record in memo.spool.read([memo.rows[key] for key in keys])]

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

    def features(self, samples: Samples, views: int, task: str, keep: bool = True) -> Tensor:
        """(samples, views, width) on the CPU, the same in every process. `keep` is for the prefix's outputs."""
        known = {} if self._known is None else self._known
        missing = [index for index, digest in enumerate(samples.digests) if len(known.get(digest, ())) < views]
        if missing:
            missing = samples.by_length(missing)
            batches = list(self.batches(self.processes.mine(missing), range(views)))
            with torch.no_grad(), exact_float32(self.processes.device):
                parts = [self.finish(self.records(samples, pairs, keep)).cpu() for pairs in track(batches, task)]
            found = self.processes.gather(torch.cat(parts).unflatten(0, (-1, views)) if parts else None, len(missing))
            found = finite(found)
            known.update(zip((samples.digests[index] for index in missing), found, strict=True))
            if missing == list(range(len(samples.digests))):
                return found
        return torch.stack([known[digest][:views] for digest in samples.digests])

    def _record(self, samples: Samples, pairs: Sequence[Pair]) -> list[Tensor]:
        inputs = samples.batch(pairs)
        if self._turned and samples.augmented:
            inputs = turned(inputs, [view for _, view in pairs])
        with self._precision():
            return self.prefix.record(inputs.to(self.processes.device))

    @contextmanager
    def _precision(self) -> Iterator[None]:
        device = self.processes.device
        with torch.autocast(device.type, torch.bfloat16, enabled=self.bf16), quickest_attention(device, self.bf16):
            yield
