"""The loss of base training, and the temporary head that it is taken under."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpedit.records import BaseTraining
from warpedit.runtime import full_precision


class BaseLoss(nn.Module):
    """Cross-entropy alone squeezes out whatever does not separate the base classes, which new classes need.

    Two optional terms, after CLOSER, keep more of it.
    """

    def __init__(self, model: nn.Module, rows: Tensor, centre: Tensor, settings: BaseTraining) -> None:
        super().__init__()
        self.model, self.settings = model, settings
        self.rows = nn.Parameter(rows)
        self.centre = nn.Buffer(centre)

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """The mean loss. With `contrast`, the second half of the batch is another view of the first."""
        features, settings = self.model(inputs).float() - self.centre, self.settings
        with full_precision(features.device):
            unit = F.normalize(features, dim=1)
            if settings.cosine_scale is None:
                return F.cross_entropy(features @ self.rows.T, labels)
            loss = F.cross_entropy(settings.cosine_scale * unit @ F.normalize(self.rows, dim=1).T, labels)
            cosines = unit @ unit.T
            if settings.contrast:
                loss = loss + settings.contrast * find_other_view(settings.cosine_scale * cosines)
            if settings.closeness:
                differ = labels[:, None] != labels
                loss = loss - settings.closeness * (cosines * differ).sum() / differ.sum().clamp(min=1)
            return loss


def find_other_view(similarities: Tensor) -> Tensor:
    """Cross-entropy of picking, for each input, the other view of its photo from the rest of the batch."""
    indices = torch.arange(len(similarities), device=similarities.device)
    others = similarities.masked_fill(indices[:, None] == indices, -torch.inf)
    return F.cross_entropy(others, indices.roll(len(indices) // 2))
