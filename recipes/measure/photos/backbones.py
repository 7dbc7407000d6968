"""The backbone table: every grocery from five photos each, or from one, under the whitened head on a frozen backbone.

python -m recipes.measure.photos.backbones --data DATA --cache CACHE [--models NAME...] [--draws 5] [--every 1]

A photo's cost is the median CPU time of one float32 forward pass on one thread, with the models taking turns.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch

from recipes.measure.choosing import accuracy
from recipes.measure.features import Features, Split, read_split
from warpedit import Catalogue
from warpedit.catalogue.heads import WhitenedHead
from warpedit.catalogue.heads.statistics import Array
from warpedit.encoders.embedding import fewer_views
from warpedit.runtime import has_native_bf16

MODELS = [
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
    "facebook/dinov2-small",
    "google/siglip-base-patch16-224",
]
_TURNS = 7


class QuickFeatures(Features):
    """In bf16 where the CPU has it, which halves the time."""

    def __init__(self, model: str, cache: Path) -> None:
        super().__init__(model, cache / "bf16")

    @cached_property
    def views(self) -> int:
        """As many as a new workspace takes."""
        return fewer_views(self.backbone) or WhitenedHead.views

    def _computed(self, split: Split, pairs: Sequence[tuple[int, int]]) -> Array:
        assert self.backbone  # loading checks it in float32
        with torch.autocast("cpu", torch.bfloat16, enabled=has_native_bf16(torch.device("cpu"))):
            return super()._computed(split, pairs)


def mean_accuracy(features: QuickFeatures, data: Path, shots: int, draws: int, every: int) -> float:
    """Over the draws, on one test photo in `every`."""
    train = read_split(data, "grocery", "train")
    test = read_split(data, "grocery", "test")
    asked, truth = features.labelled(
        test, [[row for row in test.rows[name] if row % every == 0] for name in train.names]
    )
    name_vectors = features.name_vectors(train.names)
    found = []
    for draw in range(draws):
        rows = [train.shots(name, draw, shots) for name in train.names]
        vectors, labels = features.labelled(train, rows, features.views)
        catalogue = Catalogue()
        catalogue.add(vectors, [train.names[label] for label in labels], name_vectors=name_vectors)
        found.append(accuracy(catalogue.probabilities(asked), truth))
    return statistics.mean(found)


@torch.no_grad()
def seconds_a_photo(models: Sequence[Features]) -> list[float]:
    times: list[list[float]] = [[] for _ in models]
    for _ in range(_TURNS):
        for features, its_times in zip(models, times, strict=True):
            photo = features.backbone.probe(1)
            started = time.process_time()
            features.backbone(photo)
            its_times.append(time.process_time() - started)
    return [statistics.median(its_times) for its_times in times]


def measure(data: Path, cache: Path, names: Sequence[str], draws: int, every: int) -> list[str]:
    """The lines of a Markdown table."""
    models = [QuickFeatures(name, cache) for name in names]
    seconds = seconds_a_photo(models)
    lines = ["| Model | Five photos | One photo | Views | Cost of a photo | Weights, MB |", "|---" * 6 + "|"]
    for features, cost in zip(models, seconds, strict=True):
        five, one = (mean_accuracy(features, data, shots, draws, every) for shots in (5, 1))
        megabytes = sum(weight.nbytes for weight in features.backbone.parameters()) / 1e6
        cells = f"{five:.1f} | {one:.1f} | {features.views} | {cost / seconds[0]:.1f}× | {megabytes:.0f}"
        lines.append(f"| `{features.model}` | {cells} |")
    return lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--every", type=int, default=1, help="take one test photo in so many")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(*measure(options.data, options.cache, options.models, options.draws, options.every), sep="\n")
