"""`init`: from options and data to session 0."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

from warpedit.catalogue.classes import Classes
from warpedit.catalogue.classifier import HeadSpec
from warpedit.catalogue.heads import USUAL_HEADS
from warpedit.catalogue.heads.appended import MOST_REFERENCES
from warpedit.data.items import Item, Items, checked, distinct
from warpedit.editing.learners import Labelled, Learner, new_learner
from warpedit.editing.version import Version
from warpedit.encoders.backbone import Backbone
from warpedit.errors import WarpeditError
from warpedit.locations import is_hub_id
from warpedit.records import MOST_EPOCHS, Tuning, resolve_tune, usual_tuning
from warpedit.snapshot import Snapshot, own_labels

logger = logging.getLogger(__name__)


class Start(NamedTuple):
    learner: Learner
    snapshot: Snapshot
    adaptation: str | None  # what trials on the base set chose, in words


@dataclass(frozen=True)
class Method:
    """The options that say how a workspace learns."""

    head: str
    tune: str
    layers: str | Sequence[str] = "auto"
    epochs: int | None = 0  # None finds out what adapting to the base set pays
    seed: int = 0
    seconds: float | None = None  # for finding that out, and for each later session that is large

    def __post_init__(self) -> None:
        if not 0 <= (self.epochs or 0) <= MOST_EPOCHS:
            raise WarpeditError(f"`base_epochs` is {self.epochs}. It must be from 0 to {MOST_EPOCHS:,}.")
        if not -(2**63) <= self.seed < 2**63:
            raise WarpeditError("`seed` is too large. It must fit in 64 bits.")
        check_time_budget(self.seconds)
        if self.seconds and (self.epochs is not None or self.tune == "none" or self.layers != "auto"):
            raise WarpeditError(
                "`time_budget` is for choosing how to adapt the model to many photos. That is off with `base_epochs`, "
                "with chosen layers, and where the backbone is frozen."
            )

    @property
    def keeps_own_classes(self) -> bool:
        return not HeadSpec(self.head).kind.from_examples

    @property
    def adapts(self) -> bool:
        return self.epochs is None and not self.keeps_own_classes and self.tune != "none" and self.layers == "auto"

    def usual_for(self, kind: str, head: str | None, tune: str | None) -> Self:
        """With the defaults for a model that reads `kind`, where the user named no `head` or no `tune`."""
        method = replace(self, head=USUAL_HEADS[kind]) if head is None and not self.keeps_own_classes else self
        if kind == "text" and tune is None and self.layers == "auto" and not (self.epochs or self.seconds):
            return replace(method, tune="none")  # sessions cost old intents more than the new ones gain
        return method

    def learner(self, backbone: Backbone, device: torch.device) -> Learner:
        tuning = usual_tuning(self.head).model_copy(update={"time_budget": self.seconds})
        if self.layers != "auto":
            names = [self.layers] if isinstance(self.layers, str) else list(self.layers)
            tuning = tuning.model_copy(update={"layers": names})
        return new_learner(backbone, HeadSpec(self.head), self.tune, within_backbone(tuning), self.seed, device)

    def from_base(self, learner: Learner, backbone: Backbone, base: Labelled) -> Start:
        """Session 0, after whatever training on the base set was asked for or pays."""
        adaptation = None
        if self.adapts or self.epochs:
            from warpedit.editing.tuned import adapted

            learner, backbone, adaptation = adapted(learner, backbone, base, self.epochs)
        return Start(learner, learner.from_base(backbone, base), adaptation)


def resolve_method(
    base: bool, reference: bool, empty: bool, head: str | None, tune: str | None, epochs: int | None
) -> tuple[str, str]:
    """The head and tuning that these options mean. Refuses combinations that cannot work."""
    if base and reference:
        raise WarpeditError("Give `base` (a new head) or `reference` (keep the model's classes), not both.")
    if empty and (base or reference or epochs):
        option = "base" if base else "reference" if reference else "base_epochs"
        raise WarpeditError(f"`empty` starts with no classes and no examples, so it cannot go with `{option}`.")
    if base or empty:
        head = HeadSpec.new(head or "whitened").name
        return head, resolve_tune(head, tune or ("none" if empty else None))
    if head not in (None, "appended") or epochs:
        option = "base_epochs" if epochs else f'head="{head}"'
        raise WarpeditError(f"`{option}` needs `base`. Without it the model keeps its own head.")
    if resolve_tune("appended", tune) != "none" and not reference:
        raise WarpeditError(
            f'`tune="{tune}"` needs examples of what the model must go on recognising. Give `reference` with a '
            "few hundred ordinary unlabelled ones, or `base` with labelled ones."
        )
    return "appended", resolve_tune("appended", tune)


def check_time_budget(seconds: float | None) -> None:
    if seconds is not None and not 0 <= seconds < math.inf:
        raise WarpeditError(f"`time_budget` is {seconds}. It is a number of seconds, from 0.")


def check_present(*sources: Any) -> None:
    """How data is read depends on the model, but a mistyped path need not wait for that to load."""
    for source in sources:
        if isinstance(source, (str, os.PathLike)) and not is_hub_id(source) and not Path(source).expanduser().exists():
            raise WarpeditError(f"No such folder or file: {os.fspath(source)}")


def begin(
    backbone: Backbone, method: Method, given: Items | None, device: torch.device, provenance: dict[str, Any]
) -> Version:
    """`given` is the base set, or the references of a model that keeps its own classes."""
    classes = Classes()
    if method.keeps_own_classes:
        own_labels(backbone)
    elif given:
        classes = classes.with_classes(given.names, 0)  # refuses bad names, or too many, before any work
    learner = method.learner(backbone, device)
    given = given and usable(given)
    if method.keeps_own_classes:
        start = Start(learner, learner.from_own_classes(backbone, reference_items(given) if given else []), None)
        summary = f"Started with {len(start.snapshot.classes)} classes of the model's own"
    elif given:
        start = method.from_base(learner, backbone, Labelled.by_name(classes, given))
        summary = f"Started with {len(start.snapshot.classes)} classes from {len(given)} {given.noun}s"
    else:
        start = Start(learner, Snapshot.empty(backbone, learner.spec), None)
        summary = "Started with no classes"
    summary += f", skipping {len(given.skipped)} file(s)" if given and given.skipped else ""
    summary += f"; {start.adaptation}" if start.adaptation else ""
    provenance = provenance | {"seed": method.seed, "base_epochs": method.epochs, "adaptation": start.adaptation}
    white = given.white if given else 0
    return Version.first(start.snapshot, start.learner.tuning, start.learner.plan, summary, white, **provenance)


def within_backbone(tuning: Tuning) -> Tuning:
    """With each layer named as the backbone, which wraps the user's model, knows it."""
    if tuning.layers == "auto":
        return tuning
    return tuning.model_copy(update={"layers": [f"model.{name}" for name in tuning.layers]})


def reference_items(references: Items) -> list[Item]:
    if len(references) > MOST_REFERENCES:
        logger.warning("Using %d of the %d reference %ss.", MOST_REFERENCES, len(references), references.noun)
    return references.items[:MOST_REFERENCES]


def usable(items: Items) -> Items:
    """Readable, distinct items. Says what is left out."""
    items = distinct(checked(items))
    items.warn_of_skips()
    return items
