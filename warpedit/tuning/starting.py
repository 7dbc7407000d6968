"""Session 0: a new head for the base classes, or the model's own, and the protection of what it needs."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from warpedit.catalogue.changes import base_views
from warpedit.catalogue.classes import Classes
from warpedit.catalogue.heads.statistics import class_sums
from warpedit.encoders.backbone import Backbone
from warpedit.lazy import Lazy
from warpedit.snapshot import Snapshot, Spaces
from warpedit.tuning.base import light_training, train_base
from warpedit.tuning.encoder import Cache
from warpedit.tuning.learning import block_of
from warpedit.tuning.plan import Plan
from warpedit.tuning.protection import find_bases, grow_masks, with_mask
from warpedit.tuning.samples import ItemSamples, Samples, spread_over_classes
from warpedit.tuning.turning import turned


def from_base(
    plan: Plan,
    backbone: nn.Module,
    classes: Classes,
    samples: Samples,
    cache: Cache | None = None,
    bases: Spaces | None = None,
) -> Snapshot:
    """`bases` may come from an earlier call on the same samples."""
    views, founding = base_views(plan.head, len(samples.labels), plan.views)
    reader = plan.reader(backbone, cache)
    features = reader.features(samples, views if samples.augmented else 1, "Reading base examples", keep=False)
    snapshot = Snapshot.empty(backbone, plan.head).taught(classes, block_of(samples, features, classes, 0, founding))
    return _protected(plan, snapshot, samples, cache or Cache(), bases)


def from_own_classes(
    plan: Plan, backbone: Backbone, references: ItemSamples | None, cache: Cache | None = None
) -> Snapshot:
    """The model's own head, with its answers on `references` protected."""
    if references is None:
        return Snapshot.of_own_classes(backbone, None, frozen=not plan.layers)
    cache = cache or Cache()
    vectors = plan.reader(backbone, cache).features(references, 1, "Reading references")[:, 0].numpy()
    snapshot = Snapshot.of_own_classes(backbone, vectors, frozen=not plan.layers)
    answers = snapshot.classifier.best_rows(vectors).tolist()
    return _protected(plan, snapshot, ItemSamples(references.items, answers, backbone, references.seed), cache, None)


def train_on_base(plan: Plan, backbone: Backbone, samples: ItemSamples, epochs: int) -> None:
    """Train the last blocks of a backbone that no snapshot has yet, before anything is protected."""
    if not plan.layers:
        plan = Plan.make(backbone, backbone.probe(1), plan.head, "full", plan.tuning, plan.processes)
    classes, labels = samples.labels.unique(return_inverse=True)
    few = spread_over_classes(labels, 8 * len(classes))
    features = plan.reader(backbone).features(samples.subset(few), 1, "Reading base examples")
    sums, counts = class_sums(features.numpy(), labels[few].numpy(), len(classes))
    weights = list(plan.weights_in(backbone).values())
    means = torch.tensor(sums / counts[:, None], dtype=torch.float32)
    upright = samples.fresh_views()

    def draw(indices: Tensor, epoch: int) -> Tensor:
        inputs = upright(indices, epoch)
        return turned(inputs, (indices // 4 + epoch).tolist()) if plan.tuning.turned else inputs

    settings = light_training(epochs)
    train_base(backbone, draw, labels, settings, plan.processes, weights=weights, means=means, seed=samples.seed)


def _protected(plan: Plan, snapshot: Snapshot, samples: Samples, cache: Cache, bases: Spaces | None) -> Snapshot:
    """With the coordinates frozen that the head needs in order to classify `samples`."""
    if plan.tune != "warp":
        return snapshot
    reader, tuning = plan.reader(snapshot.backbone, cache), plan.tuning
    found = bases or find_bases(plan, reader, samples)
    spaces: Spaces = {name: with_mask(space, torch.zeros_like(space.mask)) for name, space in found.items()}
    chosen = spread_over_classes(samples.labels, tuning.score_photos)
    spaces = grow_masks(plan, reader, spaces, samples, snapshot.classifier.head, chosen, tuning.score_batch)
    return replace(snapshot, spaces=Lazy.of(spaces))
