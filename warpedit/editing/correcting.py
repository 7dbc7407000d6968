"""Changes to what is already counted: the head is fitted again from the examples, and no input is needed."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from warpedit.classifier.catalogue import Catalogue
from warpedit.classifier.examples import GONE, ID_LENGTH, Example, Examples
from warpedit.classifier.results import Correction, ExampleInfo, Pruned
from warpedit.classifier.snapshot import Snapshot
from warpedit.data.items import class_name, decoded, digest_of
from warpedit.data.sources import stream_items
from warpedit.editing.answers import warn_if_stale
from warpedit.editing.version import Version
from warpedit.errors import WarpeditError, listing
from warpedit.store.manifest import Action
from warpedit.store.pruning import example_ids, pruned
from warpedit.tuning.learning import revise
from warpedit.tuning.starting import MOST_ADDRESSED

logger = logging.getLogger(__name__)

_POOLED = (
    f"Examples that format 1 stored, or that came in a base set of over {MOST_ADDRESSED:,}, are pooled and cannot be "
    "addressed one by one. `rebuild` mends that for format 1."
)
_TRACE = "The head is exact, but the tuned weights keep a trace of what they were taught until `rebuild`."
_ID = re.compile(rf"[0-9a-f]{{{ID_LENGTH}}}(-\d+)?")


def described(catalogue: Catalogue, examples: Iterable[Example]) -> list[ExampleInfo]:
    return [
        ExampleInfo(id=one.id, label=catalogue.name_of(one.class_id), session=one.session, source=one.source)
        for one in examples
    ]


def listed(snapshot: Snapshot, name: str | None) -> list[ExampleInfo]:
    catalogue = snapshot.catalogue
    entries = catalogue.entries if name is None else [catalogue.entries[catalogue.row(name)]]
    class_ids = {entry.id for entry in entries}
    found = [one for one in snapshot.examples.table if one.class_id in class_ids]
    if pooled := sum(entry.examples for entry in entries) - len(found):
        logger.warning("%d example(s) are not listed. %s", pooled, _POOLED)
    return described(catalogue, found)


def forget(version: Version, wanted: Any) -> tuple[Version, Correction]:
    snapshot, chosen = version.snapshot, _find(version, wanted)
    names = ", ".join(list(dict.fromkeys(snapshot.catalogue.name_of(one.class_id) for one in chosen))[:5])
    summary = f"Forgot {_counted(chosen)} of {names}"
    return _corrected(
        version, snapshot.catalogue, snapshot.examples.reassigned(chosen, GONE), "forget", summary, len(chosen)
    )


def move(version: Version, wanted: Any, to: str) -> tuple[Version, Correction]:
    """`to` is made if there is no such class."""
    catalogue, name = version.snapshot.catalogue, class_name(to)
    if not (name.startswith("#") and name[1:].isdigit()):
        catalogue = catalogue.with_classes([name], version.session.number + 1, top_up=True)
    target = catalogue.entries[catalogue.row(name)]
    chosen = [one for one in _find(version, wanted) if one.class_id != target.id]
    examples = version.snapshot.examples.reassigned(chosen, target.id)
    return _corrected(version, catalogue, examples, "move", f"Moved {_counted(chosen)} to {target.name}", len(chosen))


def merge(version: Version, name: str, into: str) -> tuple[Version, Correction]:
    catalogue = version.snapshot.catalogue
    row, heir = _taught_row(catalogue, name), catalogue.row(class_name(into))
    gone, target = catalogue.entries[row], catalogue.entries[heir]
    if row == heir:
        raise WarpeditError(f"{gone.name!r} cannot be merged into itself. Name two classes.")
    examples, summary = (
        version.snapshot.examples.with_class_as(gone.id, target.id),
        f"Merged {gone.name} into {target.name}",
    )
    return _corrected(version, catalogue.merged(row, heir), examples, "merge", summary, gone.examples)


def remove(version: Version, name: str) -> Version:
    catalogue = version.snapshot.catalogue
    row = catalogue.row(class_name(name))
    entry = catalogue.entries[row]
    examples = version.snapshot.examples.with_class_as(entry.id, GONE)
    return _corrected(version, catalogue.without(row), examples, "remove", f"Removed {entry.name}", 1)[0]


def rename(version: Version, old: str, new: str) -> Version:
    catalogue = version.snapshot.catalogue
    row = catalogue.row(class_name(old))
    renamed = replace(version.snapshot, catalogue=catalogue.renamed(row, class_name(new)))
    if version.plan.head.name_reader(renamed.backbone):  # the name is part of the head
        renamed = revise(version.plan, renamed, renamed.catalogue, renamed.examples)
    return version.then(renamed, "rename", f"Renamed {catalogue.names[row]} to {class_name(new)}")


def prune(version: Version, keep: int) -> tuple[Version, Pruned]:
    if keep < 1:
        raise WarpeditError(f"keep is {keep}. At least the last session must stay.")
    before, after = version.workspace, version
    dropped = max(0, len(before.manifest.kept) - keep)
    if dropped:
        after = Version.open(pruned(before, keep, version.origin), version.plan.processes, near=version)
        before.files.local.dropped |= example_ids(before) - example_ids(after.workspace)
    old, new = (sum(stored.size for stored in one.listed.values()) for one in (before, after.workspace))
    first = after.workspace.manifest.kept[0]
    summary = f"Pruned {dropped} session(s), which frees {(old - new) / 1e6:.1f} MB. The oldest kept is {first}"
    return after, Pruned(session=version.session.number, summary=summary, first_kept=first, freed_bytes=old - new)


def _corrected(
    version: Version, catalogue: Catalogue, examples: Examples, action: Action, summary: str, count: int
) -> tuple[Version, Correction]:
    """A class that has lost its last example goes too."""
    before = version.snapshot
    if not count:
        return version, Correction(session=None, summary=summary, examples=0, removed=[], exact=True, note=None)
    catalogue = catalogue.counted(class_id for _, class_id in examples.held)
    for entry in [entry for entry in catalogue.entries if not entry.builtin and not entry.examples]:
        catalogue = catalogue.without(catalogue.row_of[entry.id])
    if not len(catalogue) and version.workspace.manifest.sessions[0].class_count:
        raise WarpeditError("That would take away the only class. Add another first, or start with `init --empty`.")
    after = version.then(revise(version.plan, before, catalogue, examples), action, summary)
    warn_if_stale(after.snapshot)
    index, setup = version.index, version.origin.setup
    traced = bool(index.changes or index.tuned or index.masks or setup.base_epochs or setup.adaptation)
    removed = [entry.name for entry in before.catalogue.entries if entry.id not in catalogue.row_of]
    number, note = after.session.number, _TRACE if traced else None
    return after, Correction(
        session=number, summary=summary, examples=count, removed=removed, exact=not traced, note=note
    )


def _taught_row(catalogue: Catalogue, name: str) -> int:
    row = catalogue.row(class_name(name))
    if catalogue.entries[row].builtin:
        raise WarpeditError(f"{name!r} is one of the model's own classes, which cannot be merged into another.")
    return row


def _find(version: Version, wanted: Any) -> list[Example]:
    """The examples that these ids, entries of `examples` or inputs name. All that are missing are listed at once."""
    examples, kind = version.snapshot.examples, version.backbone.kind
    by_id, by_digest = {one.id: one for one in examples.table}, defaultdict(list)
    for one in examples.table:
        by_digest[one.digest].append(one)
    pooled = {digest[:ID_LENGTH] for digest, _ in examples.pooled}
    found: list[Example] = []
    missing: dict[str, str] = {}  # what the user called it, and its id
    several = isinstance(wanted, (list, tuple, set, frozenset, Iterator))
    for given in wanted if several else [wanted]:
        given = given["id"] if isinstance(given, Mapping) and "id" in given else given
        if isinstance(given, str) and given in by_id:
            found.append(by_id[given])
        elif isinstance(given, str) and (
            _ID.fullmatch(given) or (kind == "image" and not Path(given).expanduser().exists())
        ):
            missing[given] = given
        else:
            for item, opened in decoded(stream_items([given], kind=kind)):
                digest = digest_of(opened)
                found += by_digest[digest]
                missing |= {} if by_digest[digest] else {item.origin: digest[:ID_LENGTH]}
    if old := [name for name, its_id in missing.items() if its_id in pooled]:
        raise WarpeditError(f"{_POOLED} These are among them:{listing(old, most=20)}")
    if missing:
        raise WarpeditError(
            "No such example. Name one by its id, as `examples` lists it, or give the input itself."
            + f" {_POOLED}" * bool(pooled)
            + f" Not found:{listing(missing, most=20)}"
        )
    if not found:
        raise WarpeditError("No example was named. Give ids, as `examples` lists them, or the inputs themselves.")
    return list(dict.fromkeys(found))


def _counted(examples: Sequence[Example]) -> str:
    return f"{len(examples)} example{'s' * (len(examples) != 1)}"
