"""What format 2 stored in another way: its state files, and the inputs that a calibration kept."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from warpedit.catalogue.classes import Classes
from warpedit.catalogue.examples import GONE, NO_CLASS, Block, Examples, rehash
from warpedit.lazy import Lazy


def state(content: Any) -> Any:
    """A state file of format 2 as one of today's. Any other is returned as it is."""
    if not isinstance(content, dict):
        return content
    content = dict(content)
    if examples := {key: content.pop(key) for key in ("blocks", "moved") if key in content}:
        content["examples"] = examples
    if "own" in content:
        content["class_files"] = [content.pop("own")]
    if isinstance(content.get("held_out"), str):
        content["calibrated_on"] = content.pop("held_out")
    return content


def held_out(arrays: Mapping[str, np.ndarray], classes: Classes, taught: Iterable[str], session: int) -> Examples:
    """The held-out inputs. Those whose class is gone, or whose hash is among `taught`, count as forgotten.

    Each was stored with 7 bytes of a hash of its own hash, and likewise of its class's name, which finds the class
    that it was merged into.
    """
    if not len(arrays["features"]):
        return Examples()
    digests = [f"{number:014x}" for number in arrays["digests"].tolist()]
    block = Block.of(arrays["features"][:, None], arrays["class_ids"], session, digests, ids=[""] * len(digests))
    heirs = {rehash(name): entry.id for entry in classes.entries for name in entry.former}
    class_ids = np.array(
        [
            class_id if class_id in classes.row_of else heirs.get(f"{name:014x}", GONE)
            for class_id, name in zip(arrays["class_ids"].tolist(), arrays["names"].tolist(), strict=True)
        ]
    )
    class_ids[np.isin(digests, [rehash(digest) for digest in taught])] = GONE
    return Examples((Lazy.of(replace(block, rehashed=True)),), {0: class_ids})


def negatives(arrays: Mapping[str, np.ndarray], session: int) -> Examples:
    """Only their vectors were stored, so their ids come from those."""
    vectors = arrays["negatives"]
    return Examples().with_block(Block.of(vectors[:, None], [NO_CLASS] * len(vectors), session))
