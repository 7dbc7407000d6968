"""Whether an input is like anything that the classifier knows."""

from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpedit.classifier.margin import MarginDetector
from warpedit.classifier.snapshot import Snapshot
from warpedit.records import Calibration


class LandmarkDetector(nn.Module):
    """The cosine to the nearest of the head's landmarks."""

    landmarks: Tensor

    def __init__(self, landmarks: Tensor) -> None:
        super().__init__()
        self.register_buffer("landmarks", landmarks)

    def forward(self, features: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        familiarity = (F.normalize(features, dim=1) @ self.landmarks.T).amax(1).clamp(0, 1)
        return familiarity, torch.ones_like(familiarity, dtype=torch.bool)


def judged(snapshot: Snapshot, tuned: bool) -> Snapshot:
    """`snapshot`, whose head has just changed, with a detector and a calibration to match.

    `tuned` says that the backbone's weights changed too.
    """
    head, calibration = snapshot.head(), snapshot.calibration
    calibration = calibration and calibration.model_copy(update={"stale": True})
    own = any(entry.builtin for entry in snapshot.catalogue.entries)
    state = {} if head is None or own or calibration else {"landmarks": F.normalize(head.landmarks(), dim=1)}
    return replace(snapshot, detector=detector_from(state, calibration), calibration=calibration)


def detector_from(state: Mapping[str, Tensor], calibration: Calibration | None) -> nn.Module:
    """The inverse of a detector's `state_dict`. Sessions of format 1 have an empty one."""
    if not state:
        return MarginDetector(calibration.threshold if calibration else 0.0)
    return LandmarkDetector(state["landmarks"])
