"""From a session's files to its snapshot. Only what answering needs is read at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from warpedit.catalogue.changes import refitted
from warpedit.catalogue.classes import Classes
from warpedit.catalogue.classifier import Classifier
from warpedit.catalogue.examples import Block, Drift, Examples, Pool
from warpedit.catalogue.file import with_answering_arrays
from warpedit.catalogue.heads import Head
from warpedit.encoders.backbone import Backbone
from warpedit.errors import WarpeditError
from warpedit.lazy import Lazy
from warpedit.runtime import device_of
from warpedit.snapshot import Snapshot
from warpedit.store import format1, format2
from warpedit.store.codec import block_from, read_arrays
from warpedit.store.index import Index, Inputs, PoolFiles, read_class_ids, read_classes, read_hashes
from warpedit.store.manifest import Session
from warpedit.store.origin import Origin
from warpedit.store.rows import read_classifier
from warpedit.store.workspace import Workspace


def read_snapshot(
    workspace: Workspace, session: Session, index: Index, origin: Origin, near: tuple[Index, Backbone] | None = None
) -> Snapshot:
    """`near` is another state of the same origin, with its backbone, which may save work."""
    _verify(workspace, session, index)
    with _fitting(f"The state of session {session.number}"):
        classifier = _classifier(workspace, session, index, origin)
        snapshot = Snapshot(origin.backbone, classifier)
        if origin.tuned:
            spaces = Lazy(partial(origin.tuned.read_spaces, workspace, origin.setup, index.masks))
            snapshot = Snapshot(origin.tuned.read_backbone(workspace, index, origin, near), classifier, spaces)
        if index.refit:
            snapshot = snapshot.with_classifier(refitted(classifier, snapshot.read_names))
        if len(classifier.classes):
            backbone = snapshot.backbone
            width = backbone(backbone.probe(1).to(device_of(backbone))).shape[1]
            if width != snapshot.classifier.width:
                raise ValueError(f"the head takes {snapshot.classifier.width} features, and the model gives {width}")
    return snapshot


def read_block(workspace: Workspace, index: Index, name: str) -> Block:
    arrays = read_arrays(workspace, name)
    with _fitting(name):
        if index.pool and name == index.pool.head:
            return format1.appended_block(arrays, list(read_hashes(workspace, index.pool.hashes)))
        return block_from(arrays, workspace.files.local.sources(name, len(arrays["features"])))


def read_format_2_inputs(
    workspace: Workspace, session: Session, index: Index, classes: Classes, block: Callable[[str], Block]
) -> tuple[Examples, Examples]:
    """The held-out inputs and the negatives in `index.calibrated_on`. `block` reads a file of examples."""
    arrays = read_arrays(workspace, str(index.calibrated_on))
    number = session.calibration.session if session.calibration else session.number

    def taught() -> Iterator[str]:
        for name in index.examples.blocks:
            yield from block(name).digests
        for digests in read_hashes(workspace, index.pool.hashes).values() if index.pool else ():
            yield from digests

    with _fitting(str(index.calibrated_on)):
        return format2.held_out(arrays, classes, taught(), number), format2.negatives(arrays, number)


def _verify(workspace: Workspace, session: Session, index: Index) -> None:
    """What is read later is checked now, so that damage shows at once. Older changes are too many for that."""
    names = [index.masks, session.report]
    names += [name for inputs in index.collections().values() for name in inputs.names()]
    names += [index.pool.head] if index.pool else []
    names += [index.changes[-1][0]] if index.changes else []
    for name in filter(None, names):
        workspace.files.verified(workspace.stored(name))


def _classifier(workspace: Workspace, session: Session, index: Index, origin: Origin) -> Classifier:
    classes = read_classes(workspace, index)
    examples, held_out, negatives = (_read_inputs(workspace, index, one) for one in index.collections().values())
    if index.pool:
        examples = replace(examples, pool=_read_pool(workspace, index.pool, origin))
    if index.calibrated_on:
        block = partial(read_block, workspace, index)
        held_out, negatives = read_format_2_inputs(workspace, session, index, classes, block)
    classifier = Classifier(origin.setup.spec, classes, examples, held_out, negatives, calibration=session.calibration)
    if index.refit:
        return classifier
    if index.classifier or not index.pool:
        arrays = read_classifier(workspace, index.classifier)
    else:
        arrays = format1.answering_arrays(origin.setup.head, read_arrays(workspace, index.pool.head))
    classifier = with_answering_arrays(classifier, arrays)
    return replace(classifier, fitted=Lazy(partial(_fitted_head, classifier, session.number)))


def _read_inputs(workspace: Workspace, index: Index, inputs: Inputs) -> Examples:
    def drift(name: str) -> Drift:
        with _fitting(name):
            return Drift(**read_arrays(workspace, name))

    return Examples(
        stored=tuple(Lazy(partial(read_block, workspace, index, name)) for name in inputs.blocks),
        moved={position: read_class_ids(workspace, stored) for position, stored in inputs.moved.items()},
        drifts=tuple((count, Lazy(partial(drift, name))) for count, name in inputs.drifts),
    )


def _read_pool(workspace: Workspace, files: PoolFiles, origin: Origin) -> Pool:
    hashes = read_hashes(workspace, files.hashes)

    def head() -> Head:
        state = read_arrays(workspace, files.head)
        kind = origin.setup.spec.kind
        if set(kind.borrowed) - state.keys():  # the stock head is not stored twice
            state |= zip(kind.borrowed, (part.cpu().numpy() for part in origin.backbone.stock_head()), strict=True)
        return kind.from_state(state)

    return Pool(Lazy(head), list(hashes.values()), files.class_ids or list(hashes))


def _fitted_head(classifier: Classifier, number: int) -> Head:
    with _fitting(f"The example store of session {number}"):
        return classifier.head


@contextmanager
def _fitting(what: str) -> Iterator[None]:
    """For files whose checksums are right and whose content is not, as a stranger's may be."""
    try:
        yield
    except WarpeditError:
        raise
    except (ValueError, TypeError, LookupError, RuntimeError, AssertionError) as error:
        raise WarpeditError(f"{what} does not fit its model: {error!r}") from error
