"""`rebuild`: the present classes, learnt again from their inputs, on the same backbone or another."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from warpedit.catalogue import changes
from warpedit.catalogue.classes import Classes
from warpedit.catalogue.classifier import Classifier
from warpedit.catalogue.examples import GONE, ID_LENGTH, Example, Examples
from warpedit.data.items import Item, Items, digest_of
from warpedit.editing.learners import Labelled, Learner, block_of, learner_of
from warpedit.editing.start import Method, Start, reference_items, resolve_method, usable
from warpedit.editing.version import Version, started
from warpedit.encoders.backbone import Backbone
from warpedit.encoders.embedding import Embedder
from warpedit.errors import WarpeditError, listing
from warpedit.progress import track
from warpedit.snapshot import Snapshot, own_labels
from warpedit.store.origin import Origin

logger = logging.getLogger(__name__)

Pairs = list[tuple[Example, Item]]


class Located(NamedTuple):
    examples: Pairs  # each with its input
    missing: int  # how many other examples there are
    inputs: Mapping[str, Item]  # all that the data holds, by hash


def located(version: Version, data: Items, allow_missing: bool) -> Located:
    classes = version.classifier.classes
    examples = version.classifier.examples
    wanted = [
        Example(-1, digest[:ID_LENGTH], digest, class_id, classes.entries[classes.row_of[class_id]].session, None)
        for digest, class_id in examples.pooled
    ]
    wanted += examples.at(examples.named_places)
    inputs: dict[str, Item] = {}
    for item in track(data.items, "Looking for the examples"):
        try:
            inputs.setdefault(digest := digest_of(item.open()), replace(item, digest=digest))
        except WarpeditError as error:  # it matters only if it is an example, and then that one is missing
            logger.warning("%s", error)
    found = [(one, inputs[one.digest]) for one in wanted if one.digest in inputs]
    missing = [
        f"{one.id} of {classes.name_of(one.class_id)!r}" + (f": {one.source}" if one.source else "")
        for one in wanted
        if one.digest not in inputs
    ]
    lacking = f"The data lacks {len(missing)} of the {len(wanted)} examples"
    if missing and not allow_missing:
        raise WarpeditError(
            f"{lacking}, so nothing was changed. Add them to it, `forget` them, or pass `allow_missing`:"
            + listing(missing, most=50)
        )
    if lost := sorted({one.class_id for one in wanted} - {one.class_id for one, _ in found}):
        names = listing(map(classes.name_of, lost), most=50)
        raise WarpeditError(f"The data has no example of these classes. Add some to it, or `remove` them:{names}")
    if missing:
        logger.warning("%s, which are dropped:%s", lacking, listing(missing, most=50))
    return Located(found, len(missing), inputs)


def inherited_size(old: Backbone, new: Backbone, image_size: int | None) -> int | None:
    """The workspace's input size, where the new model has its architecture and none was asked for."""
    if new.kind != old.kind:
        raise WarpeditError(f"The examples are of the kind {old.kind!r}, and the new model reads {new.kind!r}.")
    if image_size or new.kind != "image" or new.image_size == old.image_size:
        return None
    return old.image_size if new.state_dict().keys() == old.state_dict().keys() else None


def rebuild(
    version: Version,
    found: Located,
    backbone: Backbone | None,
    references: Items | None,
    epochs: int | None,
    provenance: dict[str, Any],
) -> Version:
    """Without `backbone`, from the weights that the workspace started with. Sessions are taught in their order."""
    setup = version.origin.setup
    final = version.classifier.classes
    if backbone is None:
        backbone = version.origin.backbone
        method = Method(setup.head, setup.tune)
        learner = learner_of(version.origin)
        provenance = setup.model_dump(include={"model", "licence", "base_epochs", "adaptation"})
    else:
        method = Method(setup.head, setup.tune, epochs=setup.base_epochs if epochs is None else epochs, seed=setup.seed)
        learner = method.learner(backbone, version.device).with_tuning(time_budget=setup.tuning.time_budget)
        provenance = provenance | {"base_epochs": method.epochs}
    sessions = _by_session(found.examples, final)
    start = Start(learner, Snapshot.empty(backbone, learner.spec), None)
    if method.keeps_own_classes:
        resolve_method(False, bool(references), False, None, setup.tune, method.epochs)
        start = Start(learner, _own_classes(version, learner, backbone, references), None)
    elif references:
        raise WarpeditError("`reference` is for a workspace that keeps its model's own classes, and this one does not.")
    elif sessions and (0 in sessions or setup.tune == "warp") and not version.started_empty:
        start = method.from_base(learner, backbone, _labelled(Classes(), final, sessions.pop(min(sessions))))
    learner, snapshot, adaptation = start
    layer_changes = []
    for number, pairs in track(sessions.items(), "Teaching the sessions again"):
        result = learner.learn(snapshot, _labelled(snapshot.classes, final, pairs), number)
        if not len(snapshot.classes):
            learner = learner.with_tuning(turned=result.turned)
        snapshot = result.snapshot
        layer_changes += [result.change] if result.change else []
    snapshot = snapshot.with_classifier(_finished(version, snapshot, found.inputs))

    provenance |= {"seed": setup.seed} | ({"adaptation": adaptation} if adaptation else {})
    first = replace(start.snapshot, spaces=snapshot.spaces)  # an empty start has its bases from a later session
    origin = Origin.put(version.workspace, first, learner.tuning, learner.plan, **provenance)
    summary = f"Rebuilt {len(final)} classes from {len(found.examples)} examples"
    summary += f" on {origin.setup.model}" if origin.setup.model else ""
    white = Items([item for _, item in found.examples]).white
    return started(version.workspace, origin, snapshot, "rebuild", summary, white, layer_changes)


