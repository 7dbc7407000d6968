"""What a model's own head says about the inputs that it was trained on, none of which are at hand."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from warpedit.heads.scatter import Precision, with_rows
from warpedit.heads.statistics import CHUNK

_FAINT = 0.3  # the head ignores a direction in which its rows have less than this share of their usual energy
_SUREST = 16


@dataclass(frozen=True, eq=False)
class OwnClasses:
    """Heads share this from session to session, and with it what has been computed."""

    weight: Tensor  # (classes, width)
    bias: Tensor  # (classes,)
    references: Tensor  # (inputs, width); may be empty
    made_up: Tensor  # likewise, of inputs that mean nothing, which show where the model puts its surest answers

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
    def unlabelled(self) -> list[tuple[Tensor, Tensor]]:
        """The references and the made-up inputs, each with their margins."""
        return [(inputs, self.margins(inputs)) for inputs in (self.references, self.made_up)]

    @property
    def typical(self) -> Tensor:
        """The best sample at hand of what the model is given."""
        return self.references if len(self.references) else self.made_up

    def ignored(self, features: Tensor) -> Tensor:
        """The part of these features that tells none of the classes from another."""
        return self._precision(features)

    @cached_property
    def _precision(self) -> Precision:
        energy = float(self.lengths.square().sum()) / min(self.rows.shape)
        return Precision.of(with_rows(self.rows[:0], self.rows), 1 / (_FAINT * energy), 1.0)


def surest(features: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """For each class, the few inputs that it wins most clearly. The rest resemble anything new as much as it."""
    chances, rows = F.linear(features, weight, bias).log_softmax(1).max(1)
    order = chances.argsort(descending=True, stable=True)
    return features[torch.cat([order[rows[order] == row][:_SUREST] for row in rows.unique()])]
