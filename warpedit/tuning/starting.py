"""Session 0: a new head for the base classes, or the model's own, and the protection of what it needs."""

import logging
from dataclasses import replace

import torch
from torch import Tensor, nn

from warpedit.classifier.catalogue import Catalogue
from warpedit.classifier.examples import Examples, Pool
from warpedit.classifier.fitting import spread_over_classes
from warpedit.classifier.snapshot import Snapshot, Spaces
from warpedit.encoders import imagenet
from warpedit.encoders.backbone import Backbone
from warpedit.encoders.text import TextBackbone
from warpedit.errors import WarpeditError
from warpedit.heads import AppendedHead, Head
from warpedit.heads.own import surest
from warpedit.heads.statistics import class_sums
from warpedit.lazy import Lazy
from warpedit.records import ClassEntry
from warpedit.tuning.base import light_training, train_base
from warpedit.tuning.encoder import Cache
from warpedit.tuning.learning import block_of, revise
from warpedit.tuning.plan import Plan
from warpedit.tuning.protection import find_bases, grow_masks, with_mask
from warpedit.tuning.samples import ItemSamples, Samples
from warpedit.tuning.turning import turned

logger = logging.getLogger(__name__)

# A base set is small if all its examples can have as many views as a shot within this many forward passes. It is
# then counted as shots are. A larger one has variety of its own, and enough examples to choose the head's settings.
_VIEW_BUDGET = 4000
MOST_ADDRESSED = 20_000  # base examples; past this they are pooled


def from_base(
    plan: Plan,
    backbone: nn.Module,
    catalogue: Catalogue,
    samples: Samples,
    cache: Cache | None = None,
    bases: Spaces | None = None,
) -> Snapshot:
    """`bases` may come from an earlier call on the same samples."""
    kind, count = plan.head.kind, len(samples.labels)
    founding = count * Head.views > _VIEW_BUDGET or bool(plan.head.options)
    views = max(1, min(kind.base_views, plan.views, _VIEW_BUDGET // count)) if founding else plan.views
    reader = plan.reader(backbone, cache)
    features = reader.features(samples, views if samples.augmented else 1, "Reading base examples", keep=False)
    examples = Examples().with_block(block_of(samples, features, catalogue, 0, founding))
    snapshot = revise(plan, Snapshot.empty(backbone), catalogue, examples)
    if count > MOST_ADDRESSED:
        logger.warning("Past %s base examples, single ones cannot be listed or corrected.", f"{MOST_ADDRESSED:,}")
        digests: list[list[str]] = [[] for _ in catalogue.entries]
        for digest, row in zip(samples.digests, samples.labels.tolist(), strict=True):
            digests[row].append(digest)
        pool = Pool(Lazy.of(snapshot.fitted_head()), digests, list(catalogue.row_of))
        snapshot = replace(snapshot, examples=Examples(pool=pool))
    return _protected(plan, snapshot, samples, cache or Cache(), bases)


def own_labels(backbone: Backbone) -> list[str]:
    if backbone.labels is None or len(backbone.labels) < 2:
        raise WarpeditError(
            "This checkpoint has no trained classes to keep. Give --base DATA to build a head, or --empty."
        )
    return backbone.labels


def from_own_classes(
    plan: Plan, backbone: Backbone, references: ItemSamples | Tensor | None, cache: Cache | None = None
) -> Snapshot:
    """The model's own head, with its answers on `references` protected. Their features do for a frozen backbone."""
    labels, cache = own_labels(backbone), cache or Cache()
    features = references
    if isinstance(features, ItemSamples):
        features = plan.reader(backbone, cache).features(features, 1, "Reading references")[:, 0]
    head = AppendedHead.on(*backbone.stock_head(), features, _made_up(plan, backbone))
    named = enumerate(zip(labels, imagenet.aliases(labels), strict=True))
    entries = [ClassEntry(id=i, name=name, session=0, builtin=True, aliases=more) for i, (name, more) in named]
    pool = Pool(Lazy.of(head), [[] for _ in labels], range(len(labels)))
    snapshot = revise(plan, Snapshot.empty(backbone), Catalogue(entries, len(entries)), Examples(pool=pool))
    if not isinstance(references, ItemSamples) or features is None:
        return snapshot
    answered = ItemSamples(references.items, head.logits(features).argmax(1).tolist(), backbone, references.seed)
    return _protected(plan, snapshot, answered, cache, None)


def _made_up(plan: Plan, backbone: Backbone) -> Tensor | None:
    if not isinstance(backbone, TextBackbone) or plan.layers:  # tuning would leave their features behind
        return None
    return surest(backbone.read_nonsense(), *(part.cpu() for part in backbone.stock_head()))


def train_on_base(plan: Plan, backbone: Backbone, samples: ItemSamples, epochs: int) -> None:
    """Train the last blocks of a backbone that no snapshot has yet, before anything is protected."""
    if not plan.layers:
        plan = Plan.make(backbone, backbone.probe(1), plan.head, "full", plan.tuning, plan.processes)
    classes, labels = samples.labels.unique(return_inverse=True)
    few = spread_over_classes(labels, 8 * len(classes))
    features = plan.reader(backbone).features(samples.subset(few), 1, "Reading base examples")
    sums, counts = class_sums(features, labels[few], len(classes))
    weights, means = list(plan.weights_in(backbone).values()), (sums / counts[:, None]).float()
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
    spaces = grow_masks(plan, reader, spaces, samples, snapshot.fitted_head(), chosen, tuning.score_batch)
    return replace(snapshot, spaces=Lazy.of(spaces))
