"""`calibrate` and `reject`: the inputs that say where "unknown" begins."""

from collections.abc import Sequence
from typing import Any

from warpedit.catalogue import changes
from warpedit.catalogue.examples import NO_CLASS, Block
from warpedit.catalogue.metrics import scores
from warpedit.catalogue.results import Rejected
from warpedit.data.items import NOUNS, Item, Items, checked
from warpedit.editing.learners import block_of
from warpedit.editing.measuring import TestSet
from warpedit.editing.version import Version


def calibrate(
    version: Version, items: Items | None, negatives: Items | None, reject_rate: float
) -> tuple[Version, dict[str, Any]]:
    """From held-out `items`, or else from those of an earlier call, or else from the examples, each left out."""
    before = version.classifier
    before.require_classes()
    changes.check_reject_rate(reject_rate, negatives is not None)
    test = TestSet.of(items, before.classes) if items else None
    strangers = _checked_once(negatives) if negatives else []
    after, report = changes.calibrate(
        before,
        reject_rate,
        version.next_number,
        held_out=_block(version, test.items, test.ids) if test else None,
        negatives=_block(version, strangers, [NO_CLASS] * len(strangers)) if strangers else None,
        called=[item.origin for item in strangers],
    )
    vectors, rows = after.held_out_inputs()
    accuracy = scores(after.classes, after.best_rows(vectors), rows) if test else None
    inputs = f"{NOUNS[version.backbone.kind]}s" if len(rows) >= changes.FEWEST_HELD_OUT else "left-out examples"
    summary = f"Calibrated on {report['count']} {inputs}"
    summary += f" and {report['negatives']} negatives" if report["negatives"] else ""
    return version.with_classifier(after, "calibrate", summary, report=report, accuracy=accuracy), report


def reject(version: Version, items: Items, label: str | None) -> tuple[Version, Rejected]:
    class_id = NO_CLASS if label is None else version.classifier.classes.entry(label).id
    given = _checked_once(items)
    block = _block(version, given, [class_id] * len(given))
    after, report = changes.reject(version.classifier, block, [item.origin for item in given], version.next_number)
    report["skipped"] += len(items) - len(given)
    if report["session"] is None:
        return version, report
    return version.with_classifier(after, "reject", report["summary"]), report


def _checked_once(items: Items) -> list[Item]:
    """Without repeats."""
    items = checked(items)
    items.warn_of_skips()
    return list({item.digest: item for item in items.items}.values())


def _block(version: Version, items: Sequence[Item], class_ids: Sequence[int]) -> Block:
    vectors = version.embedder.plain(items, "Reading inputs")
    return block_of(items, vectors[:, None], class_ids, version.next_number)
