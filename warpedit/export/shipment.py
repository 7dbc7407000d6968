"""What an export holds, and the comparison that it must pass."""

import copy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from warpedit.encoders.backbone import Backbone
from warpedit.errors import WarpeditError
from warpedit.runtime import device_of
from warpedit.snapshot import Snapshot, readout_module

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
    model: Model
    names: list[str]
    notes: dict[str, Any]

    @property
    def backbone(self) -> Backbone:
        return self.model.backbone

    def own_copy(self) -> Model:
        """The model on the CPU, to trace or move while other threads go on predicting with the original."""
        return copy.deepcopy(self.model).cpu().eval()

    @torch.no_grad()
    def compare(self, logits: Tensor, library: str) -> None:
        """Refuse `logits` unless they are this model's on as many probe inputs."""
        model = self.model if device_of(self.backbone).type == "cpu" else self.own_copy()
        expected = model(self.backbone.probe(len(logits))).logits
        if logits.shape != expected.shape or not (logits.softmax(1) - expected.softmax(1)).abs().max() <= _TOLERANCE:
            raise discarded(library)


def discarded(library: str) -> WarpeditError:
    return WarpeditError(f"The export does not give this model's answers in {library}, so it was discarded.")
