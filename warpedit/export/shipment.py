"""What an export holds, and the comparison that it must pass."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from warpedit.encoders.backbone import Backbone
from warpedit.errors import WarpeditError
from warpedit.runtime import device_of
from warpedit.snapshot import Snapshot, readout_module

M = TypeVar("M", bound=nn.Module)

_TOLERANCE = 1e-4  # on probabilities


class Outputs(NamedTuple):
    features: Tensor  # (batch, width)
    logits: Tensor  # (batch, classes), with the temperature folded in
    familiarity: Tensor  # (batch,), from 0 to 1
    known: Tensor  # (batch,), bool; always true until the model is calibrated


class Model(nn.Module):
    """A snapshot as one torch module, which can be traced. It runs the classifier's own code on tensors."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        detector = snapshot.classifier.detector
        assert detector is not None
        self.backbone: Backbone = snapshot.backbone
        self.head = readout_module(snapshot.classifier.tempered)
        self.unknown = nn.Module()  # holds the detector's arrays
        for name, array in detector.arrays().items():
            self.unknown.register_buffer(name, torch.tensor(array))
        self._detector = detector
        self.training = False

    def forward(self, inputs: Tensor) -> Outputs:
        features = self.backbone(inputs).cpu()
        logits = self.head(features)
        detector = replace(self._detector, **dict(self.unknown.named_buffers()))
        return Outputs(features, logits, *detector(features, logits, torch))


@dataclass(frozen=True)
class Shipment:
    """A snapshot to export, and the notes that go with it into config.json under "warpedit"."""

    snapshot: Snapshot
    notes: dict[str, Any]

    @property
    def backbone(self) -> Backbone:
        return self.snapshot.backbone

    @property
    def names(self) -> list[str]:
        """Of the classes. Where there are none, the encoder is exported alone."""
        return self.snapshot.classes.names

    @cached_property
    def model(self) -> Model:
        return Model(self.snapshot)

    @property
    def size(self) -> int:
        """Of the weights, in bytes."""
        module = self.model if self.names else self.backbone
        return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))

    @torch.no_grad()
    def compare(self, logits: Tensor, library: str) -> None:
        """Refuse `logits` unless they are this model's on as many probe inputs."""
        model = self.model if device_of(self.backbone).type == "cpu" else own_copy(self.model)
        expected = model(self.backbone.probe(len(logits))).logits
        if logits.shape != expected.shape or not (logits.softmax(1) - expected.softmax(1)).abs().max() <= _TOLERANCE:
            raise discarded(library)


def own_copy(module: M) -> M:
    """The module on the CPU, to trace or move while other threads go on predicting with the original."""
    return copy.deepcopy(module).cpu().eval()


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected).clip(min=1e-12))


def discarded(library: str) -> WarpeditError:
    return WarpeditError(f"The export does not give this model's answers in {library}, so it was discarded.")
