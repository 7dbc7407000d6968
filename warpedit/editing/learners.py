"""How inputs become a session. `Frozen` only computes their vectors, and `tuned.Tuned` also changes the backbone.

Nothing else in this package knows which of the two it has, so a frozen workspace never imports the tuning code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

import numpy as np
import torch

from warpedit.catalogue.changes import base_views
from warpedit.catalogue.classes import Classes
from warpedit.catalogue.classifier import HeadSpec
from warpedit.catalogue.examples import Block
from warpedit.data.items import Item, Items
from warpedit.encoders.backbone import Backbone
from warpedit.encoders.embedding import Embedder, fewer_views
from warpedit.records import Tuning
from warpedit.snapshot import SessionResult, Snapshot
from warpedit.store.origin import Origin

if TYPE_CHECKING:
    from warpedit.editing.tuned import Tuned

Learner: TypeAlias = "Frozen | Tuned"


class Labelled(NamedTuple):
    """Checked inputs, and the row that each one's class has in `classes`."""

    classes: Classes
    items: Sequence[Item]
    rows: Sequence[int]

    @classmethod
    def by_name(cls, classes: Classes, items: Items) -> "Labelled":
        rows = {name: classes.row(name) for name in items.names}
        return cls(classes, items.items, [rows[item.label or ""] for item in items.items])


@dataclass(frozen=True)
class Frozen:
    spec: HeadSpec
    tuning: Tuning  # of which only the views apply
    seed: int
    plan = None

    def with_tuning(self, **settings: Any) -> Self:
        return replace(self, tuning=self.tuning.model_copy(update=settings))

    def from_base(self, backbone: Backbone, base: Labelled) -> Snapshot:
        """Session 0, with a new head."""
        views, founding = base_views(self.spec, len(base.items), self.tuning.views_for(self.spec))
        vectors = self._embedder(backbone).with_views(base.items, "Reading base examples", views)
        block = block_of(base.items, vectors, base.classes.ids[list(base.rows)], 0, founding)
        return Snapshot.empty(backbone, self.spec).taught(base.classes, block)

    def from_own_classes(self, backbone: Backbone, references: Sequence[Item]) -> Snapshot:
        """Session 0, with the model's own head."""
        vectors = self._embedder(backbone).plain(references, "Reading references") if references else None
        return Snapshot.of_own_classes(backbone, vectors, frozen=True)

    def learn(self, before: Snapshot, examples: Labelled, session: int) -> SessionResult:
        vectors = self._embedder(before.backbone).with_views(examples.items, "Reading examples")
        block = block_of(examples.items, vectors, examples.classes.ids[list(examples.rows)], session)
        after = before.taught(examples.classes, block)
        return SessionResult(after, after.classifier)

    def reader(self, items: Sequence[Item]) -> Callable[[Backbone], np.ndarray]:
        """What gives these inputs' vectors (count, width) under the backbone of any session, sparing what it can."""
        return cache(lambda backbone: self._embedder(backbone).plain(items, "Evaluating"))

    def _embedder(self, backbone: Backbone) -> Embedder:
        return Embedder(backbone, self.tuning.views_for(self.spec), self.tuning.turned, self.seed)


def new_learner(
    backbone: Backbone, spec: HeadSpec, tune: str, tuning: Tuning, seed: int, device: torch.device
) -> Learner:
    """For a backbone that no workspace has yet. It is moved to `device`."""
    backbone.to(device)
    if tune == "none":
        views = fewer_views(backbone) if spec.kind.spares_views else None
        return Frozen(spec, tuning.model_copy(update={"views": views}), seed)
    from warpedit.editing.tuned import Tuned

    return Tuned.make(backbone, spec, tune, tuning, seed, device)


def learner_of(origin: Origin) -> Learner:
    setup = origin.setup
    if origin.tuned is None:
        return Frozen(setup.spec, setup.tuning, setup.seed)
    from warpedit.editing.tuned import Tuned

    return Tuned(origin.tuned.plan, setup.seed)


def block_of(
    items: Sequence[Item],
    vectors: np.ndarray,
    class_ids: Sequence[int] | np.ndarray,
    session: int,
    founding: bool = False,
) -> Block:
    """For checked inputs and their vectors (count, views, width)."""
    digests = [item.digest for item in items]
    return Block.of(vectors, class_ids, session, digests, [item.source for item in items], founding=founding)
