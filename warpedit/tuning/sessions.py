"""From one snapshot to the next. The editor, `SessionTrainer` and the benchmarks all call this.

Nothing here changes its arguments, so a failure at any point needs no undoing.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from warpedit.catalogue import changes
from warpedit.catalogue.classes import Classes
from warpedit.catalogue.classifier import Classifier
from warpedit.catalogue.examples import Block, Drift
from warpedit.encoders.backbone import Backbone
from warpedit.lazy import Lazy
from warpedit.records import LARGE_SESSION
from warpedit.runtime import return_freed_memory
from warpedit.snapshot import SessionResult, Snapshot, Spaces
from warpedit.tuning import few_shot
from warpedit.tuning.adapting import MAP_VIEWS, Adaptation, adapt
from warpedit.tuning.change import Change
from warpedit.tuning.drift import fit_drift, with_errors
from warpedit.tuning.features import Cache
from warpedit.tuning.plan import Plan
from warpedit.tuning.protection import find_bases, grow_masks, with_mask
from warpedit.tuning.samples import SIDEWAYS, ItemSamples, Samples
from warpedit.tuning.trial import classes_with_no_up

_MOST_STILL = 512  # stored vectors that hold a few shots' drift back


def adapted_to_base(
    plan: Plan, backbone: Backbone, classes: Classes, samples: ItemSamples, cache: Cache | None = None
) -> Adaptation:
    """What pays for a first session. It is the backbone as it is, unless the session is large."""
    before = Snapshot.empty(backbone, plan.head)
    if not _adapts(plan, before, samples):
        return Adaptation(backbone)
    return adapt(plan, before, classes, samples, cache or Cache())


def from_base(
    plan: Plan,
    backbone: nn.Module,
    classes: Classes,
    samples: Samples,
    cache: Cache | None = None,
    bases: Spaces | None = None,
) -> Snapshot:
    """Session 0, with a new head. `bases` may come from an earlier call on the same samples."""
    samples = _all_turned(samples, plan.tuning.turned)
    views, founding = changes.base_views(plan.head, len(samples.labels), _views(plan, samples))
    features = plan.reader(backbone, cache).features(samples, views, "Reading base examples", keep=False)
    snapshot = Snapshot.empty(backbone, plan.head).taught(classes, _block(samples, features, classes, 0, founding))
    return _protected(plan, snapshot, samples, cache or Cache(), bases)


def from_own_classes(
    plan: Plan, backbone: Backbone, references: ItemSamples | None, cache: Cache | None = None
) -> Snapshot:
    """Session 0, with the model's own head, and with its answers on `references` protected."""
    if references is None:
        return Snapshot.of_own_classes(backbone, None, frozen=not plan.layers)
    cache = cache or Cache()
    vectors = plan.reader(backbone, cache).features(references, 1, "Reading references")[:, 0].numpy()
    snapshot = Snapshot.of_own_classes(backbone, vectors, frozen=not plan.layers)
    answered = replace(references, rows=snapshot.classifier.best_rows(vectors).tolist())
    return _protected(plan, snapshot, answered, cache)


def learn(
    plan: Plan, before: Snapshot, classes: Classes, samples: Samples, session: int, cache: Cache | None = None
) -> SessionResult:
    """Count these examples, tune the backbone, move all stored vectors to match, and grow the masks.

    Args:
        plan: The workspace's.
        before: The state before the session.
        classes: Those of `before`, and then any new ones.
        samples: Their labels are rows of `classes`.
        session: The number that the session will have.
        cache: Work that other calls have done, or may use.
    """
    cache = cache or Cache()
    if not len(before.classes) and not before.spaces():
        result = _first_session(plan, before, classes, samples, session, cache)
    else:
        samples = _turned_where_fit(plan, before, samples, cache)
        later = _large_session if len(before.classes) and _adapts(plan, before, samples) else _few_shot_session
        result = _with_grown_masks(plan, later(plan, before, classes, samples, session, cache), samples, cache)
    return_freed_memory()  # tuning goes through many buffers of the weights' size
    return result


