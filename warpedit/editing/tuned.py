"""The editor's one door to the tuning code. It has the methods of `learners.Frozen`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from warpedit.catalogue.classifier import HeadSpec
from warpedit.data.items import Item
from warpedit.editing.learners import Labelled, Learner
from warpedit.encoders.backbone import Backbone
from warpedit.records import Tuning
from warpedit.snapshot import SessionResult, Snapshot
from warpedit.tuning.adapting import adapt
from warpedit.tuning.encoder import Cache
from warpedit.tuning.learning import learn
from warpedit.tuning.plan import Plan
from warpedit.tuning.processes import Processes
from warpedit.tuning.samples import ItemSamples
from warpedit.tuning.starting import from_base, from_own_classes, train_on_base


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

    def from_base(self, backbone: Backbone, base: Labelled) -> Snapshot:
        return from_base(self.plan, backbone, base.classes, ItemSamples(base.items, base.rows, backbone, self.seed))

    def from_own_classes(self, backbone: Backbone, references: Sequence[Item]) -> Snapshot:
        samples = ItemSamples(references, [0] * len(references), backbone, self.seed) if references else None
        return from_own_classes(self.plan, backbone, samples)

    def learn(self, before: Snapshot, examples: Labelled, session: int) -> SessionResult:
        samples = ItemSamples(examples.items, examples.rows, before.backbone, self.seed)
        return learn(self.plan, before, examples.classes, samples, session)

    def reader(self, items: Sequence[Item]) -> Callable[[Backbone], np.ndarray]:
        cache = Cache()  # of the frozen layers' outputs
        return lambda backbone: self.plan.vectors(backbone, items, cache)


def adapted(
    learner: Learner, backbone: Backbone, base: Labelled, epochs: int | None, seconds: float | None
) -> tuple[Learner, Backbone, str | None]:
    """The learner and the backbone for session 0, and what was chosen, in words.

    Args:
        learner: As the options made it.
        backbone: No snapshot has it yet. Given epochs change it in place.
        base: The base set.
        epochs: Of training on it. None finds out by trials what pays.
        seconds: For those trials.
    """
    samples = ItemSamples(base.items, base.rows, backbone, learner.seed)
    if epochs is None:
        if not (learner.plan and learner.plan.layers):
            return learner, backbone, None
        plan, backbone, choice = adapt(learner.plan, samples, seconds)
        return Tuned(plan, learner.seed), backbone, choice
    if len(set(base.rows)) > 1:
        device = next(backbone.parameters()).device
        plan = learner.plan or Tuned.make(backbone, learner.spec, "none", learner.tuning, learner.seed, device).plan
        train_on_base(plan, backbone, samples, epochs)
    return learner, backbone, None
