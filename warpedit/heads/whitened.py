"""Cosine similarity to centred class means, in the space where variation within a class is white."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpedit.heads.head import COSINE_SCALE, Head, linear, summed_into
from warpedit.heads.scatter import Precision, trace, with_rows
from warpedit.heads.statistics import CHUNK, class_sums, fit_scale, grown, validation_split

_SHRINKAGES = (0.2, 0.1, 0.4, 0.7)  # the usual one first
# A mean of n photos is longer than the true mean by its sampling noise, which holds few-shot classes back.
# Taking all of that off would overshoot, because their direction is noisier too.
_NOISE_CORRECTION = 0.35


class _Geometry(NamedTuple):
    centre: Tensor  # g
    precision: Precision  # P
    weight: float  # of the scatter in the covariance that P inverts
    pulled: Tensor  # P(μ_c − g): (classes, width)
    squares: Tensor  # (μ_c − g)ᵀ P (μ_c − g)
    noise: float  # the square that one example's deviation has on average


@dataclass(frozen=True, eq=False)
class WhitenedHead(Head):
    """Row c is P(μ_c − g) / √((μ_c − g)ᵀ P (μ_c − g)).

    g is the mean of the class means, and P inverts the pooled within-class covariance after shrinking it
    toward a multiple of the identity.
    """

    sums: Tensor  # (classes, width)
    counts: Tensor  # (classes,)
    scatter: Tensor  # within classes, as heads/scatter.py keeps one
    photos: Tensor  # how many went into `scatter`
    shrinkage: Tensor
    scale: Tensor

    @classmethod
    def _empty(cls, width: int) -> Self:
        zeros = torch.zeros((), dtype=torch.float64).new_zeros
        return cls(zeros(0, width), zeros(0), zeros(0, width), zeros(()), zeros(()) + _SHRINKAGES[0], zeros(()) + 1)

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor, **options: Any) -> Self:
        kept, held = validation_split(features, labels)
        if not len(held):
            return cls.of(features, labels, None, labels >= 0)
        trial = cls._empty(features.shape[-1]).updated(features[kept], labels[kept])
        logits = {s: replace(trial, shrinkage=torch.tensor(s)).logits(features[held, 0]) for s in _SHRINKAGES}
        hits = {s: float((logits[s].argmax(1) == labels[held]).float().mean()) for s in _SHRINKAGES}
        # Held-out photos are few, and often near twins of the rest, so a small lead means nothing. Take
        # the first within one standard error of the best.
        best = max(hits.values())
        shrinkage = next(s for s in hits if hits[s] >= best - (best * (1 - best) / len(held)) ** 0.5)
        scale = fit_scale(logits[shrinkage], labels[held])
        rest = (labels >= 0).index_fill(0, kept, False)
        chosen = replace(trial, shrinkage=torch.tensor(shrinkage), scale=torch.tensor(scale))
        return chosen.updated(features[rest], labels[rest])

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, earlier: Self | None, fresh: Tensor) -> Self:
        start = cls._empty(features.shape[-1]) if earlier is None else earlier
        head = replace(start.updated(features[fresh], labels[fresh]), scale=torch.tensor(1.0))
        scaled = replace(head, scale=torch.tensor(head.fitting_factor(features, labels)))
        # The scale has no part in what is cached under a private name.
        vars(scaled).update({name: value for name, value in vars(head).items() if name.startswith("_")})
        return scaled

    def updated(self, features: Tensor, labels: Tensor) -> Self:
        classes = max(len(self), int(labels.max()) + 1)
        old_sums, old_counts = grown(self.sums, classes), grown(self.counts, classes)
        sums, counts = class_sums(features, labels, classes)
        means = sums / counts.clamp(min=1)[:, None]
        # Where a class is topped up, the gap between its old and new means is scatter too.
        both = (old_counts * counts > 0).nonzero()[:, 0]
        gaps = means[both] - old_sums[both] / old_counts[both, None]
        gaps *= (old_counts * counts / (old_counts + counts))[both, None].sqrt()
        scatter = with_rows(self.scatter, gaps) if len(gaps) else self.scatter
        for part, rows in zip(features.split(CHUNK), labels.split(CHUNK), strict=True):
            scatter = with_rows(scatter, (part - means[rows, None]).flatten(0, 1) / features.shape[1] ** 0.5)
        return replace(
            self, sums=old_sums + sums, counts=old_counts + counts, scatter=scatter, photos=self.photos + len(labels)
        )

    def regrouped(self, rows: Tensor, classes: int) -> Self:
        """A dropped class's share of the scatter stays, since a pool cannot tell it from the rest."""
        sums, counts = summed_into(rows, classes, self.sums), summed_into(rows, classes, self.counts)
        merged = ((rows >= 0) & (counts[rows] > self.counts)).nonzero()[:, 0] if classes else rows[:0]
        gaps = self.sums[merged] / self.counts[merged, None] - sums[rows[merged]] / counts[rows[merged], None]
        scatter = with_rows(self.scatter, gaps * self.counts[merged, None].sqrt()) if len(gaps) else self.scatter
        return replace(self, sums=sums, counts=counts, scatter=scatter)

    def left_out(self, features: Tensor, labels: Tensor, base: bool = False) -> Tensor:
        """Each example leaves its class's mean, the centre and the scatter, the last by Woodbury's identity."""
        centre, precision, weight, pulled, squares, noise = self._geometry
        features, counts = features.double(), self.counts[labels, None]
        middle = features.mean(1)
        gap = middle - self.sums[labels] / counts
        shift, share = gap / (counts - 1), 1 / len(self) if len(self) > 1 else 0
        within = (features - middle[:, None]) / features.shape[1] ** 0.5
        removed = weight**0.5 * torch.cat([within, (gap * (counts / (counts - 1)).sqrt())[:, None]], dim=1)
        vectors = torch.cat([(features[:, 0] - centre + share * shift)[:, None], shift[:, None], removed], dim=1)
        gram, toward = precision(vectors) @ vectors.mT, vectors @ pulled.T  # (n, k, k) and (n, k, classes)
        own = F.one_hot(labels, len(self)).double()
        moved = share - own  # class c's direction gains moved[c] × shift
        seen = toward + gram[:, :, 1:2] * moved[:, None]
        back = torch.linalg.solve(torch.eye(removed.shape[1]).double() - gram[:, 2:, 2:], seen[:, 2:])
        products = seen[:, 0] + (gram[:, 2:, :1] * back).sum(1)
        lengths = squares + moved * (toward[:, 1] + seen[:, 1]) + (seen[:, 2:] * back).sum(1)
        return (self.scale * products / _corrected_length(lengths, noise / (self.counts - own))).float()

    def landmarks(self) -> Tensor:
        return (self.sums / self.counts[:, None]).float()

    def __len__(self) -> int:
        return len(self.sums)

    def build(self) -> nn.Module:
        weight = self.scale * self._rows
        return linear(weight, -weight @ self._geometry.centre)

    def training_logits(self, scale: float | None = None) -> Callable[[Tensor], Tensor]:
        centre, precision, rows = self._geometry.centre, self._geometry.precision, self._rows

        def cosines(features: Tensor) -> Tensor:
            centred = features.cpu().double() - centre
            lengths = (precision(centred) * centred).sum(1, keepdim=True).clamp(min=1e-24).sqrt()
            return ((scale or COSINE_SCALE) * centred @ rows.T / lengths).float()

        return cosines

    @property
    def _rows(self) -> Tensor:
        geometry = self._geometry
        return geometry.pulled / _corrected_length(geometry.squares, geometry.noise / self.counts)[:, None]

    @cached_property
    def _geometry(self) -> _Geometry:
        means, shrinkage, photos = self.sums / self.counts[:, None], float(self.shrinkage), float(self.photos)
        centre = means.mean(0) if len(self) > 1 else torch.zeros_like(means[0])
        # The floor keeps the inverse finite when all photos of each class are alike.
        level = max(trace(self.scatter) / photos / len(centre), 1e-6 * float(means.square().mean()) + 1e-30)
        weight = (1 - shrinkage) / photos
        precision = Precision.of(self.scatter, weight, shrinkage * level)
        pulled = precision(means - centre)
        squares = (pulled * (means - centre)).sum(1)
        return _Geometry(centre, precision, weight, pulled, squares, precision.freedom() / (1 - shrinkage))


def _corrected_length(squares: Tensor, noise: Tensor) -> Tensor:
    squares = squares.clamp(min=1e-30)
    return (squares * (1 - _NOISE_CORRECTION * (noise / squares).clamp(max=0.8))).sqrt()
