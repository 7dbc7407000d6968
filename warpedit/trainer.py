"""The session loop for people who bring their own model and loaders."""

import copy
import os
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from warpedit.catalogue.classes import Classes
from warpedit.catalogue.classifier import HeadSpec
from warpedit.catalogue.metrics import evaluation
from warpedit.catalogue.results import Evaluation
from warpedit.errors import WarpeditError
from warpedit.records import Tuning, parse, resolve_tune
from warpedit.runtime import uncompiled
from warpedit.snapshot import readout_module
from warpedit.store.run import Run, read_run, write_run
from warpedit.tuning.plan import Plan
from warpedit.tuning.processes import Processes
from warpedit.tuning.samples import LoaderSamples, as_model_input
from warpedit.tuning.sessions import from_base, learn
from warpedit.tuning.weights import shallow_copy


class SessionTrainer:
    """Few-shot class-incremental sessions on any module that maps a batch to features (batch, width).

    Call `fit_base` once and `fit_session` for each later session. Loaders yield `(inputs, labels)`, where
    classes are numbered from 0 in the order of their arrival. Under several processes, give each the whole,
    unprepared and unshuffled loader: the trainer divides it.

    Sessions compute in float32 on modules of their own. Each ends by writing the tuned weights into `model`,
    which keeps its dtype, mode and layers.

    Args:
        head: "whitened", "prototype" or "gkeal".
        tune: "warp", "none", or "full" for the same layers unprotected. The default is "warp", or "none"
            with the gkeal head.
        accelerator: Gives the device and the processes. By default they come from the launcher.
        device: Where the model runs. The default is CUDA if there is one, or else the CPU.
        settings: Any of the tuning settings in docs/reference/api.md, such as `layers`, `rank` or `fraction`.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        head: str = "whitened",
        tune: str | None = None,
        accelerator: Any = None,
        device: Any = None,
        **settings: Any,
    ) -> None:
        if ignored := [name for name in ("turned", "time_budget") if settings.get(name)]:
            raise WarpeditError(f"`{ignored[0]}` is for photos that the Editor augments itself. Leave it out.")
        if isinstance(settings.get("layers"), str) and settings["layers"] != "auto":
            settings["layers"] = [settings["layers"]]
        self._head = HeadSpec.new(head)
        self._tune = resolve_tune(head, tune)
        self._tuning = parse(Tuning, settings, "The tuning settings")
        self._processes = Processes(accelerator, device)
        self._model = uncompiled(model).to(self._processes.device)
        self._run: Run | None = None

    @classmethod
    def load(
        cls, model: nn.Module, path: str | os.PathLike[str], *, accelerator: Any = None, device: Any = None
    ) -> Self:
        """Go on from `save`.

        Args:
            model: The one that the saved trainer started from, or ended with.
            path: The folder that `save` wrote.
            accelerator: As for a new trainer.
            device: As for a new trainer.
        """
        trainer = cls(model, accelerator=accelerator, device=device)
        run = read_run(path, shallow_copy(trainer._model), trainer._processes)
        trainer._head = run.plan.head
        trainer._tune = run.plan.tune
        trainer._tuning = run.plan.tuning
        trainer._publish(run)
        return trainer

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tuned layers, bases, masks and examples to the folder `path`, without the rest of the model."""
        run = self._current()
        if self._processes.rank == 0:
            write_run(path, run)

    def fit_base(self, loader: Iterable[Any]) -> None:
        """Build the head from the base classes, and protect what they need.

        Args:
            loader: Batches of `(inputs, labels)`, with the classes numbered from 0. It is read once.
        """
        samples = LoaderSamples(loader)
        backbone = shallow_copy(self._model)
        classes = _with_labels(Classes(), samples.labels, 0)
        example = samples.batch([(0, 0)])
        plan = Plan.make(backbone, example, self._head, self._tune, self._tuning, self._processes, compact=False)
        self._publish(Run(plan, from_base(plan, backbone, classes, samples), example))

    def fit_session(self, loader: Iterable[Any]) -> list[float]:
        """Learn new classes, or more of known ones.

        Args:
            loader: Batches of `(inputs, labels)`. New classes are numbered on from the last one, without gaps.

        Returns:
            The loss at each tuning step.
        """
        run = self._current()
        samples = LoaderSamples(loader)
        examples = run.snapshot.classifier.examples
        number = len(examples.stored) + bool(examples.pool)
        classes = _with_labels(run.snapshot.classes, samples.labels, number)
        result = learn(run.plan, run.snapshot, classes, samples, number)
        self._publish(replace(run, snapshot=result.snapshot))
        return list(result.losses)

    @torch.no_grad()
    def logits(self, inputs: Tensor) -> Tensor:
        """The logits (batch, classes) of one batch of `inputs`, on the CPU and in float32."""
        snapshot = self._current().snapshot
        features = snapshot.backbone(as_model_input(inputs).to(self._processes.device))
        return torch.from_numpy(snapshot.classifier.tempered(features.float().cpu().numpy()))

    def evaluate(self, loader: Iterable[Any]) -> Evaluation:
        """The accuracy on a `loader` of `(inputs, labels)`, over all classes seen, as `Editor.evaluate` gives it."""
        run = self._current()
        samples = LoaderSamples(loader)
        classifier = run.snapshot.classifier
        if wrong := [label for label in samples.labels.unique().tolist() if not 0 <= label < len(classifier.classes)]:
            raise WarpeditError(f"Label {wrong[-1]} is not one of the {len(classifier.classes)} classes seen.")
        features = run.plan.reader(run.snapshot.backbone, exact=True).features(samples, 1, "Evaluating")[:, 0]
        names = [f"sample {index}" for index in range(len(features))]
        return evaluation(classifier.classes, classifier.best_rows(features.numpy()), samples.labels.numpy(), names)

    def classifier(self) -> nn.Module:
        """The backbone and the head as one float32 module from inputs to logits. It is a copy, and is yours."""
        snapshot = self._current().snapshot
        parts = OrderedDict(backbone=snapshot.backbone, head=readout_module(snapshot.classifier.tempered))
        return copy.deepcopy(nn.Sequential(parts)).to(self._processes.device).eval()

    def _current(self) -> Run:
        """With the caller's model as it is now, since they may have changed it or loaded weights into it."""
        if self._run is None:
            raise WarpeditError("There are no classes yet. Call fit_base(loader) first.")
        plan = self._run.plan
        snapshot = self._run.snapshot
        theirs = plan.weights_in(self._model)
        # Rounding a tuned layer to half precision at every session would lose most of its change.
        exact = {
            name: ours
            for name, ours in plan.weights_in(snapshot.backbone).items()
            if theirs[name].dtype != ours.dtype and ours.to(theirs[name]).equal(theirs[name])
        }
        return replace(self._run, snapshot=replace(snapshot, backbone=shallow_copy(self._model, exact)))

    @torch.no_grad()
    def _publish(self, run: Run) -> None:
        tuned = run.plan.weights_in(run.snapshot.backbone)
        for name, weight in run.plan.weights_in(self._model).items():
            weight.copy_(tuned[name])
        self._run = run


def _with_labels(classes: Classes, labels: Tensor, session: int) -> Classes:
    known = len(classes)
    new = [label for label in labels.unique().tolist() if not 0 <= label < known]
    if new != list(range(known, known + len(new))):
        raise WarpeditError(f"New classes must be numbered from {known} without gaps, not {new[:10]}.")
    return classes.with_classes(list(map(str, new)), session)
