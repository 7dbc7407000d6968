"""The classes, in the order of the head's rows, and how names find them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from warpedit.classifier.results import ClassInfo
from warpedit.errors import WarpeditError, listing, suggest
from warpedit.limits import MAX_CLASSES, MAX_NAME_LENGTH
from warpedit.records import ClassEntry


class Catalogue:
    """Immutable. Ids are never reused; only a model's own classes can share a name, and they come first.

    `retired` holds the names of classes that are gone, so that old test data can still be used.
    """

    def __init__(self, entries: Sequence[ClassEntry] = (), next_id: int = 0, retired: Sequence[str] = ()) -> None:
        self.entries, self.next_id, self.retired = list(entries), next_id, list(retired)

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    @property
    def unique_names(self) -> list[str]:
        """Names, with the id after any that two classes share."""
        return [f"{e.name} #{e.id}" if len(self._rows[e.name]) > 1 else e.name for e in self.entries]

    @cached_property
    def row_of(self) -> dict[int, int]:
        """By class id."""
        return {entry.id: row for row, entry in enumerate(self.entries)}

    def name_of(self, class_id: int) -> str:
        return self.entries[self.row_of[class_id]].name

    def describe(self) -> list[ClassInfo]:
        return [ClassInfo(id=e.id, name=e.name, session=e.session, examples=e.examples) for e in self.entries]

    def row(self, name: str) -> int:
        """The row of a name, of a synonym or WordNet id of an ImageNet class, or of `#id`."""
        rows = self._candidates(name) or self._by_id(name)
        if not rows:
            raise WarpeditError(f"There is no class {name!r}.{suggest(name, self._rows)}")
        if len(rows) > 1:
            raise WarpeditError(f"{name!r} is ambiguous. Name one by its id, as '#id':{self._listed(rows)}")
        return rows[0]

    def matched(self, names: Iterable[str]) -> dict[str, int | None]:
        """The rows for the names in test data, where a former name still counts and a retired one gives None."""
        former = {name: row for row, entry in enumerate(self.entries) for name in entry.former}
        earlier: dict[str, int | None] = dict.fromkeys(self.retired) | former
        found: dict[str, int | None] = {}
        failures = []
        for name in names:
            try:
                found[name] = earlier[name] if name in earlier and not self._candidates(name) else self.row(name)
            except WarpeditError as error:
                failures.append(error)
                if len(failures) == 20:  # suggestions are slow, and twenty make the point
                    break
        if failures:
            raise WarpeditError(f"The data names classes that the model cannot match:{listing(failures)}")
        return found

    def with_classes(self, names: Sequence[str], session: int, top_up: bool = False) -> "Catalogue":
        """With an empty class for each name that is not there yet.

        The name of one of the model's own classes may be a coincidence, so its first examples need `top_up`.
        """
        new: list[ClassEntry] = []
        for name in names:
            rows = self._candidates(name)
            rows = rows or (self._by_id(name) if top_up else [])
            if not top_up and any(self.entries[row].builtin and not self.entries[row].examples for row in rows):
                raise WarpeditError(
                    f"{name!r} is already one of the model's own classes. If these are examples of it, pass --top-up. "
                    f"If not, give the new class another name, or `remove` or `rename` the old one:{self._listed(rows)}"
                )
            if not rows:
                _check_name(name)
                new.append(ClassEntry(id=self.next_id + len(new), name=name, session=session))
        if len(self) + len(new) > MAX_CLASSES:
            raise WarpeditError(
                f"That makes {len(self) + len(new):,} classes, and the limit is {MAX_CLASSES:,}. "
                "Remove some, or split the catalogue over several workspaces."
            )
        return Catalogue(self.entries + new, self.next_id + len(new), self.retired)

    def counted(self, class_ids: Iterable[int]) -> "Catalogue":
        """With each class's count of examples taken from these, one for each example."""
        counts = Counter(class_ids)
        entries = [
            entry if entry.examples == counts[entry.id] else entry.model_copy(update={"examples": counts[entry.id]})
            for entry in self.entries
        ]
        return Catalogue(entries, self.next_id, self.retired)

    def without(self, row: int) -> "Catalogue":
        entry = self.entries[row]
        if entry.builtin and sum(other.builtin for other in self.entries) <= 2:
            raise WarpeditError(
                "New classes are calibrated against the model's own, so two of those must stay. "
                "For a model with only your classes, use `init --base`."
            )
        names = dict.fromkeys([*self.retired, entry.name, *entry.former, *entry.aliases])
        return self._with(self.entries[:row] + self.entries[row + 1 :], list(names))

    def merged(self, row: int, into: int) -> "Catalogue":
        gone, target = self.entries[row], self.entries[into]
        former = list(dict.fromkeys([*target.former, gone.name, *gone.former]))
        entries = [target.model_copy(update={"former": former}) if one is target else one for one in self.entries]
        return self._with([one for one in entries if one is not gone], self.retired, into - (into > row))

    def renamed(self, row: int, name: str) -> "Catalogue":
        _check_name(name)
        if others := [other for other in self._candidates(name) if other != row]:
            raise WarpeditError(
                f"{name!r} is taken, and classes are never merged but by `merge`:{self._listed(others)}"
            )
        entries = list(self.entries)
        # The WordNet id stays. The synonyms go with the old name, which frees them for a new class.
        old = entries[row]
        former = [one for one in dict.fromkeys([*old.former, old.name]) if one != name]
        entries[row] = old.model_copy(update={"name": name, "aliases": old.aliases[:1], "former": former})
        return self._with(entries, self.retired, row)

    def near_twins(self, names: Iterable[str]) -> list[tuple[str, str]]:
        """Pairs of one of `names` and another class that differs from it only in case or spacing."""
        if not (names := list(names)):
            return []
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

    def _by_id(self, name: str) -> list[int]:
        """For '#12', and for 'crane #134' as `unique_names` writes it."""
        match = re.fullmatch(r"(?:(.*) )?#(\d{1,9})", name)
        row = self.row_of.get(int(match[2])) if match else None
        return [row] if match and row is not None and (match[1] is None or row in self._candidates(match[1])) else []

    def _with(self, entries: list[ClassEntry], retired: list[str], heir: int | None = None) -> "Catalogue":
        """A former name belongs to the class that had it last: the one in row `heir`, or else a retired one."""
        taken = set(entries[heir].former) if heir is not None else set(retired)
        entries = [
            one.model_copy(update={"former": [name for name in one.former if name not in taken]})
            if row != heir and taken.intersection(one.former)
            else one
            for row, one in enumerate(entries)
        ]
        return Catalogue(entries, self.next_id, [name for name in retired if heir is None or name not in taken])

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
    if re.search("[\x00-\x1f\x7f-\x9f]", name):
        raise WarpeditError(f"The class name {name!a} has a control character. Leave that out.")
