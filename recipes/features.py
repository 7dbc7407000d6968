"""Frozen features of the benchmark data, each computed once. The other scripts here import this one.

Features are kept under CACHE by model, data set and split, and found by the photo's content and its view. Every
run adds files of its own, so several may share a cache, and one that is stopped loses little.
"""

import random
import uuid
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from warpedit.backbones.backbone import Backbone
from warpedit.backbones.loading import load_backbone
from warpedit.data.augment import views_of
from warpedit.data.images import content_hash
from warpedit.data.items import Item
from warpedit.data.sources import read_items

_BATCH = 8
_PER_FILE = 256


class Split:
    """The photos of DATA/NAME/SPLIT.parquet. A photo is named by its row there."""

    def __init__(self, data: Path, name: str, split: str) -> None:
        self.key = f"{name}-{split}"
        found = read_items(data / name / f"{split}.parquet")
        self.names = found.names
        self.items: list[Item] = sorted(found.items, key=lambda item: int(item.origin.rpartition(" row ")[2]))
        self.rows: dict[str, list[int]] = defaultdict(list)
        for row, item in enumerate(self.items):
            self.rows[item.label or ""].append(row)
        self._digests: dict[int, str] = {}

    def shots(self, name: str, draw: int, count: int = 5) -> list[int]:
        """The rows that `warpedit run` takes for this class in this draw."""
        return random.Random(f"0/{draw}/{name}").sample(self.rows[name], len(self.rows[name]))[:count]

    def digest(self, row: int) -> str:
        if row not in self._digests:
            self._digests[row] = content_hash(self.items[row].open())
        return self._digests[row]


class Features:
    def __init__(self, model: str, cache: Path) -> None:
        self.model, self.folder = model, cache / "features" / model.replace("/", "--")
        self._known: dict[str, dict[str, Tensor]] = {}

    @cached_property
    def backbone(self) -> Backbone:
        return load_backbone(self.model)

    def of(self, split: Split, rows: Sequence[int], views: int = 1) -> Tensor:
        """(rows, views, width), as the editor computes them with seed 0."""
        known = self._stored(split)
        wanted = [(f"{split.digest(row)}/{view}", (row, view)) for row in rows for view in range(views)]
        missing = [(key, pair) for key, pair in dict(wanted).items() if key not in known]
        for start in range(0, len(missing), _PER_FILE):
            keys, pairs = zip(*missing[start : start + _PER_FILE], strict=True)
            fresh = {key: one.clone() for key, one in zip(keys, self._computed(split, pairs), strict=True)}
            path = self.folder / split.key / f"{uuid.uuid4().hex}.part"
            save_file(fresh, path)
            path.rename(path.with_suffix(".safetensors"))
            known |= fresh
        return torch.stack([known[key] for key, _ in wanted]).unflatten(0, (-1, views))

    def _stored(self, split: Split) -> dict[str, Tensor]:
        if split.key not in self._known:
            (self.folder / split.key).mkdir(parents=True, exist_ok=True)
            files = sorted((self.folder / split.key).glob("*.safetensors"))
            self._known[split.key] = {key: one for file in files for key, one in load_file(file).items()}
        return self._known[split.key]

    @torch.no_grad()
    def _computed(self, split: Split, pairs: Sequence[tuple[int, int]]) -> Tensor:
        backbone, prepared = self.backbone, []
        for row, view in pairs:
            (image,) = views_of(split.items[row].open(), [view], f"0/{split.digest(row)}", backbone.image_size)
            prepared.append(backbone.prepare(image))
        return torch.cat([backbone(backbone.collate(prepared[i : i + _BATCH])) for i in range(0, len(pairs), _BATCH)])
