"""The built classifier, stored so that a row which did not change is not stored again.

Without that, every session of a model with a thousand classes of its own would hold them all.
"""

from collections.abc import Mapping
from functools import cache, partial
from itertools import takewhile

import numpy as np

from warpedit.catalogue.examples import narrowed, widened
from warpedit.store.codec import Arrays, put_arrays, read_arrays
from warpedit.store.index import Rows
from warpedit.store.workspace import Workspace

_NEW = ""  # stands for the file that is being made
_SHORT_RUN = 16  # rows; each session adds a run, and so many of them are joined


def put_rows(workspace: Workspace, arrays: Arrays, earlier: Arrays, places: Mapping[str, Rows]) -> dict[str, Rows]:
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


def read_rows(workspace: Workspace, places: Mapping[str, Rows]) -> dict[str, np.ndarray]:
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
            name, row = _NEW, len(new)
            new.append(index)
        else:
            name, row = locations[at]
            following = at + 1
        if runs and runs[-1][0] == name and runs[-1][2] == row:
            runs[-1] = (name, runs[-1][1], row + 1)
        else:
            runs.append((name, row, row + 1))
    return runs, new
