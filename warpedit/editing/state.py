"""A workspace's session as a running model, and a running model as a new session."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from warpedit.backbones.backbone import Backbone
from warpedit.backbones.loading import unpack
from warpedit.errors import WarpeditError
from warpedit.heads import Head
from warpedit.records import Calibration
from warpedit.rotation.summary import summarise
from warpedit.rotation.views import Layer, as_layer, weight_attribute
from warpedit.sessions.encoder import Encoder
from warpedit.sessions.learner import Learner
from warpedit.sessions.protection import Protection
from warpedit.store.catalogue import Catalogue
from warpedit.store.manifest import Accuracy, Session, Stored, TunedLayer
from warpedit.store.workspace import Files, Workspace


class State:
    """The backbone, head, classes and calibration of one session. Bases and masks load only for tuning."""

    catalogue: Catalogue
    calibration: Calibration | None

    def __init__(self, workspace: Workspace, backbone: Backbone, learner: Learner) -> None:
        self.workspace, self.backbone, self.learner = workspace, backbone, learner
        self._start = [layer.weight.detach().clone() for layer in learner.layers]
        self._classifier: tuple[Any, Any, nn.Module] | None = None

    @classmethod
    def open(cls, workspace: Workspace) -> "State":
        setup, files = workspace.manifest.setup, workspace.files
        for stored in workspace.manifest.files([workspace.current]).values():
            files.verified(stored)
        backbone = unpack(setup.library, files.read_json(setup.description), files.read(setup.weights))
        learner = Learner(backbone, head=setup.head, tune=setup.tune, **setup.tuning.model_dump())
        learner.layers = [_find_layer(backbone, layer) for layer in setup.layers]
        state = cls(workspace, backbone, learner)
        state.checkout(workspace.current)
        return state

    @property
    def head(self) -> Head:
        assert self.learner.head is not None
        return self.learner.head

    @property
    def classifier(self) -> nn.Module:
        """The head with the temperature folded in: what predicts, and what is exported."""
        if self.calibration is None:
            return self.head.module
        if self._classifier is None or self._classifier[:2] != (self.head, self.calibration):
            self._classifier = (self.head, self.calibration, self.head.tempered(self.calibration.temperature))
        return self._classifier[2]

    @cached_property
    def encoder(self) -> Encoder:
        """In float32, whatever the tuning uses."""
        weights = [layer.weight for layer in self.learner.layers]
        return Encoder(self.backbone, weights, self.backbone.probe(1), self.learner.processes, bf16=False)

    def checkout(self, session: Session) -> None:
        catalogue = Catalogue.of(self.workspace, session)
        try:
            head = self.learner.head_type(**self._tensors(session.head))
            tuned = self._tensors(session.tuned) if session.tuned else None
            if len(head) != len(catalogue):
                raise ValueError(f"{len(head)} rows for {len(catalogue)} classes")
            with torch.no_grad():
                head.logits(self.backbone(self.backbone.probe(1).to(self.learner.processes.device)))
                for index, (layer, start) in enumerate(zip(self.learner.layers, self._start, strict=True)):
                    layer.weight.copy_(tuned[str(index)] if tuned else start)
        except WarpeditError:
            raise
        except Exception as error:
            raise WarpeditError(f"The state of session {session.number} does not fit its model: {error}") from error
        self.learner.head, self.learner.protection = head, None
        self.catalogue, self.calibration = catalogue, session.calibration

    def load_protection(self) -> None:
        bases, masks = self.workspace.manifest.setup.bases, self.workspace.current.masks
        if self.learner.protection is None and bases and masks:
            self.learner.protection = Protection.restore(self.learner.layers, *map(self._tensors, (bases, masks)))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """However the block ends, the model afterwards is the workspace's last session."""
        before = self.workspace.current
        try:
            yield
        finally:
            if self.workspace.current is before:
                self.checkout(before)

    def make_calibration_stale(self) -> None:
        if self.calibration:
            self.calibration = self.calibration.model_copy(update={"stale": True})

    def commit(self, action: Any, summary: str, *, report: Any = None, accuracy: dict[str, Any] | None = None) -> int:
        """Record the running model as the next session, and return its number."""
        sessions, files, protection = self.workspace.manifest.sessions, self.workspace.files, self.learner.protection
        previous = sessions[-1] if sessions else None
        backbone: dict[str, Any] = {"tuned": None, "masks": None, "frozen_share": None, "frozen_by_layer": {}}
        if previous:
            backbone = {key: getattr(previous, key) for key in backbone}
        if action == "add" and self.learner.layers:
            tuned = {str(index): layer.weight for index, layer in enumerate(self.learner.layers)}
            backbone["tuned"] = put_tensors(files, "tuned", tuned)
        if action in ("init", "add") and protection:
            frozen = summarise(protection.spaces, {})
            backbone["masks"] = put_tensors(files, "masks", protection.masks())
            backbone["frozen_share"] = frozen.frozen_share
            backbone["frozen_by_layer"] = {shown(layer.name): layer.frozen_share for layer in frozen.layers}
        session = Session(
            number=len(sessions),
            action=action,
            summary=summary,
            created=now(),
            class_count=len(self.catalogue),
            next_id=self.catalogue.next_id,
            classes=files.put_json("classes", [entry.model_dump() for entry in self.catalogue.entries]),
            head=put_tensors(files, "head", self.head.state()),
            report=report and files.put_json("report", report),
            calibration=self.calibration,
            accuracy=as_accuracy(accuracy),
            **backbone,
        )
        self.workspace.append(session)
        return session.number

    def _tensors(self, stored: Stored) -> dict[str, Tensor]:
        try:
            return safetensors.torch.load(self.workspace.files.read(stored))
        except safetensors.SafetensorError as error:
            raise WarpeditError(f"{stored.name} is not a safetensors file: {error}") from error


def put_tensors(files: Files, role: str, tensors: dict[str, Tensor]) -> Stored:
    plain = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    return files.put(role, "safetensors", safetensors.torch.save(plain))


def as_accuracy(record: dict[str, Any] | None) -> Accuracy | None:
    return Accuracy(**{key: record[key] for key in Accuracy.model_fields}) if record else None


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def shown(name: str) -> str:
    """A layer's name in the user's model, which the backbone wraps."""
    return name.removeprefix("model.")


def fingerprint(layer: Layer) -> str:
    return hashlib.sha256(layer.weight.detach().cpu().contiguous().numpy().data).hexdigest()[:16]


def _find_layer(backbone: Backbone, wanted: TunedLayer) -> Layer:
    layers = [as_layer(name, module) for name, module in backbone.named_modules() if weight_attribute(module)]
    for layer in sorted(layers, key=lambda layer: shown(layer.name) != wanted.name):
        if fingerprint(layer) == wanted.fingerprint:
            return layer
    raise WarpeditError(f"The stored model has no layer like {wanted.name}. Check its library's version.")
