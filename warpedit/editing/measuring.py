"""Accuracy on labelled data, and on the examples themselves, each left out in turn."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from warpedit.classifier.catalogue import Catalogue
from warpedit.classifier.fitting import all_left_out
from warpedit.classifier.metrics import evaluation
from warpedit.classifier.results import Confusion, Evaluation
from warpedit.classifier.snapshot import Snapshot
from warpedit.data.items import Item, Items, checked
from warpedit.editing.version import Version
from warpedit.errors import WarpeditError
from warpedit.tuning.encoder import Cache
from warpedit.tuning.plan import Plan
from warpedit.tuning.samples import ItemSamples

logger = logging.getLogger(__name__)

_MOST_LEFT_OUT = 2048


@dataclass(frozen=True)
class TestSet:
    """Checked items with the id of each one's class. Ids, unlike rows, hold across sessions."""

    items: list[Item]
    ids: list[int]
    retired: Sequence[str] = ()  # the classes whose items were left out

    @classmethod
    def of(cls, items: Items, catalogue: Catalogue) -> "TestSet":
        rows = catalogue.matched(items.names)
        ids = {name: catalogue.entries[row].id for name, row in rows.items() if row is not None}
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

    def rows(self, catalogue: Catalogue) -> Tensor:
        """Each item's row in `catalogue`, or −1 where it lacks that class."""
        return torch.tensor([catalogue.row_of.get(one, -1) for one in self.ids])

    def trained_on(self, snapshot: Snapshot) -> list[bool]:
        seen = {digest for digest, _ in snapshot.examples.held}
        return [item.digest in seen for item in self.items]


def features_of(plan: Plan, snapshot: Snapshot, items: Sequence[Item], cache: Cache | None = None) -> Tensor:
    """(items, width), for checked items. With a cache, other weights of the tuned layers cost less."""
    samples = ItemSamples(items, [0] * len(items), snapshot.backbone)
    return plan.reader(snapshot.backbone, cache, exact=True).features(samples, 1, "Evaluating")[:, 0]


def logits_of(snapshot: Snapshot, features: Tensor) -> Tensor:
    return snapshot.classifier.head(features)


def best_rows(snapshot: Snapshot, features: Tensor) -> Tensor:
    return torch.cat([logits_of(snapshot, part).argmax(1) for part in features.split(512)])


def evaluate(version: Version, items: Items) -> Evaluation:
    snapshot = version.snapshot
    snapshot.require_classes()
    test = TestSet.of(items, snapshot.catalogue)
    if seen := sum(test.trained_on(snapshot)):
        logger.warning("%d of these %ss were used for training, which flatters the accuracy.", seen, items.noun)
    predicted = best_rows(snapshot, features_of(version.plan, snapshot, test.items))
    return evaluation(snapshot.catalogue, predicted, test.rows(snapshot.catalogue), test.origins)


def confusions(snapshot: Snapshot) -> list[Confusion]:
    if len(snapshot.catalogue) < 2:
        return []
    left = all_left_out(snapshot.fitted_head(), snapshot.catalogue, snapshot.examples, _MOST_LEFT_OUT)
    names, tried = snapshot.catalogue.unique_names, Counter(left.labels.tolist())
    pairs = Counter(zip(left.labels.tolist(), left.logits.argmax(1).tolist(), strict=True))
    found = [
        Confusion(label=names[row], taken_for=names[answer], count=count, of=tried[row])
        for (row, answer), count in sorted(pairs.items())
        if row != answer
    ]
    return sorted(found, key=lambda one: (-one["count"] / one["of"], -one["count"]))
