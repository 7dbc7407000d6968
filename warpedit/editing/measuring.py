"""Accuracy on labelled data."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from warpedit.catalogue.classes import Classes
from warpedit.catalogue.metrics import evaluated
from warpedit.catalogue.results import Evaluation
from warpedit.data.items import Item, Items, checked
from warpedit.editing.version import Version
from warpedit.errors import WarpeditError
from warpedit.store.index import revealed

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TestSet:
    """Checked items with the id of each one's class. Ids, unlike rows, hold across sessions."""

    items: list[Item]
    ids: list[int]
    retired: Sequence[str] = ()  # the classes whose items were left out

    @classmethod
    def of(cls, items: Items, classes: Classes) -> "TestSet":
        rows = revealed(classes, items.names).matched(items.names)
        ids = {name: classes.entries[row].id for name, row in rows.items() if row is not None}
        retired = [name for name in rows if name not in ids]
        if not ids:
            raise WarpeditError(f"Every class in the data has been removed: {', '.join(retired[:20])}.")
        if retired:
            logger.warning("Leaving out %d class(es) that were removed: %s", len(retired), ", ".join(retired))
        items = checked(Items([item for item in items.items if item.label in ids], items.skipped))
        items.warn_of_skips()
        return cls(items.items, [ids[item.label or ""] for item in items.items], retired)

    @property
    def origins(self) -> list[str]:
        return [item.origin for item in self.items]

    def rows(self, classes: Classes) -> np.ndarray:
        """Each item's row in `classes`, or −1 where it lacks that class."""
        return classes.rows_of(np.array(self.ids))


def evaluate(version: Version, items: Items, negatives: Items | None = None) -> Evaluation:
    classifier = version.classifier
    classifier.require_classes()
    test = TestSet.of(items, classifier.classes)
    strangers = checked(negatives) if negatives else None
    owners = classifier.examples.owners([item.digest for item in test.items])
    if seen := sum(item.digest in owners for item in test.items):
        logger.warning("%d of these %ss were used for training, which flatters the accuracy.", seen, items.noun)
    others = None
    if strangers:
        strangers.warn_of_skips()
        if seen := len({one.digest for one in classifier.negatives.with_digests([i.digest for i in strangers.items])}):
            logger.warning("%d of these negatives were rejected before, which flatters the precision.", seen)
        others = version.embedder.plain(strangers.items, "Evaluating the negatives")
    vectors = version.embedder.plain(test.items, "Evaluating")
    return evaluated(classifier, vectors, test.rows(classifier.classes), test.origins, others)
