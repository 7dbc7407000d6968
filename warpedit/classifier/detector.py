"""The module that gives an input's familiarity. Sessions store it, so its answers depend on its tensors alone."""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from warpedit.classifier.margin import margin


def rooted(features: Tensor) -> Tensor:
    """Square roots at unit length, so that a few strong features cannot make two inputs alike."""
    return F.normalize(features.sign() * features.abs().sqrt(), dim=-1)


class Detector(nn.Module):
    """An input's support is its nearness to the nearest anchor, less a penalty for being near a negative.

    Nearness is −log(1 − cosine), about `centre`, where the main `axes` of variation within a class count for less.
    A model's own classes may have no anchors. An input that one of them wins is then supported by their logits.
    """

    centre: Tensor  # (width,)
    axes: Tensor  # (count, width): A, where the metric is I − AᵀA
    anchors: Tensor  # (count, width), rooted; they stay the same from session to session
    anchor_lengths: Tensor  # in the metric, from the centre
    negatives: Tensor
    negative_lengths: Tensor
    floor: Tensor  # added to 1 − cosine, so that rounding does not show
    slack: Tensor  # the penalty starts where a negative's nearness is within this of the anchor's
    own: Tensor  # how many of the first classes are judged by their logits
    own_scale: Tensor  # makes a cosine of their margin over the features' length
    own_reach: Tensor  # the nearness to a negative at which their penalty starts
    # Each of these is a pair: for the anchors, and for the logits.
    thresholds: Tensor  # the support at which familiarity is one half
    spreads: Tensor
    least: Tensor  # the familiarity from which an input is known: one half, or zero where all are

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, tensor in state.items():
            self.register_buffer(name, tensor)
        self.own_count = int(self.own)

    def changed(self, **tensors: Tensor) -> "Detector":
        return Detector(self.state_dict() | tensors)

    def forward(self, features: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        by_anchors, to_negative = self.by_anchors(features)
        level, least = (by_anchors - self.thresholds[0]) / self.spreads[0], self.least[0]
        if self.own_count:
            own, by_logits = self.own_wins(logits), self.by_logits(features, logits, to_negative)
            level = torch.where(own, (by_logits - self.thresholds[1]) / self.spreads[1], level)
            least = torch.where(own, self.least[1], least)
        # A runtime's fast sigmoid can round to just below zero.
        familiarity = level.sigmoid().clamp(0, 1)
        return familiarity, familiarity >= least

    def by_anchors(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The support (inputs,), and the nearness to the nearest negative."""
        offsets = rooted(features) - self.centre
        duals = offsets - offsets @ self.axes.T @ self.axes
        duals = duals / ((duals * offsets).sum(1, keepdim=True).clamp(min=1e-12)).sqrt()
        known = self._nearness(duals, self.anchors, self.anchor_lengths)
        negative = self._nearness(duals, self.negatives, self.negative_lengths)
        return known - (negative - known + self.slack).relu() if len(self.negatives) else known, negative

    def own_wins(self, logits: Tensor) -> Tensor:
        return logits.argmax(1) < self.own_count

    def by_logits(self, features: Tensor, logits: Tensor, to_negative: Tensor) -> Tensor:
        cosine = self.own_scale * margin(logits[:, : self.own_count]) / features.norm(dim=1).clamp(min=1e-12)
        return (cosine + self.floor).log() - (to_negative - self.own_reach).relu()

    def _nearness(self, duals: Tensor, points: Tensor, lengths: Tensor) -> Tensor:
        if not len(points):
            return torch.full_like(duals[:, 0], -math.log(2))
        cosines = (duals @ points.T - (duals * self.centre).sum(1, keepdim=True)) / lengths
        return -((1 - cosines.amax(1)).clamp(min=0) + self.floor).log()
