"""One `add`: new examples in, a report out, and a session unless something speaks against it."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence

from torch import Tensor

from warpedit.classifier.catalogue import Catalogue
from warpedit.classifier.fitting import left_out
from warpedit.classifier.metrics import scores
from warpedit.classifier.results import AddedClass, AddReport, Forgetting
from warpedit.classifier.snapshot import Snapshot
from warpedit.data.items import Items, checked, distinct
from warpedit.editing.answers import warn_if_stale
from warpedit.editing.correcting import described
from warpedit.editing.measuring import TestSet, best_rows, features_of
from warpedit.editing.start import samples_of
from warpedit.editing.version import Version, frozen_shares
from warpedit.errors import CheckFailed, WarpeditError, listing
from warpedit.heads import AppendedHead
from warpedit.heads.statistics import class_sums
from warpedit.tuning.encoder import Cache
from warpedit.tuning.learning import Lesson, learn

logger = logging.getLogger(__name__)

_MOST_ESTIMATED = 2048  # shots that the report leaves out in turn
_NEAREST = 3


def add(
    version: Version, items: Items, check: Items | None, max_drop: float | None, dry_run: bool, top_up: bool = False
) -> tuple[Version, AddReport]:
    if max_drop is not None and (check is None or not max_drop >= 0):
        raise WarpeditError("--max-drop takes a number of points, 0 or more, and needs --check DATA to measure on.")
    plan, before, number = version.plan, version.snapshot, version.session.number + 1
    old = before.catalogue
    catalogue = old.with_classes(items.names, number, top_up)
    for name, other in catalogue.near_twins(catalogue.names[len(old) :]):
        logger.warning("%r becomes a new class, separate from %r.", name, other)
    items = _unseen(distinct(checked(items)), before, catalogue)
    items.warn_of_skips()
    test = TestSet.of(check, catalogue) if check else None
    if test and not (test.rows(old) >= 0).any():
        raise WarpeditError("The --check data has nothing of the old classes, so it cannot show forgetting.")
    report = AddReport(
        session=None,
        classes=[],
        examples=[],
        skipped=len(items.skipped),
        frozen_share=version.session.frozen_share,
        frozen_of_freezable=version.session.frozen_of_freezable,
        forgetting="not measured",
        calibration_stale=bool(before.calibration and before.calibration.stale),
    )
    if not items.items:
        return version, report

    cache, samples = Cache(), samples_of(items, catalogue, before.backbone, version.origin.setup.seed)
    lesson = learn(plan, before, catalogue, samples, number, cache)
    after, accuracy, forgetting = lesson.snapshot, None, None
    report["classes"] = _class_reports(before, lesson, samples.labels)
    report["examples"] = described(after.catalogue, after.examples.table[-len(items) :])
    report["calibration_stale"] = bool(after.calibration and after.calibration.stale)
    if lesson.change:
        shares = frozen_shares(after.spaces())
        report["frozen_share"], report["frozen_of_freezable"] = shares["frozen_share"], shares["frozen_of_freezable"]
    if test:
        was, now = (best_rows(one, features_of(plan, one, test.items, cache)) for one in (before, after))
        accuracy = scores(catalogue, now, test.rows(catalogue))
        forgetting = _forgetting("check", catalogue, test.rows(old), was, now, test.origins, test.retired)
    elif isinstance(head := before.head(), AppendedHead) and len(head.references) and not plan.layers:
        # The stored features are what a frozen backbone would compute from the photos again.
        was, now = (best_rows(one, head.references) for one in (before, after))
        origins = [f"reference {items.noun} {index}" for index in range(len(was))]
        forgetting = _forgetting("reference", catalogue, was, was, now, origins, ())
    if forgetting:
        report["forgetting"] = forgetting
        if max_drop is not None and forgetting["drop"] > max_drop + 1e-9:
            raise CheckFailed(_over_the_limit(forgetting, max_drop), report)
    if dry_run:
        return version, report
    stored = {"classes": report["classes"]}  # the rest names the user's files
    summary = _summary(report["classes"], items.noun)
    version = version.then(after, "add", summary, change=lesson.change, report=stored, accuracy=accuracy)
    report["session"] = number
    warn_if_stale(after)
    return version, report


def _unseen(items: Items, snapshot: Snapshot, catalogue: Catalogue) -> Items:
    """Without those that their class already holds."""
    owners, given = defaultdict(list), {item.digest for item in items.items}
    for digest, class_id in snapshot.examples.held:
        if digest in given:
            owners[digest].append(catalogue.row_of[class_id])
    fresh, skipped, conflicts = [], list(items.skipped), []
    for item in items.items:
        if item.digest not in owners:
            fresh.append(item)
        elif catalogue.row(item.label or "") in owners[item.digest]:
            skipped.append(f"{item.origin}: already in {item.label!r}")
        else:
            owner = catalogue.entries[owners[item.digest][0]].name
            conflicts.append(f"{item.origin} is given for {item.label!r} and is in {owner!r}")
    if conflicts:
        raise WarpeditError(
            f"A {items.noun} can be in one class only. Leave these out, or `move` them:{listing(conflicts)}"
        )
    return Items(fresh, skipped)


def _class_reports(before: Snapshot, lesson: Lesson, labels: Tensor) -> list[AddedClass]:
    catalogue, added = lesson.snapshot.catalogue, labels.bincount()
    left = left_out(lesson.head, catalogue, lesson.features, labels, _MOST_ESTIMATED, base=False)
    tried, right = Counter(left.labels.tolist()), Counter(left.labels[left.logits.argmax(1) == left.labels].tolist())
    names = catalogue.unique_names
    return [
        AddedClass(
            id=catalogue.entries[row].id,
            name=names[row],
            new=row >= len(before.catalogue),
            added=int(added[row]),
            examples=catalogue.entries[row].examples,
            leave_one_out=right[row] / tried[row] if tried[row] else None,
            nearest=[names[other] for other in nearest],
        )
        for row, nearest in _nearest_classes(before, lesson.features, labels).items()
    ]


def _nearest_classes(before: Snapshot, features: Tensor, labels: Tensor) -> dict[int, list[int]]:
    """For each class in `labels`, the other rows that its mean shot scored highest on before the session."""
    present, places = labels.unique(return_inverse=True)
    if not len(before.catalogue):
        return {row: [] for row in present.tolist()}
    sums, counts = class_sums(features[:, :1], places, len(present))
    count, means = min(_NEAREST + 1, len(before.catalogue)), (sums / counts[:, None]).float()
    ranked = (others for part in means.split(1024) for others in before.readout(part).topk(count).indices.tolist())
    pairs = zip(present.tolist(), ranked, strict=True)
    return {row: [other for other in others if other != row][:_NEAREST] for row, others in pairs}


def _forgetting(
    source: str,
    catalogue: Catalogue,
    truth: Tensor,
    was: Tensor,
    now: Tensor,
    origins: list[str],
    retired: Sequence[str],
) -> Forgetting:
    count, names = int((truth >= 0).sum()), catalogue.unique_names
    before, after = (int((answers == truth).sum()) / count for answers in (was, now))
    lost = ((was == truth) & (now != truth)).nonzero()[:, 0].tolist()
    return {
        "measured_on": source,
        "count": count,
        "before": before,
        "after": after,
        "drop": 100 * (before - after),
        "taken": [{"input": origins[i], "label": names[truth[i]], "taken_by": names[now[i]]} for i in lost],
        "retired": list(retired),
    }


def _over_the_limit(forgetting: Forgetting, max_drop: float) -> str:
    taken = [f"{one['taken_by']!r} took {one['input']} from {one['label']!r}" for one in forgetting["taken"]]
    return (
        f"Accuracy on the old classes would fall by {forgetting['drop']:.1f} points, and the limit is "
        f"{max_drop:g}. Nothing was changed. Give examples that tell these classes apart, or raise --max-drop:"
        + listing(taken, most=30)
    )


def _summary(classes: list[AddedClass], noun: str) -> str:
    names = ", ".join(one["name"] for one in classes[:5]) + (f" and {len(classes) - 5} more" if classes[5:] else "")
    count = sum(one["added"] for one in classes)
    return f"Added {count} {noun}{'s' * (count != 1)}: {names}"
