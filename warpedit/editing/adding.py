"""One `add`: new examples in, a report out, and a session unless something speaks against it."""

import logging
from collections.abc import Sequence

import numpy as np

from warpedit.catalogue.changes import counted
from warpedit.catalogue.classes import Classes
from warpedit.catalogue.classifier import Classifier
from warpedit.catalogue.metrics import added_classes, scores
from warpedit.catalogue.results import AddedClass, AddReport, Forgetting, Scores
from warpedit.data.items import Items, checked, distinct
from warpedit.editing.answers import warn_if_stale
from warpedit.editing.learners import Labelled, Learner, learner_of
from warpedit.editing.measuring import TestSet
from warpedit.editing.start import check_time_budget
from warpedit.editing.version import Version
from warpedit.errors import CheckFailed, WarpeditError, listing
from warpedit.records import LARGE_SESSION
from warpedit.snapshot import Snapshot

logger = logging.getLogger(__name__)


def add(
    version: Version,
    items: Items,
    check: Items | None,
    max_drop: float | None,
    dry_run: bool,
    top_up: bool = False,
    time_budget: float | None = None,
) -> tuple[Version, AddReport]:
    learner = _learner(version, time_budget)
    if max_drop is not None and (check is None or not max_drop >= 0):
        raise WarpeditError("`max_drop` takes a number of points, 0 or more, and needs `check` data to measure on.")
    before = version.snapshot
    classes = before.classes.with_classes(items.names, version.next_number, top_up)
    items = _uncounted(distinct(checked(items)), before.classifier, classes)
    items.warn_of_skips()
    test = TestSet.of(check, classes) if check else None
    if test and not (test.rows(before.classes) >= 0).any():
        raise WarpeditError("The `check` data has nothing of the old classes, so it cannot show forgetting.")
    if not items.items:
        return version, _report(version, before, [], len(items.skipped))

    examples = Labelled.by_name(classes, items)
    result = learner.learn(before, examples, version.next_number)
    after = result.snapshot
    report = _report(version, after, added_classes(before.classifier, result.untuned), len(items.skipped))
    report["examples"] = after.classifier.describe(after.classifier.examples.newest)
    report["adaptation"] = result.choice
    _suggest_tuning(version, examples)
    accuracy = None
    if test:
        forgetting, accuracy = _on_check_data(learner, before, after, test)
        report["forgetting"] = forgetting
        if max_drop is not None and forgetting["drop"] > max_drop + 1e-9:
            raise CheckFailed(_over_the_limit(forgetting, max_drop), report)
    elif after.backbone is before.backbone and len(after.classifier.head.references):
        report["forgetting"] = _on_references(before.classifier, after.classifier, items.noun)
    if dry_run:
        return version, report

    stored = {"classes": report["classes"]}  # the rest names the user's files
    summary = _summary(report["classes"], items.noun)
    summary += f"; {result.choice}" if result.choice else ""
    origin = version.origin.after(version.workspace, result)
    version = version.then(
        after, "add", summary, change=result.change, report=stored, accuracy=accuracy, origin=origin, white=items.white
    )
    report["session"] = version.session.number
    warn_if_stale(after.classifier)
    return version, report


def _learner(version: Version, time_budget: float | None) -> Learner:
    learner = learner_of(version.origin)
    if time_budget is None:
        return learner
    check_time_budget(time_budget)
    if learner.plan is None or version.backbone.kind != "image":
        raise WarpeditError(
            "`time_budget` is for training on many photos, which this workspace never does. Leave it out."
        )
    return learner.with_tuning(time_budget=time_budget)


def _suggest_tuning(version: Version, examples: Labelled) -> None:
    """Where the backbone is frozen by default, and this session is large enough to have improved it."""
    setup = version.origin.setup
    needs_reference = not setup.spec.kind.from_examples
    by_default = needs_reference or version.started_empty
    able = setup.tune == "none" and setup.spec.kind.tunable and version.backbone.kind == "image"
    if by_default and able and LARGE_SESSION.holds(examples.rows):
        logger.warning(
            "This session is large enough to have gained from tuning, which often adds several points of accuracy. "
            'The backbone of this workspace is frozen. To try it, start another with `tune="warp"`%s.',
            " and `reference`" if needs_reference else "",
        )


