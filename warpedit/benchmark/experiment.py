"""One method through all the sessions of one draw, with the loop that the editor uses."""

import time
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpedit.benchmark.protocol import Schedule
from warpedit.benchmark.recipe import Method, Recipe
from warpedit.catalogue.classes import Classes
from warpedit.catalogue.classifier import HeadSpec
from warpedit.catalogue.metrics import scores
from warpedit.data.items import Item, Items, checked
from warpedit.editing.learners import Labelled
from warpedit.editing.measuring import TestSet
from warpedit.editing.start import reference_items, usable, within_backbone
from warpedit.editing.version import Version
from warpedit.encoders.backbone import Backbone
from warpedit.encoders.sources import hub_id
from warpedit.records import resolve_tune
from warpedit.snapshot import Snapshot, Spaces
from warpedit.store.tuned import frozen_shares
from warpedit.tuning.adapting import Adaptation
from warpedit.tuning.features import Cache
from warpedit.tuning.plan import Plan
from warpedit.tuning.processes import Processes
from warpedit.tuning.samples import ItemSamples
from warpedit.tuning.sessions import adapted_to_base, from_base, from_own_classes, learn

_BASIS_SETTINGS = {"layers", "basis", "rank", "output_basis", "weighted_basis", "basis_photos", "precision"}


class _Start(NamedTuple):
    plan: Plan
    snapshot: Snapshot  # session 0
    choice: str | None  # of how to adapt
    seconds: Tensor


