"""Looks through files for what they hold of one input."""

import numpy as np
import safetensors.numpy

from warpedit.catalogue.detector import rooted
from warpedit.catalogue.examples import ID_LENGTH, rehash, unit
from warpedit.data.items import digest_of
from warpedit.data.sources import stream_items


class Secret:
    """A photo in a file, with its vector under `editor`'s present encoder."""

    def __init__(self, editor, path):
        digest = digest_of(next(iter(stream_items([path], kind="image"))).open())
        self.path = path
        self.id = digest[:ID_LENGTH]
        vector = editor.embed([path])
        self.directions = unit(np.concatenate([vector, rooted(vector)]).astype(np.float64))
        self.marks = [path.name.encode(), self.id.encode(), bytes.fromhex(self.id), rehash(digest).encode()]
        self.marks += [bytes.fromhex(rehash(digest)), bytes.fromhex(rehash(digest))[::-1]]

    def found_in(self, files):
        """The names of those files, given by name, that hold its name, hash or vector."""
        return sorted(name for name, data in files.items() if self._is_in(name, data))

    def _is_in(self, name, data):
        if any(mark in data or mark in name.encode() for mark in self.marks):
            return True
        width = self.directions.shape[1]
        for array in _arrays(name, data):
            if array.dtype.kind == "f" and array.ndim and array.size and array.shape[-1] == width:
                rows = unit(array.reshape(-1, width).astype(np.float64))
                if (rows @ self.directions.T).max() > 1 - 1e-8:
                    return True
        return False


def _arrays(name, data):
    if name.endswith(".onnx"):
        import onnx

        arrays = map(onnx.numpy_helper.to_array, onnx.load_from_string(data).graph.initializer)
        return [either for array in arrays for either in (array, array.T)]
    return safetensors.numpy.load(data).values() if name.endswith(".safetensors") else []


def all_commits(repo):
    return {f"{commit[:8]}/{path}": data for commit, files in repo.commits.items() for path, data in files.items()}
