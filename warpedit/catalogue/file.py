"""A catalogue as one safetensors file. It holds what is counted now, and nothing that was forgotten.

The array "description" is JSON, with the classes, the ids and the settings. No file name or sentence is stored.
"""

import hashlib
import json
import os
import uuid
from collections.abc import Mapping
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from warpedit.catalogue.classes import ClassEntry, Classes
from warpedit.catalogue.classifier import Calibration, Classifier, HeadSpec
from warpedit.catalogue.detector import detector_from
from warpedit.catalogue.examples import GONE, Block, Examples, Pool, narrowed, widened
from warpedit.catalogue.heads import Readout
from warpedit.errors import WarpeditError
from warpedit.lazy import Lazy

FORMAT = 1
COLLECTIONS = ("examples", "held_out", "negatives")

Arrays = Mapping[str, np.ndarray]


class State(NamedTuple):
    classifier: Classifier
    session: int  # how many changes led to it
    encoder: str | None  # what made its vectors, if that is known


def to_bytes(state: State) -> bytes:
    classifier = state.classifier
    arrays = answering_arrays(classifier)
    description: dict[str, Any] = {
        "format": FORMAT,
        "session": state.session,
        "encoder": state.encoder,
        "head": classifier.spec.name,
        "head_options": dict(classifier.spec.options),
        "classes": [asdict(entry) for entry in classifier.classes.entries],
        "next_id": classifier.classes.next_id,
        "calibration": classifier.calibration and asdict(classifier.calibration),
        "pool": None,
    }
    for role in COLLECTIONS:
        blocks = _live_blocks(getattr(classifier, role))
        description[role] = [
            {"ids": one.ids, "digests": one.digests, "founding": one.founding, "rehashed": one.rehashed}
            for one in blocks
        ]
        for position, block in enumerate(blocks):
            columns = {"vectors": narrowed(block.vectors), "class_ids": block.class_ids, "sessions": block.sessions}
            arrays |= _prefixed(f"{role}.{position}.", columns)
    if pool := classifier.examples.pool:
        kept = zip(pool.digests, pool.class_ids, strict=True)
        digests = [list(some) if class_id != GONE else [] for some, class_id in kept]
        description["pool"] = {"digests": digests, "class_ids": list(pool.class_ids)}
        arrays |= _prefixed("pool.", pool.head().state())
    arrays["description"] = np.frombuffer(json.dumps(description, separators=(",", ":")).encode(), np.uint8)
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(arrays | {"checksum": _checksum(arrays)})


def from_bytes(data: bytes, origin: str) -> State:
    """`origin` is what messages call the file."""
    try:
        arrays = safetensors.numpy.load(data)
        description = json.loads(arrays["description"].tobytes())
        if description["format"] > FORMAT:
            raise WarpeditError(f"{origin} was saved by a newer warpedit. Upgrade warpedit.")
        if not np.array_equal(arrays.pop("checksum"), _checksum(arrays)):
            raise WarpeditError(f"{origin} is damaged: it is not the file that was saved. Restore it.")
        return State(_classifier(description, arrays), int(description["session"]), description["encoder"])
    except WarpeditError:
        raise
    except (safetensors.SafetensorError, ValueError, TypeError, LookupError, RecursionError) as error:
        raise WarpeditError(f"{origin} is damaged, or is not a file that `Catalogue.save` wrote: {error!r}") from error


def write(path: Path, data: bytes) -> None:
    """Replace the file, so that a crash leaves the old content or the new."""
    partial = path.with_name(f".partial-{uuid.uuid4().hex}")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def answering_arrays(classifier: Classifier) -> dict[str, np.ndarray]:
    """The readout, the detector and the names' vectors, as both a workspace and a catalogue's file name them."""
    if classifier.readout is None or classifier.detector is None:
        return {}
    arrays = _prefixed("head.", classifier.readout.state()) | _prefixed("unknown.", classifier.detector.state())
    if classifier.name_vectors:
        arrays["names"] = np.stack([classifier.name_vectors[name] for name in classifier.classes.names])
    return arrays


def with_answering_arrays(classifier: Classifier, arrays: Arrays) -> Classifier:
    """The inverse of `answering_arrays`. Raises a `ValueError` or the like if they do not fit the classes."""
    if not len(classifier.classes):
        return classifier
    names = dict(zip(classifier.classes.names, arrays["names"], strict=True)) if "names" in arrays else {}
    readout = Readout(**part(arrays, "head."))
    detector = detector_from(part(arrays, "unknown."), classifier.calibration)
    classifier = replace(classifier, readout=readout, detector=detector, name_vectors=names)
    rows = classifier.outputs(np.ones((1, classifier.width or 0), np.float32)).logits.shape[1]
    if rows != len(classifier.classes):
        raise ValueError(f"{rows} rows for {len(classifier.classes)} classes")
    return classifier


def part(arrays: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Those whose names have this prefix, without it."""
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _classifier(description: dict[str, Any], arrays: Arrays) -> Classifier:
    spec = HeadSpec(description["head"], description["head_options"])
    entries = [
        ClassEntry(**entry | {"aliases": tuple(entry["aliases"]), "former": tuple(entry["former"])})
        for entry in description["classes"]
    ]
    examples, held_out, negatives = (_collection(description[role], part(arrays, f"{role}.")) for role in COLLECTIONS)
    if pool := description["pool"]:
        examples = replace(examples, pool=Pool(Lazy.of(spec.kind.from_state(part(arrays, "pool."))), **pool))
    calibration = description["calibration"] and Calibration(**description["calibration"])
    classes = Classes(entries, description["next_id"])
    return with_answering_arrays(
        Classifier(spec, classes, examples, held_out, negatives, calibration=calibration), arrays
    )


def _collection(described: list[dict[str, Any]], arrays: Arrays) -> Examples:
    blocks = []
    for position, fields in enumerate(described):
        columns = part(arrays, f"{position}.")
        columns["vectors"] = widened(columns["vectors"])
        if len({len(column) for column in (*columns.values(), fields["ids"], fields["digests"])}) != 1:
            raise ValueError("its inputs do not line up")
        blocks.append(Lazy.of(Block(**columns, **fields, sources=[None] * len(fields["ids"]))))
    return Examples(tuple(blocks))


def _live_blocks(inputs: Examples) -> list[Block]:
    """Without what is forgotten, and with neighbours of one kind joined."""
    live = []
    for position, block in enumerate(inputs.blocks):
        class_ids = inputs.moved.get(position, block.class_ids)
        if len(rows := np.flatnonzero(class_ids != GONE)):
            live.append(replace(block, class_ids=class_ids).only(rows))
    kinds = groupby(live, key=lambda block: (block.vectors.shape[1], block.founding, block.rehashed))
    return [_joined(list(blocks)) for _, blocks in kinds]


def _joined(blocks: list[Block]) -> Block:
    columns: dict[str, Any] = {}
    for name in ("vectors", "class_ids", "sessions"):
        columns[name] = np.concatenate([getattr(block, name) for block in blocks])
    for name in ("ids", "digests", "sources"):
        columns[name] = [value for block in blocks for value in getattr(block, name)]
    return replace(blocks[0], **columns)


def _prefixed(prefix: str, arrays: Arrays) -> dict[str, np.ndarray]:
    return {prefix + name: array for name, array in arrays.items()}


def _checksum(arrays: Arrays) -> np.ndarray:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return np.frombuffer(digest.digest(), np.uint8)