class Experiment:
    """All photos are checked. `references` are of the model's own classes, as some of `test` then are."""

    def __init__(
        self,
        recipe: Recipe,
        schedule: Schedule,
        backbone: Backbone,
        base: ItemSamples,
        references: list[Item],
        test: list[Item],
        processes: Processes,
    ) -> None:
        self.recipe = recipe
        self.schedule = schedule
        self.backbone = backbone.to(processes.device)
        self.base = base
        self.references = Items(references)
        self.test = Items(test)
        self.processes = processes
        self.plans = {name: self._plan(method) for name, method in recipe.methods.items()}
        # So that each photo passes through the frozen layers once, of the model as it came and of the adapted one.
        self._cache = Cache()
        # Bases can be large, and methods run one after another, so only the last of each is kept.
        self._starts: dict[str, _Start] = {}
        self._bases: dict[str, Spaces] = {}

    def run(self, name: str, draw: int, workspace: Path | None) -> dict[str, Any]:
        """Records for each measured session."""
        plan, snapshot, choice, base_seconds = self._start(name)
        version = None
        if workspace:
            model = hub_id(self.recipe.model.name) if self.recipe.model.pretrained else None
            summary = f"Started with {len(snapshot.classes)} classes"
            version = Version.first(
                snapshot, plan.tuning, plan, summary, model=model, seed=self.base.seed, adaptation=choice
            )
        sessions = self.schedule.sessions(self.recipe.methods[name], draw)
        rows = snapshot.classes.with_classes(self.schedule.new_names, 1).matched(self.test.names)
        test = TestSet(self.test.items, [rows[photo.label or ""] or 0 for photo in self.test.items])
        records = [self._measure(plan, snapshot, test, 0)]
        shares = [_frozen_share(snapshot)]
        seconds = []
        for number, photos in enumerate(sessions, start=1):
            started = _clocks()
            shots = checked(Items(photos))
            classes, items, labels = Labelled.by_name(snapshot.classes.with_classes(shots.names, number), shots)
            samples = ItemSamples(items, labels, self.backbone, self.base.seed)
            result = learn(plan, snapshot, classes, samples, number, self._cache)
            snapshot = result.snapshot
            seconds.append(_clocks() - started)
            shares.append(_frozen_share(snapshot))
            if version:
                summary = f"Added {len(photos)} photos: {', '.join(shots.names)}"
                version = version.then(snapshot, "add", summary, change=result.change)
            if self.recipe.protocol.evaluate == "every" or number == len(sessions):
                records.append(self._measure(plan, snapshot, test, number))
        if version and workspace:
            version.save(workspace)
        steps = {"base": base_seconds.tolist(), "session": torch.stack(seconds).mean(0).tolist()}
        wall, cpu = ({step: both[clock] for step, both in steps.items()} for clock in (0, 1))
        return {"sessions": records, "frozen_share": shares, "seconds": wall, "cpu_seconds": cpu, "adaptation": choice}

    def _plan(self, method: Method) -> Plan:
        """The paper's method keeps each change whole, as its authors do."""
        head = HeadSpec(method.head, method.gkeal.model_dump(exclude_none=True) if method.head == "gkeal" else {})
        tune = resolve_tune(method.head, method.tune)
        tuning = within_backbone(method.settings(self.recipe.paper))
        return Plan.make(
            self.backbone, self.backbone.probe(1), head, tune, tuning, self.processes, compact=not method.paper
        )

    def _start(self, name: str) -> _Start:
        if name not in self._starts:
            self._starts = {}
            started = _clocks()
            method = self.recipe.methods[name]
            found = self._adapted if self.recipe.adapts(method) else Adaptation(self.backbone)
            plan = self.plans[name].with_tuning(turned=True) if found.turned else self.plans[name]
            snapshot = self._fit(plan, found.backbone, method)
            self._starts[name] = _Start(plan, snapshot, found.choice, _clocks() - started)
        return self._starts[name]

    @cached_property
    def _base_classes(self) -> Classes:
        return Classes().with_classes(self.schedule.base_names, 0)

    @cached_property
    def _adapted(self) -> Adaptation:
        """One for all the methods that adapt. The first of them is charged its time."""
        return adapted_to_base(self._plan(Method()), self.backbone, self._base_classes, self.base)

    def _fit(self, plan: Plan, backbone: Backbone, method: Method) -> Snapshot:
        if not plan.head.kind.from_examples:
            items = reference_items(usable(self.references)) if method.reference else []
            given = ItemSamples(items, [0] * len(items), self.backbone, self.base.seed) if items else None
            return from_own_classes(plan, backbone, given, self._cache)
        # Neighbouring methods that differ only in how they score or step share one decomposition.
        key = f"{backbone is self.backbone} {plan.tuning.model_dump_json(include=_BASIS_SETTINGS)}"
        snapshot = from_base(plan, backbone, self._base_classes, self.base, self._cache, self._bases.get(key))
        if snapshot.spaces():
            self._bases = {key: snapshot.spaces()}
        return snapshot

    def _measure(self, plan: Plan, snapshot: Snapshot, test: TestSet, number: int) -> dict[str, Any]:
        rows = test.rows(snapshot.classes)
        seen = np.flatnonzero(rows >= 0)
        vectors = plan.vectors(snapshot.backbone, [test.items[index] for index in seen], self._cache)
        readout = snapshot.classifier.tempered
        logits = np.concatenate([readout(vectors[start : start + 1024]) for start in range(0, len(vectors), 1024)])
        labels = rows[seen]
        task_of = np.array([entry.session for entry in snapshot.classes.entries])
        right = logits.argmax(1) == labels
        told = np.where(task_of == task_of[labels, None], logits, -np.inf).argmax(1) == labels
        tasks = [
            {
                "task": task,
                "accuracy": _mean(right, task_of[labels] == task),
                "with_identity": _mean(told, task_of[labels] == task),
            }
            for task in np.unique(task_of[labels]).tolist()
        ]
        return {**scores(snapshot.classes, logits.argmax(1), labels), "session": number, "tasks": tasks}


def _clocks() -> Tensor:
    return torch.tensor([time.perf_counter(), time.process_time()], dtype=torch.float64)


def _mean(hits: np.ndarray, where: np.ndarray) -> float:
    return float(hits[where].mean())


def _frozen_share(snapshot: Snapshot) -> float | None:
    return frozen_shares(snapshot.spaces()).frozen_share
