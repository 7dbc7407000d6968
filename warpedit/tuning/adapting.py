"""Adapting a pretrained backbone to a base set, in whichever ways pay on photos and classes that are held out.

Work is counted in passes of one photo through the model, so that without a time budget the choice does not depend
on the machine's speed.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from warpedit.encoders.backbone import Backbone
from warpedit.lazy import Lazy
from warpedit.rotation.batches import Batch
from warpedit.rotation.selection import select_layers
from warpedit.tuning.branches import branch_ends, fade
from warpedit.tuning.encoder import Cache
from warpedit.tuning.plan import Plan
from warpedit.tuning.prefix import find_split
from warpedit.tuning.samples import ItemSamples, Pair, spread_over_classes
from warpedit.tuning.starting import train_on_base
from warpedit.tuning.trial import Gain, Trial, gain
from warpedit.tuning.turning import has_no_up
from warpedit.tuning.twins import layer_in, twin

logger = logging.getLogger(__name__)

_FADED = (1 / 4, 1 / 8)  # shares of the residual branches
_DEPTHS = (1 / 2, 1 / 4, 1)  # shares of the layers to train, the likeliest first
_TURNED_PHOTOS = 256
_LEAST_STEPS, _MOST_EPOCHS = 600, 5  # a step here is one photo trained on once
_NEARLY_RIGHT = 0.97  # past this accuracy a trial has too few mistakes to show a gain from training


class Adapted(NamedTuple):
    plan: Plan
    backbone: Backbone
    choice: str | None  # in words; None if the backbone and its views stay as they were


def usual_passes(photos: int) -> int:
    """About twice the rest of `init`, and for a large base set enough to train on it twice."""
    return min(12 * photos, max(7000, 5 * photos), 40_000)


def adapt(plan: Plan, samples: ItemSamples, seconds: float | None = None) -> Adapted:
    """The samples' own backbone is left alone. `seconds` takes the place of the usual amount of work."""
    backbone, trial = samples.backbone, Trial.of(samples.labels)
    if trial is None or backbone.kind != "image" or seconds == 0:
        return Adapted(plan, backbone, None)
    search = _Search.start(plan, samples, trial, seconds)
    choices = [one for one in (search.try_fading(), search.try_turning(), search.try_training()) if one]
    logger.info("Adapting to the base set: %s.", ", ".join(choices) or "nothing that was tried paid")
    return Adapted(search.plan, search.best, ", ".join(choices) or None)


