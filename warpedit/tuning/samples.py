"""Model inputs by index and view, from photos, sentences or a user's loader."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, Protocol

import torch
from torch import Tensor

from warpedit.catalogue import examples
from warpedit.data.augment import views_of
from warpedit.data.items import Item
from warpedit.encoders.backbone import Backbone
from warpedit.encoders.embedding import view_key
from warpedit.errors import WarpeditError
from warpedit.tuning.spool import Spool, as_bytes

Pair = tuple[int, int]  # a sample's index and a view of it


class Samples(Protocol):
    labels: Tensor  # (samples,): head rows
    digests: list[str]  # equal for samples whose inputs are equal
    augmented: bool  # whether views past 0 exist

    def batch(self, pairs: Sequence[Pair]) -> Tensor: ...

    def sources(self) -> list[str | None]: ...

    def by_length(self, indices: Iterable[int]) -> list[int]:
        """In the order in which batches need the least padding."""


class ItemSamples:
    """`items` have their digests. `seed` seeds the views."""

    def __init__(self, items: Sequence[Item], rows: Sequence[int], backbone: Backbone, seed: int = 0) -> None:
        self.items, self.backbone, self.seed = items, backbone, seed
        self.labels, self.digests = torch.tensor(rows, dtype=torch.long), [item.digest for item in items]
        self.augmented = backbone.kind == "image"

    def batch(self, pairs: Sequence[Pair]) -> Tensor:
        by_item = groupby(pairs, key=lambda pair: pair[0])  # so that each is decoded once
        variants = (one for index, group in by_item for one in self._views(index, [view for _, view in group]))
        return self.backbone.collate([self.backbone.prepare(one) for one in variants])

    def sources(self) -> list[str | None]:
        return [item.source for item in self.items]

    def by_length(self, indices: Iterable[int]) -> list[int]:
        if self.backbone.kind != "text":
            return list(indices)
        return sorted(indices, key=lambda index: len(self.items[index].open()))

    def key(self, index: int) -> str:
        """Seeds whatever is drawn at random for this item."""
        return view_key(self.seed, self.digests[index])

    def subset(self, indices: list[int]) -> "ItemSamples":
        return ItemSamples([self.items[i] for i in indices], self.labels[indices].tolist(), self.backbone, self.seed)

    def fresh_views(self) -> Callable[[Tensor, int], Tensor]:
        """For training: inputs by indices and epoch, never a view that a head or an earlier epoch had."""
        return lambda indices, epoch: self.batch([(i, 4 * (epoch + 2) + (epoch + i) % 4) for i in indices.tolist()])

    def _views(self, index: int, views: list[int]) -> Iterable[Any]:
        opened = self.items[index].open()
        if not self.augmented:
            return [opened] * len(views)
        return views_of(opened, views, self.key(index), self.backbone.image_size)


class LoaderSamples:
    """One pass over a loader of `(inputs, labels, ...)`, spooled so that it can be read again in any order."""

    augmented = False

    def __init__(self, loader: Iterable[Any]) -> None:
        self._spool, labels = Spool(), []
        self.digests: list[str] = []
        for batch in loader:
            if not (isinstance(batch, (tuple, list)) and len(batch) >= 2 and isinstance(batch[0], Tensor)):
                raise WarpeditError("The loader must yield (inputs, labels) pairs of tensors.")
            inputs = as_model_input(batch[0]).cpu().contiguous()
            if self._spool.layout and self._spool.layout != [(inputs.shape[1:], inputs.dtype)]:
                raise WarpeditError("The loader's inputs must all have one shape and dtype. Pad or resize them.")
            self._spool.append([inputs])
            self.digests += [hashlib.sha256(row).hexdigest()[:24] for row in as_bytes(inputs).numpy()]
            labels.append(torch.as_tensor(batch[1]).cpu().long())
        if not labels:
            raise WarpeditError("The loader is empty. It must yield at least one batch.")
        self.labels = torch.cat(labels)
        if self.labels.shape != (len(self.digests),):
            raise WarpeditError("The loader must give one whole number for each input, as its label.")

    def batch(self, pairs: Sequence[Pair]) -> Tensor:
        return self._spool.read(index for index, _ in pairs)[0]

    def sources(self) -> list[str | None]:
        return [None] * len(self.digests)

    def by_length(self, indices: Iterable[int]) -> list[int]:
        return list(indices)


def spread_over_classes(labels: Tensor, most: int | None) -> list[int]:
    """Up to `most` indices, in their own order, drawn from each class in turn."""
    return examples.spread_over_classes(labels.numpy(), most).tolist()


def as_model_input(inputs: Tensor) -> Tensor:
    """Sessions compute in float32, whatever the caller's model uses."""
    return inputs.detach().float() if inputs.is_floating_point() else inputs
