"""The session loop for people who bring their own model and loaders."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from warpedit.errors import WarpeditError
from warpedit.runtime import evaluating
from warpedit.sessions.learner import Learner
from warpedit.sessions.samples import LoaderSamples


class SessionTrainer:
    """Few-shot class-incremental sessions on any module that maps a batch to features (batch, width).

    Call `fit_base` once and `fit_session` for each later session. Loaders yield `(inputs, labels)`, where
    classes are numbered from 0 in the order of their arrival. Under several processes, give each the whole,
    unprepared and unshuffled loader: the trainer divides it. `model` is tuned in place and stays plain.

    Args:
        head: "whitened", "prototype" or "gkeal".
        tune: "warp", "none", or "full" for the same layers unprotected. The default is "warp", or "none"
            with the gkeal head.
        accelerator: Gives the device and the processes. By default they come from the launcher.
        settings: Any of the tuning settings in docs/api.md, such as `layers`, `rank` or `fraction`.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        head: str = "whitened",
        tune: str | None = None,
        accelerator: Any = None,
        **settings: Any,
    ) -> None:
        if head == "appended":
            raise WarpeditError("The appended head extends a model's own, so it needs the Editor.")
        self._learner = Learner(model, head=head, tune=tune, accelerator=accelerator, **settings)

    def fit_base(self, loader: Iterable[Any]) -> None:
        """Build the head from the base classes, and protect what they need."""
        self._learner.fit_base(LoaderSamples(loader))

    def fit_session(self, loader: Iterable[Any]) -> list[float]:
        """Learn new classes, or more of known ones. Returns the loss at each tuning step."""
        return self._learner.fit_session(LoaderSamples(loader)).losses

    @torch.no_grad()
    def logits(self, inputs: Tensor) -> Tensor:
        """(batch, classes) on the CPU, in float32."""
        learner = self._learner
        with evaluating(learner.model):
            return learner.fitted_head().logits(learner.model(inputs.to(learner.processes.device)))

    def evaluate(self, loader: Iterable[Any]) -> dict[str, Any]:
        """Accuracy over all classes seen, with the keys of `warpedit evaluate --json`."""
        return self._learner.evaluate(LoaderSamples(loader))
