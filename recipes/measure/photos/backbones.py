"""The backbone table: every grocery from five photos each, under the whitened head on a frozen backbone.

python -m recipes.measure.photos.backbones --data DATA --cache DIR [--models NAME...] [--draws 5] [--every 1]

A photo's cost is the median CPU time of one float32 forward pass on one thread, with the models taking turns.
"""

import argparse
import statistics
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from recipes.measure.features import Features, Split
from warpedit.classifier.catalogue import Catalogue
from warpedit.classifier.examples import Block, Examples
from warpedit.classifier.fitting import HeadSpec
from warpedit.editing.start import Method
from warpedit.heads import Head
from warpedit.runtime import has_native_bf16
from warpedit.tuning.processes import Processes

MODELS = [
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
    "microsoft/resnet-50",
    "facebook/dinov2-small",
    "google/vit-base-patch16-224",
    "google/siglip-base-patch16-224",
]
_TURNS = 7


class QuickFeatures(Features):
    """In bf16 where the CPU has it, which halves the time."""

    def __init__(self, model: str, cache: Path) -> None:
        super().__init__(model, cache / "bf16")
        self._names: Mapping[str, Tensor] = {}

    @cached_property
    def views(self) -> int:
        """As many as a new workspace takes."""
        return Method("whitened", "none").plan(self.backbone, Processes(device="cpu")).views

    def names(self, names: Sequence[str]) -> Mapping[str, Tensor]:
        """Their vectors, or none where the model has no text tower."""
        if not self.backbone.text_tower:
            return {}
        found = Examples(names=self._names).with_names(names, self.backbone.text_tower).names
        self._names = {**self._names, **found}
        return found

    def _computed(self, split: Split, pairs: Sequence[tuple[int, int]]) -> Tensor:
        assert self.backbone  # loading checks it in float32
        with torch.autocast("cpu", torch.bfloat16, enabled=has_native_bf16(torch.device("cpu"))):
            return super()._computed(split, pairs).float()


def fitted(features: Tensor, labels: Tensor, names: Sequence[str], vectors: Mapping[str, Tensor]) -> Head:
    """The head that an empty workspace has after one `add` of these examples."""
    block = Block(features, labels.tolist(), [], [None] * len(labels), session=1)
    head = HeadSpec("whitened").fitted(Catalogue().with_classes(names, 1), Examples(names=vectors).with_block(block))
    assert head is not None
    return head


def accuracy(head: Head, features: Tensor, labels: Tensor) -> float:
    return 100 * float((head.logits(features).argmax(1) == labels).float().mean())


def asked(store: Features, test: Split, every: int) -> tuple[Tensor, Tensor]:
    """The features and labels of one test photo in `every`."""
    features, labels = store.labelled(test, [[row for row in test.rows[n] if row % every == 0] for n in test.names])
    return features[:, 0], labels


@torch.no_grad()
def costs(stores: Sequence[Features]) -> list[float]:
    times: list[list[float]] = [[] for _ in stores]
    for _ in range(_TURNS):
        for store, its in zip(stores, times, strict=True):
            photo, started = store.backbone.probe(1), time.process_time()
            store.backbone(photo)
            its.append(time.process_time() - started)
    return [statistics.median(its) for its in times]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--every", type=int, default=1, help="take one test photo in so many")
    options = parser.parse_args()
    torch.set_num_threads(1)
    train, test = (Split(options.data, "grocery", split) for split in ("train", "test"))
    stores = [QuickFeatures(model, options.cache) for model in options.models]
    seconds = costs(stores)
    print("| Model | Five photos | One photo | Views | Cost of a photo | Weights, MB |\n" + "|---" * 6 + "|")
    for store, cost in zip(stores, seconds, strict=True):
        questions, vectors, cells = asked(store, test, options.every), store.names(train.names), []
        for shots in (5, 1):
            groups = ([train.shots(name, draw, shots) for name in train.names] for draw in range(options.draws))
            heads = (fitted(*store.labelled(train, one, store.views), train.names, vectors) for one in groups)
            cells.append(f"{statistics.mean(accuracy(head, *questions) for head in heads):.1f}")
        size = sum(weight.nbytes for weight in store.backbone.parameters()) / 1e6
        print(f"| `{store.model}` | {' | '.join(cells)} | {store.views} | {cost / seconds[0]:.1f}× | {size:.0f} |")
    print(f"On {len(questions[1])} test photos. A photo takes the first model {1000 * seconds[0]:.0f} ms.")
