"""A large session: ways of changing the backbone are tried on held-out photos, and those that pay are kept.

The first session has no old classes to harm, so it may fade branches, turn the photos and train deep layers. A later
one trains the tuned layers alone, and must gain more on its own classes than the old ones lose.

Work is counted in passes of one photo through the model, so that without a time budget the choice does not depend on
the machine's speed.
"""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from warpedit.catalogue import changes, examples
from warpedit.catalogue.classes import Classes
from warpedit.catalogue.classifier import Classifier
from warpedit.catalogue.examples import Block, Drift
from warpedit.catalogue.heads import Head, WhitenedHead
from warpedit.catalogue.heads.statistics import one_hot
from warpedit.encoders.backbone import Backbone
from warpedit.snapshot import Snapshot, Spaces
from warpedit.tuning.drift import fit_drift
from warpedit.tuning.fading import branch_ends, fade
from warpedit.tuning.features import Cache, Extractor
from warpedit.tuning.few_shot import Logits, training_logits
from warpedit.tuning.kernels import fast_convolutions
from warpedit.tuning.plan import Plan
from warpedit.tuning.replay import INVERSION_STEPS, Replay
from warpedit.tuning.samples import SIDEWAYS, ItemSamples, spread_over_classes
from warpedit.tuning.training import train_alone, train_beside
from warpedit.tuning.trial import Gain, Trial, random_ranks, right_chances
from warpedit.tuning.weights import shallow_copy

logger = logging.getLogger(__name__)

MAP_VIEWS = 2  # of each photo, to fit the drift on

# The first session.
_MOST_EPOCHS = 5
_FADED = (1 / 4, 1 / 8)  # shares of the residual branches
_DEPTHS = (1 / 2, 1 / 4, 1)  # shares of the layers to train, the likeliest first
_TURNED_PHOTOS = 256
_LEAST_TRAINING = 600  # photos, each counted once for each epoch
_NEARLY_RIGHT = 0.97  # past this accuracy a trial has too few mistakes to show a gain from training

# Later ones.
_TUNED_DEPTH = 1 / 4  # about the share of a pass that the tuned layers take
_USUAL_EPOCHS = 3
_EPOCHS_BESIDE_OWN = 6  # holding a model's own logits makes each step do less
_BUDGETED_EPOCHS = 8  # the most that a time budget buys
_HELD_OUT_SHARE = 1 / 5
_MOST_TRIED = 512  # photos that are taught in a trial, and photos that are tested
_LEAST_RECALLED = 96
_MOST_RECALLED = 384
_FREE_SHARE = 0.4  # a session with this share of all the classes trains without the masks
_MOST_OLD_SHARE = 5 / 6  # a point of the old classes never counts for more than five of the new


class Adaptation(NamedTuple):
    backbone: Backbone  # the one that was given, if no change paid
    choice: str | None = None  # in words
    turned: bool = False  # whether the photos have no up
    spaces: Spaces = {}  # the masks that held
    replay: Replay | None = None  # made-up inputs of the old classes, which show how their vectors move
    errors: np.ndarray | None = None  # (count, width): what a drift misses on those that it is not fitted on


def adapt(plan: Plan, before: Snapshot, classes: Classes, samples: ItemSamples, cache: Cache) -> Adaptation:
    """What pays for a large session. Nothing that is given is changed.

    Args:
        plan: It names at least one layer.
        before: The state before the session, perhaps with no classes.
        classes: Those of `before`, and then the session's new ones.
        samples: Photos, whose labels are rows of `classes`.
        cache: For the prefix's outputs.
    """
    with fast_convolutions(plan.processes.device, plan.bf16):
        if len(before.classes):
            found = _LaterSession(plan, before, classes, samples, cache).search()
        else:
            found = _FirstSession(plan, before.backbone, samples, cache).search()
    logger.info("Adapting to the session: %s.", found.choice or "nothing that was tried paid")
    return found


@dataclass
class _Budget:
    passes: float

    @classmethod
    def after_reading(
        cls, plan: Plan, reader: Extractor, samples: ItemSamples, photos: int
    ) -> tuple["_Budget", Tensor]:
        """The budget of a session of so many `photos`, and the features of `samples`, which show the speed.

        The usual one is about twice the work of a frozen session, and for a very large one enough to train twice.
        """
        started = time.monotonic()
        features = reader.features(samples, 1, "Trying the model as it is")
        took = float(plan.processes.mean(torch.tensor(time.monotonic() - started)))
        passes: float = min(12 * photos, max(7000, 5 * photos), 40_000)
        if plan.tuning.time_budget is not None:
            passes = len(features) * plan.tuning.time_budget / max(took, 1e-6)
        return cls(passes - len(features)), features

    def spend(self, passes: float) -> bool:
        """False, with nothing spent, if that is more than is left."""
        if passes > self.passes:
            return False
        self.passes -= passes
        return True


