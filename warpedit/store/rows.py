"""The built classifier, stored so that a row which did not change is not stored again.

Without that, every session of a model with a thousand classes of its own would hold them all.
"""

from collections.abc import Mapping
from functools import cache, partial

import numpy as np

from warpedit.catalogue.examples import narrowed, widened
from warpedit.store.codec import Arrays, put_arrays, read_arrays
from warpedit.store.index import Rows
from warpedit.store.workspace import Workspace

_NEW = ""  # stands for the file that is being made


def put_rows(workspace: Workspace, arrays: Arrays, earlier: Arrays, places: Mapping[str, Rows]) -> dict[str, Rows]:
    """Store `arrays`, and say where their rows are. `earlier` are arrays that are stored already, at `places`."""
    fresh = {}
    found = {}
    for key, array in arrays.items():
        if array.ndim < 2 or not array.size:
            fresh[key] = array
            found[key] = [(_NEW, 0, 0)]
            continue
        known: dict[bytes, tuple[str, int]] = {}
        if key in places and key in earlier and earlier[key].size and earlier[key].shape[1:] == array.shape[1:]:
            stored = ((name, row) for name, start, stop in places[key] for row in range(start, stop))
            known = dict(zip((row.tobytes() for row in earlier[key]), stored, strict=True))
        found[key], new = _runs(array, known)
        fresh[key] = narrowed(array[new])
    # Rows that join lasting ones will be read by later sessions too, which should not read the rest along with them.
    lasting = [key for key, runs in found.items() if any(name for name, _, _ in runs) and len(fresh[key])]
    files: dict[str, str] = {}
    for keys in filter(None, [*([key] for key in lasting), [key for key in fresh if key not in lasting]]):
        files |= dict.fromkeys(keys, put_arrays(workspace, "classifier", {key: fresh[key] for key in keys}))
    return {key: [(name or files[key], start, stop) for name, start, stop in runs] for key, runs in found.items()}


def read_rows(workspace: Workspace, places: Mapping[str, Rows]) -> dict[str, np.ndarray]:
    """A run from 0 to 0 is the whole array."""
    read = cache(partial(read_arrays, workspace))
    arrays = {}
    for key, runs in places.items():
        parts = [widened(read(name)[key][start:stop] if stop else read(name)[key]) for name, start, stop in runs]
        arrays[key] = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return arrays


def _runs(array: np.ndarray, known: Mapping[bytes, tuple[str, int]]) -> tuple[Rows, list[int]]:
    """Where each row of `array` is to be read from, and which of them go in the new file."""
    runs: Rows = []
    new: list[int] = []
    for index, content in enumerate(array):
        name, row = known.get(content.tobytes(), (_NEW, len(new)))
        if name == _NEW:
            new.append(index)
        if runs and (runs[-1][0], runs[-1][2]) == (name, row):
            runs[-1] = name, runs[-1][1], row + 1
        else:
            runs.append((name, row, row + 1))
    return runs, new