def _adapts(plan: Plan, before: Snapshot, samples: Samples) -> bool:
    """Examples that an old workspace summed up have no vectors to recall or to move, so it takes only small steps."""
    able = bool(plan.layers) and plan.tuning.time_budget != 0 and not before.classifier.examples.pooled
    return able and samples.augmented and LARGE_SESSION.holds(samples.labels.tolist())


def _first_session(
    plan: Plan, before: Snapshot, classes: Classes, samples: Samples, session: int, cache: Cache
) -> SessionResult:
    """The first examples of an empty workspace are its base set."""
    found = Adaptation(before.backbone)
    if isinstance(samples, ItemSamples):
        found = adapted_to_base(plan, before.backbone, classes, samples, cache)
    samples = _all_turned(samples, found.turned)
    result = _with_adaptation(plan, before, classes, samples, session, cache, found)
    return result._replace(snapshot=_protected(plan, result.snapshot, samples, cache), turned=found.turned)


def _large_session(
    plan: Plan, before: Snapshot, classes: Classes, samples: Samples, session: int, cache: Cache
) -> SessionResult:
    assert isinstance(samples, ItemSamples)
    found = adapt(plan, before, classes, samples, cache)
    return _with_adaptation(plan, before, classes, samples, session, cache, found)


def _with_adaptation(
    plan: Plan, before: Snapshot, classes: Classes, samples: Samples, session: int, cache: Cache, found: Adaptation
) -> SessionResult:
    if found.backbone is before.backbone:
        counted = _counted(plan, before, classes, samples, session, cache)
        return SessionResult(before.with_classifier(changes.built(counted)), counted, choice=found.choice)

    change = Change.between(before.backbone, found.backbone, plan.layers, found.spaces, plan.compact)
    after = replace(before, backbone=change.applied_to(before.backbone, plan.layers))
    views = min(MAP_VIEWS, _views(plan, samples))
    was = plan.reader(before.backbone, cache).features(samples, views, "Reading examples")
    if plan.tuning.drift:
        reader = plan.reader(after.backbone, cache)
        old = [was.flatten(0, 1)]
        new = [reader.features(samples, views, "Refreshing").flatten(0, 1)]
        if found.replay:  # a made-up input weighs as much as a photo with its views
            old += [found.replay.features] * views
            new += [found.replay.features_under(reader)] * views
        after = _drifted(after, fit_drift(torch.cat(old), torch.cat(new)), found.errors)
    after = after.with_classifier(changes.built(_counted(plan, after, classes, samples, session, cache)))
    untuned = changes.extended(before.classifier, classes, _block(samples, was, classes, session), before.read_names)
    return SessionResult(after, untuned, change, choice=found.choice)


def _few_shot_session(
    plan: Plan, before: Snapshot, classes: Classes, samples: Samples, session: int, cache: Cache
) -> SessionResult:
    """A few steps against the head, which is held fixed."""
    untuned = _counted(plan, before, classes, samples, session, cache)
    if not plan.layers or len(classes) < 2:
        return SessionResult(before.with_classifier(changes.built(untuned)), untuned)

    tuner = plan.tuner(before.backbone, cache)
    losses = few_shot.tune(plan, tuner, before.spaces(), samples, untuned.head)
    change = Change.between(before.backbone, tuner.model, plan.layers, before.spaces(), plan.compact)
    after = replace(before, backbone=change.applied_to(before.backbone, plan.layers))
    classifier = untuned
    if plan.tuning.refresh:
        if plan.tuning.drift:
            was, now = (_features(plan, one.backbone, samples, cache) for one in (before, after))
            after = _drifted(after, fit_drift(was, now, _protected_vectors(before.classifier)))
        classifier = _counted(plan, after, classes, samples, session, cache)
    return SessionResult(after.with_classifier(changes.built(classifier)), untuned, change, losses)


