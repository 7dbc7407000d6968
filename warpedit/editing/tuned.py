"""The editor's one door to the tuning code. It has the methods of `learners.Frozen`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from warpedit.catalogue.classifier import HeadSpec
from warpedit.data.items import Item
from warpedit.editing.learners import Labelled, Learner
from warpedit.encoders.backbone import Backbone
from warpedit.records import Tuning
from warpedit.runtime import device_of
from warpedit.snapshot import SessionResult, Snapshot
from warpedit.tuning import sessions
from warpedit.tuning.features import Cache
from warpedit.tuning.plan import Plan
from warpedit.tuning.processes import Processes
from warpedit.tuning.samples import ItemSamples
from warpedit.tuning.training import train_alone


@dataclass(frozen=True)
class Tuned:
    plan: Plan
    seed: int

    @classmethod
    def make(
        cls, backbone: Backbone, spec: HeadSpec, tune: str, tuning: Tuning, seed: int, device: torch.device
    ) -> Self:
        return cls(Plan.make(backbone, backbone.probe(1), spec, tune, tuning, Processes(device=device)), seed)

    @property
    def spec(self) -> HeadSpec:
        return self.plan.head

    @property
    def tuning(self) -> Tuning:
        return self.plan.tuning

    def with_tuning(self, **settings: Any) -> Self:
        return replace(self, plan=self.plan.with_tuning(**settings))

    def from_base(self, backbone: Backbone, base: Labelled) -> Snapshot:
        return sessions.from_base(self.plan, backbone, base.classes, _samples(base, backbone, self.seed))

    def from_own_classes(self, backbone: Backbone, references: Sequence[Item]) -> Snapshot:
        samples = ItemSamples(references, [0] * len(references), backbone, self.seed) if references else None
        return sessions.from_own_classes(self.plan, backbone, samples)

    def learn(self, before: Snapshot, examples: Labelled, session: int) -> SessionResult:
        samples = _samples(examples, before.backbone, self.seed)
        return sessions.learn(self.plan, before, examples.classes, samples, session)

    def reader(self, items: Sequence[Item]) -> Callable[[Backbone], np.ndarray]:
        cache = Cache()  # of the frozen layers' outputs
        return lambda backbone: self.plan.vectors(backbone, items, cache)


def adapted(
    learner: Learner, backbone: Backbone, base: Labelled, epochs: int | None
) -> tuple[Learner, Backbone, str | None]:
    """The learner and the backbone for session 0, and what was chosen, in words.

    Args:
        learner: As the options made it.
        backbone: It is left as it is.
        base: The base set.
        epochs: Of training the tuned layers on it. None finds out by trials what pays.
    """
    samples = _samples(base, backbone, learner.seed)
    if epochs is None:
        if learner.plan is None:
            return learner, backbone, None
        found = sessions.adapted_to_base(learner.plan, backbone, base.classes, samples)
        return learner.with_tuning(turned=found.turned), found.backbone, found.choice
    if len(set(base.rows)) > 1:
        plan = learner.plan
        if plan is None or not plan.layers:
            plan = Tuned.make(backbone, learner.spec, "full", learner.tuning, learner.seed, device_of(backbone)).plan
        backbone = train_alone(plan, backbone, samples, epochs, Cache())
    return learner, backbone, None


def _samples(examples: Labelled, backbone: Backbone, seed: int) -> ItemSamples:
    return ItemSamples(examples.items, examples.rows, backbone, seed)
