"""One `add`: new photos in, a report out, and a session unless something speaks against it."""

import logging
from collections import defaultdict
from typing import Any

from torch import Tensor

from warpedit.data.items import Items, checked, distinct
from warpedit.editing.answers import TestSet, best_rows, features_of, score, warn_if_stale
from warpedit.editing.start import digests_by_class
from warpedit.editing.state import State
from warpedit.errors import CheckFailed, WarpeditError, listing
from warpedit.heads import AppendedHead, Head
from warpedit.rotation.summary import summarise
from warpedit.sessions.encoder import Memo
from warpedit.sessions.metrics import leave_one_out, nearest_classes
from warpedit.sessions.samples import ItemSamples
from warpedit.store.catalogue import Catalogue

logger = logging.getLogger(__name__)

NOT_MEASURED = "not measured"


def add(state: State, photos: Items, check: Items | None, max_drop: float | None, dry_run: bool) -> dict[str, Any]:
    if max_drop is not None and (check is None or not max_drop >= 0):
        raise WarpeditError("--max-drop takes a number of points, 0 or more, and needs --check DATA to measure on.")
    old, before, current = state.catalogue, state.head, state.workspace.current
    catalogue = old.with_classes(photos.names, current.number + 1)
    for name, other in catalogue.near_twins(catalogue.names[len(old) :]):
        logger.warning("%r becomes a new class, separate from %r.", name, other)
    photos = _unseen(distinct(checked(photos)), old)
    photos.warn_of_skips()
    test = TestSet.of(check, catalogue) if check else None
    if test and not (test.rows(old) >= 0).any():
        raise WarpeditError("The --check data has no photos of the old classes, so it cannot show forgetting.")
    report: dict[str, Any] = {
        "session": None,
        "classes": [],
        "skipped": len(photos.skipped),
        "frozen_share": current.frozen_share,
        "forgetting": NOT_MEASURED,
        "calibration_stale": bool(state.calibration and state.calibration.stale),
    }
    if not photos.items:
        return report

    with state.transaction():
        state.load_protection()
        memo = Memo() if state.learner.layers else None
        if test:
            features = features_of(state, test.photos, memo)
            was = best_rows(state, features)
        rows = [catalogue.row(photo.label or "") for photo in photos.items]
        samples = ItemSamples(photos.items, rows, state.backbone, state.workspace.manifest.setup.seed)
        result = state.learner.fit_session(samples)
        state.catalogue = catalogue.with_photos(digests_by_class(photos.items))
        state.make_calibration_stale()

        report["classes"] = _class_reports(state.catalogue, before, result.features, samples.labels)
        report["calibration_stale"] = state.calibration is not None
        if state.learner.protection:
            report["frozen_share"] = summarise(state.learner.protection.spaces, {}).frozen_share
        accuracy = None
        if test:
            now = best_rows(state, features_of(state, test.photos, memo) if memo else features)
            accuracy = score(catalogue, now, test.rows(catalogue))
            origins = [photo.origin for photo in test.photos]
            report["forgetting"] = _forgetting("check", catalogue, test.rows(old), was, now, origins)
        elif isinstance(before, AppendedHead) and len(before.references) and not state.learner.layers:
            # The stored features are what a frozen backbone would compute from the photos again.
            was, now = before.logits(before.references).argmax(1), best_rows(state, before.references)
            origins = [f"reference photo {index}" for index in range(len(was))]
            report["forgetting"] = _forgetting("reference", catalogue, was, was, now, origins)

        if max_drop is not None and report["forgetting"]["drop"] > max_drop + 1e-9:
            raise CheckFailed(_over_the_limit(report["forgetting"], max_drop), report)
        if not dry_run:
            stored = {"classes": report["classes"]}  # the rest names the user's files
            report["session"] = state.commit("add", _summary(report["classes"]), report=stored, accuracy=accuracy)
            warn_if_stale(state)
    return report


def _unseen(photos: Items, catalogue: Catalogue) -> Items:
    """Without the photos that their class already holds."""
    owners = defaultdict(list)
    for entry in catalogue.entries:
        for digest in entry.photos:
            owners[digest].append(entry.name)
    items, skipped, conflicts = [], list(photos.skipped), []
    for photo in photos.items:
        if photo.digest not in owners:
            items.append(photo)
        elif photo.label in owners[photo.digest]:
            skipped.append(f"{photo.origin}: already in {photo.label!r}")
        else:
            conflicts.append(f"{photo.origin} is given for {photo.label!r} and is in {owners[photo.digest][0]!r}")
    if conflicts:
        raise WarpeditError(f"A photo can be in one class only. Leave these out:{listing(conflicts)}")
    return Items(items, skipped)


def _class_reports(catalogue: Catalogue, before: Head, features: Tensor, labels: Tensor) -> list[dict[str, Any]]:
    estimates, names, added = leave_one_out(before, features, labels), catalogue.unique_names, labels.bincount()
    return [
        {
            "id": catalogue.entries[row].id,
            "name": names[row],
            "new": row >= len(before),
            "added": int(added[row]),
            "examples": catalogue.entries[row].examples,
            "leave_one_out": estimates.get(row),
            "nearest": [names[other] for other in nearest],
        }
        for row, nearest in nearest_classes(before, features, labels).items()
    ]


def _forgetting(
    source: str, catalogue: Catalogue, truth: Tensor, was: Tensor, now: Tensor, origins: list[str]
) -> dict[str, Any]:
    """On the photos of old classes. `before` and `after` are fractions, and `drop` is in points."""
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
    }


def _over_the_limit(forgetting: dict[str, Any], max_drop: float) -> str:
    taken = [f"{one['taken_by']!r} took {one['input']} from {one['label']!r}" for one in forgetting["taken"]]
    return (
        f"Accuracy on the old classes would fall by {forgetting['drop']:.1f} points, and the limit is "
        f"{max_drop:g}. Nothing was changed. Give photos that tell these classes apart, or raise --max-drop:"
        + listing(taken, most=30)
    )


def _summary(classes: list[dict[str, Any]]) -> str:
    names = ", ".join(one["name"] for one in classes[:5]) + (f" and {len(classes) - 5} more" if classes[5:] else "")
    return f"Added {sum(one['added'] for one in classes)} photos: {names}"