def _protected_vectors(classifier: Classifier) -> np.ndarray | None:
    """A sample of the inputs that the masks were grown for."""
    if not len(classifier.classes):
        return None
    vectors = [classifier.head.references[:_MOST_STILL]]
    if len(classifier.examples):
        vectors.append(classifier.examples.plain(classifier.examples.shuffled[:_MOST_STILL]))
    if classifier.examples.pooled:
        vectors.append(classifier.head.landmarks()[:_MOST_STILL])
    return np.concatenate(vectors)


def _drifted(snapshot: Snapshot, drift: Drift, errors: np.ndarray | None = None) -> Snapshot:
    """With all stored vectors moved. The held-out ones also get errors like `errors`, if those are known."""
    classifier = snapshot.classifier.drifted(drift)
    held_out = snapshot.classifier.held_out
    if errors is not None and len(held_out):
        rough = with_errors(drift, errors, held_out.plain(held_out.places))
        classifier = classifier.changed(held_out=held_out.drifted(rough))
    return snapshot.with_classifier(classifier)


def _views(plan: Plan, samples: Samples) -> int:
    return plan.views if samples.augmented else 1


def _features(plan: Plan, backbone: nn.Module, samples: Samples, cache: Cache) -> Tensor:
    return plan.reader(backbone, cache).features(samples, _views(plan, samples), "Reading examples")


def _counted(
    plan: Plan, snapshot: Snapshot, classes: Classes, samples: Samples, session: int, cache: Cache
) -> Classifier:
    """The snapshot's classifier with these examples, as its backbone sees them. It is not yet built."""
    block = _block(samples, _features(plan, snapshot.backbone, samples, cache), classes, session)
    return changes.extended(snapshot.classifier, classes, block, snapshot.read_names)


def _block(samples: Samples, features: Tensor, classes: Classes, session: int, founding: bool = False) -> Block:
    class_ids = classes.ids[samples.labels.numpy()]
    return Block.of(features.numpy(), class_ids, session, samples.digests, samples.sources(), founding=founding)


def _all_turned(samples: Samples, turned: bool) -> Samples:
    return replace(samples, turned=set(samples.rows)) if turned and isinstance(samples, ItemSamples) else samples


def _turned_where_fit(plan: Plan, before: Snapshot, samples: Samples, cache: Cache) -> Samples:
    """Where the base set had no up, later classes are turned too, except for those that show one."""
    if not (plan.tuning.turned and isinstance(samples, ItemSamples)):
        return samples
    features = plan.reader(before.backbone, cache).features(samples, [0, SIDEWAYS], "Trying turns")
    return replace(samples, turned=classes_with_no_up(samples.labels, features[:, 0], features[:, 1]))


def _with_grown_masks(plan: Plan, result: SessionResult, samples: Samples, cache: Cache) -> SessionResult:
    after = result.snapshot
    if not after.spaces() or len(after.classes) < 2:
        return result
    spaces = grow_masks(plan, plan.reader(after.backbone, cache), after.spaces(), samples, after.classifier.head)
    return result._replace(snapshot=replace(after, spaces=Lazy.of(spaces)))


def _protected(plan: Plan, snapshot: Snapshot, samples: Samples, cache: Cache, bases: Spaces | None = None) -> Snapshot:
    """With bases for the tuned layers, and the coordinates frozen that the head needs to classify `samples`."""
    if plan.tune != "warp":
        return snapshot
    reader = plan.reader(snapshot.backbone, cache)
    bases = bases or find_bases(plan, reader, samples)
    spaces: Spaces = {name: with_mask(space, torch.zeros_like(space.mask)) for name, space in bases.items()}
    spaces = grow_masks(plan, reader, spaces, samples, snapshot.classifier.head, plan.tuning.score_batch)
    return replace(snapshot, spaces=Lazy.of(spaces))
