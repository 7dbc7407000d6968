"""The readout of a head with many classes, stored as what it is made from.

A whitened or prototype head changes every row of its readout at each session, but only the means of the classes that
the session touched. So the means are stored, each once. The arithmetic here is part of the format: it must never be
retuned, and so it borrows nothing from `catalogue/heads/`.
"""

import numpy as np

from warpedit.catalogue.classifier import Classifier
from warpedit.catalogue.file import part
from warpedit.catalogue.heads import PrototypeHead, WhitenedHead
from warpedit.store.codec import Arrays

CLASS_ROWS = "factors.classes"  # (classes, width + 1): each mean, and then its count of examples

_FEWEST_CLASSES = 256
_CHECKED_ROWS = 16


def factors_of(classifier: Classifier) -> dict[str, np.ndarray] | None:
    """The arrays to store in place of the readout, or None where they would not be smaller or would not give it."""
    readout = classifier.readout
    if readout is None or classifier.spec.kind not in (WhitenedHead, PrototypeHead):
        return None
    count, width = readout.weight.shape
    if count < max(_FEWEST_CLASSES, width):
        return None
    head = classifier.head
    if type(head) is WhitenedHead:
        factors = {"classes": np.column_stack([head.landmarks(), head.counts.astype(np.float32)]), **head.whitening()}
        if len(factors["precision"]) == width:  # it is symmetric
            factors["precision"] = factors["precision"][np.tril_indices(width)]
    elif type(head) is PrototypeHead:
        factors = {"classes": np.column_stack([head.landmarks(), np.ones(count, np.float32)])}
    else:
        return None
    factors["scale"] = np.array(head.scale, np.float32)
    weight, _ = _readout(factors | {"classes": factors["classes"][-_CHECKED_ROWS:]})
    expected = readout.weight[-_CHECKED_ROWS:]
    if not np.linalg.norm(weight - expected) <= 1e-5 * np.linalg.norm(expected):
        return None
    return {f"factors.{name}": array for name, array in factors.items()}


def expanded(arrays: Arrays) -> Arrays:
    """A stored classifier's arrays, with the readout that its factors give, if it has any."""
    if CLASS_ROWS not in arrays:
        return arrays
    weight, bias = _readout(part(arrays, "factors."))
    return {**arrays, "head.weight": weight, "head.bias": bias}


def _readout(factors: Arrays) -> tuple[np.ndarray, np.ndarray]:
    means = factors["classes"][:, :-1]
    if "centre" not in factors:
        return factors["scale"] * means, np.zeros(len(means), np.float32)
    ridge, noise, correction, most_noise = factors["settings"].tolist()
    offsets = means - factors["centre"]
    pulled = _times_precision(offsets, factors["precision"], ridge)
    squares = np.einsum("ij,ij->i", pulled, offsets).clip(min=1e-30)
    counts = factors["classes"][:, -1].astype(np.float64)
    lengths = np.sqrt(squares * (1 - correction * (noise / counts / squares).clip(max=most_noise)))
    weight = factors["scale"] * (pulled / lengths[:, None].astype(np.float32))
    return weight, -(weight @ factors["centre"])


def _times_precision(rows: np.ndarray, precision: np.ndarray, ridge: float) -> np.ndarray:
    """`precision` is the matrix's lower triangle, or Q (rank, width) where the matrix is (I − QᵀQ) / ridge."""
    if precision.ndim == 2:
        return (rows - rows @ precision.T @ precision) / ridge
    width = rows.shape[1]
    lower = np.zeros((width, width), np.float32)
    lower[np.tril_indices(width)] = precision
    return rows @ (lower + np.tril(lower, -1).T)
