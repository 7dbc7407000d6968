"""What an export holds, and the comparison that it must pass."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from warpedit.classifier.classifier import Classifier
from warpedit.encoders.backbone import Backbone
from warpedit.errors import WarpeditError
from warpedit.runtime import device_of

_TOLERANCE = 1e-4  # on probabilities


@dataclass(frozen=True)
class Shipment:
    classifier: Classifier
    names: list[str]
    notes: dict[str, Any]

    @property
    def backbone(self) -> Backbone:
        return self.classifier.backbone

    def own_copy(self) -> Classifier:
        """The classifier on the CPU, to trace or move while other threads go on predicting with the original."""
        return copy.deepcopy(self.classifier).cpu().eval()

    @torch.no_grad()
    def compare(self, logits: Tensor, library: str) -> None:
        """Refuse `logits` unless they are this model's on as many probe inputs."""
        classifier = self.classifier if device_of(self.backbone).type == "cpu" else self.own_copy()
        expected = classifier(self.backbone.probe(len(logits))).logits
        if logits.shape != expected.shape or not (logits.softmax(1) - expected.softmax(1)).abs().max() <= _TOLERANCE:
            raise discarded(library)


def discarded(library: str) -> WarpeditError:
    return WarpeditError(f"The export does not give this model's answers in {library}, so it was discarded.")
