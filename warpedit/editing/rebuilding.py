"""`rebuild`: the present classes, learnt again from their inputs, on the same backbone or another."""

import logging
from collections import defaultdict
from dataclasses import replace
from typing import Any

from warpedit.classifier.catalogue import Catalogue
from warpedit.classifier.examples import GONE, ID_LENGTH, Example
from warpedit.classifier.snapshot import Snapshot
from warpedit.data.items import Item, Items, digest_of
from warpedit.editing.calibrating import carried_over
from warpedit.editing.start import Method, reference_samples, resolve_method, usable
from warpedit.editing.version import Version, started
from warpedit.encoders.backbone import Backbone
from warpedit.errors import WarpeditError, listing
from warpedit.heads import AppendedHead
from warpedit.progress import track
from warpedit.store.origin import Origin
from warpedit.tuning.change import Change
from warpedit.tuning.learning import learn, revise
from warpedit.tuning.plan import Plan
from warpedit.tuning.samples import ItemSamples
from warpedit.tuning.starting import from_base, from_own_classes, own_labels

logger = logging.getLogger(__name__)

Found = list[tuple[Example, Item]]


def located(version: Version, data: Items, allow_missing: bool) -> tuple[Found, int]:
    """Each example with its input, and how many are missing."""
    catalogue, examples = version.snapshot.catalogue, version.snapshot.examples
    wanted = [
        Example(digest[:ID_LENGTH], digest, one, catalogue.entries[catalogue.row_of[one]].session, None, -1, -1)
        for digest, one in examples.pooled
    ] + examples.table
    inputs: dict[str, Item] = {}
    for item in track(data.items, "Looking for the examples"):
        try:
            inputs.setdefault(digest := digest_of(item.open()), replace(item, digest=digest))
        except WarpeditError as error:  # it matters only if it is an example, and then that one is missing
            logger.warning("%s", error)
    found = [(one, inputs[one.digest]) for one in wanted if one.digest in inputs]
    missing = [
        f"{one.id} of {catalogue.name_of(one.class_id)!r}" + (f": {one.source}" if one.source else "")
        for one in wanted
        if one.digest not in inputs
    ]
    lacking = f"The data lacks {len(missing)} of the {len(wanted)} examples"
    if missing and not allow_missing:
        raise WarpeditError(
            f"{lacking}, so nothing was changed. Add them to it, `forget` them, or pass --allow-missing:"
            + listing(missing, most=50)
        )
    if lost := sorted({one.class_id for one in wanted} - {one.class_id for one, _ in found}):
        names = listing(map(catalogue.name_of, lost), most=50)
        raise WarpeditError(f"The data has no example of these classes. Add some to it, or `remove` them:{names}")
    if missing:
        logger.warning("%s, which are dropped:%s", lacking, listing(missing, most=50))
    return found, len(missing)


def inherited_size(old: Backbone, new: Backbone, image_size: int | None) -> int | None:
    """The workspace's input size, where the new model has its architecture and none was asked for."""
    if new.kind != old.kind:
        raise WarpeditError(f"The examples are of the kind {old.kind!r}, and the new model reads {new.kind!r}.")
    if image_size or new.kind != "image" or new.image_size == old.image_size:
        return None
    return old.image_size if new.state_dict().keys() == old.state_dict().keys() else None


def rebuild(
    version: Version,
    found: Found,
    backbone: Backbone | None,
    references: Items | None,
    epochs: int | None,
    provenance: dict[str, Any],
) -> Version:
    """Without `backbone`, from the weights that the workspace started with. Sessions are taught in their order."""
    setup, final = version.origin.setup, version.snapshot.catalogue
    if backbone is None:
        backbone, plan, method = version.origin.backbone, version.plan, Method(setup.head, setup.tune)
        provenance = setup.model_dump(include={"model", "licence", "base_epochs", "adaptation"})
    else:
        method = Method(setup.head, setup.tune, epochs=setup.base_epochs if epochs is None else epochs)
        plan = method.plan(backbone, version.plan.processes)
        provenance = provenance | {"base_epochs": method.epochs}
    sessions: dict[int, Found] = defaultdict(list)
    for pair in sorted(found, key=lambda pair: (pair[0].session, final.row_of[pair[0].class_id], pair[0].digest)):
        sessions[pair[0].session].append(pair)

    first = Snapshot.empty(backbone)
    if setup.head == "appended":
        resolve_method(False, bool(references), False, None, setup.tune, method.epochs)
        first = _own_classes(version, plan, backbone, references)
    elif references:
        raise WarpeditError("--reference is for a workspace that keeps its model's own classes, and this one does not.")
    elif sessions and (0 in sessions or plan.tune == "warp"):
        catalogue, samples = _lesson(first, final, sessions.pop(min(sessions)), setup.seed)
        plan, backbone, choice = method.adapted(plan, samples)
        provenance |= {"adaptation": choice} if choice else {}
        first = from_base(plan, backbone, catalogue, samples)
    snapshot, changes = first, list[Change]()
    for number, pairs in track(sessions.items(), "Teaching the sessions again"):
        lesson = learn(plan, snapshot, *_lesson(snapshot, final, pairs, setup.seed), number)
        snapshot = lesson.snapshot
        changes += [lesson.change] if lesson.change else []
    snapshot = revise(plan, snapshot, final, snapshot.examples)
    if version.snapshot.calibration:
        snapshot = carried_over(snapshot, version.snapshot.calibration)
    origin = Origin.put(version.workspace, first, plan, seed=setup.seed, **provenance)
    summary = f"Rebuilt {len(final)} classes from {len(found)} examples"
    summary += f" on {origin.setup.model}" if origin.setup.model else ""
    return started(version.workspace, origin, snapshot, "rebuild", summary, changes)


def _lesson(snapshot: Snapshot, final: Catalogue, pairs: Found, seed: int) -> tuple[Catalogue, ItemSamples]:
    """The catalogue so far with these examples' classes, and the examples as samples of it."""
    known = snapshot.catalogue
    new = [final.entries[final.row_of[one]] for one in dict.fromkeys(one.class_id for one, _ in pairs)]
    catalogue = Catalogue(known.entries + [one for one in new if one.id not in known.row_of], final.next_id)
    rows = [catalogue.row_of[one.class_id] for one, _ in pairs]
    return catalogue, ItemSamples([item for _, item in pairs], rows, snapshot.backbone, seed)


def _own_classes(version: Version, plan: Plan, backbone: Backbone, references: Items | None) -> Snapshot:
    """The model's own classes that the workspace still has, under their present names."""
    if own_labels(backbone) != version.origin.backbone.labels:
        raise WarpeditError(
            "This workspace keeps its model's own classes, and the new model has others. Choose one with the same "
            "classes in the same order, or give their names with --labels."
        )
    head, given = version.snapshot.fitted_head(), None
    assert isinstance(head, AppendedHead)
    if references:
        given = reference_samples(usable(references), backbone, version.origin.setup.seed)
    elif len(head.references) and backbone is not version.origin.backbone:
        logger.warning("The references were read by the old model. Pass --reference to keep their protection.")
    snapshot = from_own_classes(
        plan, backbone, given or (head.references if backbone is version.origin.backbone else None)
    )
    own, examples = [entry for entry in version.snapshot.catalogue.entries if entry.builtin], snapshot.examples
    for gone in snapshot.catalogue.row_of.keys() - {entry.id for entry in own}:
        examples = examples.with_class_as(gone, GONE)
    return revise(plan, snapshot, Catalogue(own), examples)
