"""Accuracy, and how well scores match it."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from warpedit.classifier.catalogue import Catalogue
from warpedit.classifier.results import Evaluation, Mistake, Scores
from warpedit.heads.statistics import fit_scale

_ENOUGH_FOR_BINS = 200


def scores(catalogue: Catalogue, predicted: Tensor, labels: Tensor) -> Scores:
    """Both are rows of `catalogue`, and labels of −1 are left out. Base classes are those of session 0."""
    predicted, labels, names = predicted[labels >= 0], labels[labels >= 0], catalogue.unique_names
    right = (predicted == labels).double()
    base = torch.tensor([entry.session == 0 for entry in catalogue.entries])[labels]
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


def evaluation(catalogue: Catalogue, predicted: Tensor, labels: Tensor, origins: Sequence[str]) -> Evaluation:
    names, pairs = catalogue.unique_names, list(zip(labels.tolist(), predicted.tolist(), strict=True))
    confusion: dict[str, dict[str, int]] = {}
    for (label, answer), count in sorted(Counter(pairs).items()):
        confusion.setdefault(names[label], {})[names[answer]] = count
    mistakes = [
        Mistake(input=origin, label=names[label], predicted=names[answer])
        for origin, (label, answer) in zip(origins, pairs, strict=True)
        if label != answer
    ]
    return {**scores(catalogue, predicted, labels), "confusion": confusion, "mistakes": mistakes}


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
