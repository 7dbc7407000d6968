"""What a model's own head says about the inputs that it was trained on, none of which are at hand."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from warpedit.heads.scatter import Precision, with_rows
from warpedit.heads.statistics import CHUNK

_FAINT = 0.3  # the head ignores a direction in which its rows have less than this share of their usual energy


@dataclass(frozen=True, eq=False)
class OwnClasses:
    """Heads share this from session to session, and with it what has been computed."""

    weight: Tensor  # (classes, width)
    bias: Tensor  # (classes,)
    references: Tensor  # (inputs, width); may be empty

    @cached_property
    def rows(self) -> Tensor:
        """Less their mean, so that they give each logit's lead over the mean logit."""
        return self.weight - self.weight.mean(0)

    @cached_property
    def lengths(self) -> Tensor:
        return self.rows.norm(dim=1).clamp(min=1e-12)

    def leads(self, features: Tensor) -> Tensor:
        return F.linear(features, self.rows, self.bias - self.bias.mean())

    def margins(self, features: Tensor) -> Tensor:
        """The best logit less the mean logit, for features (..., width). A new class wins by leading further."""
        return torch.cat([self.leads(part).amax(-1) for part in features.split(CHUNK)])

    @cached_property
    def reference_margins(self) -> Tensor:
        return self.margins(self.references)

    def ignored(self, features: Tensor) -> Tensor:
        """The part of these features that tells none of the classes from another."""
        return self._precision(features)

    @cached_property
    def _precision(self) -> Precision:
        energy = float(self.lengths.square().sum()) / min(self.rows.shape)
        return Precision.of(with_rows(self.rows[:0], self.rows), 1 / (_FAINT * energy), 1.0)
