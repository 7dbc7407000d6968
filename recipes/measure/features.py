"""Frozen features of the benchmark data, each computed once. The other scripts here import this one.

Features are kept under CACHE by model, data set and split, and found by the input's content and its view. Every
run adds files of its own, so several may share a cache, and one that is stopped loses little.
"""

import random
import re
import uuid
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from warpedit.catalogue.classifier import HeadSpec
from warpedit.catalogue.heads import USUAL_HEADS
from warpedit.catalogue.heads.statistics import Array
from warpedit.data.augment import views_of
from warpedit.data.items import Item, digest_of, holding
from warpedit.data.sources import read_items
from warpedit.encoders.backbone import Backbone
from warpedit.encoders.loading import load_backbone
from warpedit.snapshot import Snapshot

_BATCH = 8
_PER_FILE = 256

# For each data set, ten classes that ImageNet does not have.
TENS = {
    "grocery": "Avocado Kiwi Mango Watermelon Papaya Aubergine Carrots Garlic Ginger Leek",
    "ucmerced": "intersection mediumresidential mobilehomepark overpass parkinglot river runway sparseresidential "
    "storagetanks tenniscourt",
    "cifar100": "cloud forest maple_tree palm_tree rose sunflower tulip skyscraper kangaroo raccoon",
}
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class Split:
    """The inputs of DATA/NAME/SPLIT.parquet, or the sentences of SPLIT.txt. An input is named by its row."""

    def __init__(self, data: Path, name: str, split: str) -> None:
        self.key = f"{name}-{split}"
        prose = data / name / f"{split}.txt"
        if prose.is_file():
            parts = (part for line in prose.read_text("utf-8").splitlines() for part in line.split(" . "))
            self.items = [Item(name, holding(f"{part.strip()} ."), kind="text") for part in parts if _plain(part)]
        else:
            found = read_items(prose.with_suffix(".parquet"), kind="text" if name == "banking77" else "image")
            self.items = sorted(found.items, key=lambda item: int(item.origin.rpartition(" row ")[2]))
        self.rows: dict[str, list[int]] = defaultdict(list)
        for row, item in enumerate(self.items):
            self.rows[item.label or ""].append(row)
        self.names = sorted(self.rows)
        self._digests: dict[int, str] = {}

    def shots(self, name: str, draw: int, count: int | None = 5) -> list[int]:
        """The rows that `warpedit run` takes for this class in this draw."""
        return random.Random(f"0/{draw}/{name}").sample(self.rows[name], len(self.rows[name]))[:count]

    def digest(self, row: int) -> str:
        if row not in self._digests:
            self._digests[row] = digest_of(self.items[row].open())
        return self._digests[row]


read_split = cache(Split)


def _plain(sentence: str) -> bool:
    return 6 < len(sentence.split()) < 30 and "=" not in sentence


class Features:
    """One model's vectors, as NumPy arrays."""

    def __init__(self, model: str, cache: Path) -> None:
        self.model = model
        self.folder = cache / "features" / re.sub(r"[/\\:]", "--", model)
        self._known: dict[str, dict[str, Array]] = {}

    @cached_property
    def backbone(self) -> Backbone:
        return load_backbone(self.model)

    def of(self, split: Split, rows: Sequence[int], views: int = 1) -> Array:
        """(rows, views, width), as the editor computes them with seed 0."""
        known = self._stored(split)
        wanted = [(f"{split.digest(row)}/{view}", (row, view)) for row in rows for view in range(views)]
        missing = [(key, pair) for key, pair in dict(wanted).items() if key not in known]
        for start in range(0, len(missing), _PER_FILE):
            keys, pairs = zip(*missing[start : start + _PER_FILE], strict=True)
            fresh = dict(zip(keys, self._computed(split, pairs), strict=True))
            path = self.folder / split.key / f"{uuid.uuid4().hex}.part"
            save_file(fresh, path)
            path.rename(path.with_suffix(".safetensors"))
            known |= fresh
        return np.stack([known[key] for key, _ in wanted]).reshape(len(rows), views, -1)

    def labelled(self, split: Split, groups: Sequence[Sequence[int]], views: int = 1) -> tuple[Array, Array]:
        """The features of all these rows, and the place of each one's group."""
        labels = np.array([place for place, rows in enumerate(groups) for _ in rows])
        return self.of(split, [row for rows in groups for row in rows], views), labels

    def stock_head(self) -> tuple[Array, Array]:
        """The weight and the bias of the model's own classes."""
        weight, bias = self.backbone.stock_head()
        return weight.detach().numpy(), bias.detach().numpy()

    def name_vectors(self, names: Sequence[str]) -> dict[str, Array] | None:
        """For `Catalogue.add`, or None where this model's usual head reads no class names."""
        read = Snapshot.empty(self.backbone, HeadSpec(USUAL_HEADS[self.backbone.kind])).read_names
        return dict(zip(names, read(names), strict=True)) if read else None

    def _stored(self, split: Split) -> dict[str, Array]:
        if split.key not in self._known:
            (self.folder / split.key).mkdir(parents=True, exist_ok=True)
            files = sorted((self.folder / split.key).glob("*.safetensors"))
            self._known[split.key] = {key: one for file in files for key, one in load_file(file).items()}
        return self._known[split.key]

    @torch.no_grad()
    def _computed(self, split: Split, pairs: Sequence[tuple[int, int]]) -> Array:
        backbone = self.backbone
        prepared = []
        for row, view in pairs:
            opened = split.items[row].open()
            if view:
                (opened,) = views_of(opened, [view], f"0/{split.digest(row)}", backbone.image_size)
            prepared.append(backbone.prepare(opened))
        batches = (backbone.collate(prepared[start : start + _BATCH]) for start in range(0, len(pairs), _BATCH))
        return torch.cat([backbone(batch) for batch in batches]).float().numpy()
