"""From a session's files to its snapshot. Only what answering needs is read at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import safetensors.torch
import torch

from warpedit.classifier.catalogue import Catalogue
from warpedit.classifier.examples import Block, Examples, Pool
from warpedit.classifier.snapshot import Snapshot, Spaces
from warpedit.classifier.unknown import detector_from
from warpedit.encoders.backbone import Backbone
from warpedit.errors import WarpeditError
from warpedit.heads import AppendedHead, Head, readout_from
from warpedit.lazy import Lazy
from warpedit.runtime import device_of
from warpedit.store import format1
from warpedit.store.codec import block_from, masked, read_tensors, weights_from
from warpedit.store.index import Index, PoolFiles, read_catalogue, read_hashes
from warpedit.store.manifest import Session
from warpedit.store.origin import Origin
from warpedit.store.rows import part, read_rows
from warpedit.store.workspace import Workspace
from warpedit.tuning.change import Change
from warpedit.tuning.twins import twin


def read_snapshot(
    workspace: Workspace, session: Session, index: Index, origin: Origin, near: tuple[Index, Backbone] | None = None
) -> Snapshot:
    """`near` is another state of the same origin, with its backbone, which may save work."""
    # What is read later is checked now, so that damage shows at once. Older changes are too many for that.
    pool = (index.pool.head,) if index.pool else ()
    last = index.changes[-1][:1] if index.changes else ()
    for name in filter(None, (*pool, *index.blocks, *last, index.masks, index.held_out, session.report)):
        workspace.files.verified(workspace.stored(name))
    with _fitting(f"The state of session {session.number}"):
        catalogue, spec = read_catalogue(workspace, index), origin.plan.head
        backbone = read_backbone(workspace, index, origin, near)
        tensors = read_rows(workspace, index.classifier)
        if index.classifier or not index.pool:
            built, detector = part(tensors, "head."), part(tensors, "unknown.")
        else:
            built, detector = format1.readout_tensors(spec.name, read_tensors(workspace, index.pool.head)), {}
        blocks = [Lazy(partial(read_block, workspace, index, name)) for name in index.blocks]
        names = dict(zip(catalogue.names, tensors["names"], strict=True)) if "names" in tensors else {}
        examples = Examples(blocks, index.moved, _pool(workspace, index.pool, origin) if index.pool else None, names)
        snapshot = Snapshot(
            backbone,
            catalogue,
            examples,
            Lazy(partial(_head, origin, catalogue, examples, session.number)),
            readout_from(built),
            detector_from(detector, session.calibration),
            Lazy(partial(_spaces, workspace, origin, index.masks)),
            session.calibration,
            Lazy(partial(read_tensors, workspace, index.held_out)) if index.held_out else None,
        )
        if len(catalogue):
            with torch.no_grad():
                rows = snapshot.classifier(backbone.probe(1).to(device_of(backbone))).logits.shape[1]
            if rows != len(catalogue):
                raise ValueError(f"{rows} rows for {len(catalogue)} classes")
    return snapshot


def read_backbone(
    workspace: Workspace, index: Index, origin: Origin, near: tuple[Index, Backbone] | None = None
) -> Backbone:
    """The starting backbone with the changes that led to this state."""
    if near and (near[0].tuned, near[0].changes) == (index.tuned, index.changes):
        return near[1]
    if not index.tuned and not index.changes:
        return origin.backbone
    layers = origin.plan.layers_in(origin.backbone)
    if kept := workspace.files.local.weights(index.lineage(origin.setup)):
        return twin(origin.backbone, weights_from(safetensors.torch.load(kept), layers))
    if near and near[0].tuned == index.tuned and near[0].changes == index.changes[: len(near[0].changes)]:
        weights, done = origin.plan.weights_in(near[1]), len(near[0].changes)
    elif index.tuned:
        weights, done = weights_from(read_tensors(workspace, index.tuned), layers), 0
    else:
        weights, done = origin.plan.weights_in(origin.backbone), 0
    for change, masks in index.changes[done:]:
        weights = Change(read_tensors(workspace, change), _spaces(workspace, origin, masks)).added_to(layers, weights)
    return twin(origin.backbone, weights)


def read_block(workspace: Workspace, index: Index, name: str) -> Block:
    tensors = read_tensors(workspace, name)
    with _fitting(name):
        if index.pool and name == index.pool.head:
            return format1.appended_block(tensors, list(read_hashes(workspace, index.pool.hashes)))
        return block_from(tensors, workspace.files.local.sources(name, len(tensors["features"])))


def _pool(workspace: Workspace, files: PoolFiles, origin: Origin) -> Pool:
    hashes, name = read_hashes(workspace, files.hashes), origin.setup.head

    def head() -> Head:
        state = read_tensors(workspace, files.head)
        if files.head.startswith("head-"):
            return format1.pooled_head(name, state)
        if name == "appended":
            return AppendedHead.on(*origin.backbone.stock_head(), **state)
        return origin.plan.head.kind(**state)

    return Pool(Lazy(head), list(hashes.values()), files.class_ids or list(hashes))


def _head(origin: Origin, catalogue: Catalogue, examples: Examples, number: int) -> Head | None:
    with _fitting(f"The example store of session {number}"):
        return origin.plan.head.fitted(catalogue, examples)


def _spaces(workspace: Workspace, origin: Origin, masks: str | None) -> Spaces:
    return masked(origin.bases(), read_tensors(workspace, masks)) if masks else {}


@contextmanager
def _fitting(what: str) -> Iterator[None]:
    """For files whose checksums are right and whose content is not, as a stranger's may be."""
    try:
        yield
    except WarpeditError:
        raise
    except (ValueError, TypeError, LookupError, RuntimeError, AssertionError) as error:
        raise WarpeditError(f"{what} does not fit its model: {error!r}") from error
