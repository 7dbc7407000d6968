"""The session loop: from one snapshot to the next. The editor, `SessionTrainer` and the benchmarks all call it.

Nothing here changes its arguments, so a failure at any point needs no undoing.
"""

from torch import Tensor

from warpedit.catalogue import changes
from warpedit.catalogue.classes import Classes
from warpedit.catalogue.examples import Block
from warpedit.lazy import Lazy
from warpedit.runtime import return_freed_memory
from warpedit.snapshot import SessionResult, Snapshot
from warpedit.tuning.change import Change
from warpedit.tuning.encoder import Cache
from warpedit.tuning.plan import Plan
from warpedit.tuning.protection import grow_masks
from warpedit.tuning.samples import Samples
from warpedit.tuning.steps import tune
from warpedit.tuning.twins import twin


def learn(
    plan: Plan, before: Snapshot, classes: Classes, samples: Samples, session: int, cache: Cache | None = None
) -> SessionResult:
    """Count these shots, tune against the head held fixed, and grow the masks.

    `classes` are those of `before` with any new ones after them, and the samples' labels are their rows.
    """
    cache = cache or Cache()
    views = plan.views if samples.augmented else 1
    features = plan.reader(before.backbone, cache).features(samples, views, "Reading examples")
    block = block_of(samples, features, classes, session)
    untuned = changes.extended(before.classifier, classes, block, before.read_names)
    if not plan.layers or len(classes) < 2:
        return SessionResult(before.with_classifier(changes.built(untuned)), untuned)

    spaces = before.spaces()
    tuner = plan.tuner(before.backbone, cache)
    losses = tune(plan, tuner, spaces, samples, untuned.head)
    layers = plan.layers_in(before.backbone)
    change = Change.between(layers, plan.layers_in(tuner.model), spaces, plan.compact)
    backbone = twin(before.backbone, change.added_to(layers, plan.weights_in(before.backbone)))
    reader = plan.reader(backbone, cache)
    classifier = untuned
    if plan.tuning.refresh:
        block = block_of(samples, reader.features(samples, views, "Refreshing"), classes, session)
        classifier = changes.extended(before.classifier, classes, block, before.read_names)
    if spaces:
        spaces = grow_masks(plan, reader, spaces, samples, classifier.head, range(len(samples.labels)), 1)
    after = Snapshot(backbone, changes.built(classifier), Lazy.of(spaces))
    return_freed_memory()  # tuning goes through many buffers of the weights' size
    return SessionResult(after, untuned, change, losses)


def block_of(samples: Samples, features: Tensor, classes: Classes, session: int, founding: bool = False) -> Block:
    class_ids = classes.ids[samples.labels.numpy()]
    return Block.of(features.numpy(), class_ids, session, samples.digests, samples.sources(), founding=founding)
