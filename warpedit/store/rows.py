"""The built classifier, stored so that a row which did not change is not stored again.

Without that, every session of a model with a thousand classes of its own would hold them all.
"""

from collections.abc import Mapping
from functools import cache, partial

import torch
from torch import Tensor

from warpedit.classifier.rounding import narrowed, widened
from warpedit.classifier.snapshot import Snapshot
from warpedit.store.codec import Tensors, put_tensors, read_tensors
from warpedit.store.index import Rows
from warpedit.store.workspace import Workspace

_NEW = ""  # stands for the file that is being made


def classifier_tensors(snapshot: Snapshot) -> dict[str, Tensor]:
    tensors = snapshot.readout.state_dict(prefix="head.") | snapshot.detector.state_dict(prefix="unknown.")
    if names := snapshot.examples.names:
        tensors["names"] = torch.stack([names[name] for name in snapshot.catalogue.names])
    return tensors


def part(tensors: Tensors, prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def put_rows(workspace: Workspace, tensors: Tensors, earlier: Tensors, places: Mapping[str, Rows]) -> dict[str, Rows]:
    """`earlier` are tensors that are stored already, at `places`."""
    fresh, found = {}, {}
    for key, tensor in tensors.items():
        if tensor.ndim < 2 or not tensor.numel():
            fresh[key], found[key] = tensor, [(_NEW, 0, 0)]
            continue
        comparable = key in places and earlier[key].numel() and earlier[key].shape[1:] == tensor.shape[1:]
        stored = ((name, row) for name, start, stop in places.get(key, ()) for row in range(start, stop))
        known = dict(zip(_row_bytes(earlier[key]), stored, strict=True)) if comparable else {}
        runs: Rows = []
        new: list[int] = []
        for index, content in enumerate(_row_bytes(tensor)):
            name, row = known.get(content, (_NEW, len(new)))
            new += [index] * (name == _NEW)
            if runs and (runs[-1][0], runs[-1][2]) == (name, row):
                runs[-1] = name, runs[-1][1], row + 1
            else:
                runs.append((name, row, row + 1))
        fresh[key], found[key] = narrowed(tensor[new]), runs
    # Rows that join lasting ones will be read by later sessions too, which should not read the rest along with them.
    lasting = [key for key, runs in found.items() if any(name for name, _, _ in runs) and len(fresh[key])]
    files: dict[str, str] = {}
    for keys in (*([key] for key in lasting), [key for key in fresh if key not in lasting]):
        files |= dict.fromkeys(keys, put_tensors(workspace, "classifier", {key: fresh[key] for key in keys}))
    return {key: [(name or files[key], start, stop) for name, start, stop in runs] for key, runs in found.items()}


def read_rows(workspace: Workspace, places: Mapping[str, Rows]) -> dict[str, Tensor]:
    """A run from 0 to 0 is the whole tensor."""
    read, tensors = cache(partial(read_tensors, workspace)), {}
    for key, runs in places.items():
        parts = [widened(read(name)[key][start:stop] if stop else read(name)[key]) for name, start, stop in runs]
        tensors[key] = parts[0] if len(parts) == 1 else torch.cat(parts)
    return tensors


def _row_bytes(tensor: Tensor) -> list[bytes]:
    return [row.tobytes() for row in tensor.contiguous().numpy()]
