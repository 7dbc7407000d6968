"""From one classifier to the next: teaching, rejecting, calibrating and every correction.

`Catalogue`, `Editor` and the tuning code all make their changes here. Nothing here alters its arguments, so a
failure at any point needs no undoing.
"""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from warpedit.catalogue.classes import Classes
from warpedit.catalogue.classifier import Classifier, HeadSpec
from warpedit.catalogue.examples import GONE, NO_CLASS, Block, Example, Examples, spread_over_classes
from warpedit.catalogue.heads import Head
from warpedit.catalogue.results import Correction, Rejected
from warpedit.catalogue.unknown import calibrated, judged
from warpedit.errors import WarpeditError, listing

logger = logging.getLogger(__name__)

NameReader = Callable[[Sequence[str]], np.ndarray]  # class names to their vectors, (count, width)

FEWEST_HELD_OUT = 10
# Every later change fits the calibration again, and these bound the time that it spends on held-out inputs.
_MOST_HELD_OUT_VALUES = 2**20  # inputs × width
_MOST_HELD_OUT_LOGITS = 50_000_000  # inputs × classes
# A base set is small if all its examples can have as many views as a shot within this many passes through the encoder.
_VIEW_BUDGET = 4000


@dataclass(frozen=True)
class Edit:
    """What a correction did."""

    classifier: Classifier
    summary: str
    count: int  # of the inputs or classes that it changed; 0 where there was nothing to do
    removed: list[str]  # classes that are gone

    def report(self, session: int, trace: str | None = None) -> Correction:
        """`trace` says why the result is not the one that no mistake would have given, if it is not."""
        note = trace if self.count else None
        return Correction(
            session=session if self.count else None,
            summary=self.summary,
            examples=self.count,
            removed=self.removed,
            exact=note is None,
            note=note,
        )


class Selection(NamedTuple):
    """Stored inputs that a user has named, in each of their uses."""

    examples: list[Example]
    held_out: list[Example]
    negatives: list[Example]

    @property
    def all(self) -> list[Example]:
        return [*self.examples, *self.held_out, *self.negatives]


def selected(classifier: Classifier, ids: Collection[str], digests: Collection[str] = ()) -> Selection:
    """The inputs with these ids or hashes, with the copies of them that are held out or rejected."""
    examples = classifier.examples.with_ids(ids) + classifier.examples.with_digests(digests)
    others = classifier.held_out.with_ids(ids) + classifier.negatives.with_ids(ids)
    same = {*digests, *(one.digest for one in examples + others)}
    return Selection(
        list(dict.fromkeys(examples)), classifier.held_out.with_digests(same), classifier.negatives.with_digests(same)
    )


