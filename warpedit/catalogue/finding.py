"""Finding classes in a library, and choosing the questions that teach most.

A class is scored by kernel ridge regression in the library's `Space`: its examples count as 1, and its negatives and
the nearest examples of other classes as 0. An input's *strength* is that score over the threshold for a match.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from warpedit.catalogue.classifier import Classifier, top_columns
from warpedit.catalogue.examples import unit
from warpedit.catalogue.library import Library, Space
from warpedit.catalogue.results import Found, Question
from warpedit.errors import WarpeditError

# For one class.
_MOST_EXAMPLES = 128
_MOST_NEGATIVES = 128
_MOST_RIVALS = 32
_BEST = 10  # the inputs that show how tightly the class would lie in this library
_ALIKE = (0.1, 0.6)  # the limits of a mean cosine within a class
_USUALLY_ALIKE = 0.3  # what stands for that with a single example
_COPY = 0.8  # the cosine from which two examples are near copies, and count as one
_THRESHOLDS = (0.15, 0.75)  # the limits of the score for a match; the examples themselves score about the upper one

_CLASSES_AT_ONCE = 8
_ROWS_AT_ONCE = 2048
_SMALLEST_LIBRARY = 20  # fewer inputs say nothing about "everything else"
_CROWD_SAMPLE = 128
_CLEARLY_KNOWN = 0.75  # a familiarity
_STEEPNESS = 4  # of the score, as a function of the strength
_SETTLED = 1000  # added to the strength of a yes, and taken from that of a no
_CANDIDATES = 30  # for each question


class _Answers(NamedTuple):
    """The library's inputs that were taught or rejected."""

    taught: np.ndarray  # rows of the library
    taught_as: np.ndarray  # rows of the classes
    rejected: np.ndarray
    rejected_as: np.ndarray  # −1 for "none of the classes"

    @classmethod
    def of(cls, classifier: Classifier, library: Library) -> "_Answers":
        taught, taught_as = library.copies(classifier.examples)
        rejected, rejected_as = library.copies(classifier.negatives)
        return cls(taught, classifier.classes.rows_of(taught_as), rejected, classifier.classes.rows_of(rejected_as))

    def settle(self, strengths: np.ndarray, rows: np.ndarray, first: int = 0) -> None:
        """Move what was answered to the ends of `strengths` (inputs from `first`, the classes at `rows`)."""
        changes = [
            (self.taught, np.ones((len(self.taught), len(rows)), bool), -_SETTLED),
            (self.rejected, (self.rejected_as[:, None] == rows) | (self.rejected_as[:, None] < 0), -_SETTLED),
            (self.taught, self.taught_as[:, None] == rows, 3 * _SETTLED),
        ]
        for inputs, applies, change in changes:
            inside = (first <= inputs) & (inputs < first + len(strengths))
            which, columns = np.nonzero(applies & inside[:, None])
            strengths[inputs[which] - first, columns] += change


class _Ranking(NamedTuple):
    strengths: np.ndarray  # (inputs,), for the best class of each
    rows: np.ndarray  # those classes
    answers: _Answers


def find(
    classifier: Classifier, library: Library, label: str | None, top: int | None, answered: bool = True
) -> list[Found]:
    """The `top` inputs of `library`, best first, for the class `label` or each for its best class."""
    check_search(classifier, label, top=top)
    if not len(library):
        return []
    strengths, rows, _ = _ranking(classifier, library, _wanted_rows(classifier, label))
    listed = np.arange(len(library)) if answered else np.flatnonzero(np.abs(strengths) < _SETTLED / 2)
    listed = listed[top_columns(strengths[None, listed], top or len(listed))[0]]
    entries = classifier.classes.entries
    columns = zip(listed.tolist(), rows[listed].tolist(), _scores(strengths[listed]), strict=True)
    return [
        Found(input=library.inputs[index], label=entries[row].name, score=score, match=score >= 0.5)
        for index, row, score in columns
    ]