def _uncounted(items: Items, classifier: Classifier, classes: Classes) -> Items:
    """Without those that their class already holds."""
    owners = classifier.examples.owners([item.digest for item in items.items])
    fresh = []
    skipped = list(items.skipped)
    conflicts = []
    for item in items.items:
        if item.digest not in owners:
            fresh.append(item)
        elif classes.entry(item.label or "").id in owners[item.digest]:
            skipped.append(f"{item.origin}: already in {item.label!r}")
        else:
            owner = classes.name_of(owners[item.digest][0])
            conflicts.append(f"{item.origin} is given for {item.label!r} and is in {owner!r}")
    if conflicts:
        raise WarpeditError(
            f"A {items.noun} can be in one class only. Leave these out, or `move` them:{listing(conflicts)}"
        )
    return Items(fresh, skipped)


def _report(version: Version, after: Snapshot, classes: list[AddedClass], skipped: int) -> AddReport:
    shares = version.frozen_shares(after)
    calibration = after.classifier.calibration
    return AddReport(
        session=None,
        classes=classes,
        examples=[],
        skipped=skipped,
        frozen_share=shares.frozen_share,
        frozen_of_freezable=shares.frozen_of_freezable,
        forgetting="not measured",
        calibration_stale=bool(calibration and calibration.stale),
        adaptation=None,
    )


def _on_check_data(learner: Learner, before: Snapshot, after: Snapshot, test: TestSet) -> tuple[Forgetting, Scores]:
    vectors_under = learner.reader(test.items)
    was = before.classifier.best_rows(vectors_under(before.backbone))
    now = after.classifier.best_rows(vectors_under(after.backbone))
    forgetting = _forgetting("check", after.classes, test.rows(before.classes), was, now, test.origins, test.retired)
    return forgetting, scores(after.classes, now, test.rows(after.classes))


def _on_references(before: Classifier, after: Classifier, noun: str) -> Forgetting:
    """The stored vectors are what an unchanged backbone would compute from the inputs again."""
    references = after.head.references
    was = before.best_rows(references)
    # The rows were fitted to spare these very inputs, so the classes just taught are judged by rows that were not.
    takers = after.head.reference_takers()
    taught = after.classes.rows_of(after.examples.blocks[-1].class_ids)
    now = np.where(np.isin(takers, taught), takers, after.best_rows(references))
    origins = [f"reference {noun} {index}" for index in range(len(was))]
    return _forgetting("reference", after.classes, was, was, now, origins, ())


def _forgetting(
    source: str,
    classes: Classes,
    truth: np.ndarray,
    was: np.ndarray,
    now: np.ndarray,
    origins: list[str],
    retired: Sequence[str],
) -> Forgetting:
    count = int((truth >= 0).sum())
    before = int((was == truth).sum()) / count
    after = int((now == truth).sum()) / count
    name = classes.unique_name
    lost = np.flatnonzero((was == truth) & (now != truth))
    return {
        "measured_on": source,
        "count": count,
        "before": before,
        "after": after,
        "drop": 100 * (before - after),
        "taken": [{"input": origins[i], "label": name(truth[i]), "taken_by": name(now[i])} for i in lost],
        "retired": list(retired),
    }


def _over_the_limit(forgetting: Forgetting, max_drop: float) -> str:
    taken = [f"{one['taken_by']!r} took {one['input']} from {one['label']!r}" for one in forgetting["taken"]]
    return (
        f"Accuracy on the old classes would fall by {forgetting['drop']:.1f} points, and the limit is "
        f"{max_drop:g}. Nothing was changed. Give examples that tell these classes apart, or raise `max_drop`:"
        + listing(taken, most=30)
    )


def _summary(classes: list[AddedClass], noun: str) -> str:
    names = ", ".join(one["name"] for one in classes[:5]) + (f" and {len(classes) - 5} more" if classes[5:] else "")
    return f"Added {counted(sum(one['added'] for one in classes), noun)}: {names}"