def base_views(spec: HeadSpec, count: int, views: int) -> tuple[int, bool]:
    """How many views each of `count` base examples gets, at most `views`, and whether they are a founding block.

    A small base set is counted as shots are. A larger one has variety of its own, and enough examples to choose the
    head's settings.
    """
    if count * Head.views <= _VIEW_BUDGET and not spec.options:
        return views, False
    return max(1, min(spec.kind.base_views, views, _VIEW_BUDGET // count)), True


def taught(classifier: Classifier, classes: Classes, block: Block, read_names: NameReader | None = None) -> Classifier:
    """With the examples in `block`. `classes` are the present ones, and then any that the block brings."""
    return built(extended(classifier, classes, block, read_names))


def extended(classifier: Classifier, classes: Classes, block: Block, read_names: NameReader | None) -> Classifier:
    """`taught`, as far as the head. It answers only once it is `built`."""
    pairs = zip(block.digests, block.class_ids.tolist(), strict=True)
    classifier = _without_contradictions(classifier, set(pairs))
    return classifier.extended(classes, block, _name_vectors(classifier, classes, read_names))


def built(classifier: Classifier) -> Classifier:
    """With the readout, the detector and the calibration that go with its head."""
    readout = classifier.head.readout if len(classifier.classes) else None
    return judged(classifier.keeping_head(readout=readout))


def refitted(classifier: Classifier, read_names: NameReader | None = None) -> Classifier:
    """With everything fitted again from its examples."""
    classes = classifier.classes.counted(classifier.examples.counted_class_ids)
    return built(classifier.changed(classes=classes, name_vectors=_name_vectors(classifier, classes, read_names)))


def forget(classifier: Classifier, chosen: Selection, read_names: NameReader | None = None) -> Edit:
    after = classifier.changed(
        examples=classifier.examples.reassigned(_places(chosen.examples), GONE),
        held_out=classifier.held_out.reassigned(_places(chosen.held_out), GONE),
        negatives=classifier.negatives.reassigned(_places(chosen.negatives), GONE),
    )
    names = list(dict.fromkeys(classifier.classes.name_of(one.class_id) for one in chosen.examples))
    parts = [f"{counted(len(chosen.examples), 'example')} of {', '.join(names[:5])}"] if names else []
    for inputs, noun in ((chosen.held_out, "held-out input"), (chosen.negatives, "negative")):
        parts += [counted(len(inputs), noun)] if inputs else []
    others = {one.digest for one in chosen.all} - {one.digest for one in chosen.examples}
    return _corrected(
        classifier, after, f"Forgot {' and '.join(parts)}", len(chosen.examples) + len(others), read_names
    )


def move(
    classifier: Classifier, chosen: Selection, to: str, session: int, read_names: NameReader | None = None
) -> Edit:
    """The class `to` is made if there is none."""
    examples = {one.digest for one in chosen.examples}
    if others := [one.id or one.digest for one in chosen.all if one.digest not in examples]:
        raise WarpeditError(f"These are rejected or held out, and are not examples. `add` them:{listing(others, 20)}")
    classes = classifier.classes
    if not (to.startswith("#") and to[1:].isdigit()):
        classes = classes.with_classes([to], session, top_up=True)
    target = classes.entry(to)
    moving = [one for one in chosen.examples if one.class_id != target.id]
    after = _without_contradictions(classifier, {(one.digest, target.id) for one in moving})
    after = after.changed(classes=classes, examples=classifier.examples.reassigned(_places(moving), target.id))
    summary = f"Moved {counted(len(moving), 'example')} to {target.name}"
    return _corrected(classifier, after, summary, len(moving), read_names)


def merge(classifier: Classifier, name: str, into: str, read_names: NameReader | None = None) -> Edit:
    classes = classifier.classes
    gone = classes.entry(name)
    target = classes.entry(into)
    if gone.builtin:
        raise WarpeditError(f"{name!r} is one of the model's own classes, which cannot be merged into another.")
    if gone.id == target.id:
        raise WarpeditError(f"{gone.name!r} cannot be merged into itself. Name two classes.")
    after = _with_classes_as(classifier, [gone.id], target.id)
    rejected = {one.digest for one in after.negatives.at(after.negatives.places)}
    after = _without_contradictions(
        after, {(one.digest, one.class_id) for one in after.examples.with_digests(rejected)}
    )
    after = after.changed(classes=classes.merged(classes.row(name), classes.row(into)))
    return _corrected(classifier, after, f"Merged {gone.name} into {target.name}", gone.examples, read_names)


def remove(classifier: Classifier, name: str, read_names: NameReader | None = None) -> Edit:
    entry = classifier.classes.entry(name)
    return _corrected(classifier, _without_classes(classifier, [entry.id]), f"Removed {entry.name}", 1, read_names)


def rename(classifier: Classifier, old: str, new: str, read_names: NameReader | None = None) -> Edit:
    row = classifier.classes.row(old)
    after = classifier.keeping_head(classes=classifier.classes.renamed(row, new))
    if read_names or classifier.name_vectors:  # the name is part of the head
        after = refitted(after, read_names)
    return Edit(after, f"Renamed {classifier.classes.entries[row].name} to {new}", 1, [])


def reject(classifier: Classifier, block: Block, called: Sequence[str], session: int) -> tuple[Classifier, Rejected]:
    """With the inputs of `block` as negatives. Each has the id of the class that it is not, or `NO_CLASS`.

    `called` are what messages call them.
    """
    after = _with_negatives(classifier, block, called)
    fresh = after.negatives.at(range(len(classifier.negatives.class_ids), len(after.negatives.class_ids)))
    class_id = int(block.class_ids[0])
    what = "of no class" if class_id == NO_CLASS else f"not {classifier.classes.name_of(class_id)}"
    report = Rejected(
        session=session if fresh else None,
        summary=f"Rejected {counted(len(fresh), 'input')} as {what}",
        negatives=after.describe_negatives(fresh),
        skipped=len(block) - len(fresh),
    )
    return judged(after) if fresh else classifier, report


def calibrate(
    classifier: Classifier,
    reject_rate: float,
    session: int,
    held_out: Block | None = None,
    negatives: Block | None = None,
    called: Sequence[str] = (),
) -> tuple[Classifier, dict[str, Any]]:
    """With a new calibration, and the report on it.

    Args:
        classifier: It keeps its negatives, and its held-out inputs unless others are given.
        reject_rate: The share of known inputs that may be called unknown.
        session: The number that the calibration's session will have.
        held_out: Labelled inputs. Those that are examples are left out.
        negatives: More inputs of no class.
        called: What messages call each of `negatives`.
    """
    check_reject_rate(reject_rate, negatives is not None)
    if held_out is not None:
        held_out = _unseen(classifier, held_out)
        if negatives is not None:
            both = [name for name, one in zip(called, negatives.digests, strict=True) if one in held_out.rows_by_digest]
            if both:
                raise WarpeditError(f"These negatives are also held-out data. Leave them out:{listing(both, 20)}")
        pairs = set(zip(held_out.digests, held_out.class_ids.tolist(), strict=True))
        classifier = _without_contradictions(classifier, pairs).keeping_head(held_out=Examples().with_block(held_out))
    if negatives is not None:
        classifier = _with_negatives(classifier, negatives, called)
    return calibrated(classifier, reject_rate, session)


def check_reject_rate(reject_rate: float, with_negatives: bool) -> None:
    if not 0 <= reject_rate < 1:
        raise WarpeditError(f"The reject rate is {reject_rate}. It is a share, such as 0.05 for 5%.")
    if with_negatives and not reject_rate:
        raise WarpeditError("A reject rate of 0 rejects nothing, so negatives would be ignored. Raise the rate.")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _unseen(classifier: Classifier, block: Block) -> Block:
    """Those of `block` that are not examples, and no more of them than a calibration keeps."""
    owners = classifier.examples.owners(block.digests)
    rows = np.array([row for row, digest in enumerate(block.digests) if digest not in owners], dtype=np.int64)
    if len(rows) < len(block):
        logger.warning("Leaving out %s that were used for training.", counted(len(block) - len(rows), "input"))
    if len(rows) < FEWEST_HELD_OUT:
        raise WarpeditError(
            f"Calibration needs at least {FEWEST_HELD_OUT} inputs that the model was not trained on, and got "
            f"{len(rows)}. A few hundred are better. Without any, it leaves out examples instead."
        )
    most = min(_MOST_HELD_OUT_VALUES // block.vectors.shape[-1], _MOST_HELD_OUT_LOGITS // len(classifier.classes))
    return block.only(rows[spread_over_classes(block.class_ids[rows], max(256, most))])


def _with_negatives(classifier: Classifier, block: Block, called: Sequence[str]) -> Classifier:
    """With those of `block` that are not negatives yet. A held-out copy that says otherwise is dropped."""
    owners = classifier.examples.owners(block.digests)
    seen = {(one.digest, one.class_id) for one in classifier.negatives.with_digests(block.digests)}
    rows = []
    conflicts = []
    for row, (digest, class_id) in enumerate(zip(block.digests, block.class_ids.tolist(), strict=True)):
        if holders := [one for one in owners.get(digest, ()) if class_id in (NO_CLASS, one)]:
            conflicts.append(f"{called[row]} is in {classifier.classes.name_of(holders[0])!r}")
        elif (digest, class_id) not in seen:
            seen.add((digest, class_id))
            rows.append(row)
    if conflicts:
        raise WarpeditError(
            f"These negatives are also examples. Leave them out, or `forget` them first:{listing(conflicts, 20)}"
        )
    copies = classifier.held_out.with_digests(block.digests)
    denied = [one for one in copies if {(one.digest, NO_CLASS), (one.digest, one.class_id)} & seen]
    return classifier.keeping_head(
        negatives=classifier.negatives.with_block(block.only(rows)),
        held_out=classifier.held_out.reassigned(_places(denied), GONE),
    )


def _without_contradictions(classifier: Classifier, members: set[tuple[str, int]]) -> Classifier:
    """`members` are hashes with their class ids. Those are no longer held out, or rejected from that class."""
    digests = {digest for digest, _ in members}
    denied = [
        one
        for one in classifier.negatives.with_digests(digests)
        if one.class_id == NO_CLASS or (one.digest, one.class_id) in members
    ]
    return classifier.keeping_head(
        held_out=classifier.held_out.reassigned(_places(classifier.held_out.with_digests(digests)), GONE),
        negatives=classifier.negatives.reassigned(_places(denied), GONE),
    )


def _corrected(before: Classifier, after: Classifier, summary: str, count: int, read_names: NameReader | None) -> Edit:
    """A class that has lost its last example goes too."""
    if not count:
        return Edit(before, summary, 0, [])
    classes = after.classes.counted(after.examples.counted_class_ids)
    empty = [entry.id for entry in classes.entries if not entry.builtin and not entry.examples]
    after = refitted(_without_classes(after, empty), read_names)
    removed = [entry.name for entry in before.classes.entries if entry.id not in after.classes.row_of]
    return Edit(after, summary, count, removed)


def _without_classes(classifier: Classifier, class_ids: Collection[int]) -> Classifier:
    return _with_classes_as(classifier, class_ids, GONE).changed(classes=classifier.classes.without(class_ids))


def _with_classes_as(classifier: Classifier, old: Collection[int], new: int) -> Classifier:
    return classifier.changed(
        examples=classifier.examples.with_classes_as(old, new),
        held_out=classifier.held_out.with_classes_as(old, new),
        negatives=classifier.negatives.with_classes_as(old, new),
    )


def _name_vectors(classifier: Classifier, classes: Classes, read: NameReader | None) -> Mapping[str, np.ndarray]:
    """Those of the names of `classes` and no others. Only new ones are read."""
    if read is None and not classifier.name_vectors:
        return {}
    vectors = dict(classifier.name_vectors)
    if new := [name for name in classes.names if name not in vectors]:
        if read is None:
            raise WarpeditError(f"This catalogue learns from class names. Give `name_vectors` for:{listing(new, 20)}")
        vectors.update(zip(new, read(new), strict=True))
    return {name: vectors[name] for name in classes.names}


def _places(inputs: Sequence[Example]) -> list[int]:
    return [one.place for one in inputs]
