"""Inputs to vectors through a backbone that does not change, a batch at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from warpedit.data.augment import views_of
from warpedit.data.items import Item, decoded, digest_of
from warpedit.encoders.backbone import Backbone
from warpedit.errors import WarpeditError
from warpedit.progress import track
from warpedit.runtime import device_of, exact_float32, full_precision

_VALUES_PER_BATCH = 32 * 3 * 224 * 224
_SENTENCES_PER_BATCH = 32
# The photo, a close crop and a mirrored wide one. Each further view costs a pass through all the frozen blocks.
_TRANSFORMER_VIEWS = 3


@dataclass(frozen=True)
class Embedder:
    """It changes no module, so any number of threads may use it.

    Attributes:
        backbone: On the device where it is to run.
        views: How many views of a photo are learnt from. A sentence has one.
        turned: Whether view v of a photo is turned by v quarters.
        seed: With a photo's content, it decides the views.
    """

    backbone: Backbone
    views: int = 1
    turned: bool = False
    seed: int = 0

    @cached_property
    def batch_size(self) -> int:
        return batch_size_for(self.backbone.probe(1)[0])

    def plain(self, items: Iterable[Item], task: str) -> np.ndarray:
        """The vectors (count, width) of the inputs as they are. `task` names the progress bar."""
        return self.with_views(items, task, 1)[:, 0]

    def with_views(self, items: Iterable[Item], task: str, views: int | None = None) -> np.ndarray:
        """The vectors (count, views, width), where view 0 is the plain input."""
        views = (views or self.views) if self.backbone.kind == "image" else 1
        order = None
        if self.backbone.kind == "text":  # batches of like lengths need the least padding
            sentences = list(decoded(items))
            order = np.argsort([len(opened) for _, opened in sentences], kind="stable")
            items = [sentences[index][0] for index in order]
        opened = decoded(track(items, task))
        prepared = (one for item, content in opened for one in self._prepared(item, content, views))
        parts = [self.encode(batch) for batch in iter(lambda: list(islice(prepared, self.batch_size)), [])]
        flat = np.concatenate(parts) if parts else self.encode(list(self.backbone.probe(1)))[:0]
        vectors = flat.reshape(-1, views, flat.shape[1])
        return vectors if order is None else vectors[order.argsort()]

    @torch.no_grad()
    def encode(self, prepared: Sequence[Tensor]) -> np.ndarray:
        """The vectors (count, width) of one batch of what `backbone.prepare` gives."""
        device = device_of(self.backbone)
        with exact_float32(device), full_precision(device):
            vectors = self.backbone(self.backbone.collate(prepared).to(device))
        return finite(vectors).cpu().numpy()

    def _prepared(self, item: Item, opened: Any, views: int) -> Iterator[Tensor]:
        if views == 1:
            yield self.backbone.prepare(opened)
            return
        key = view_key(self.seed, item.digest or digest_of(opened))
        for view, picture in enumerate(views_of(opened, range(views), key, self.backbone.image_size)):
            pixels = self.backbone.prepare(picture)
            yield pixels.rot90(view, (1, 2)) if self.turned else pixels


def view_key(seed: int, digest: str) -> str:
    """What seeds the views of the photo with this hash."""
    return f"{seed}/{digest}"


def finite(vectors: Tensor) -> Tensor:
    if not vectors.isfinite().all():
        raise WarpeditError("The model gave NaN or infinite features. Check its weights and the inputs.")
    return vectors


def batch_size_for(example: Tensor) -> int:
    """For inputs like this one, which has no batch axis."""
    if not example.is_floating_point() and example.ndim <= 2:
        return _SENTENCES_PER_BATCH
    return max(2, min(256, _VALUES_PER_BATCH // example.numel()))


def fewer_views(model: nn.Module) -> int | None:
    """The number of views for a vision transformer, or None for any other model.

    Some convolutional networks have attention too, but they normalise by batch.
    """
    if not (isinstance(model, Backbone) and model.kind == "image"):
        return None
    kinds = " ".join(type(module).__name__ for module in model.modules())
    return _TRANSFORMER_VIEWS if "Attention" in kinds and "BatchNorm" not in kinds else None
