"""The task on an image model: ResNet-18 learns groceries."""

from functools import cached_property
from io import BytesIO
from itertools import chain
from pathlib import Path
from random import Random
from typing import Any

import pyarrow.parquet as pq
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from recipes.measure.forgetting.task import SPLITS, Task, rounded


class LastStage(nn.Module):
    """ResNet-18 from its last stage on. It gives the ImageNet logits, or centred cosines to the class `means`."""

    def __init__(self, resnet: Any) -> None:
        super().__init__()
        self.layer4 = resnet.layer4
        self.fc = resnet.fc

    def features(self, x: Tensor) -> Tensor:
        return self.layer4(x).mean((2, 3))

    def forward(self, x: Tensor, means: Tensor | None = None) -> Tensor:
        features = self.features(x)
        if means is None:
            return self.fc(features)
        centre = means.mean(0)
        return 16 * F.normalize(features - centre) @ F.normalize(means - centre).T


class Groceries(Task):
    """ResNet-18's last stage learns groceries, under a fixed cosine head. Old knowledge is its ImageNet answers."""

    checkpoint = "hf-hub:timm/resnet18.a1_in1k"
    size = 128
    classes = 30
    shots = 10
    scored_per_class = 8
    photos_per_step = 8
    old_photos = 256

    @cached_property
    def whole(self) -> Any:
        return timm.create_model(self.checkpoint, pretrained=True).eval().requires_grad_(False)

    @cached_property
    def base(self) -> Any:
        return rounded(LastStage(self.whole))

    @cached_property
    def old(self) -> list[Any]:
        return [{"x": some} for some in self._everyday("old").split(self.photos_per_step)]

    def new(self) -> list[Any]:
        photos, labels = self._groceries("taught")
        generator = torch.Generator().manual_seed(self.seed)
        order = torch.cat([torch.randperm(len(photos), generator=generator) for _ in range(self.steps)])
        return [(photos[rows], labels[rows]) for rows in order.split(self.photos_per_step)[: self.steps]]

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        photos, labels = batch
        return F.cross_entropy(model(photos, self._means), labels)

    def replay_loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Old photos have no labels, so replay takes the base model's answers."""
        answers = vars(self).setdefault("_answers", {})
        if id(batch) not in answers:
            answers[id(batch)] = self.base(**batch).argmax(1)
        return F.cross_entropy(model(**batch), answers[id(batch)])

    @torch.no_grad()
    def measure(self, model: nn.Module, split: str) -> dict[str, float]:
        photos, labels = self._groceries(split)
        logits = torch.cat([model(some, self._means) for some in photos.split(64)])
        kl, kept = self.drift(model, split, self._everyday(split).split(64))
        accuracy = float((logits.argmax(1) == labels).float().mean())
        return {"loss": float(F.cross_entropy(logits, labels)), "accuracy": accuracy, "kl": kl, "kept": kept}

    @cached_property
    def _means(self) -> Tensor:
        photos, _ = self._groceries("taught")
        return self.base.features(photos).unflatten(0, (-1, self.shots)).mean(1)

    def _everyday(self, part: str) -> Tensor:
        start = self.old_photos * ("old", *SPLITS).index(part)
        rows = list(range(start, start + self.old_photos))
        return self.stored(f"everyday-{part}", lambda: self._hidden(self.data / "flickr1k" / "test.parquet", rows))

    def _groceries(self, part: str) -> tuple[Tensor, Tensor]:
        """Photos and their classes. The "taught" and "valid" ones come from the training set."""
        paths = {name: self.data / "grocery" / f"{name}.parquet" for name in ("train", "test")}
        rows = {name: _rows_by_class(path) for name, path in paths.items()}
        needed = self.shots + self.scored_per_class
        products = [product for product, own in rows["train"].items() if len(own) >= needed][: self.classes]
        source = "test" if part == "test" else "train"
        share = {"taught": slice(self.shots), "valid": slice(self.shots, needed), "test": slice(self.scored_per_class)}
        chosen = [rows[source][product][share[part]] for product in products]
        photos = self.stored(f"groceries-{part}", lambda: self._hidden(paths[source], list(chain(*chosen))))
        return photos, torch.tensor([label for label, own in enumerate(chosen) for _ in own])

    def _hidden(self, table: Path, rows: list[int]) -> Tensor:
        """The third stage's output for these rows of a table of photos."""
        prepare = timm.data.create_transform(self.size, interpolation="bicubic", crop_pct=0.95)
        files = pq.read_table(table)["image"].take(rows).to_pylist()
        photos = torch.stack([prepare(Image.open(BytesIO(file["bytes"])).convert("RGB")) for file in files])
        stages = nn.Sequential(*list(self.whole.children())[:7])
        return torch.cat([stages(some) for some in photos.split(16)])


def _rows_by_class(table: Path) -> dict[int, list[int]]:
    """Each class's rows, shuffled."""
    labels = pq.read_table(table, columns=["label"])["label"].to_pylist()
    rows: dict[int, list[int]] = {label: [] for label in sorted(set(labels))}
    for row in Random(0).sample(range(len(labels)), len(labels)):
        rows[labels[row]].append(row)
    return rows
