"""The built classifier, stored so that a row which did not change is not stored again.

Without that, every session of a model with a thousand classes would hold them all. A whitened or prototype head
changes every row of its readout at each session, but only the means of the classes that the session touched. So a large
one is stored as its factors: those means, and what turns them into the readout. That arithmetic is part of the format.
It must never be retuned, and so it borrows nothing from `catalogue/heads/`.
"""

from collections.abc import Mapping
from functools import cache, partial
from itertools import takewhile

import numpy as np

from warpedit.catalogue.classifier import Classifier
from warpedit.catalogue.examples import narrowed, widened
from warpedit.catalogue.file import answering_arrays, part
from warpedit.catalogue.heads import PrototypeHead, WhitenedHead
from warpedit.store.codec import Arrays, put_arrays, read_arrays
from warpedit.store.index import Rows
from warpedit.store.workspace import Workspace

_NEW = ""  # stands for the file that is being made
_SHORT_RUN = 16  # rows; each session adds a run, and so many short ones are joined
_CLASS_ROWS = "factors.classes"  # (classes, width + 1): each mean, and then its count of examples
_FEWEST_CLASSES = 256  # for factors to be stored
_CHECKED_ROWS = 16


def put_classifier(workspace: Workspace, new: Classifier, old: Classifier, stored: dict[str, Rows]) -> dict[str, Rows]:
    """Store what `new` answers with, and say where its rows are. It came from `old`, whose rows are at `stored`."""
    same_readout = bool(stored) and new.readout is old.readout
    if same_readout and new.detector is old.detector:
        return stored
    arrays = answering_arrays(new)
    earlier = answering_arrays(old)
    others = {key: array for key, array in arrays.items() if not key.startswith("head.")}
    if same_readout:
        readout = {key: runs for key, runs in stored.items() if key.startswith(("head.", "factors."))}
        return readout | _put_rows(workspace, others, earlier, stored)
    if new.readout is not old.readout and (factors := _factors(new)):
        arrays = others | factors
        earlier |= _read_rows(workspace, {key: runs for key, runs in stored.items() if key == _CLASS_ROWS})
    return _put_rows(workspace, arrays, earlier, stored)


def read_classifier(workspace: Workspace, places: Mapping[str, Rows]) -> Arrays:
    """The arrays that `put_classifier` stored, with the readout whole."""
    arrays = _read_rows(workspace, places)
    if _CLASS_ROWS in arrays:
        arrays["head.weight"], arrays["head.bias"] = _readout(part(arrays, "factors."))
    return arrays


def _put_rows(workspace: Workspace, arrays: Arrays, earlier: Arrays, places: Mapping[str, Rows]) -> dict[str, Rows]:
    """Store `arrays`, and say where their rows are. `earlier` are arrays that are stored already, at `places`."""
    fresh = {}
    found = {}
    for key, array in arrays.items():
        if array.ndim < 2 or not array.size:
            fresh[key] = array
            found[key] = [(_NEW, 0, 0)]
            continue
        comparable = key in places and key in earlier and earlier[key].shape[1:] == array.shape[1:]
        found[key], new = _runs(array, earlier[key], _worth_keeping(places[key])) if comparable else _all_new(array)
        fresh[key] = narrowed(array[new])
    # Rows that join lasting ones will be read by later sessions too, which should not read the rest along with them.
    lasting = [key for key, runs in found.items() if any(name for name, _, _ in runs) and len(fresh[key])]
    files: dict[str, str] = {}
    for keys in filter(None, [*([key] for key in lasting), [key for key in fresh if key not in lasting]]):
        files |= dict.fromkeys(keys, put_arrays(workspace, "classifier", {key: fresh[key] for key in keys}))
    return {key: [(name or files[key], start, stop) for name, start, stop in runs] for key, runs in found.items()}


def _read_rows(workspace: Workspace, places: Mapping[str, Rows]) -> dict[str, np.ndarray]:
    """A run from 0 to 0 is the whole array."""
    read = cache(partial(read_arrays, workspace))
    arrays = {}
    for key, runs in places.items():
        parts = [widened(read(name)[key][start:stop] if stop else read(name)[key]) for name, start, stop in runs]
        arrays[key] = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return arrays


def _all_new(array: np.ndarray) -> tuple[Rows, list[int]]:
    return [(_NEW, 0, len(array))], list(range(len(array)))


def _worth_keeping(runs: Rows) -> Rows:
    """Without the short runs at the end, once they are many. Their rows are stored again, as one run."""
    short = len(list(takewhile(lambda run: run[2] - run[1] < _SHORT_RUN, reversed(runs))))
    return runs[:-short] if short >= _SHORT_RUN else runs


def _runs(array: np.ndarray, earlier: np.ndarray, places: Rows) -> tuple[Rows, list[int]]:
    """Where each row of `array` is to be read from, and which of them go in the new file.

    `places` are those of the first rows of `earlier`.
    """
    locations = [(name, row) for name, start, stop in places for row in range(start, stop)]
    contents = [row.tobytes() for row in earlier[: len(locations)]]
    first_with = {content: at for at, content in reversed(list(enumerate(contents)))}
    runs: Rows = []
    new: list[int] = []
    following = 0  # of equal rows, the one that goes on with the run is taken
    for index, content in enumerate(map(np.ndarray.tobytes, array)):
        at = following if contents[following : following + 1] == [content] else first_with.get(content)
        if at is None:
            name = _NEW
            row = len(new)
            new.append(index)
        else:
            name, row = locations[at]
            following = at + 1
        if runs and runs[-1][0] == name and runs[-1][2] == row:
            runs[-1] = (name, runs[-1][1], row + 1)
        else:
            runs.append((name, row, row + 1))
    return runs, new


def _factors(classifier: Classifier) -> dict[str, np.ndarray] | None:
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
