"""The CPU time of one session of 5 classes with 5 photos each, against the WaRP paper's own implementation.

    python -m recipes.measure.cost.speed --data DATA

DATA holds grocery/. Three sessions learn the same photos, on one thread, and each is timed from the undecoded photos to
the masks for the next session:

- `baseline` is the paper's method as the paper implements it. Its steps are all alike, so a few are timed and scaled.
- `paper` is the same method through `SessionTrainer`.
- `default` is `Editor.add`, with no setting given.

What comes before the first session is not timed, and takes few base photos to save time.
"""

import argparse
import copy
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from recipes.measure.cost import paper_layers
from recipes.measure.features import read_split
from warpedit import Editor, SessionTrainer
from warpedit.data.items import Item, Items
from warpedit.encoders.backbone import Backbone
from warpedit.encoders.loading import load_backbone
from warpedit.records import PAPER_TUNING

_WAYS = 5
_SHOTS = 5
_BASE_PHOTOS = 3  # of each class
_STAGES = ["model.layer3", "model.layer4"]


def cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def batch_of(photos: list[Item], names: list[str], backbone: Backbone) -> tuple[Tensor, Tensor]:
    inputs = backbone.collate([backbone.prepare(photo.open()) for photo in photos])
    return inputs, torch.tensor([names.index(photo.label or "") for photo in photos])


def default_session(model: str, base: list[Item], shots: list[Item]) -> float:
    editor = Editor.create(model, base=Items(base), base_epochs=0, device="cpu")
    return statistics.median(cpu_seconds(partial(copy.copy(editor).add, Items(shots))) for _ in range(3))


def paper_session(model: str, base: list[Item], shots: list[Item], names: list[str]) -> float:
    backbone = load_backbone(model)
    settings = PAPER_TUNING.model_dump(exclude_unset=True)
    settings.update(layers=_STAGES, precision="float32")
    trainer = SessionTrainer(backbone, head="prototype", device="cpu", **settings)
    trainer.fit_base([batch_of(base, names, backbone)])
    return cpu_seconds(lambda: trainer.fit_session([batch_of(shots, names, backbone)]))


def baseline_session(model: str, base: list[Item], shots: list[Item], names: list[str], steps: int) -> float:
    backbone = load_backbone(model)
    base_inputs, base_labels = batch_of(base, names, backbone)
    with torch.no_grad():
        base_vectors = backbone(base_inputs)
    prototypes = torch.zeros(len(names), base_vectors.shape[1]).index_add(0, base_labels, base_vectors)

    def loss(inputs: Tensor, labels: Tensor) -> Tensor:
        cosines = F.normalize(backbone(inputs)) @ F.normalize(prototypes).T
        return F.cross_entropy(16 * cosines, labels)

    def protect(inputs: Tensor, labels: Tensor) -> None:
        singly = zip(inputs.split(1), labels.split(1), strict=True)
        paper_layers.grow_masks(layers, paper_layers.score(layers, loss, singly), PAPER_TUNING.fraction)

    # A dense product takes as long with any basis, and the true ones take minutes to compute.
    backbone.requires_grad_(False)
    layers = {
        name: paper_layers.ThreeLayers(module, torch.eye(module.weight[0].numel()))
        for name, module in backbone.named_modules()
        if isinstance(module, torch.nn.Conv2d) and name.startswith(tuple(_STAGES))
    }
    for name, layer in layers.items():
        backbone.set_submodule(name, layer)
    protect(base_inputs[:_SHOTS], base_labels[:_SHOTS])

    started = time.process_time()
    inputs, labels = batch_of(shots, names, backbone)
    with torch.no_grad():
        prototypes.index_add_(0, labels, backbone(inputs))
    tuning = cpu_seconds(partial(paper_layers.tune, layers, loss, inputs, labels, steps, 0.01))
    protect(inputs, labels)
    return time.process_time() - started + tuning / steps * (PAPER_TUNING.steps - steps)


def measure(data: Path, model: str, base_classes: int, baseline_steps: int) -> dict[str, Any]:
    train = read_split(data, "grocery", "train")
    names = train.names[: base_classes + _WAYS]

    def photos(classes: list[str], count: int) -> list[Item]:
        return [train.items[row] for name in classes for row in train.shots(name, 0, count)]

    shots = photos(names[base_classes:], _SHOTS)
    one_of_each = photos(names[:base_classes], 1)
    sessions = {
        "default": partial(default_session, model, photos(names[:base_classes], _BASE_PHOTOS), shots),
        "baseline": partial(baseline_session, model, one_of_each, shots, names, baseline_steps),
        "paper": partial(paper_session, model, one_of_each, shots, names),
    }
    seconds = {}
    for name, session in sessions.items():
        seconds[name] = session()
        print(f"{name}: {seconds[name]:.1f} CPU seconds", file=sys.stderr)
    speedups = {name: seconds["baseline"] / seconds[name] for name in ("default", "paper")}
    return {"model": model, "cpu_seconds": seconds, "times_as_fast": speedups}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="a timm ResNet")
    parser.add_argument("--base-classes", type=int, default=41)
    parser.add_argument("--baseline-steps", type=int, default=3, help="how many of the paper's 30 steps to time")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(json.dumps(measure(options.data, options.model, options.base_classes, options.baseline_steps), indent=1))