@dataclass
class _Search:
    plan: Plan
    samples: ItemSamples
    trial: Trial
    ends: list[str]  # of the residual branches
    deep: Plan  # whose prefix is the first half of the model, which `cache` keeps for the judged photos
    cache: Cache
    best: Backbone
    features: Tensor  # of the judged photos, by `best`
    left: float  # passes

    @classmethod
    def start(cls, plan: Plan, samples: ItemSamples, trial: Trial, seconds: float | None) -> "_Search":
        backbone, cache = samples.backbone, Cache()
        own, example = twin(backbone), backbone.probe(1).to(plan.processes.device)
        ends, layers = branch_ends(own, example), _last_layers(own, example, _DEPTHS[0])
        moving = [layer_in(own, name).weight for name in layers]
        moving += [one for end in _last(ends, max(_FADED)) for one in own.get_submodule(end).parameters(recurse=False)]
        deep = replace(plan, layers=layers, split=Lazy.of(find_split(own, moving, example)))
        started = time.monotonic()
        features = deep.reader(backbone, cache).features(samples.subset(trial.judged), 1, "Trying the model as it is")
        took = float(plan.processes.sum(torch.tensor(time.monotonic() - started))) / plan.processes.count
        passes = usual_passes(len(samples.labels)) if seconds is None else len(features) * seconds / took
        return cls(plan, samples, trial, ends, deep, cache, backbone, features, passes - len(features))

    def try_fading(self) -> str | None:
        found, before = [], self.trial.hits(self.features)
        for count in dict.fromkeys(len(_last(self.ends, share)) for share in _FADED):
            if count and self._spend(len(self.features) / 2):
                fade(model := twin(self.best), self.ends[-count:])
                features = self._judged(model, f"Trying {count} faded branch(es)")
                found.append((gain(self.trial.hits(features) - before), count, model, features))
                _report(f"Fading the last {count} residual branch(es)", found[-1][0])
        # It costs nothing and is seldom far wrong, so a slight lead will do.
        if not (paying := [one for one in found if one[0].beyond(1)]):
            return None
        _, count, self.best, self.features = max(paying, key=lambda one: one[0].mean)
        return f"faded the last {count} of {len(self.ends)} residual branches"

    def try_turning(self) -> str | None:
        # Enough of each class to teach it and to test it.
        few = (self.trial.labels < _TURNED_PHOTOS // 10).nonzero()[:, 0]
        few, (height, width) = few[spread_over_classes(self.trial.labels[few], _TURNED_PHOTOS)], self._sides
        if height != width or not self._spend(len(few)):
            return None
        photos = _Sideways.of(self.samples.subset([self.trial.judged[index] for index in few.tolist()]))
        sideways = self.features.index_copy(0, few, self.plan.reader(self.best).features(photos, 1, "Trying turns"))
        among = torch.zeros(len(sideways), dtype=torch.bool).index_fill(0, few, True)
        if not has_no_up(self.trial, among, self.features, sideways):
            return None
        self.plan = replace(self.plan, tuning=self.plan.tuning.model_copy(update={"turned": True}))
        return "turns the photos, which have no up"

    def try_training(self) -> str | None:
        """Trials take half of what is left. The one that wins, if any, goes on with all the photos."""
        if self.trial.hits(self.features).nanmean() > _NEARLY_RIGHT:
            return None
        found: list[tuple[Gain, float, Backbone]] = []
        spare, some = self.left / 2, self.samples.subset(self.trial.trainable)
        for depth in _DEPTHS:
            steps = min(_MOST_EPOCHS * len(some.labels), int((spare - len(self.features)) / _step_cost(depth)))
            if steps < (_MOST_EPOCHS * len(some.labels) if found else _LEAST_STEPS):
                break
            left, model = self.left, self._trained(self.best, some, depth, steps)
            features = self._judged(model, "Trying the trained model", depth <= _DEPTHS[0])
            self.left -= len(features) * max(depth, _DEPTHS[0])
            spare -= left - self.left
            found.append((self.trial.training_gain(self.features, features), depth, model))
            _report(f"Training the last {depth:.0%} of the layers", found[-1][0])
        if not (paying := [one for one in found if one[0].beyond(1.5)]):
            return None
        _, depth, model = max(paying, key=lambda one: one[0].mean)
        steps = min(_MOST_EPOCHS * len(self.samples.labels), int(self.left / _step_cost(depth)))
        self.best = self._trained(model, self.samples, depth, steps)
        return f"trained the last {depth:.0%} of the layers"

    def _trained(self, start: Backbone, samples: ItemSamples, depth: float, steps: int) -> Backbone:
        layers = _last_layers(twin(start), start.probe(1).to(self.plan.processes.device), depth)
        plan = replace(self.plan, layers=layers)
        epochs = -(-steps // len(samples.labels))
        samples = samples.subset(spread_over_classes(samples.labels, steps // epochs))
        model = twin(start, plan.weights_in(start))
        train_on_base(plan, model, samples, epochs)
        self.left -= steps * _step_cost(depth)
        return model

    def _judged(self, model: Backbone, task: str, same_prefix: bool = True) -> Tensor:
        reader = self.deep.reader(model, self.cache if same_prefix else None)
        return reader.features(self.samples.subset(self.trial.judged), 1, task)

    def _spend(self, passes: float) -> bool:
        if passes > self.left:
            return False
        self.left -= passes
        return True

    @property
    def _sides(self) -> torch.Size:
        return self.best.probe(1).shape[-2:]


class _Sideways(ItemSamples):
    @classmethod
    def of(cls, samples: ItemSamples) -> "_Sideways":
        return cls(samples.items, samples.labels.tolist(), samples.backbone, samples.seed)

    def batch(self, pairs: Sequence[Pair]) -> Tensor:
        return super().batch(pairs).rot90(1, (2, 3))


def _step_cost(depth: float) -> float:
    return 1 + 2 * depth


def _last(ends: list[str], share: float) -> list[str]:
    return ends[-max(1, round(share * len(ends))) :]


def _last_layers(model: Backbone, example: Tensor, share: float) -> list[str]:
    return [layer.name for layer in select_layers(model, "auto", Batch((example,), {}, None), share=share).layers]


def _report(what: str, found: Gain) -> None:
    logger.info("%s gains %+.1f ± %.1f points on held-out photos.", what, 100 * found.mean, 100 * found.error)
