"""From a snapshot to files. Only what differs from the state before it is written."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from warpedit.catalogue.examples import Block, Examples, Pool
from warpedit.lazy import Lazy
from warpedit.snapshot import Snapshot
from warpedit.store.codec import block_arrays, put_arrays
from warpedit.store.index import Index, Inputs, PoolFiles, put_class_ids, put_hashes, with_classes
from warpedit.store.origin import Origin
from warpedit.store.rows import put_classifier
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
    index = Index(
        class_files=stored.class_files,
        pool=_put_pool(workspace, origin, new.examples.pool, old.examples.pool, stored.pool),
        examples=put_inputs(workspace, new.examples, old.examples, stored.examples),
        held_out=put_inputs(workspace, new.held_out, old.held_out, stored.held_out),
        negatives=put_inputs(workspace, new.negatives, old.negatives, stored.negatives),
        classifier=put_classifier(workspace, new, old, stored.classifier),
        tuned=stored.tuned,
        changes=stored_changes,
        masks=masks,
    )
    return with_classes(workspace, index, new.classes, old.classes)


def put_block(workspace: Workspace, block: Block) -> str:
    name = put_arrays(workspace, "examples", block_arrays(block))
    workspace.files.local.put_sources(name, block.sources)
    return name


def put_inputs(workspace: Workspace, new: Examples, old: Examples, stored: Inputs) -> Inputs:
    """`old` is stored as `stored`. A block, a correction or a drift that it has too keeps its file."""
    names: dict[Lazy[Any], str] = dict(zip(old.stored, stored.blocks, strict=False))
    names |= {drift: name for (_, drift), (_, name) in zip(old.drifts, stored.drifts, strict=True)}
    moved = {}
    for position, class_ids in sorted(new.moved.items()):
        unchanged = position in stored.moved and class_ids is old.moved.get(position)
        moved[position] = stored.moved[position] if unchanged else put_class_ids(workspace, class_ids)
    return Inputs(
        blocks=[names.get(block) or put_block(workspace, block()) for block in new.stored],
        moved=moved,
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
    borrowed = origin.setup.spec.kind.borrowed
    state = {key: array for key, array in new.head().state().items() if key not in borrowed}
    return PoolFiles(
        head=put_arrays(workspace, "pool", state),
        hashes=put_hashes(workspace, dict(enumerate(new.digests))),
        class_ids=None if list(new.class_ids) == list(range(len(new.digests))) else list(new.class_ids),
    )
