"""From samples to features, through the frozen prefix, in batches and over processes."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from warpedit.encoders.embedding import finite
from warpedit.errors import WarpeditError
from warpedit.progress import track
from warpedit.runtime import exact_float32
from warpedit.tuning.kernels import fast_attention
from warpedit.tuning.prefix import Prefix, has_tokens
from warpedit.tuning.processes import Processes
from warpedit.tuning.samples import Pair, Samples
from warpedit.tuning.spool import Spool, TokenSpool

_MOST_CACHED_BYTES = 2 * 2**30  # for one prefix, nearly all on disk; what does not fit is computed again


def chunks(items: Sequence, size: int) -> list[Sequence]:
    return [items[start : start + size] for start in range(0, len(items), size)]


class ActivationCache:
    """One prefix's outputs, by the key of a sample's view."""

    def __init__(self, prefix: Prefix) -> None:
        self.spool = TokenSpool() if has_tokens(prefix.split) else Spool()
        self.rows: dict[Hashable, int] = {}
        self._parameters = prefix.parameters()  # held, so that no other tensor gets their addresses


class Cache:
    """Work that need not be done twice, for one seed and for copies of one model.

    The editor has one for each call, and a benchmark one for all its methods and draws.
    """

    def __init__(self) -> None:
        self._activations: dict[Hashable, ActivationCache] = {}
        self._features: WeakKeyDictionary[nn.Module, dict[bool, dict[Hashable, Tensor]]] = WeakKeyDictionary()

    def activations(self, prefix: Prefix, bf16: bool) -> ActivationCache:
        """Shared by all models whose prefixes share their parameters."""
        key = (prefix.split, bf16, *(parameter.data_ptr() for parameter in prefix.parameters()))
        if key not in self._activations:
            self._activations[key] = ActivationCache(prefix)
        return self._activations[key]

    def features(self, model: nn.Module, bf16: bool) -> dict[Hashable, Tensor]:
        """By the key of a sample's view, for a model that never changes."""
        return self._features.setdefault(model, {}).setdefault(bf16, {})


@dataclass(frozen=True, eq=False)
class Extractor:
    """Runs a model in two steps, its prefix and its suffix.

    Attributes:
        cached: Where the prefix's outputs are kept, if anywhere.
        known: Where features are kept, if anywhere. The weights must not change then.
    """

    prefix: Prefix
    processes: Processes
    batch_size: int
    bf16: bool
    cached: ActivationCache | None = None
    known: dict[Hashable, Tensor] | None = None

    @property
    def model(self) -> nn.Module:
        return self.prefix.model

    def activations(self, samples: Samples, pairs: Sequence[Pair], keep: bool = True) -> list[Tensor]:
        """The prefix's outputs for these pairs. Without `keep`, the cache is read but does not grow."""
        cached = self.cached
        if cached is None:
            return self._run_prefix(samples, pairs)
        keys = [samples.key(pair) for pair in pairs]
        missing = {key: pair for key, pair in zip(keys, pairs, strict=True) if key not in cached.rows}
        if missing and (not keep or cached.spool.nbytes > _MOST_CACHED_BYTES):
            return self._run_prefix(samples, pairs)
        if missing:
            activations = self._run_prefix(samples, list(missing.values()))
            cached.rows.update(zip(missing, cached.spool.append(activations), strict=True))
            if len(missing) == len(keys):
                return activations
        return [one.to(self.processes.device) for one in cached.spool.read([cached.rows[key] for key in keys])]

    def finish(self, activations: Sequence[Tensor]) -> Tensor:
        """The features (batch, width) in float32. `activations` may be overwritten."""
        with self._precision():
            features = self.prefix.finish(activations)
        if not isinstance(features, Tensor) or features.ndim != 2:
            raise WarpeditError("The model must return one feature vector for each input: (batch, width).")
        return features.float()

    def features(self, samples: Samples, views: int | Sequence[int], task: str, keep: bool = True) -> Tensor:
        """(samples, views, width) on the CPU, the same in every process.

        Args:
            samples: At least one.
            views: How many of each sample, or which.
            task: Names the progress bar.
            keep: Whether the prefix's outputs will be needed again.
        """
        views = range(views) if isinstance(views, int) else views
        known = {} if self.known is None else self.known
        indices = range(len(samples.digests))
        pairs = {samples.key((index, view)): (index, view) for index in samples.by_length(indices) for view in views}
        if missing := {key: pair for key, pair in pairs.items() if key not in known}:
            known.update(zip(missing, self._computed(samples, list(missing.values()), task, keep), strict=True))
        flat = torch.stack([known[samples.key((index, view))] for index in indices for view in views])
        return flat.unflatten(0, (len(indices), len(views)))

    @torch.no_grad()
    def _computed(self, samples: Samples, pairs: list[Pair], task: str, keep: bool) -> Tensor:
        parts = []
        with exact_float32(self.processes.device):
            for batch in track(chunks(self.processes.shard(pairs), self.batch_size), task):
                parts.append(self.finish(self.activations(samples, batch, keep)).cpu())
        return finite(self.processes.gather(torch.cat(parts) if parts else None, len(pairs)))

    def _run_prefix(self, samples: Samples, pairs: Sequence[Pair]) -> list[Tensor]:
        inputs = samples.batch(pairs).to(self.processes.device)
        with self._precision():
            return self.prefix.record(inputs)

    @contextmanager
    def _precision(self) -> Iterator[None]:
        device = self.processes.device
        with torch.autocast(device.type, torch.bfloat16, enabled=self.bf16), fast_attention(device, self.bf16):
            yield
