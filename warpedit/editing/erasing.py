"""`forget` and `remove` with `erase`: a session that also takes the inputs out of every session before it."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from warpedit.catalogue import changes
from warpedit.catalogue.classes import ClassEntry
from warpedit.catalogue.examples import ID_LENGTH, Block, rehash, unit
from warpedit.catalogue.results import Correction, Erasure
from warpedit.data.items import Item, class_name
from warpedit.editing import correcting
from warpedit.editing.version import Version
from warpedit.errors import WarpeditError
from warpedit.store.erasing import erased, keys_in_use, keys_of, keys_where
from warpedit.store.index import concealed
from warpedit.store.library_cache import digests_in_libraries
from warpedit.store.rewriting import History

_COPIES = "Commits that were already pushed to the Hub keep it, as do earlier exports, reports and copies."
_TUNED = (
    "Tuned weights keep a trace of what they were taught. To be rid of that, `rebuild` on the original model and "
    "then `prune`."
)
_POOLED = (
    "An older release summed this workspace's examples, and the sums keep a trace of each. To be rid of that, "
    "`rebuild` and then `prune`."
)


def forget(version: Version, wanted: Any) -> tuple[Version, Erasure]:
    """`wanted` may also name inputs that only earlier sessions, or only libraries, hold."""
    ids, inputs = correcting.named(version, wanted)
    history = History(version.workspace)
    digests = _found(version, history, ids, inputs)
    chosen = changes.selected(version.classifier, (), digests)
    if chosen.all:
        edit = changes.forget(version.classifier, chosen, version.snapshot.read_names)
    else:
        summary = f"Erased {changes.counted(len(digests), 'input')} that the model no longer counted"
        edit = changes.Edit(version.classifier, summary, len(digests), [])
    after, report = correcting.recorded(version, "forget", edit)
    return _erased(after, report, history, set(map(rehash, digests)), digests=digests)


def remove(version: Version, name: str) -> tuple[Version, Erasure]:
    """`name` may also be that of a class which only earlier sessions have."""
    name = class_name(name)
    history = History(version.workspace)
    past = {entry for index in history.indexes.values() for entry in history.classes(index).entries}
    classes = version.classifier.classes
    if _is_only_past(version, name, past):
        edit = changes.Edit(version.classifier, f"Removed {name}", 1, [name])
        names = {name}
        class_ids = set()
    else:
        entry = classes.entry(name)
        edit = changes.remove(version.classifier, name, version.snapshot.read_names)
        names = set() if entry.builtin else {entry.name, *entry.former}
        class_ids = {entry.id}
    after, report = correcting.recorded(version, "remove", edit)

    remaining = after.classifier.classes
    gone = [entry for entry in past if entry.id not in remaining.row_of]
    class_ids |= {entry.id for entry in gone if names & _names_of(entry)}
    names |= {one for entry in gone if entry.id in class_ids and not entry.builtin for one in _names_of(entry)}
    names -= {one for entry in remaining.entries for one in _names_of(entry)}
    keys = keys_where(history, history.indexes.values(), lambda ids: np.isin(ids, list(class_ids)))
    keys -= keys_in_use(History(after.workspace, [after.session.number]))
    return _erased(after, report, history, keys, names=names)


def _erased(
    version: Version,
    report: Correction,
    history: History,
    keys: set[str],
    digests: Collection[str] = (),
    names: Collection[str] = (),
) -> tuple[Version, Erasure]:
    """`history` is that before the last session of `version`. `digests` are any hashes that it may lack."""
    workspace = erased(version.workspace, keys, names)
    after = Version.open(workspace, version.device, near=version)
    stored = {digest for block in _blocks(history) for digest in block.digests if rehash(digest) in keys}
    workspace.files.erased[after.session.id] = {*stored, *digests}
    tuned = any(index.changes or index.tuned or index.masks for index in history.indexes.values())
    trained = any(setup.base_epochs or setup.adaptation for setup in workspace.manifest.setups)
    pooled = any(some for index in history.indexes.values() for _, some in history.pooled(index))
    cannot_reach = [_COPIES] + [_TUNED] * (tuned or trained) + [_POOLED] * pooled
    report["summary"] = after.session.summary
    return after, Erasure(**report, erased=len(keys), cannot_reach=cannot_reach)


def _found(version: Version, history: History, ids: list[str], inputs: Mapping[str, Item]) -> set[str]:
    """The hashes of what these ids and inputs name. One that no local file holds is refused."""
    blocks = _blocks(history)
    by_id = {one: block.digests[rows[0]] for block in blocks for one, rows in block.rows_by_id.items()}
    unnamed = {digest for index in history.indexes.values() for _, some in history.pooled(index) for digest in some}
    unnamed.update(*map(digests_in_libraries, version.workspace.files.folders))
    by_id = {digest[:ID_LENGTH]: digest for digest in unnamed} | by_id
    keys = {*map(rehash, unnamed), *(key for block in blocks for key in keys_of(block))}

    digests = {by_id[one] for one in ids if one in by_id}
    missing = {one: one for one in ids if one not in by_id}  # what the user called it, and its id
    for digest, item in inputs.items():
        if rehash(digest) in keys:
            digests.add(digest)
        elif alike := _negatives_like(version, history, item):
            digests.update(alike)
        else:
            missing[item.origin] = digest[:ID_LENGTH]
    still_pooled = digests & {digest for digest, _ in version.classifier.examples.pooled}
    correcting.refuse_missing(version.classifier, missing | {one[:ID_LENGTH]: one[:ID_LENGTH] for one in still_pooled})
    return digests


def _negatives_like(version: Version, history: History, item: Item) -> list[str]:
    """What stands for the hashes of the negatives that have this input's vector. Format 2 kept no real ones."""
    (vector,) = unit(version.embedder.plain([item], "Reading inputs"))
    blocks = map(history.block, {name for index in history.indexes.values() for name in index.negatives.blocks})
    return [
        block.digests[row]
        for block in blocks
        if block.vectors.shape[-1] == len(vector)
        for row in np.flatnonzero(unit(block.vectors[:, 0]) @ vector >= correcting.SAME_INPUT).tolist()
    ]


def _is_only_past(version: Version, name: str, past: Collection[ClassEntry]) -> bool:
    classes = version.classifier.classes
    if any(name in _names_of(entry) for entry in classes.entries):
        return False
    try:
        classes.entry(name)
    except WarpeditError:
        return any(name in _names_of(entry) for entry in past) or not {name, concealed(name)}.isdisjoint(
            classes.retired
        )
    return False


def _names_of(entry: ClassEntry) -> set[str]:
    return {entry.name, *entry.former}


def _blocks(history: History) -> list[Block]:
    return [history.block(name) for name in {name for inputs in history.collections() for name in inputs.blocks}]
