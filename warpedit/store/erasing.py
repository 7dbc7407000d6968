"""Taking inputs out of every session: for good, or only out of what is pushed.

An input is known here by its key, the `rehash` of its hash, which is all that format 2 kept of a held-out input.
A session that counted one loses its stored classifier, and is fitted again whenever it is opened.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

import numpy as np

from warpedit.catalogue.classes import Classes
from warpedit.catalogue.examples import GONE, Block, rehash
from warpedit.store.index import Index, Inputs, concealed, put_class_ids
from warpedit.store.rewriting import ERASED, History
from warpedit.store.workspace import Workspace


def erased(workspace: Workspace, keys: Collection[str], class_names: Collection[str] = ()) -> Workspace:
    """The workspace without these inputs, and without the name of any class that is then in no session.

    Args:
        workspace: Its last session, which counts none of the inputs, is marked as the one that erased them.
        keys: Of the inputs.
        class_names: Names that go even where a session keeps the class, for examples that were moved out of it later.
    """
    history = History(workspace)
    before = history.class_names()
    _take_out(history, set(keys))
    for number in history.indexes if class_names else ():
        _anonymise(history, number, class_names)
    gone = {*before, *class_names} - history.class_names()
    history.drop_names(gone)
    marks = gone | set(map(concealed, gone))
    for number, index in history.indexes.items():
        history.update_index(number, retired=[name for name in index.retired if name not in marks])
    history.update_session(workspace.current.number, erases=True)
    return history.rewritten()


def without_forgotten(workspace: Workspace) -> Workspace:
    """The workspace as it may leave the machine. The sessions that counted a forgotten input are marked `withheld`."""
    history = History(workspace)
    keys = forgotten(history)
    if not keys:
        return workspace
    for number in _take_out(history, keys):
        history.update_session(number, withheld=True)
    return history.rewritten()


def forgotten(history: History) -> set[str]:
    """The keys of the inputs that were forgotten, or went with their class, and that the last session does not use."""
    keys = keys_where(history, history.indexes.values(), lambda class_ids: class_ids == GONE, corrected_only=True)
    return keys - keys_in_use(history) if keys else keys


def keys_in_use(history: History) -> set[str]:
    """Those of the last session's examples, held-out inputs and negatives."""
    return keys_where(history, [history.indexes[len(history.sessions) - 1]], lambda class_ids: class_ids != GONE)


def keys_where(
    history: History, indexes: Iterable[Index], chosen: Callable[[np.ndarray], np.ndarray], corrected_only: bool = False
) -> set[str]:
    """The keys of the inputs that have a chosen class in some of these sessions.

    Args:
        history: That of the sessions.
        indexes: The sessions.
        chosen: Gives a mask for an array of class ids.
        corrected_only: Whether to pass over the blocks that are as they were stored, which then need not be read.
    """
    rows: dict[str, np.ndarray] = {}
    digests: set[str] = set()
    for index in indexes:
        for inputs in index.collections().values():
            for position in inputs.moved if corrected_only else range(len(inputs.blocks)):
                name = inputs.blocks[position]
                rows[name] = chosen(history.class_ids(inputs, position)) | rows.get(name, False)
        for class_id, pooled in history.pooled(index):
            digests.update(pooled if pooled and chosen(np.array(class_id)) else ())
    keys = set(map(rehash, digests))
    for name, mask in rows.items():
        if mask.any():
            keys.update(np.array(keys_of(history.block(name)))[mask].tolist())
    return keys - {""}


def keys_of(block: Block) -> list[str]:
    """An input of format 1, whose hash its pool holds, has the key ""."""
    return list(block.digests) if block.rehashed else [digest and rehash(digest) for digest in block.digests]


def _take_out(history: History, keys: set[str]) -> list[int]:
    """Forget these inputs in every session. Returns the numbers of those that counted one."""
    names = {name for inputs in history.collections() for name in inputs.blocks}
    masks = {name: np.array([key in keys for key in keys_of(history.block(name))]) for name in names}
    masks = {name: mask for name, mask in masks.items() if mask.any()}
    return [number for number in history.indexes if _take_out_of_session(history, number, keys, masks)]


def _take_out_of_session(history: History, number: int, keys: set[str], masks: dict[str, np.ndarray]) -> bool:
    """`masks` mark the inputs in each block that has some. Returns whether the session counted any."""
    before = history.indexes[number]
    lost = _take_out_of_pool(history, number, keys)
    if before.pool and lost and before.pool.head in before.examples.blocks:  # format 1's appended head
        pooled = zip(history.hashes(before.pool.hashes), history.pooled(history.indexes[number]), strict=True)
        emptied = [stored_id for stored_id, (class_id, _) in pooled if class_id == GONE]
        masks = masks | {before.pool.head: np.isin(history.block(before.pool.head).class_ids, emptied)}
    for role, inputs in before.collections().items():
        for position, name in enumerate(inputs.blocks):
            if name in masks:
                class_ids = _forget(history, number, role, position, masks[name])
                lost.update(class_ids if role == "examples" and history.block(name).named.all() else ())
    if history.indexes[number] is before:
        return False
    _recount(history, number, lost)
    history.update_index(number, classifier={}, refit=True)
    return True


def _take_out_of_pool(history: History, number: int, keys: set[str]) -> Counter[int]:
    """A sum cannot lose one example, so all that were pooled with it go too. Returns how many each class lost."""
    index = history.indexes[number]
    lost: Counter[int] = Counter()
    class_ids = []
    for class_id, digests in history.pooled(index):
        if class_id != GONE and not keys.isdisjoint(map(rehash, digests)):
            lost[class_id] += len(digests)
            class_id = GONE
        class_ids.append(class_id)
    if index.pool and lost:
        history.update_index(number, pool=index.pool.model_copy(update={"class_ids": class_ids}))
    return lost


def _forget(history: History, number: int, role: str, position: int, mask: np.ndarray) -> list[int]:
    """Forget the inputs of one block that `mask` marks. Returns the class ids of those that were still counted."""
    inputs: Inputs = getattr(history.indexes[number], role)
    class_ids = history.class_ids(inputs, position)
    counted = class_ids[mask & (class_ids != GONE)]
    if len(counted):
        moved = inputs.moved | {position: put_class_ids(history.workspace, np.where(mask, GONE, class_ids))}
        history.update_index(number, **{role: inputs.model_copy(update={"moved": moved})})
    return counted.tolist()


def _recount(history: History, number: int, lost: Counter[int]) -> None:
    """A class that has lost its last example goes, with its held-out inputs and negatives."""
    classes = history.classes(history.indexes[number])
    entries = [replace(one, examples=one.examples - lost[one.id]) if lost[one.id] else one for one in classes.entries]
    empty = [entry.id for entry in entries if not entry.builtin and not entry.examples]
    history.set_classes(number, Classes(entries, classes.next_id, classes.retired).without(empty))
    for role in ("held_out", "negatives") if empty else ():
        inputs = getattr(history.indexes[number], role)
        for position in range(len(inputs.blocks)):
            _forget(history, number, role, position, np.isin(history.class_ids(inputs, position), empty))


def _anonymise(history: History, number: int, names: Collection[str]) -> None:
    classes = history.classes(history.indexes[number])
    entries = [
        replace(
            entry,
            name=f"{ERASED} {entry.id}" if entry.name in names else entry.name,
            former=tuple(name for name in entry.former if name not in names),
        )
        for entry in classes.entries
    ]
    if entries != classes.entries:
        history.set_classes(number, Classes(entries, classes.next_id, classes.retired))
        history.update_index(number, classifier={}, refit=True)  # a head may have learnt from the name
