"""The classes, in the order of the head's rows, and how names find them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from warpedit.errors import WarpeditError, listing, suggest
from warpedit.limits import MAX_CLASSES, MAX_NAME_LENGTH
from warpedit.records import ClassEntry, Record, parse
from warpedit.store.manifest import Session
from warpedit.store.workspace import Workspace


class _Stored(Record):
    classes: list[ClassEntry]


class Catalogue:
    """Immutable. Ids are never reused; only a model's own classes can share a name."""

    def __init__(self, entries: Sequence[ClassEntry] = (), next_id: int = 0) -> None:
        self.entries, self.next_id = list(entries), next_id

    @classmethod
    def of(cls, workspace: Workspace, session: Session) -> "Catalogue":
        entries = parse(_Stored, {"classes": workspace.files.read_json(session.classes)}, session.classes.name).classes
        return cls(entries, workspace.current.next_id)

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    @property
    def unique_names(self) -> list[str]:
        """Names, with the id after any that two classes share."""
        return [f"{e.name} #{e.id}" if len(self._rows[e.name]) > 1 else e.name for e in self.entries]

    def describe(self) -> list[dict[str, Any]]:
        return [entry.model_dump(include={"id", "name", "session", "examples"}) for entry in self.entries]

    def row(self, name: str) -> int:
        """The row of a name, of a synonym or WordNet id of an ImageNet class, or of `#id`."""
        rows = self._candidates(name)
        if not rows and (match := re.fullmatch(r"(?:.* )?#(\d+)", name)):
            rows = [row for row, entry in enumerate(self.entries) if entry.id == int(match[1])]
        if not rows:
            raise WarpeditError(f"There is no class {name!r}.{suggest(name, self._rows)}")
        if len(rows) > 1:
            raise WarpeditError(f"{name!r} is ambiguous. Name one by its id, as '#id':{self._listed(rows)}")
        return rows[0]

    def rows(self, names: Iterable[str]) -> dict[str, int]:
        """`row` for each name, with every failure in one error."""
        found, failures = {}, []
        for name in names:
            try:
                found[name] = self.row(name)
            except WarpeditError as error:
                failures.append(error)
                if len(failures) == 20:  # suggestions are slow, and twenty make the point
                    break
        if failures:
            raise WarpeditError(f"The data names classes that the model cannot match:{listing(failures)}")
        return found

    def with_classes(self, names: Sequence[str], session: int) -> "Catalogue":
        """With an empty class for each name that is not there yet."""
        new: list[ClassEntry] = []
        for name in names:
            _check_name(name)
            rows = self._candidates(name)
            if any(self.entries[row].builtin for row in rows):
                raise WarpeditError(
                    f"{name!r} is already one of the model's own classes, which cannot take photos. Give the "
                    f"new class another name, or `remove` or `rename` the old one:{self._listed(rows)}"
                )
            if not rows:
                new.append(ClassEntry(id=self.next_id + len(new), name=name, session=session))
        if len(self) + len(new) > MAX_CLASSES:
            raise WarpeditError(
                f"That makes {len(self) + len(new):,} classes, and the limit is {MAX_CLASSES:,}. "
                "Remove some, or split the catalogue over several workspaces."
            )
        return Catalogue(self.entries + new, self.next_id + len(new))

    def with_photos(self, digests: Mapping[str, list[str]]) -> "Catalogue":
        entries = list(self.entries)
        for name, more in digests.items():
            entry = entries[self.row(name)]
            update = {"photos": sorted(entry.photos + more), "examples": entry.examples + len(more)}
            entries[self.row(name)] = entry.model_copy(update=update)
        return Catalogue(entries, self.next_id)

    def without(self, row: int) -> "Catalogue":
        entry = self.entries[row]
        if len(self) == 1:
            raise WarpeditError(f"{entry.name!r} is the only class. Add another before removing it.")
        if entry.builtin and sum(other.builtin for other in self.entries) <= 2:
            raise WarpeditError(
                "New classes are calibrated against the model's own, so two of those must stay. "
                "For a model with only your classes, use `init --base`."
            )
        return Catalogue(self.entries[:row] + self.entries[row + 1 :], self.next_id)

    def renamed(self, row: int, name: str) -> "Catalogue":
        _check_name(name)
        if others := [other for other in self._candidates(name) if other != row]:
            raise WarpeditError(f"The name {name!r} is taken, and classes are never merged:{self._listed(others)}")
        entries = list(self.entries)
        # The WordNet id stays. The synonyms go with the old name, which frees them for a new class.
        entries[row] = entries[row].model_copy(update={"name": name, "aliases": entries[row].aliases[:1]})
        return Catalogue(entries, self.next_id)

    def near_twins(self, names: Iterable[str]) -> list[tuple[str, str]]:
        """Pairs of one of `names` and another class that differs from it only in case or spacing."""
        groups = defaultdict(list)
        for name in self._rows:
            groups[_folded(name)].append(name)
        return [(name, other) for name in names for other in groups[_folded(name)] if other != name]

    @cached_property
    def _rows(self) -> dict[str, list[int]]:
        return _index((entry.name, row) for row, entry in enumerate(self.entries))

    @cached_property
    def _aliases(self) -> dict[str, list[int]]:
        return _index((alias, row) for row, entry in enumerate(self.entries) for alias in entry.aliases)

    def _candidates(self, name: str) -> list[int]:
        synset = re.match(r"n\d{8}(?![^\W_])", name)  # as in the folder name n01440764_tench
        return self._rows.get(name) or self._aliases.get(synset[0] if synset else name, [])

    def _listed(self, rows: list[int]) -> str:
        entries = [self.entries[row] for row in rows]
        return listing(f"#{e.id} {e.name}" + "".join(f" ({a})" for a in e.aliases[:1]) for e in entries)


def _index(pairs: Iterable[tuple[str, int]]) -> dict[str, list[int]]:
    index: dict[str, list[int]] = {}
    for key, row in pairs:
        index.setdefault(key, []).append(row)
    return index


def _folded(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name.casefold())


def _check_name(name: str) -> None:
    if not name.strip() or len(name) > MAX_NAME_LENGTH:
        raise WarpeditError(f"A class name must have 1 to {MAX_NAME_LENGTH} characters, unlike {name[:300]!r}.")
    if re.search("[\ud800-\udfff]", name):
        raise WarpeditError(f"The class name {name!a} is not valid UTF-8. Rename its folder.")