def _in_epochs(samples: ItemSamples, count: int) -> tuple[ItemSamples, int]:
    """The photos and the epochs with which training sees about `count` photos in all."""
    epochs = math.ceil(count / len(samples.labels))
    return samples.subset(spread_over_classes(samples.labels, count // epochs)), epochs


class _FirstSession:
    """Each trial starts from the best backbone so far."""

    def __init__(self, plan: Plan, backbone: Backbone, samples: ItemSamples, cache: Cache) -> None:
        self.plan = plan
        self.best = backbone
        self.samples = samples
        self.cache = cache
        self.trial = Trial.of(samples.labels)
        self.validation = samples.subset(self.trial.validation)
        self.chosen_layers = plan.tuning.layers != "auto"
        self.deep = plan if self.chosen_layers else plan.deepened(backbone, _DEPTHS[0])
        reader = self.deep.reader(backbone, cache)
        self.budget, self.features = _Budget.after_reading(plan, reader, self.validation, len(samples.labels))

    def search(self) -> Adaptation:
        trials = (
            [self._try_training] if self.chosen_layers else [self._try_fading, self._try_turning, self._try_training]
        )
        choices = [choice for trial in trials if (choice := trial())]
        return Adaptation(self.best, ", ".join(choices) or None, turned=bool(self.samples.turned))

    def _try_fading(self) -> str | None:
        ends = branch_ends(shallow_copy(self.best), self.best.probe(1).to(self.plan.processes.device))
        hits = self.trial.hits(self.features)
        paying = []
        for count in dict.fromkeys(max(1, round(share * len(ends))) for share in _FADED):
            if ends and self.budget.spend(len(self.features) / 2):
                model = shallow_copy(self.best)
                fade(model, ends[-count:])
                features = self._validation_features(model)
                gain = Gain.of(self.trial.hits(features) - hits)
                logger.info("Fading the last %d residual branch(es) gains %s on held-out photos.", count, gain)
                if gain.beyond(1):  # it costs nothing and is seldom far wrong, so a slight lead will do
                    paying.append((gain, count, model, features))
        if not paying:
            return None
        _, count, self.best, self.features = max(paying, key=lambda one: one[0].mean)
        return f"faded the last {count} of {len(ends)} residual branches"

    def _try_turning(self) -> str | None:
        labels = self.trial.labels
        few = (labels < _TURNED_PHOTOS // 10).nonzero()[:, 0]  # enough of each class to teach it and to test it
        few = few[spread_over_classes(labels[few], _TURNED_PHOTOS)]
        height, width = self.best.probe(1).shape[-2:]
        if height != width or not self.budget.spend(len(few)):
            return None
        turned = self.plan.reader(self.best).features(self.validation.subset(few.tolist()), [SIDEWAYS], "Trying turns")
        among = torch.zeros(len(labels), dtype=torch.bool).index_fill(0, few, True)
        if not self.trial.has_no_up(among, self.features, self.features.index_copy(0, few, turned)):
            return None
        self.samples = replace(self.samples, turned=set(self.samples.rows))
        return "turns the photos, which have no up"

    def _try_training(self) -> str | None:
        """Trials take half of what is left. The one that wins, if any, goes on with all the photos."""
        if self.trial.hits(self.features).nanmean() > _NEARLY_RIGHT:
            return None
        kept_back = self.budget.passes / 2
        some = self.samples.subset(self.trial.training)
        most = _MOST_EPOCHS * len(some.labels)
        tried: list[tuple[Gain, float, Backbone]] = []
        for depth in _DEPTHS[: 1 if self.chosen_layers else None]:
            count = min(most, int((self.budget.passes - kept_back - len(self.features)) / _training_cost(depth)))
            if count < (most if tried else _LEAST_TRAINING):
                break
            model = self._trained(self.best, some, depth, count)
            self.budget.passes -= len(self.features) * max(depth, _DEPTHS[0])
            gain = self.trial.training_gain(self.features, self._validation_features(model))
            logger.info("Training %s gains %s on held-out photos.", self._layers_in_words(depth), gain)
            tried.append((gain, depth, model))
        if not (paying := [one for one in tried if one[0].beyond(1.5)]):
            return None
        _, depth, model = max(paying, key=lambda one: one[0].mean)
        count = min(_MOST_EPOCHS * len(self.samples.labels), int(self.budget.passes / _training_cost(depth)))
        self.best = self._trained(model, self.samples, depth, count)
        return f"trained {self._layers_in_words(depth)}"

    def _trained(self, start: Backbone, samples: ItemSamples, depth: float, count: int) -> Backbone:
        self.budget.passes -= count * _training_cost(depth)
        plan = self.deep if depth == _DEPTHS[0] else self.plan.deepened(start, depth)
        return train_alone(plan, start, *_in_epochs(samples, count), self.cache)

    def _validation_features(self, model: Backbone) -> Tensor:
        return self.deep.reader(model, self.cache).features(self.validation, 1, "Trying a change", keep=False)

    def _layers_in_words(self, depth: float) -> str:
        return "the chosen layers" if self.chosen_layers else f"the last {depth:.0%} of the layers"


def _training_cost(depth: float) -> float:
    """In passes, for one photo."""
    return 1 + 2 * depth


class _LaterSession:
    """One run of training gives several candidates: the whole change or half of it, with or without the masks.

    Each is judged as it would be used, with the stored vectors moved by its drift. Photos that it was not trained on
    stand for the new classes, and made-up inputs that it did not replay stand for the old ones.
    """

    def __init__(self, plan: Plan, before: Snapshot, classes: Classes, samples: ItemSamples, cache: Cache) -> None:
        self.plan = plan
        self.before = before
        self.classes = classes
        self.cache = cache
        self.reader = plan.reader(before.backbone, cache)
        self.training, self.held_out = _split(samples)
        self.taught = self.training.subset(spread_over_classes(self.training.labels, max(_MOST_TRIED, len(classes))))
        self.budget, self.features = _Budget.after_reading(plan, self.reader, self.taught, len(samples.labels))
        recalled = int(np.clip(len(samples.labels) // 3, _LEAST_RECALLED, _MOST_RECALLED))
        self.old_vectors, self.old_truth = _old_inputs(before.classifier, recalled)
        self.new_share = len(samples.labels.unique()) / len(classes)

    def search(self) -> Adaptation:
        count = self._affordable()
        if count < min(_LEAST_TRAINING, len(self.training.labels)):
            return Adaptation(self.before.backbone)
        metric = WhitenedHead.of(self.features.numpy(), self.taught.labels.unique(return_inverse=True)[1].numpy())
        replay = Replay.inverted(self.reader, self.taught, self.old_vectors, metric)
        photos, epochs = _in_epochs(self.training, count)
        head = self._head(self.features)
        if self._keeps_own_classes:
            # Beating a thousand old rows would move all vectors one way, which the new rows can do by themselves.
            logits = self._logits_among_taught(metric)
            replay = replay.holding_logits(head.readout.weight)
        else:
            logits = training_logits(head, self.plan.tuning.cosine_scale)
        spaces = self.before.spaces() if self._needs_masks else {}
        replayed = replay[::2] if self.plan.tune == "warp" else None
        trained = train_beside(self.plan, self.before.backbone, photos, epochs, self.cache, logits, spaces, replayed)

        baseline = self._chances(head, self.reader.features(self.held_out, 1, "Trying"), self.old_vectors[1::2])
        paying = []
        for candidate in self._candidates(trained, spaces):
            on_new, on_old, errors = self._tried(candidate.backbone, replay, baseline)
            gain = on_new.blended(on_old, min(1 - self.new_share, _MOST_OLD_SHARE))
            logger.info("Training, with %s, gains %s on held-out inputs.", candidate.choice, gain)
            # Every move leaves the stored vectors a little staler than made-up inputs show, so real photos must gain.
            if on_new.beyond(2) and gain.beyond(1):
                paying.append((gain, candidate._replace(replay=replay, errors=errors)))
        if not paying:
            return Adaptation(self.before.backbone)
        _, best = max(paying, key=lambda one: one[0].mean)
        return best._replace(choice=f"trained for {changes.counted(epochs, 'epoch')}, with {best.choice}")

    @property
    def _needs_masks(self) -> bool:
        """A few classes pull all features toward themselves. Many teach what helps the old ones too."""
        return self.new_share < _FREE_SHARE or self._keeps_own_classes

    @property
    def _keeps_own_classes(self) -> bool:
        return bool(len(self.before.classifier.head.references))

    def _logits_among_taught(self, head: Head) -> Logits:
        """From a `head` of the session's classes alone. It has a column for every class, but no other can win."""
        taught_logits = training_logits(head, self.plan.tuning.cosine_scale)
        rows = self.taught.labels.unique()

        def logits(features: Tensor) -> Tensor:
            impossible = torch.full((len(features), len(self.classes)), -math.inf)
            return impossible.index_copy(1, rows, taught_logits(features))

        return logits

    def _affordable(self) -> int:
        """How many photos training may see, once the inversion and three candidates are paid for."""
        inversion = 2 * INVERSION_STEPS * len(self.old_vectors)
        candidate = len(self.taught.labels) + len(self.held_out.labels) + len(self.old_vectors)
        left = self.budget.passes - _TUNED_DEPTH * (inversion + 3 * candidate)
        usual = _EPOCHS_BESIDE_OWN if self._keeps_own_classes else _USUAL_EPOCHS
        epochs = usual if self.plan.tuning.time_budget is None else _BUDGETED_EPOCHS
        return min(epochs * len(self.training.labels), int(left / _training_cost(_TUNED_DEPTH)))

    def _candidates(self, trained: Backbone, spaces: Spaces) -> Iterator[Adaptation]:
        start = self.plan.weights_in(self.before.backbone)
        steps = {name: weight - start[name] for name, weight in self.plan.weights_in(trained).items()}

        def moved(steps: dict[str, Tensor], share: float) -> Backbone:
            return shallow_copy(trained, {name: start[name] + share * step for name, step in steps.items()})

        masks = "under the masks" if spaces else "without masks"
        yield Adaptation(trained, f"the whole change {masks}", spaces=spaces)
        yield Adaptation(moved(steps, 0.5), f"half the change {masks}", spaces=spaces)
        if not spaces and (spaces := self.before.spaces()):
            free = {name: spaces[name].free_part(step.clone()) for name, step in steps.items()}
            yield Adaptation(moved(free, 1), "the whole change under the masks", spaces=spaces)

    def _tried(
        self, backbone: Backbone, replay: Replay, baseline: tuple[Tensor, Tensor]
    ) -> tuple[Gain, Gain, np.ndarray]:
        """A candidate's gain on the new classes and on the old ones, and the errors of its drift."""
        reader = self.plan.reader(backbone, self.cache)
        features = reader.features(self.taught, 1, "Trying a change")
        made_up = replay.features_under(reader)
        drift = fit_drift(
            torch.cat([self.features[:, 0], replay.features[::2]]), torch.cat([features[:, 0], made_up[::2]])
        )
        old = self.old_vectors + (made_up - replay.features).numpy()
        chances = self._chances(self._head(features, drift), reader.features(self.held_out, 1, "Trying"), old[1::2])
        on_new, on_old = (Gain.of(now - was) for now, was in zip(chances, baseline, strict=True))
        logger.debug("The new classes gain %s, and the old ones %s.", on_new, on_old)
        errors = (old - drift(self.old_vectors))[1::2]
        return on_new, on_old, errors

    def _head(self, features: Tensor, drift: Drift | None = None) -> Head:
        """Over the old classes, moved by `drift`, and the taught photos, which have these features."""
        old = self.before.classifier
        if drift and self.plan.tuning.drift:
            old = old.drifted(drift)
        block = Block.of(features.numpy(), self.classes.ids[self.taught.labels.numpy()], 0, self.taught.digests)
        return changes.extended(old, self.classes, block, self.before.read_names).head

    def _chances(self, head: Head, held_out: Tensor, old: np.ndarray) -> tuple[Tensor, Tensor]:
        """The probability of the right class for each held-out photo, and for each vector of an old class.

        That has less noise than a count of mistakes.
        """
        new_truth = one_hot(self.held_out.labels.numpy(), len(self.classes))
        on_new = right_chances(head.logits(held_out[:, 0].numpy()), new_truth)
        on_old = right_chances(head.logits(old), self.old_truth[1::2])
        return on_new, on_old


def _split(samples: ItemSamples) -> tuple[ItemSamples, ItemSamples]:
    """The photos to train on, which include some of every class, and those to hold out."""
    labels = samples.labels
    share = min(_HELD_OUT_SHARE, _MOST_TRIED / len(labels))
    counts = torch.bincount(labels)[labels]
    most = (share * counts).ceil().minimum(counts // 2)
    held_out = random_ranks(labels, torch.Generator().manual_seed(0)) < most
    return samples.subset((~held_out).nonzero()[:, 0].tolist()), samples.subset(held_out.nonzero()[:, 0].tolist())


def _old_inputs(classifier: Classifier, count: int) -> tuple[np.ndarray, np.ndarray]:
    """`count` stored vectors in a random order, and the probability (count, classes) of each one's true class.

    Examples are spread over their classes, and make up half where there are references too. A reference has no label,
    so the model's own probabilities stand for one: an answer that changes where the model was unsure costs little.
    """
    places = classifier.examples.shuffled
    places = places[examples.spread_over_classes(classifier.labels(places), count)]
    groups = []
    if len(places):
        groups.append((classifier.examples.plain(places), one_hot(classifier.labels(places), len(classifier.classes))))
    if len(references := classifier.head.references):
        groups.append((references, softmax(classifier.tempered(references), axis=1)))
    random = np.random.default_rng(0)
    picks = [np.resize(random.permutation(len(vectors)), count // len(groups)) for vectors, _ in groups]
    chosen = [(vectors[some], truth[some]) for (vectors, truth), some in zip(groups, picks, strict=True)]
    return np.concatenate([vectors for vectors, _ in chosen]), np.concatenate([truth for _, truth in chosen])