def _by_session(pairs: Pairs, classes: Classes) -> dict[int, Pairs]:
    sessions: dict[int, Pairs] = defaultdict(list)
    for pair in sorted(pairs, key=lambda pair: (pair[0].session, classes.row_of[pair[0].class_id], pair[0].digest)):
        sessions[pair[0].session].append(pair)
    return sessions


def _labelled(known: Classes, final: Classes, pairs: Pairs) -> Labelled:
    """These examples, with the classes so far and then their own."""
    theirs = [final.entries[final.row_of[one]] for one in dict.fromkeys(one.class_id for one, _ in pairs)]
    classes = Classes(known.entries + [entry for entry in theirs if entry.id not in known.row_of], final.next_id)
    return Labelled(classes, [item for _, item in pairs], [classes.row_of[one.class_id] for one, _ in pairs])


def _own_classes(version: Version, learner: Learner, backbone: Backbone, references: Items | None) -> Snapshot:
    """The model's own classes that the workspace still has, under their present names."""
    if own_labels(backbone) != version.origin.backbone.labels:
        raise WarpeditError(
            "This workspace keeps its model's own classes, and the new model has others. Choose one with the same "
            "classes in the same order, or give their names with `labels`."
        )
    earlier = version.classifier.head.references
    if not references and backbone is version.origin.backbone:
        snapshot = Snapshot.of_own_classes(backbone, earlier, frozen=True)
    else:
        if len(earlier) and not references:
            logger.warning("The references were read by the old model. Pass `reference` to keep their protection.")
        snapshot = learner.from_own_classes(backbone, reference_items(usable(references)) if references else [])
    own = Classes([entry for entry in version.classifier.classes.entries if entry.builtin])
    examples = snapshot.classifier.examples.with_classes_as(snapshot.classes.row_of.keys() - own.row_of.keys(), GONE)
    return snapshot.with_classifier(changes.refitted(snapshot.classifier.changed(classes=own, examples=examples)))


def _finished(version: Version, snapshot: Snapshot, inputs: Mapping[str, Item]) -> Classifier:
    """The rebuilt classifier, with the classes, held-out inputs, negatives and calibration that the old one had."""
    old = version.classifier
    held_out = old.held_out
    negatives = old.negatives
    if snapshot.backbone is not version.backbone:
        held_out = _read_again(held_out, inputs, snapshot.backbone, "held-out input")
        negatives = _read_again(negatives, inputs, snapshot.backbone, "negative")
    new = snapshot.classifier.changed(classes=old.classes, held_out=held_out, negatives=negatives)
    new = changes.refitted(new, snapshot.read_names)
    if old.calibration is None:
        return new
    try:
        return changes.calibrate(new, old.calibration.reject_rate, old.calibration.session)[0]
    except WarpeditError:  # too few inputs are left
        number = old.calibration.session
        logger.warning("The calibration from session %d was for the old model. Run calibrate again.", number)
        return new


def _read_again(stored: Examples, inputs: Mapping[str, Item], backbone: Backbone, noun: str) -> Examples:
    """Those of `stored` that `inputs` holds, with the vectors that `backbone` gives them."""
    found = stored.with_digests(inputs)
    if missing := len(stored) - len(found):
        logger.warning("The data lacks %s, which the new model goes without.", changes.counted(missing, noun))
    again = Examples()
    for session in sorted({one.session for one in found}):
        its = [one for one in found if one.session == session]
        items = [inputs[one.digest] for one in its]
        vectors = Embedder(backbone).plain(items, "Reading inputs")[:, None]
        again = again.with_block(block_of(items, vectors, [one.class_id for one in its], session))
    return again
