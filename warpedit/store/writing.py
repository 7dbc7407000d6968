"""From a snapshot to files. Only what differs from the state before it is written."""

from collections.abc import Sequence

from warpedit.classifier.examples import Block, Pool
from warpedit.classifier.snapshot import Snapshot
from warpedit.heads import AppendedHead
from warpedit.store.codec import block_tensors, mask_tensors, put_tensors
from warpedit.store.index import Index, PoolFiles
from warpedit.store.rows import classifier_tensors, put_rows
from warpedit.store.workspace import Workspace
from warpedit.tuning.change import Change


def put_snapshot(
    workspace: Workspace, snapshot: Snapshot, changes: Sequence[Change], stored: Index, before: Snapshot
) -> Index:
    """`snapshot` came from `before`, which is stored as `stored`, through these `changes` to the tuned layers."""
    entries, examples = snapshot.catalogue.entries, snapshot.examples
    own, own_file = [entry for entry in entries if entry.builtin], stored.own
    if own and not (own_file and own == [entry for entry in before.catalogue.entries if entry.builtin]):
        own_file = workspace.files.put_json("classes", [one.model_dump(exclude_defaults=True) for one in own]).name

    pool = stored.pool or (_put_pool(workspace, examples.pool) if examples.pool else None)
    if stored.pool and examples.pool and examples.pool is not before.examples.pool:
        pool = stored.pool.model_copy(update={"class_ids": list(examples.pool.class_ids)})

    masks, held_out = stored.masks, stored.held_out
    if snapshot.spaces is not before.spaces:
        masks = put_tensors(workspace, "masks", mask_tensors(snapshot.spaces())) if snapshot.spaces() else None
    if snapshot.held_out is not before.held_out:
        held_out = put_tensors(workspace, "heldout", snapshot.held_out()) if snapshot.held_out else None

    classifier = stored.classifier
    if not classifier or (snapshot.readout, snapshot.detector) != (before.readout, before.detector):
        classifier = put_rows(workspace, classifier_tensors(snapshot), classifier_tensors(before), classifier)
    return Index(
        own=own_file,
        classes=entries[len(own) :],
        retired=snapshot.catalogue.retired,
        pool=pool,
        blocks=stored.blocks + [put_block(workspace, block()) for block in examples.blocks[len(stored.blocks) :]],
        moved={position: list(class_ids) for position, class_ids in sorted(examples.moved.items())},
        classifier=classifier,
        tuned=stored.tuned,
        changes=stored.changes + [_put_change(workspace, change) for change in changes],
        masks=masks,
        held_out=held_out,
    )


def put_block(workspace: Workspace, block: Block) -> str:
    name = put_tensors(workspace, "examples", block_tensors(block))
    workspace.files.local.put_sources(name, block.sources)
    return name


def _put_change(workspace: Workspace, change: Change) -> tuple[str, str | None]:
    masks = put_tensors(workspace, "masks", mask_tensors(change.spaces)) if change.spaces else None
    return put_tensors(workspace, "change", change.tensors), masks


def _put_pool(workspace: Workspace, pool: Pool) -> PoolFiles:
    head = pool.head()
    if isinstance(head, AppendedHead):  # the rest of it is stock
        state = {"references": head.references, "made_up": head.own.made_up}
    else:
        state = head.state()
    hashes = [{"id": one, "photos": list(some)} for one, some in zip(pool.class_ids, pool.digests, strict=True)]
    return PoolFiles(head=put_tensors(workspace, "pool", state), hashes=workspace.files.put_json("hashes", hashes).name)
