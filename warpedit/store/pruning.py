"""Dropping old sessions, and with them every example and row that the others do not use."""

from itertools import takewhile

from warpedit.catalogue.examples import GONE
from warpedit.store.codec import Arrays
from warpedit.store.index import Index, Inputs, Rows, read_index
from warpedit.store.manifest import Manifest, Session
from warpedit.store.origin import Origin
from warpedit.store.reading import read_block
from warpedit.store.rows import put_rows, read_rows
from warpedit.store.workspace import Workspace
from warpedit.store.writing import put_block


def pruned(workspace: Workspace, keep: int, origin: Origin) -> Workspace:
    """With only the last `keep` sessions' files. The log stays whole. `origin` is that of the last session."""
    manifest = workspace.manifest
    kept = [manifest.sessions[number] for number in manifest.kept[-keep:]]
    indexes = {session.number: read_index(workspace, session) for session in kept}
    ours = {one.number: indexes[one.number] for one in kept if isinstance(one.state, str)}  # not those of format 1
    ours = _with_fresh_rows(workspace, _without_gone_examples(workspace, ours))
    same_origin = {n: index for n, index in ours.items() if manifest.sessions[n].setup == workspace.current.setup}
    ours |= _with_changes_folded(workspace, same_origin, origin)

    sessions: list[Session] = []
    seen: set[str] = set()
    for session in manifest.sessions:
        if session.number not in indexes:
            sessions.append(session.model_copy(update={"state": None, "report": None, "files": []}))
            continue
        index = ours.get(session.number)
        state = index.put(workspace) if index else session.state
        names = [one.name for one in manifest.setups[session.setup].files]
        names += [*(index or indexes[session.number]).names(), *([str(state)] if index else [])]
        needed = [name for name in dict.fromkeys([*names, session.report]) if name and name not in seen]
        seen.update(needed)
        sessions.append(session.model_copy(update={"state": state, "files": list(map(workspace.stored, needed))}))
    return Workspace(Manifest(setups=manifest.setups, sessions=sessions), workspace.files)


def _without_gone_examples(workspace: Workspace, indexes: dict[int, Index]) -> dict[int, Index]:
    used: dict[str, set[int] | None] = {}  # the rows of each file that some session counts; None for all
    for inputs in (inputs for index in indexes.values() for inputs in index.collections().values()):
        for position, name in enumerate(inputs.blocks):
            rows = used.get(name, set())
            if rows is None or position not in inputs.moved or not name.startswith("examples-"):
                used[name] = None
            else:
                used[name] = rows | {row for row, one in enumerate(inputs.moved[position]) if one != GONE}
    partial = {name: sorted(rows) for name, rows in used.items() if rows is not None}
    renamed = {
        name: put_block(workspace, read_block(workspace, Index(), name).only(rows))
        for name, rows in partial.items()
        if rows
    }

    def rewritten(inputs: Inputs) -> Inputs:
        kept = [position for position, name in enumerate(inputs.blocks) if partial.get(name) != []]
        moved = {}
        for new, position in enumerate(kept):
            if class_ids := inputs.moved.get(position):
                moved[new] = [class_ids[row] for row in partial.get(inputs.blocks[position], range(len(class_ids)))]
        blocks = [renamed.get(inputs.blocks[position], inputs.blocks[position]) for position in kept]
        drifts = [(sum(position < count for position in kept), name) for count, name in inputs.drifts]
        return Inputs(blocks=blocks, moved=moved, drifts=[drift for drift in drifts if drift[0]])

    return {
        number: index.model_copy(update={role: rewritten(inputs) for role, inputs in index.collections().items()})
        for number, index in indexes.items()
    }


def _with_fresh_rows(workspace: Workspace, indexes: dict[int, Index]) -> dict[int, Index]:
    """A classifier's file may hold rows that only dropped sessions used, and a row can be a single example."""
    earlier: Arrays = {}
    places: dict[str, Rows] = {}
    rewritten = {}
    for number, index in indexes.items():
        tensors = read_rows(workspace, index.classifier)
        earlier, places = tensors, put_rows(workspace, tensors, earlier, places)
        rewritten[number] = index.model_copy(update={"classifier": places})
    return rewritten


def _with_changes_folded(workspace: Workspace, indexes: dict[int, Index], origin: Origin) -> dict[int, Index]:
    """The changes that all these sessions share become whole layers, where that is smaller."""
    states = list(indexes.values())
    if not origin.tuned or len({index.tuned for index in states}) != 1:
        return indexes
    steps = zip(*(index.changes for index in states), strict=False)
    shared = [step[0] for step in takewhile(lambda step: len(set(step)) == 1, steps)]
    size = sum(workspace.stored(name).size for name in (states[0].tuned, *(name for name, _ in shared)) if name)
    if not shared or size < origin.tuned.size:
        return indexes
    backbone = origin.tuned.read_backbone(workspace, Index(tuned=states[0].tuned, changes=shared), origin)
    tuned = origin.tuned.put_whole(workspace, backbone)
    return {
        number: index.model_copy(update={"tuned": tuned, "changes": index.changes[len(shared) :]})
        for number, index in indexes.items()
    }
