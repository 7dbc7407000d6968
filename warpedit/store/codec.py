"""Named arrays to files and back, and the arrays that hold a block of inputs."""

from collections.abc import Mapping, Sequence

import numpy as np
import safetensors.numpy

from warpedit.catalogue.examples import Block, ids_from, narrowed, widened
from warpedit.errors import WarpeditError
from warpedit.store.workspace import Workspace

Arrays = Mapping[str, np.ndarray]


def to_bytes(arrays: Arrays, metadata: dict[str, str] | None = None) -> bytes:
    return safetensors.numpy.save({key: np.asarray(array, order="C") for key, array in arrays.items()}, metadata)


def put_arrays(workspace: Workspace, role: str, arrays: Arrays) -> str:
    return workspace.files.put(role, "safetensors", to_bytes(arrays)).name


def read_arrays(workspace: Workspace, name: str) -> dict[str, np.ndarray]:
    data = workspace.files.read(workspace.stored(name))
    try:
        return safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError) as error:  # the second is for a dtype that NumPy lacks
        raise WarpeditError(f"{name} is not a safetensors file that warpedit wrote: {error}") from error


def block_arrays(block: Block) -> dict[str, np.ndarray]:
    """For a block of one session, whose ids come from its hashes."""
    digests = np.frombuffer(bytes.fromhex("".join(block.digests)), np.uint8).reshape(len(block), -1)
    arrays = {
        "features": narrowed(block.vectors),
        "class_ids": block.class_ids,
        "digests": digests,
        "session": np.array(block.sessions[0]),
        "founding": np.array(block.founding),
    }
    return arrays | ({"rehashed": np.array(True)} if block.rehashed else {})


def block_from(arrays: Arrays, sources: Sequence[str | None]) -> Block:
    vectors = widened(arrays["features"])
    class_ids = arrays["class_ids"]
    digests = [row.tobytes().hex() for row in arrays["digests"]]
    if vectors.ndim != 3 or not len(vectors) == len(class_ids) == len(digests):
        raise ValueError("its examples do not line up")
    rehashed = "rehashed" in arrays
    return Block(
        vectors=vectors,
        class_ids=class_ids,
        sessions=np.full(len(vectors), int(arrays["session"])),
        ids=[""] * len(digests) if rehashed else ids_from(digests),
        digests=digests,
        sources=sources,
        founding=bool(arrays["founding"]),
        rehashed=rehashed,
    )
