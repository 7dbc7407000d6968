"""Model inputs by index and view, from photos or from a user's loader."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from warpedit.backbones.backbone import Backbone
from warpedit.data.augment import views_of
from warpedit.data.items import Item
from warpedit.errors import WarpeditError
from warpedit.sessions.spool import Spool


class Samples(Protocol):
    labels: Tensor  # (samples,): head rows
    augmented: bool  # whether views past 0 exist

    def inputs(self, index: int, views: Sequence[int]) -> Tensor:
        """(views, ...) for one sample."""

    def key(self, index: int) -> str:
        """Equal for samples whose inputs are equal."""


class ItemSamples:
    augmented = True

    def __init__(self, photos: Sequence[Item], rows: Sequence[int], backbone: Backbone, seed: int = 0) -> None:
        self.photos, self.backbone, self.seed = photos, backbone, seed
        self.labels = torch.tensor(rows, dtype=torch.long)

    def inputs(self, index: int, views: Sequence[int]) -> Tensor:
        images = views_of(self.photos[index].open(), views, self.key(index), self.backbone.image_size)
        return torch.stack([self.backbone.prepare(image) for image in images])

    def key(self, index: int) -> str:
        return f"{self.seed}/{self.photos[index].digest}"

    def subset(self, indices: list[int]) -> "ItemSamples":
        return ItemSamples([self.photos[i] for i in indices], self.labels[indices].tolist(), self.backbone, self.seed)

    def fresh_views(self) -> Callable[[Tensor, int], Tensor]:
        """For training: inputs by indices and epoch, never a view that a head or an earlier epoch had."""
        return lambda indices, epoch: torch.cat(
            [self.inputs(index, [4 * (epoch + 2) + (epoch + index) % 4]) for index in indices.tolist()]
        )


class LoaderSamples:
    """One pass over a loader of `(inputs, labels)`, spooled so that it can be read again in any order."""

    augmented = False

    def __init__(self, loader: Iterable[Any]) -> None:
        self._spool, labels = Spool(), []
        for batch in loader:
            if not (isinstance(batch, (tuple, list)) and len(batch) == 2 and isinstance(batch[0], Tensor)):
                raise WarpeditError("The loader must yield (inputs, labels) pairs of tensors.")
            if self._spool.layout and self._spool.layout != [(batch[0].shape[1:], batch[0].dtype)]:
                raise WarpeditError("The loader's inputs must all have one shape and dtype. Pad or resize them.")
            self._spool.append([batch[0]])
            labels.append(torch.as_tensor(batch[1]).cpu().long())
        if not labels:
            raise WarpeditError("The loader is empty. It must yield at least one batch.")
        self.labels = torch.cat(labels)

    def inputs(self, index: int, views: Sequence[int]) -> Tensor:
        return self._spool.read([index] * len(views))[0]

    def key(self, index: int) -> str:
        return f"{id(self)}/{index}"


def spread_over_classes(labels: Tensor, most: int | None) -> list[int]:
    """Up to `most` indices, in their own order, taken from each class in turn."""
    seen: dict[int, int] = {}
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).tolist()
    turns = {}
    for index, label in zip(order, labels[order].tolist(), strict=True):
        turns[index] = seen[label] = seen.get(label, 0) + 1
    return sorted(sorted(turns, key=turns.__getitem__)[:most])
