"""The study of forgetting.py on ResNet-18."""

import copy
from functools import cached_property
from io import BytesIO
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import timm
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor, nn

from recipes.measure.forgetting.studies import Batch, Study, mean


class LastStage(nn.Module):
    """ResNet-18 from its last stage on. It gives the ImageNet logits, or centred cosines to the class `means`."""

    def __init__(self, resnet: Any) -> None:
        super().__init__()
        self.layer4, self.fc = resnet.layer4, resnet.fc

    def features(self, x: Tensor) -> Tensor:
        return self.layer4(x).mean((2, 3))

    def forward(self, x: Tensor, means: Tensor | None = None) -> Tensor:
        features = self.features(x)
        if means is None:
            return self.fc(features)
        centre = means.mean(0)
        return 10 * F.normalize(features - centre) @ F.normalize(means - centre).T


class Photos(Study):
    """ResNet-18 learns 30 groceries. Old knowledge is its ImageNet answers on everyday and on aerial photos."""

    SIZE, CLASSES, POOL, SHOTS, PHOTOS_PER_STEP, EPOCHS = 128, 30, 14, 10, 50, 2

    @cached_property
    def whole(self) -> Any:
        return timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval().requires_grad_(False)

    @cached_property
    def tail(self) -> LastStage:
        return LastStage(self.whole).eval()

    @property
    def layers(self) -> list[str]:
        return [name for name, module in self.tail.named_modules() if isinstance(module, nn.Conv2d)]

    def model(self) -> Any:
        return copy.deepcopy(self.tail)

    @cached_property
    def old(self) -> list[Batch]:
        pool = self._photos("flickr1k", "test", range(300))
        return [{"x": part} for part in pool[self.shuffled(300)[:256]].split(16)]

    @cached_property
    def synthetic(self) -> list[Batch]:
        """Pictures of overlapping discs, in place of the old photos."""
        hidden = self.stored(f"{self.seed}-discs", lambda: self._hidden(_discs(self.SIZE, 256, self.seed)))
        return [{"x": part} for part in hidden.split(16)]

    def tasks(self, count: int) -> list[list[Batch]]:
        """The classes dealt into `count` tasks, each with a fixed cosine head of the original class means."""
        tasks, generator = [], torch.Generator().manual_seed(self.seed)
        for task in range(count):
            x, means = self._shots[task::count].flatten(0, 1), self._means[task::count]
            epochs = self.EPOCHS if count == 1 else 2 * self.EPOCHS
            order = torch.cat([torch.randperm(len(x), generator=generator) for _ in range(epochs)])
            steps = order.split(self.PHOTOS_PER_STEP if count == 1 else len(x))
            tasks.append([{"x": x[rows], "means": means, "labels": rows // self.SHOTS} for rows in steps])
        return tasks

    @torch.no_grad()
    def measure(self, model: Any, tasks: int) -> dict[str, float]:
        """Per cent right on the new classes, each within its task, and per cent of old answers changed."""
        x, labels = self._new_photos
        right, losses = [], []
        for task in range(tasks):
            rows = labels % tasks == task
            logits = torch.cat([model(part, self._means[task::tasks]) for part in x[rows].split(50)])
            right.append(logits.argmax(1) == labels[rows] // tasks)
            losses.append(F.cross_entropy(logits, labels[rows] // tasks))
        found = {"new": 100 * mean([torch.cat(right)]), "new_loss": mean(losses)}
        if tasks > 1:
            found["first_task"] = 100 * mean(right[:1])
        for name, (photos, before) in self._old_photos.items():
            found[name] = 100 * mean([_answers(model, photos) != before])
        return found

    @cached_property
    def _classes(self) -> list[list[int]]:
        """The training rows of each of the first products that have enough photos, with the product first."""
        labels = torch.tensor(pq.read_table(self.data / "grocery" / "train.parquet", columns=["label"])[0].to_numpy())
        rows = [[label, *(labels == label).nonzero()[:, 0].tolist()] for label in labels.unique().tolist()]
        return [some for some in rows if len(some) > self.POOL + 8][: self.CLASSES]

    @cached_property
    def _shots(self) -> Tensor:
        """(classes, shots, ...), drawn by the seed from each class's pool."""
        pool = self._photos("grocery", "train", [row for rows in self._classes for row in rows[1 : 1 + self.POOL]])
        return pool.unflatten(0, (-1, self.POOL))[:, self.shuffled(self.POOL)[: self.SHOTS]]

    @cached_property
    def _means(self) -> Tensor:
        def means() -> Tensor:
            return torch.stack([self.tail.features(shots).mean(0) for shots in self._shots])

        return self.stored(f"{self.seed}-means", means)

    @cached_property
    def _new_photos(self) -> tuple[Tensor, Tensor]:
        if self.split == "valid":
            part, rows = "train", [some[-8:] for some in self._classes]
        else:
            labels = pq.read_table(self.data / "grocery" / "test.parquet", columns=["label"])[0].to_numpy()
            part, rows = "test", [(labels == some[0]).nonzero()[0][:15].tolist() for some in self._classes]
        photos = self._photos("grocery", part, [row for some in rows for row in some])
        return photos, torch.tensor([label for label, some in enumerate(rows) for _ in some])

    @cached_property
    def _old_photos(self) -> dict[str, tuple[Tensor, Tensor]]:
        sets = {
            "everyday": self._photos("flickr1k", "test", range(300, 500) if self.split == "valid" else range(500, 1000))
        }
        if self.split == "test":
            sets["aerial"] = self._photos("ucmerced", "test", range(0, 630, 5))
        return {
            name: (x, self.stored(f"{self.split}-{name}-answers", lambda x=x: _answers(self.tail, x)))  # type: ignore[misc]
            for name, x in sets.items()
        }

    def _photos(self, source: str, part: str, rows: Any) -> Tensor:
        """The third stage's output for these rows of a table."""

        def compute() -> Tensor:
            images = pq.read_table(self.data / source / f"{part}.parquet")["image"].take(list(rows)).to_pylist()
            return self._hidden([Image.open(BytesIO(image["bytes"])).convert("RGB") for image in images])

        return self.stored(f"{source}-{part}-{rows[0]}-{len(rows)}", compute)

    def _hidden(self, images: list[Image.Image]) -> Tensor:
        prepare = timm.data.create_transform(self.SIZE, interpolation="bicubic", crop_pct=0.95)
        stages: Any = nn.Sequential(*list(self.whole.children())[:7])
        stages.to(memory_format=torch.channels_last)
        return torch.cat([stages(some) for some in torch.stack([*map(prepare, images)]).split(16)]).contiguous()


def _discs(size: int, count: int, seed: int) -> list[Image.Image]:
    """The "dead leaves" model, whose edges and scales are those of natural pictures."""
    random, pictures = np.random.default_rng(seed), []
    for _ in range(count):
        picture, palette = Image.new("RGB", (size, size)), random.uniform(0, 255, (4, 1)) + random.normal(0, 40, (4, 3))
        draw = ImageDraw.Draw(picture)
        for radius in np.sort(random.uniform(1, 6) * (1 + random.pareto(random.uniform(1, 2), 1500)))[::-1]:
            colour = (random.choice(palette) + random.normal(0, 20)).clip(0, 255).astype(int)
            draw.circle(random.uniform(0, size, 2).tolist(), min(radius, size), tuple(colour))
        pictures.append(picture)
    return pictures


def _answers(model: Any, photos: Tensor) -> Tensor:
    return torch.cat([model(part).argmax(1) for part in photos.split(50)])
