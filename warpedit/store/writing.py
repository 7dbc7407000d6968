"""From a snapshot to files. Only what differs from the state before it is written."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from warpedit.catalogue.classes import Classes
from warpedit.catalogue.examples import Block, Examples, Pool
from warpedit.catalogue.file import answering_arrays
from warpedit.lazy import Lazy
from warpedit.snapshot import Snapshot
from warpedit.store.codec import block_arrays, put_arrays
from warpedit.store.index import Index, Inputs, PoolFiles
from warpedit.store.origin import Origin
from warpedit.store.rows import put_rows
from warpedit.store.workspace import Workspace

if TYPE_CHECKING:
    from warpedit.tuning.change import Change


def put_snapshot(
    workspace: Workspace,
    origin: Origin,
    snapshot: Snapshot,
    changes: Sequence["Change"],
    stored: Index,
    before: Snapshot,
) -> Index:
    """`snapshot` came from `before`, which is stored as `stored`, through these `changes` to the tuned layers."""
    new = snapshot.classifier
    old = before.classifier
    masks = stored.masks
    stored_changes = stored.changes
    if origin.tuned:
        if snapshot.spaces is not before.spaces:
            masks = origin.tuned.put_masks(workspace, snapshot.spaces())
        stored_changes = stored.changes + [origin.tuned.put_change(workspace, change) for change in changes]
    rows = stored.classifier
    if not rows or new.readout is not old.readout or new.detector is not old.detector:
        rows = put_rows(workspace, answering_arrays(new), answering_arrays(old), rows)
    return Index(
        own=_put_own_classes(workspace, new.classes, old.classes, stored.own),
        classes=[entry for entry in new.classes.entries if not entry.builtin],
        retired=new.classes.retired,
        pool=_put_pool(workspace, origin, new.examples.pool, old.examples.pool, stored.pool),
        examples=_put_inputs(workspace, new.examples, old.examples, stored.examples),
        held_out=_put_inputs(workspace, new.held_out, old.held_out, stored.held_out),
        negatives=_put_inputs(workspace, new.negatives, old.negatives, stored.negatives),
        classifier=rows,
        tuned=stored.tuned,
        changes=stored_changes,
        masks=masks,
    )


def put_block(workspace: Workspace, block: Block) -> str:
    name = put_arrays(workspace, "examples", block_arrays(block))
    workspace.files.local.put_sources(name, block.sources)
    return name


def _put_own_classes(workspace: Workspace, new: Classes, old: Classes, stored: str | None) -> str | None:
    own = [entry for entry in new.entries if entry.builtin]
    if not own or (stored and own == [entry for entry in old.entries if entry.builtin]):
        return stored
    return workspace.files.put_json("classes", [asdict(entry) for entry in own]).name


def _put_inputs(workspace: Workspace, new: Examples, old: Examples, stored: Inputs) -> Inputs:
    """A block or a drift that `old` has too keeps its file."""
    names: dict[Lazy[Any], str] = dict(zip(old.stored, stored.blocks, strict=False))
    names |= {drift: name for (_, drift), (_, name) in zip(old.drifts, stored.drifts, strict=True)}
    return Inputs(
        blocks=[names.get(block) or put_block(workspace, block()) for block in new.stored],
        moved={position: class_ids.tolist() for position, class_ids in sorted(new.moved.items())},
        drifts=[
            (count, names.get(drift) or put_arrays(workspace, "drift", drift()._asdict()))
            for count, drift in new.drifts
        ],
    )


def _put_pool(
    workspace: Workspace, origin: Origin, new: Pool | None, old: Pool | None, stored: PoolFiles | None
) -> PoolFiles | None:
    if new is None or new is old:
        return stored
    if stored and old and new.head is old.head:
        return stored.model_copy(update={"class_ids": list(new.class_ids)})
    state = new.head().state()
    if origin.setup.head == "appended":  # its weight and bias are the stock head's
        state = {key: array for key, array in state.items() if key not in ("weight", "bias")}
    hashes = [{"id": one, "photos": list(some)} for one, some in enumerate(new.digests)]
    return PoolFiles(
        head=put_arrays(workspace, "pool", state),
        hashes=workspace.files.put_json("hashes", hashes).name,
        class_ids=None if list(new.class_ids) == list(range(len(hashes))) else list(new.class_ids),
    )
