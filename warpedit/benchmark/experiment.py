"""One method through all the sessions of one draw, with the learner that the editor uses."""

import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from warpedit.backbones.backbone import Backbone
from warpedit.backbones.loading import hub_id
from warpedit.benchmark.caches import Caches, FrozenEncoder
from warpedit.benchmark.protocol import Schedule
from warpedit.benchmark.recipe import Method, Recipe
from warpedit.data.items import Item, Items, checked
from warpedit.editing.answers import TestSet, score
from warpedit.editing.start import digests_by_class, first_session, keep_classes, usable, within_backbone
from warpedit.heads import GkealHead, Head
from warpedit.rotation.subspace import Subspace
from warpedit.rotation.summary import summarise
from warpedit.sessions.learner import Learner
from warpedit.sessions.processes import Processes
from warpedit.sessions.samples import ItemSamples
from warpedit.store.catalogue import Catalogue

_BASIS_SETTINGS = {"layers", "basis", "rank", "output_basis", "weighted_basis", "basis_photos", "precision"}


class Experiment:
    """`base` are the checked base photos, and `old` are photos of the model's own classes."""

    def __init__(
        self,
        recipe: Recipe,
        schedule: Schedule,
        backbone: Backbone,
        base: ItemSamples,
        old: list[Item],
        accelerator: Any,
    ) -> None:
        self.recipe, self.schedule, self.backbone, self.base = recipe, schedule, backbone, base
        self.accelerator, self.references = accelerator, Items(old[::2])
        self.test = checked(Items(old[1::2] + schedule.test))
        self.caches = Caches(backbone.to(accelerator.device), Processes(accelerator))
        self.learners = {name: self._learner(method) for name, method in recipe.methods.items()}
        self.frozen = FrozenEncoder(self.caches, next((t.layers for t in self.learners.values() if t.layers), []))
        self._starts: dict[str, tuple[Head, Catalogue, dict[str, Tensor], Tensor]] = {}
        self._bases: dict[str, dict[str, Subspace]] = {}

    def run(self, name: str, draw: int, workspace: Path | None) -> dict[str, Any]:
        """Records for each measured session. The backbone is the base model again afterwards."""
        method, learner = self.recipe.methods[name], self.learners[name]
        catalogue, base_seconds = self._start(name)
        weights = [layer.weight.detach().clone() for layer in learner.layers]
        state = None
        if workspace:
            model = hub_id(self.recipe.model.name) if self.recipe.model.pretrained else None
            state = first_session(learner, self.backbone, catalogue, method.head, model, self.base.seed)
        sessions = self.schedule.sessions(method, draw)
        everything = catalogue.with_classes(self.schedule.new_names, 1)
        rows = everything.rows(self.test.names)
        test = TestSet(self.test.items, [rows[photo.label or ""] for photo in self.test.items])
        records, shares, seconds = [self._measure(learner, catalogue, test, 0)], [_frozen_share(learner)], []
        for number, photos in enumerate(sessions, start=1):
            started, shots = _clocks(), checked(Items(photos))
            catalogue = catalogue.with_classes(shots.names, number).with_photos(digests_by_class(shots.items))
            labels = [catalogue.row(photo.label or "") for photo in shots.items]
            learner.fit_session(ItemSamples(shots.items, labels, self.backbone, self.base.seed))
            seconds.append(_clocks() - started)
            shares.append(_frozen_share(learner))
            if state:
                state.catalogue = catalogue
                state.commit("add", f"Added {len(photos)} photos: {', '.join(shots.names)}")
            if self.recipe.protocol.evaluate == "every" or number == len(sessions):
                records.append(self._measure(learner, catalogue, test, number))
        if state and workspace:
            state.workspace.save(workspace)
        with torch.no_grad():
            for layer, weight in zip(learner.layers, weights, strict=True):
                layer.weight.copy_(weight)
        steps = {"base": base_seconds.tolist(), "session": torch.stack(seconds).mean(0).tolist()}
        wall, cpu = ({step: both[clock] for step, both in steps.items()} for clock in (0, 1))
        return {"sessions": records, "frozen_share": shares, "seconds": wall, "cpu_seconds": cpu}

    def _learner(self, method: Method) -> Learner:
        settings = within_backbone(method.settings(self.recipe.paper))
        learner = Learner(self.backbone, head=method.head, tune=method.tune, accelerator=self.accelerator, **settings)
        bf16 = learner.prepare(ItemSamples(self.test.items[:1], [0], self.backbone)).bf16
        if learner.layers:
            learner.encoder, learner.memo = self.caches.prefix(learner.layers, bf16)
        return learner

    def _start(self, name: str) -> tuple[Catalogue, Tensor]:
        """Put the method's learner at session 0, which is computed once."""
        learner = self.learners[name]
        if not learner.layers:
            learner.encoder = self.frozen
        if name not in self._starts:
            for other in self._starts:  # bases can be large, and methods run one after another
                self.learners[other].protection = None
            started = _clocks()
            catalogue = self._fit(learner, self.recipe.methods[name])
            spaces = learner.protection.spaces if learner.protection else {}
            assert learner.head is not None
            masks = {key: space.mask for key, space in spaces.items()}
            self._starts = {name: (learner.head, catalogue, masks, _clocks() - started)}
        learner.head, catalogue, masks, seconds = self._starts[name]
        for key, space in learner.protection.spaces.items() if learner.protection else ():
            space.mask = masks[key]
        return catalogue, seconds

    def _fit(self, learner: Learner, method: Method) -> Catalogue:
        if method.head == "appended":
            return keep_classes(
                learner, self.backbone, usable(self.references) if method.reference else None, self.base.seed
            )
        features = self.frozen.features(self.base, learner.base_views(self.base), None, "Reading base photos")
        if method.head == "gkeal":
            learner.head = GkealHead.fit(features, self.base.labels, **method.gkeal.model_dump())
        else:
            learner.head = learner.head_type.fit(features, self.base.labels)
        self._protect(learner)
        catalogue = Catalogue().with_classes(self.schedule.base_names, 0)
        return catalogue.with_photos(digests_by_class(list(self.base.photos)))

    def _protect(self, learner: Learner) -> None:
        """Neighbouring methods that differ only in how they score or step share one decomposition."""
        key = learner.tuning.model_dump_json(include=_BASIS_SETTINGS)
        learner.protect_base(self.base, self._bases.get(key))
        if learner.protection:
            self._bases = {key: learner.protection.spaces}

    def _measure(self, learner: Learner, catalogue: Catalogue, test: TestSet, number: int) -> dict[str, Any]:
        rows = test.rows(catalogue)
        seen = (rows >= 0).nonzero()[:, 0].tolist()
        samples = ItemSamples([test.photos[i] for i in seen], rows[seen].tolist(), self.backbone, self.base.seed)
        encoder, memo = self.caches.prefix(learner.layers, False) if learner.layers and number else (self.frozen, None)
        assert learner.head is not None
        features = encoder.features(samples, 1, memo, "Evaluating")[:, 0]
        logits, labels = torch.cat([learner.head.logits(part) for part in features.split(1024)]), samples.labels
        task_of = torch.tensor([entry.session for entry in catalogue.entries])
        right = logits.argmax(1) == labels
        told = logits.masked_fill(task_of != task_of[labels, None], -torch.inf).argmax(1) == labels
        tasks = [
            {
                "task": task,
                "accuracy": _mean(right, task_of[labels] == task),
                "with_identity": _mean(told, task_of[labels] == task),
            }
            for task in task_of[labels].unique().tolist()
        ]
        return score(catalogue, logits.argmax(1), labels) | {"session": number, "tasks": tasks}


def _clocks() -> Tensor:
    return torch.tensor([time.perf_counter(), time.process_time()], dtype=torch.float64)


def _mean(hits: Tensor, where: Tensor) -> float:
    return float(hits[where].double().mean())


def _frozen_share(learner: Learner) -> float | None:
    return summarise(learner.protection.spaces, {}).frozen_share if learner.protection else None