def review(classifier: Classifier, library: Library, count: int, label: str | None = None) -> list[Question]:
    """The `count` inputs whose class is most in doubt, and that are least like each other and what was answered."""
    check_search(classifier, label, count=count)
    if not len(library):
        return []
    strengths, rows, answers = _ranking(classifier, library, _wanted_rows(classifier, label))
    doubt = -np.square((strengths - 1) / library.constants.doubt) / 2  # a logarithm, as `worth` is
    candidates = np.setdiff1d(np.arange(len(library)), np.append(answers.taught, answers.rejected))
    candidates = candidates[top_columns(doubt[None, candidates], _CANDIDATES * count)[0]]

    space = library.space
    points = space.blended[candidates]
    worth = doubt[candidates].astype(np.float64)
    answered = space.blended[np.append(answers.taught, answers.rejected)[-_ROWS_AT_ONCE:]]
    worth += _unlike(space.kernel(points, answered).max(1, initial=0))
    chosen = []
    for _ in range(min(count, len(candidates))):
        best = int(worth.argmax())
        chosen.append(int(candidates[best]))
        worth += _unlike(space.kernel(points, points[best, None])[:, 0])
        worth[best] = -np.inf
    entries = classifier.classes.entries
    return [
        Question(input=library.inputs[index], label=entries[rows[index]].name, score=score)
        for index, score in zip(chosen, _scores(strengths[chosen]), strict=True)
    ]


def check_search(classifier: Classifier, label: str | None, top: int | None = None, count: int = 1) -> None:
    """Refuse what `find` or `review` would, without a library."""
    classifier.require_classes()
    if label is not None:
        classifier.classes.row(label)
    for argument, value in {"top": 1 if top is None else top, "count": count}.items():
        if not isinstance(value, (int, np.integer)) or value < 1:
            raise WarpeditError(f"`{argument}` is {value!r}. It must be a whole number of at least 1.")


def _scores(strengths: np.ndarray) -> list[float]:
    return expit(_STEEPNESS * (strengths.astype(np.float64) - 1)).tolist()


def _unlike(kernel: np.ndarray) -> np.ndarray:
    return np.log(1 - kernel.clip(0, 0.999))


def _wanted_rows(classifier: Classifier, label: str | None) -> np.ndarray:
    """Without a label, the classes that were taught. A model's own count only if there are no others."""
    classes = classifier.classes
    if label is not None:
        return np.array([classes.row(label)])
    return np.flatnonzero(classes.counts) if classes.counts.any() else np.arange(len(classes))


def _ranking(classifier: Classifier, library: Library, wanted: np.ndarray) -> _Ranking:
    if library.vectors.shape[1] != classifier.width:
        raise WarpeditError(
            f"The library's vectors have a width of {library.vectors.shape[1]}, and this catalogue's have "
            f"{classifier.width}. Use the encoder that it was taught with."
        )
    answers = _Answers.of(classifier, library)
    best = np.full(len(library), -np.inf, np.float32)
    best_rows = np.zeros(len(library), np.int64)
    by_head = np.isin(wanted, _beyond_the_library(classifier, library))
    parts = (_by_head(classifier, library, wanted[by_head]), _by_library(classifier, library, wanted[~by_head]))
    for first, rows, strengths in (block for part in parts for block in part):
        answers.settle(strengths, rows, first)
        columns = strengths.argmax(1)
        highest = np.take_along_axis(strengths, columns[:, None], axis=1)[:, 0]
        better = np.flatnonzero(highest > best[first : first + len(highest)])
        best[first + better] = highest[better]
        best_rows[first + better] = rows[columns[better]]
    return _Ranking(best, best_rows, answers)


def _beyond_the_library(classifier: Classifier, library: Library) -> np.ndarray:
    """The rows of the classes that are scored as `predict` would score them.

    The head knows more than the examples of a model's own class, or of a pooled one. And a library does not show
    "everything else" if it is tiny, or if it is mostly the class itself.
    """
    classes = classifier.classes
    if len(library) < _SMALLEST_LIBRARY:
        return np.arange(len(classes))
    pool = classifier.examples.pool
    pooled = classes.rows_of(np.array(pool.class_ids if pool else [], np.int64))
    sample = library.vectors[np.random.default_rng(0).permutation(len(library))[:_CROWD_SAMPLE]]
    outputs = classifier.outputs(sample)
    shares = np.bincount(outputs.logits.argmax(1), outputs.familiarity > _CLEARLY_KNOWN) / len(sample)
    own = [row for row, entry in enumerate(classes.entries) if entry.builtin]
    return np.concatenate([pooled, np.flatnonzero(shares > 0.5), np.array(own, np.int64)])


