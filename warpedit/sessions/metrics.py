"""Accuracy, calibration, and what can be said about a session without any test photos."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpedit.heads import Head
from warpedit.heads.statistics import class_sums, fit_scale, folds

_MOST_FOLDS = 10
_ENOUGH_FOR_BINS = 200


def accuracy_record(predicted: Tensor, labels: Tensor, names: Sequence[str], is_base: Sequence[bool]) -> dict[str, Any]:
    """Accuracies as fractions; None where no photo belongs to the group."""
    right = (predicted == labels).double()
    base = torch.tensor(list(is_base))[labels]
    old, new = (float(right[group].mean()) if group.any() else None for group in (base, ~base))
    hits, counts = torch.bincount(labels, right).tolist(), torch.bincount(labels).tolist()
    return {
        "count": len(labels),
        "accuracy": float(right.mean()),
        "base_accuracy": old,
        "novel_accuracy": new,
        "harmonic_mean": None if old is None or new is None else 2 * old * new / (old + new or 1),
        "per_class": {names[row]: hits[row] / count for row, count in enumerate(counts) if count},
    }


def calibration_error(confidence: Tensor, right: Tensor, bins: int = 15) -> float:
    """Expected calibration error over equal-width bins."""
    which = (confidence * bins).long().clamp(max=bins - 1)
    return float(torch.bincount(which, right.double() - confidence).abs().sum() / len(confidence))


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The temperature at which the top probability best matches the accuracy.

    Cross-entropy gives the neighbourhood, but a few confident mistakes sway it. Given enough photos to fill
    the bins, the calibration error itself then decides.
    """
    scale, right = fit_scale(logits, labels), logits.argmax(1) == labels

    def error(factor: float) -> float:
        confidence = (logits * (scale * factor)).softmax(1).amax(1)
        return sum(calibration_error(confidence, right, bins) for bins in (7, 10, 15))

    factors = [1.03**step for step in range(-14, 15)] if len(labels) >= _ENOUGH_FOR_BINS else [1.0]
    return 1 / (scale * min(factors, key=error))


def evidence(logits: Tensor) -> Tensor:
    """The top logit less the mean logit, on which "unknown" is decided.

    The top probability would miss most strange photos: softmax hides that no class fits at all.
    """
    return (logits.amax(1) - logits.mean(1)).clamp(min=0)


def leave_one_out(before: Head, features: Tensor, labels: Tensor) -> dict[int, float]:
    """For each class with two or more shots, the share that a head built without them puts right.

    Past ten shots a class, a tenth is left out at a time.
    """
    right, tried = Counter[int](), Counter[int]()
    for held in folds(features, labels, _MOST_FOLDS):
        head = before.updated(features[~held], labels[~held])
        predicted = torch.cat([head.logits(part).argmax(1) for part in features[held, 0].split(1024)])
        tried.update(labels[held].tolist())
        right.update(labels[held][predicted == labels[held]].tolist())
    return {row: right[row] / count for row, count in tried.items()}


def nearest_classes(before: Head, features: Tensor, labels: Tensor, count: int = 3) -> dict[int, list[int]]:
    """For each class in `labels`, the other rows that its mean shot scored highest on before the session."""
    sums, counts = class_sums(features[:, :1], labels, int(labels.max()) + 1)
    nearest = {}
    for rows in labels.unique().split(1024):
        ranked = before.logits(sums[rows] / counts[rows, None]).topk(min(count + 1, len(before))).indices
        for row, others in zip(rows.tolist(), ranked.tolist(), strict=True):
            nearest[row] = [other for other in others if other != row][:count]
    return nearest
