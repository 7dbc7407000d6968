"""The session loop: from one snapshot to the next. The editor, `SessionTrainer` and the benchmarks all call it.

Nothing here changes its arguments, so a failure at any point needs no undoing.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from warpedit.classifier.catalogue import Catalogue
from warpedit.classifier.examples import Block, Examples
from warpedit.classifier.rounding import rounded
from warpedit.classifier.snapshot import Snapshot
from warpedit.classifier.unknown import judged
from warpedit.heads import Head
from warpedit.lazy import Lazy
from warpedit.runtime import return_freed_memory
from warpedit.tuning.change import Change
from warpedit.tuning.encoder import Cache
from warpedit.tuning.plan import Plan
from warpedit.tuning.protection import grow_masks
from warpedit.tuning.samples import Samples
from warpedit.tuning.steps import tune
from warpedit.tuning.twins import twin


@dataclass(frozen=True)
class Lesson:
    snapshot: Snapshot
    change: Change | None
    losses: list[float]  # at each tuning step
    # As they were before tuning, which has seen every shot and so would flatter an estimate made from them.
    features: Tensor
    head: Head


def learn(
    plan: Plan, before: Snapshot, catalogue: Catalogue, samples: Samples, session: int, cache: Cache | None = None
) -> Lesson:
    """Count these shots, tune against the head held fixed, and grow the masks.

    `catalogue` is that of `before` with any new classes after it, and the samples' labels are its rows.
    """
    cache, views = cache or Cache(), plan.views if samples.augmented else 1
    features = plan.reader(before.backbone, cache).features(samples, views, "Reading examples")
    block = block_of(samples, features, catalogue, session)
    earlier = _with_names(plan, before, catalogue, before.examples)
    examples = earlier.with_block(block)
    catalogue = catalogue.counted(class_id for _, class_id in examples.held)
    head = untuned = plan.head.extended(before.head(), catalogue, examples)
    if not plan.layers or len(head) < 2:
        return Lesson(with_head(before, catalogue, examples, head), None, [], features, head)

    spaces, tuner = before.spaces(), plan.tuner(before.backbone, cache)
    losses, layers = tune(plan, tuner, spaces, samples, head), plan.layers_in(before.backbone)
    change = Change.between(layers, plan.layers_in(tuner.model), spaces, plan.compact)
    backbone = twin(before.backbone, change.added_to(layers, plan.weights_in(before.backbone)))
    reader = plan.reader(backbone, cache)
    if plan.tuning.refresh:
        fresh = reader.features(samples, views, "Refreshing")
        examples = earlier.with_block(block_of(samples, fresh, catalogue, session))
        head = plan.head.extended(before.head(), catalogue, examples)
    if spaces:
        spaces = grow_masks(plan, reader, spaces, samples, head, range(len(samples.labels)), 1)
    after = with_head(replace(before, backbone=backbone, spaces=Lazy.of(spaces)), catalogue, examples, head, True)
    return_freed_memory()  # tuning goes through many buffers of the weights' size
    return Lesson(after, change, losses, features, untuned)


def revise(plan: Plan, before: Snapshot, catalogue: Catalogue, examples: Examples) -> Snapshot:
    """After a correction: the head is fitted again from the examples, and the backbone stays as it is."""
    catalogue = catalogue.counted(class_id for _, class_id in examples.held)
    examples = _with_names(plan, before, catalogue, examples)
    return with_head(before, catalogue, examples, plan.head.fitted(catalogue, examples))


def with_head(
    before: Snapshot, catalogue: Catalogue, examples: Examples, head: Head | None, tuned: bool = False
) -> Snapshot:
    if head is None:
        return replace(Snapshot.empty(before.backbone), catalogue=catalogue, examples=examples, spaces=before.spaces)
    after = replace(before, catalogue=catalogue, examples=examples, head=Lazy.of(head), readout=head.module)
    return judged(after, tuned)


def block_of(samples: Samples, features: Tensor, catalogue: Catalogue, session: int, founding: bool = False) -> Block:
    class_ids = [catalogue.entries[row].id for row in samples.labels.tolist()]
    return Block(rounded(features), class_ids, samples.digests, samples.sources(), session, founding)


def _with_names(plan: Plan, before: Snapshot, catalogue: Catalogue, examples: Examples) -> Examples:
    read = plan.head.name_reader(before.backbone)
    return examples.with_names(catalogue.names, read) if read else examples
