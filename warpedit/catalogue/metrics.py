"""Accuracy on labelled inputs, and on the examples themselves, each left out in turn."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from warpedit.catalogue.classes import Classes
from warpedit.catalogue.classifier import Classifier, top_columns
from warpedit.catalogue.examples import Block
from warpedit.catalogue.heads.statistics import class_sums
from warpedit.catalogue.results import AddedClass, Confusion, Evaluation, Mistake, Scores
from warpedit.errors import WarpeditError

_MOST_LEFT_OUT = 2048
_NEAREST_CLASSES = 3
_MEANS_AT_ONCE = 256


def scores(classes: Classes, predicted: np.ndarray, labels: np.ndarray) -> Scores:
    """Both are rows of `classes`, and labels of −1 are left out. Base classes are those of session 0."""
    right = (predicted == labels)[labels >= 0]
    labels = labels[labels >= 0]
    base = np.array([entry.session == 0 for entry in classes.entries])[labels]
    old = float(right[base].mean()) if base.any() else None
    new = float(right[~base].mean()) if not base.all() else None
    hits = np.bincount(labels, right)
    counts = np.bincount(labels)
    tested = np.flatnonzero(counts).tolist()
    return {
        "count": len(labels),
        "accuracy": float(right.mean()),
        "base_accuracy": old,
        "novel_accuracy": new,
        "harmonic_mean": None if old is None or new is None else 2 * old * new / (old + new or 1),
        "per_class": {classes.unique_name(row): float(hits[row] / counts[row]) for row in tested},
    }


def evaluation(classes: Classes, predicted: np.ndarray, labels: np.ndarray, inputs: Sequence[Any]) -> Evaluation:
    """`scores`, with the mistakes. `inputs` are what to call each one."""
    names = classes.unique_names
    pairs = list(zip(labels.tolist(), predicted.tolist(), strict=True))
    confusion: dict[str, dict[str, int]] = {}
    for (label, answer), count in sorted(Counter(pairs).items()):
        confusion.setdefault(names[label], {})[names[answer]] = count
    mistakes = [
        Mistake(input=name, label=names[label], predicted=names[answer])
        for name, (label, answer) in zip(inputs, pairs, strict=True)
        if label != answer
    ]
    return {**scores(classes, predicted, labels), "confusion": confusion, "mistakes": mistakes}


def evaluated(
    classifier: Classifier, vectors: np.ndarray, labels: np.ndarray, inputs: Sequence[Any], negatives: np.ndarray | None
) -> Evaluation:
    """The `evaluation` of labelled `vectors`. With `negatives`, of no class, it has precision and recall too."""
    predicted = classifier.best_rows(vectors)
    found = evaluation(classifier.classes, predicted, labels, inputs)
    if negatives is None:
        return found
    if not len(negatives):
        raise WarpeditError("`negatives` is empty. Give at least one input, or leave it out.")
    answered = classifier.known(vectors)
    right = int((answered & (predicted == labels)).sum())
    answers = int(answered.sum() + classifier.known(negatives).sum())
    found["negatives"] = len(negatives)
    found["precision"] = right / answers if answers else None
    found["recall"] = right / len(labels)
    return found


def confusions(classifier: Classifier) -> list[Confusion]:
    """Which classes are taken for which, worst first."""
    if len(classifier.classes) < 2:
        return []
    left = classifier.left_out(_MOST_LEFT_OUT)
    tried = Counter(left.labels.tolist())
    mistaken = defaultdict(list)
    examples = classifier.examples.at(left.places)
    for example, row, answer in zip(examples, left.labels.tolist(), left.logits.argmax(1).tolist(), strict=True):
        if row != answer:
            mistaken[row, answer].append(example.id)
    name = classifier.classes.unique_name
    found = [
        Confusion(label=name(row), taken_for=name(answer), count=len(ids), of=tried[row], examples=[*filter(None, ids)])
        for (row, answer), ids in sorted(mistaken.items())
    ]
    return sorted(found, key=lambda one: (-one["count"] / one["of"], -one["count"]))


def added_classes(before: Classifier, after: Classifier) -> list[AddedClass]:
    """For each class in the last block of `after`: how its new examples do when left out, and what they resemble."""
    block = after.examples.blocks[-1]
    classes = after.classes
    end = len(after.examples.class_ids)
    left = after.left_out(_MOST_LEFT_OUT, among=np.arange(end - len(block), end))
    tried = Counter(left.labels.tolist())
    right = Counter(left.labels[left.logits.argmax(1) == left.labels].tolist())
    added = Counter(classes.rows_of(block.class_ids).tolist())
    return [
        AddedClass(
            id=classes.entries[row].id,
            name=classes.unique_name(row),
            new=row >= len(before.classes),
            added=added[row],
            examples=classes.entries[row].examples,
            leave_one_out=right[row] / tried[row] if tried[row] else None,
            nearest=[classes.unique_name(other) for other in nearest],
        )
        for row, nearest in _nearest_classes(before, block, classes.rows_of(block.class_ids)).items()
    ]


def _nearest_classes(before: Classifier, block: Block, labels: np.ndarray) -> dict[int, list[int]]:
    """For each class in `labels`, the other rows on which its mean example scored highest before the session."""
    present, places = np.unique(labels, return_inverse=True)
    if before.readout is None:
        return {row: [] for row in present.tolist()}
    sums, counts = class_sums(block.vectors[:, :1], places, len(present))
    means = (sums / counts[:, None]).astype(np.float32)
    ranked = []
    for start in range(0, len(means), _MEANS_AT_ONCE):
        ranked += top_columns(before.readout(means[start : start + _MEANS_AT_ONCE]), _NEAREST_CLASSES + 1).tolist()
    pairs = zip(present.tolist(), ranked, strict=True)
    return {row: [other for other in others if other != row][:_NEAREST_CLASSES] for row, others in pairs}
