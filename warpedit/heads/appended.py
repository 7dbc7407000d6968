"""The model's own head, untouched, with calibrated rows for new classes below it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpedit.heads.head import Head, linear
from warpedit.heads.statistics import CHUNK, class_sums, folds, scatter_about, unit_trace, whitener

MOST_REFERENCES = 4096

# The covariance that whitens new rows, in units of the identity.
_WITHIN_WEIGHT = 0.6
_REFERENCE_WEIGHT = 0.75
# How far the centre moves toward the added classes' mean, to take out what they all share.
_SHARED_PULL = 0.3
# A left-out photo may fall this many robust standard deviations below the typical one and still win.
_MARGIN = 1.85
# However varied the photos are, a class's own typical photo beats its best old logit by at most this factor.
_MOST_LEAD = 1.85
# With reference photos, the scale rises until this share of them changes answer, and by at most this factor.
_REFERENCE_BUDGET = 0.006
_MOST_REFERENCE_GAIN = 1.45


@dataclass(frozen=True, eq=False)
class AppendedHead(Head):
    """A new class's logit is the mean old logit plus one shared scale times a whitened cosine score.

    All new rows are refitted from the stored features at every change, so no session favours its own classes.
    Everything is measured against the old logits, so multiplying the stock head changes no winner.
    """

    weight: Tensor  # (old classes, width)
    bias: Tensor  # (old classes,)
    references: Tensor  # (photos, width); may be empty
    shots: Tensor  # (photos, views, width)
    owners: Tensor  # (photos,): the added class of each, from zero

    @classmethod
    def on(cls, weight: Tensor, bias: Tensor, references: Tensor | None = None) -> Self:
        width = weight.shape[1]
        references = torch.zeros(0, width) if references is None else references
        return cls(weight.cpu(), bias.cpu(), references, torch.zeros(0, 1, width), torch.zeros(0).long())

    def updated(self, features: Tensor, labels: Tensor) -> Self:
        owners = torch.cat([self.owners, labels - len(self.weight)])
        return replace(self, shots=torch.cat([self.shots, features]) if len(self.shots) else features, owners=owners)

    def regrouped(self, rows: Tensor, classes: int) -> Self:
        """Only the model's own classes are ever pooled. They keep their order, and are never merged."""
        return replace(self, weight=self.weight[rows >= 0], bias=self.bias[rows >= 0])

    def left_out(self, features: Tensor, labels: Tensor, base: bool = False) -> Tensor:
        logits, places = torch.empty(len(labels), len(self)), torch.cdist(features[:, 0], self.shots[:, 0]).argmin(1)
        for held in folds(self.shots, self.owners, 5):
            if held[places].any():
                others = replace(self, shots=self.shots[~held], owners=self.owners[~held])
                logits[held[places]] = others.logits(features[held[places], 0])
        return logits

    def landmarks(self) -> Tensor:
        sums, counts = class_sums(self.shots, self.owners, len(self) - len(self.weight))
        return (sums / counts[:, None]).float()

    def __len__(self) -> int:
        return len(self.weight) + (int(self.owners.max()) + 1 if len(self.owners) else 0)

    def build(self) -> nn.Module:
        if not len(self.owners):
            return linear(self.weight, self.bias)
        rows, centre = self._directions(self.shots, self.owners)
        rows = rows * self._scale(rows, centre)
        weight, bias = rows + self.weight.mean(0), self.bias.mean() - rows @ centre
        return linear(torch.cat([self.weight, weight.float()]), torch.cat([self.bias, bias.float()]))

    def _directions(self, shots: Tensor, owners: Tensor) -> tuple[Tensor, Tensor]:
        """Unscaled rows (added classes, width) and the point that they are centred on."""
        sums, counts = class_sums(shots, owners, len(self) - len(self.weight))
        means = sums / counts[:, None]
        covariance = self._prior + _WITHIN_WEIGHT * unit_trace(scatter_about(means, shots, owners))
        # Without reference photos, a constant vector stands in for the mean of all pictures: it is near the
        # mean of rectified features, and near zero for signed ones.
        centre = self.references.double().mean(0) if len(self.references) else means.mean().expand(len(means.T))
        centre = centre.lerp(means.mean(0), _SHARED_PULL * (1 - 1 / len(means)))
        white = whitener(covariance)
        return F.normalize((means - centre) @ white, dim=1) @ white.T, centre

    @cached_property
    def _prior(self) -> Tensor:
        identity = torch.eye(self.weight.shape[1], dtype=torch.float64)
        if len(self.references) < 2:
            return identity
        return identity + _REFERENCE_WEIGHT * unit_trace(self.references.double().T.cov())

    def _scale(self, rows: Tensor, centre: Tensor) -> float:
        """A photo goes to its new class when scale × lead > 1, so the scale is one over a low lead."""
        plain = self.shots[:, 0]
        seen = self._leads(plain, ((plain - centre) * rows[self.owners]).sum(1))
        threshold = typical = max(float(seen.quantile(0.5)), 1e-12) / _MOST_LEAD
        left_out = []
        for held in folds(self.shots, self.owners, 5):
            others, middle = self._directions(self.shots[~held], self.owners[~held])
            left_out.append(self._leads(plain[held], ((plain[held] - middle) * others[self.owners[held]]).sum(1)))
        if left_out:
            logs = torch.cat(left_out).clamp(min=threshold / 10).log()
            spread = 1.48 * (logs - logs.quantile(0.5)).abs().quantile(0.5)
            typical = max(typical, float(logs.quantile(0.5).exp()))
            # A burst of near-identical photos has no spread, and the next photo will have some.
            threshold = max(threshold, float((logs.quantile(0.5) - _MARGIN * spread.clamp(min=0.25)).exp()))
        if len(self.references):
            scores = torch.cat([((part - centre) @ rows.T).amax(1) for part in self.references.split(256)])
            safe = float(self._leads(self.references, scores).quantile(1 - _REFERENCE_BUDGET))
            trust = min(1.0, len(self.references) * _REFERENCE_BUDGET / 2)  # a few photos cannot show a tail
            # Half of the left-out photos win whatever the references say: they may show the new class.
            threshold = min(max(safe, threshold / _MOST_REFERENCE_GAIN**trust), typical)
        return 1 / threshold

    def _leads(self, features: Tensor, scores: Tensor) -> Tensor:
        """Each score over the margin by which that photo's best old logit beats its mean old logit."""
        old = (F.linear(part, self.weight, self.bias) for part in features.split(CHUNK))
        return scores / torch.cat([logits.amax(1) - logits.mean(1) for logits in old]).clamp(min=1e-12)
