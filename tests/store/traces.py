"""Looks through files for what they hold of one input."""

import numpy as np
import safetensors.numpy
from PIL import Image

from warpedit.catalogue.detector import rooted
from warpedit.catalogue.examples import rehash, unit


class Secret:
    """A photo in a file, with its vector under `editor`'s present encoder. `example_id` starts its hash."""

    def __init__(self, editor, path, example_id, digest):
        self.path = path
        self.id = example_id
        vector = editor.embed([Image.open(path)])
        self.directions = unit(np.concatenate([vector, rooted(vector)]))
        self.marks = [path.name.encode(), example_id.encode(), bytes.fromhex(example_id), rehash(digest).encode()]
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
                rows = unit(array.reshape(-1, width).astype(np.float32))
                if (rows @ self.directions.T).max() > 1 - 1e-5:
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