_Block = tuple[int, np.ndarray, np.ndarray]  # the first input, the rows of the classes, and strengths (inputs, classes)


def _by_head(classifier: Classifier, library: Library, rows: np.ndarray) -> Iterator[_Block]:
    """The score is the probability of the class, or the input's familiarity if that is lower."""
    for first in range(0, len(library) if len(rows) else 0, _ROWS_AT_ONCE):
        outputs = classifier.outputs(library.vectors[first : first + _ROWS_AT_ONCE])
        scores = softmax(outputs.logits.astype(np.float64), axis=1)[:, rows]
        scores = np.minimum(scores, outputs.familiarity[:, None]).clip(1e-30, 1 - 1e-9)
        yield first, rows, 1 + np.log(scores / (1 - scores)) / _STEEPNESS


def _by_library(classifier: Classifier, library: Library, rows: np.ndarray) -> Iterator[_Block]:
    if not len(rows):
        return
    space = library.space
    places = classifier.examples.shuffled
    negatives, negative_rows = classifier.negative_inputs()
    vectors = np.concatenate([classifier.examples.plain(places), negatives])
    directions = unit(vectors)
    labels = classifier.labels(places)
    for start in range(0, len(rows), _CLASSES_AT_ONCE):
        some = rows[start : start + _CLASSES_AT_ONCE]
        evidence = [_evidence(row, directions, labels, negative_rows) for row in some]
        used = np.unique(np.concatenate([np.append(yes, no) for yes, no in evidence]))
        points = space.placed(vectors[used])
        weights = np.zeros((len(used), len(some)), np.float32)
        for column, (yes, no) in enumerate(evidence):
            own = np.searchsorted(used, np.append(yes, no))
            system = space.kernel(points[own], points[own]) + space.constants.ridge * np.eye(len(own))
            weights[own, column] = np.linalg.solve(system, np.arange(len(own)) < len(yes))
        firsts = range(0, len(library), _ROWS_AT_ONCE)
        scores = np.concatenate([space.kernel(space.blended[i : i + _ROWS_AT_ONCE], points) @ weights for i in firsts])
        thresholds = [_threshold(space, its, vectors[yes]) for its, (yes, _) in zip(scores.T, evidence, strict=True)]
        yield 0, some, scores / np.array(thresholds, np.float32)


def _evidence(
    row: int, directions: np.ndarray, labels: np.ndarray, negative_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """What counts for the class at `row`, and against it, as indices into the examples and then the negatives."""
    yes = np.flatnonzero(labels == row)[:_MOST_EXAMPLES]
    nearness = directions @ directions[yes].mean(0)
    rivals = np.flatnonzero(labels != row)
    negatives = len(labels) + np.flatnonzero((negative_rows == row) | (negative_rows < 0))
    against = ((rivals, _MOST_RIVALS), (negatives, _MOST_NEGATIVES))
    return yes, np.concatenate([some[top_columns(nearness[None, some], most)[0]] for some, most in against])


def _threshold(space: Space, scores: np.ndarray, examples: np.ndarray) -> float:
    """The score from which an input is a match, given the library's `scores` for a class, and its `examples`.

    A tight class scores high, and a loose one lower. So the threshold rises with how alike the best inputs are, and
    the examples. It rises too with the spread of the library's scores, which is wide where look-alikes are common.
    It follows the best scores a little, since examples from another setting make all of them lower.
    """
    best = top_columns(scores[None], _BEST)[0]
    best_alike = np.clip(_pair_cosines(space.whitened[best]).mean(), *_ALIKE)
    cosines = _pair_cosines(space.whiten(examples))
    cosines = cosines[cosines < _COPY]
    examples_alike = np.clip(cosines.mean(), *_ALIKE) if len(cosines) else _USUALLY_ALIKE
    spread = np.subtract(*np.quantile(scores, [0.75, 0.25]))
    level = max(float(scores[best].mean()), 0.0)
    threshold = space.constants.strictness * math.sqrt(best_alike * examples_alike * spread) * level**0.25
    return float(np.clip(threshold, *_THRESHOLDS))


def _pair_cosines(points: np.ndarray) -> np.ndarray:
    return (points @ points.T)[np.triu_indices(len(points), 1)]
