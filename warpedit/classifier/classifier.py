"""The one path from an input to an answer. Prediction, evaluation and every export go through it."""

from typing import NamedTuple

from torch import Tensor, nn

from warpedit.encoders.backbone import Backbone


class Outputs(NamedTuple):
    features: Tensor  # (batch, width)
    logits: Tensor  # (batch, classes), with the temperature folded in
    familiarity: Tensor  # (batch,), from 0 to 1
    known: Tensor  # (batch,), bool; always true until the model is calibrated


class Classifier(nn.Module):
    """It never changes, and runs no hooks, so any number of threads may call it at once.

    `head` maps features to logits, and is an `nn.Linear` wherever the head is linear. `detector` maps features
    and logits to familiarity and `known`. Both live on the CPU, wherever the backbone runs.
    """

    def __init__(self, backbone: Backbone, head: nn.Module, detector: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head, self.detector = backbone, head, detector
        self.training = False

    def forward(self, inputs: Tensor) -> Outputs:
        return self.from_features(self.backbone(inputs).cpu())

    def from_features(self, features: Tensor) -> Outputs:
        logits = self.head(features)
        return Outputs(features, logits, *self.detector(features, logits))
