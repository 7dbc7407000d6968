"""Model inputs by index and view, from photos, sentences or a user's loader."""

import hashlib
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Protocol, Self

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
SIDEWAYS = -1  # the view that is the plain photo, turned by a quarter


class Samples(Protocol):
    @property
    def labels(self) -> Tensor:
        """(samples,): rows of the head."""

    @property
    def digests(self) -> list[str]:
        """Equal for samples whose inputs are equal."""

    @property
    def augmented(self) -> bool:
        """Whether there are views other than 0."""

    def batch(self, pairs: Sequence[Pair]) -> Tensor: ...

    def key(self, pair: Pair) -> Hashable:
        """Equal for pairs that give the model equal inputs."""

    def sources(self) -> list[str | None]: ...

    def by_length(self, indices: Iterable[int]) -> list[int]:
        """In the order in which batches need the least padding."""


@dataclass(frozen=True, eq=False)
class ItemSamples:
    """Photos or sentences.

    Attributes:
        items: They have their digests.
        rows: The row of each one's class.
        backbone: It preprocesses them.
        seed: With a photo's content, it decides the views.
        turned: The rows of the classes whose view v is turned by v quarters.
    """

    items: Sequence[Item]
    rows: Sequence[int]
    backbone: Backbone
    seed: int = 0
    turned: Collection[int] = ()

    @cached_property
    def labels(self) -> Tensor:
        return torch.tensor(self.rows, dtype=torch.long)

    @cached_property
    def digests(self) -> list[str]:
        return [item.digest for item in self.items]

    @property
    def augmented(self) -> bool:
        return self.backbone.kind == "image"

    def batch(self, pairs: Sequence[Pair]) -> Tensor:
        prepared: list[Tensor] = []
        for index, group in groupby(pairs, key=lambda pair: pair[0]):  # so that each is decoded once
            prepared += self._prepared(index, [view for _, view in group])
        return self.backbone.collate(prepared)

    def key(self, pair: Pair) -> Hashable:
        index, view = pair
        return self.digests[index], view, self._quarters(index, view)

    def sources(self) -> list[str | None]:
        return [item.source for item in self.items]

    def by_length(self, indices: Iterable[int]) -> list[int]:
        if self.backbone.kind != "text":
            return list(indices)
        return sorted(indices, key=lambda index: len(self.items[index].open()))

    def random_key(self, index: int) -> str:
        """Seeds whatever is drawn at random for this item."""
        return view_key(self.seed, self.digests[index])

    def subset(self, indices: Sequence[int]) -> Self:
        return replace(self, items=[self.items[i] for i in indices], rows=[self.rows[i] for i in indices])

    def _quarters(self, index: int, view: int) -> int:
        if view == SIDEWAYS:
            return 1
        return view % 4 if self.rows[index] in self.turned else 0

    def _prepared(self, index: int, views: list[int]) -> Iterator[Tensor]:
        opened = self.items[index].open()
        if not self.augmented:
            yield from [self.backbone.prepare(opened)] * len(views)
            return
        upright = [0 if view == SIDEWAYS else view for view in views]
        pictures = views_of(opened, upright, self.random_key(index), self.backbone.image_size)
        for view, picture in zip(views, pictures, strict=True):
            pixels = self.backbone.prepare(picture)
            quarters = self._quarters(index, view)
            yield pixels.rot90(quarters, (1, 2)) if quarters else pixels


class LoaderSamples:
    """One pass over a loader of `(inputs, labels, ...)`, spooled so that it can be read again in any order."""

    augmented = False

    def __init__(self, loader: Iterable[Any]) -> None:
        self._spool = Spool()
        self.digests: list[str] = []
        labels = []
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

    def key(self, pair: Pair) -> Hashable:
        return self.digests[pair[0]]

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
