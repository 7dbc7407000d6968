"""Changes to what is already counted. The head is fitted again from the stored vectors, so no input is needed."""

import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from warpedit.catalogue import changes
from warpedit.catalogue.classifier import Classifier
from warpedit.catalogue.examples import ID_LENGTH, unit
from warpedit.catalogue.results import Correction, ExampleInfo, Pruned
from warpedit.data.items import Item, class_name, decoded, digest_of
from warpedit.data.sources import stream_items
from warpedit.editing.answers import warn_if_stale
from warpedit.editing.version import Version
from warpedit.errors import WarpeditError, listing
from warpedit.store.manifest import Action
from warpedit.store.pruning import pruned

logger = logging.getLogger(__name__)

_POOLED = (
    "Examples that format 1 stored, or that came to format 2 in a base set of over 20,000, are pooled and cannot be "
    "addressed one by one until `rebuild`."
)
_TRACE = "The head is exact, but the tuned weights keep a trace of what they were taught until `rebuild`."
_ID = re.compile(rf"[0-9a-f]{{{ID_LENGTH}}}(-\d+)?")
SAME_INPUT = 1 - 1e-5  # the cosine between two vectors of one input, which differ by rounding


def listed(classifier: Classifier, name: str | None, rejected: bool) -> list[ExampleInfo]:
    found = classifier.listed(name, rejected)
    entries = classifier.classes.entries if name is None else [classifier.classes.entry(name)]
    if not rejected and (pooled := sum(entry.examples for entry in entries) - len(found)):
        logger.warning("%d example(s) are not listed. %s", pooled, _POOLED)
    return found


def forget(version: Version, wanted: Any) -> tuple[Version, Correction]:
    edit = changes.forget(version.classifier, selected(version, wanted), version.snapshot.read_names)
    return recorded(version, "forget", edit)


def move(version: Version, wanted: Any, to: str) -> tuple[Version, Correction]:
    chosen = selected(version, wanted)
    edit = changes.move(version.classifier, chosen, class_name(to), version.next_number, version.snapshot.read_names)
    return recorded(version, "move", edit)


def merge(version: Version, name: str, into: str) -> tuple[Version, Correction]:
    edit = changes.merge(version.classifier, class_name(name), class_name(into), version.snapshot.read_names)
    return recorded(version, "merge", edit)


def remove(version: Version, name: str) -> Version:
    edit = changes.remove(version.classifier, class_name(name), version.snapshot.read_names)
    return recorded(version, "remove", edit)[0]


def rename(version: Version, old: str, new: str) -> Version:
    edit = changes.rename(version.classifier, class_name(old), class_name(new), version.snapshot.read_names)
    return version.with_classifier(edit.classifier, "rename", edit.summary)


def prune(version: Version, keep: int) -> tuple[Version, Pruned]:
    if keep < 1:
        raise WarpeditError(f"`keep` is {keep}. At least the last session must stay.")
    before = version.workspace
    after = version
    dropped = max(0, len(before.manifest.kept) - keep)
    if dropped:
        after = Version.open(pruned(before, keep, version.origin), version.device, near=version)
    old, new = (sum(stored.size for stored in one.listed.values()) for one in (before, after.workspace))
    first = after.workspace.manifest.kept[0]
    summary = f"Pruned {dropped} session(s), which frees {(old - new) / 1e6:.1f} MB. The oldest kept is {first}"
    return after, Pruned(session=version.session.number, summary=summary, first_kept=first, freed_bytes=old - new)


def selected(version: Version, wanted: Any) -> changes.Selection:
    """The stored inputs that these ids, entries of `examples` or inputs name. All missing ones are listed at once."""
    classifier = version.classifier
    ids, inputs = named(version, wanted)
    held = {one.digest for one in changes.selected(classifier, (), inputs).all}
    missing: dict[str, str] = {}  # what the user called it, and its id
    for digest, item in inputs.items():
        if digest not in held:
            alike = _negatives_like(version, item)
            ids += alike
            missing |= {} if alike else {item.origin: digest[:ID_LENGTH]}
    chosen = changes.selected(classifier, ids, inputs)
    found = {one.id for one in chosen.all}
    missing |= {one: one for one in ids if one not in found}
    refuse_missing(classifier, missing)
    return chosen


def refuse_missing(classifier: Classifier, missing: Mapping[str, str]) -> None:
    """`missing` gives the id of each input that was not found, under what the user called it."""
    pooled = {digest[:ID_LENGTH] for digest, _ in classifier.examples.pooled}
    if old := [name for name, its_id in missing.items() if its_id in pooled]:
        raise WarpeditError(f"{_POOLED} These are among them:{listing(old, most=20)}")
    if missing:
        raise WarpeditError(
            "No such example. Name one by its id, as `examples` lists it, or give the input itself."
            + f" {_POOLED}" * bool(pooled)
            + f" Not found:{listing(missing, most=20)}"
        )


def named(version: Version, wanted: Any) -> tuple[list[str], dict[str, Item]]:
    """The ids among `wanted`, and the inputs by their hashes."""
    kind = version.backbone.kind
    ids = []
    inputs: dict[str, Item] = {}
    for given in wanted if isinstance(wanted, (list, tuple, set, frozenset, Iterator)) else [wanted]:
        given = given["id"] if isinstance(given, Mapping) and "id" in given else given
        if isinstance(given, str) and (
            _ID.fullmatch(given) or (kind == "image" and not Path(given).expanduser().exists())
        ):
            ids.append(given)
        else:
            inputs |= {digest_of(opened): item for item, opened in decoded(stream_items([given], kind=kind))}
    if not ids and not inputs:
        raise WarpeditError("No example was named. Give ids, as `examples` lists them, or the inputs themselves.")
    return ids, inputs


def _negatives_like(version: Version, item: Item) -> list[str]:
    """The ids of the negatives that have this input's vector. Format 2 kept no hashes of them."""
    negatives = version.classifier.negatives
    if not len(negatives):
        return []
    (vector,) = unit(version.embedder.plain([item], "Reading inputs"))
    alike = np.flatnonzero(negatives.directions @ vector >= SAME_INPUT)
    return [one.id for one in negatives.at(negatives.named_places[alike])]


def recorded(version: Version, action: Action, edit: changes.Edit) -> tuple[Version, Correction]:
    """With the edit as the next session, unless it changed nothing."""
    if not edit.count:
        return version, edit.report(version.session.number)
    if not len(edit.classifier.classes) and version.workspace.manifest.sessions[0].class_count:
        raise WarpeditError("That would take away the only class. Add another first, or start again with `empty`.")
    after = version.with_classifier(edit.classifier, action, edit.summary)
    warn_if_stale(after.classifier)
    index = version.index
    setup = version.origin.setup
    traced = index.changes or index.tuned or index.masks or setup.base_epochs or setup.adaptation
    return after, edit.report(after.session.number, _TRACE if traced else None)
