"""Dropping old sessions, and with them every input, row and class name that the others do not use."""

from itertools import takewhile

from warpedit.store.index import CONCEALED, Index, concealed
from warpedit.store.origin import Origin
from warpedit.store.rewriting import History
from warpedit.store.workspace import Workspace


def pruned(workspace: Workspace, keep: int, origin: Origin) -> Workspace:
    """With only the last `keep` sessions' files. The log stays. `origin` is that of the last session."""
    kept = workspace.manifest.kept
    history = History(workspace, kept[-keep:])
    _drop_unused_names(history, kept[:-keep])
    _fold_changes(history, origin)
    return history.rewritten()


def _drop_unused_names(history: History, dropped: list[int]) -> None:
    """Of a removed class only a hash of the name stays, by which old test data that has the class is still read."""
    # A name that a session gives up lives on as a former or a retired one, except after a rollback.
    abandoned = History(history.workspace, [one for one in dropped if history.sessions[one + 1].action == "rollback"])
    indexes = [*history.indexes.values(), *abandoned.indexes.values()]
    retired = {name for index in indexes for name in index.retired if not name.startswith(CONCEALED)}
    gone = (abandoned.class_names() | retired) - history.class_names()
    history.drop_names(gone)
    for number, index in history.indexes.items():
        history.update_index(number, retired=[concealed(name) if name in gone else name for name in index.retired])


def _fold_changes(history: History, origin: Origin) -> None:
    """The changes that all sessions of the present setup share become whole layers, where that is smaller."""
    workspace = history.workspace
    indexes = {
        number: index
        for number, index in history.indexes.items()
        if history.sessions[number].setup == workspace.current.setup
    }
    starts = {index.tuned for index in indexes.values()}
    if not origin.tuned or len(starts) != 1:
        return
    (start,) = starts
    steps = zip(*(index.changes for index in indexes.values()), strict=False)
    shared = [step[0] for step in takewhile(lambda step: len(set(step)) == 1, steps)]
    size = sum(workspace.stored(name).size for name in (start, *(name for name, _ in shared)) if name)
    if not shared or size < origin.tuned.size:
        return
    backbone = origin.tuned.read_backbone(workspace, Index(tuned=start, changes=shared), origin)
    tuned = origin.tuned.put_whole(workspace, backbone)
    for number, index in indexes.items():
        history.update_index(number, tuned=tuned, changes=index.changes[len(shared) :])
