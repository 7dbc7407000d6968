"""The classes, in the order of the head's rows, and how names find them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from warpedit.catalogue.results import ClassInfo
from warpedit.errors import WarpeditError, listing, suggest
from warpedit.limits import MAX_CLASSES, MAX_NAME_LENGTH

_MOST_FAILURES = 20  # suggestions are slow, and twenty make the point


@dataclass(frozen=True, slots=True)
class ClassEntry:
    id: int
    name: str
    session: int
    examples: int = 0
    builtin: bool = False  # one of the classes that the model came with
    aliases: tuple[str, ...] = ()  # an ImageNet class's WordNet id, and then its synonyms
    former: tuple[str, ...] = ()  # names that it had, or that were merged into it


class Classes:
    """It never changes. Ids are never reused. Only a model's own classes can share a name, and they come first.

    `retired` holds the names of classes that are gone, so that old test data can still be used.
    """

    def __init__(self, entries: Sequence[ClassEntry] = (), next_id: int = 0, retired: Sequence[str] = ()) -> None:
        self.entries = list(entries)
        self.next_id = next_id
        self.retired = list(retired)

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    @property
    def unique_names(self) -> list[str]:
        return [self.unique_name(row) for row in range(len(self))]

    def unique_name(self, row: int) -> str:
        """The name, with the id after it if two classes share it."""
        entry = self.entries[row]
        return f"{entry.name} #{entry.id}" if len(self._rows_by_name[entry.name]) > 1 else entry.name

    @cached_property
    def row_of(self) -> dict[int, int]:
        """By class id."""
        return {entry.id: row for row, entry in enumerate(self.entries)}

    @cached_property
    def ids(self) -> np.ndarray:
        return np.array([entry.id for entry in self.entries], dtype=np.int64)

    @cached_property
    def counts(self) -> np.ndarray:
        """How many examples each class has."""
        return np.array([entry.examples for entry in self.entries], dtype=np.int64)

    def rows_of(self, class_ids: np.ndarray) -> np.ndarray:
        """The row of each class id, or −1 where there is no such class."""
        if not len(self):
            return np.full(len(class_ids), -1)
        order = self.ids.argsort(kind="stable")
        rows = order[np.searchsorted(self.ids, class_ids, sorter=order).clip(max=len(self) - 1)]
        return np.where(self.ids[rows] == class_ids, rows, -1)

    def name_of(self, class_id: int) -> str:
        return self.entries[self.row_of[class_id]].name

    def describe(self) -> list[ClassInfo]:
        return [ClassInfo(id=one.id, name=one.name, session=one.session, examples=one.examples) for one in self.entries]

    def row(self, name: str) -> int:
        """The row of a name, of a synonym or WordNet id of an ImageNet class, or of `#id`."""
        rows = self._by_name(name) or self._by_id(name)
        if not rows:
            raise WarpeditError(f"There is no class {name!r}.{suggest(name, self._rows_by_name)}")
        if len(rows) > 1:
            raise WarpeditError(f"{name!r} is ambiguous. Name one by its id, as '#id':{self._listed(rows)}")
        return rows[0]

    def entry(self, name: str) -> ClassEntry:
        return self.entries[self.row(name)]

    def matched(self, names: Iterable[str]) -> dict[str, int | None]:
        """The rows for the names in test data, where a former name still counts and a retired one gives None."""
        former = {name: row for row, entry in enumerate(self.entries) for name in entry.former}
        earlier: dict[str, int | None] = dict.fromkeys(self.retired) | former
        found: dict[str, int | None] = {}
        failures = []
        for name in names:
            try:
                found[name] = earlier[name] if name in earlier and not self._by_name(name) else self.row(name)
            except WarpeditError as error:
                failures.append(error)
                if len(failures) == _MOST_FAILURES:
                    break
        if failures:
            raise WarpeditError(f"The data names classes that the model cannot match:{listing(failures)}")
        return found

    def with_classes(self, names: Sequence[str], session: int, top_up: bool = False) -> "Classes":
        """With an empty class for each name that is not there yet.

        The name of one of the model's own classes may be a coincidence, so its first examples need `top_up`.
        """
        new: list[ClassEntry] = []
        for name in names:
            rows = self._by_name(name) or (self._by_id(name) if top_up else [])
            if not top_up and any(self.entries[row].builtin and not self.entries[row].examples for row in rows):
                raise WarpeditError(
                    f"{name!r} is already one of the model's own classes. If these are examples of it, pass `top_up`. "
                    f"If not, give the new class another name, or `remove` or `rename` the old one:{self._listed(rows)}"
                )
            if not rows:
                _check_name(name)
                new.append(ClassEntry(id=self.next_id + len(new), name=name, session=session))
        if len(self) + len(new) > MAX_CLASSES:
            raise WarpeditError(
                f"That makes {len(self) + len(new):,} classes, and the limit is {MAX_CLASSES:,}. "
                "Remove some, or split the classes over several catalogues."
            )
        return Classes(self.entries + new, self.next_id + len(new), self.retired)

    def counted(self, class_ids: np.ndarray) -> "Classes":
        """With each class's count of examples taken from these ids, one for each example."""
        counts = np.bincount(self.rows_of(class_ids), minlength=len(self))
        entries = list(self.entries)
        for row in np.flatnonzero(counts != self.counts):
            entries[row] = replace(entries[row], examples=int(counts[row]))
        return Classes(entries, self.next_id, self.retired)

    def without(self, class_ids: Iterable[int]) -> "Classes":
        """With these classes retired."""
        unwanted = set(class_ids)
        if not unwanted:
            return self
        gone = [entry for entry in self.entries if entry.id in unwanted]
        kept = [entry for entry in self.entries if entry.id not in unwanted]
        if any(entry.builtin for entry in gone) and sum(entry.builtin for entry in kept) < 2:
            raise WarpeditError(
                "New classes are calibrated against the model's own, so two of those must stay. "
                "For a model with only your classes, start again with `base`."
            )
        names = [name for entry in gone for name in (entry.name, *entry.former, *entry.aliases)]
        retired = list(dict.fromkeys([*self.retired, *names]))
        return Classes(_without_former(kept, set(retired)), self.next_id, retired)

    def merged(self, row: int, into: int) -> "Classes":
        gone = self.entries[row]
        target = self.entries[into]
        heir = replace(target, former=tuple(dict.fromkeys([*target.former, gone.name, *gone.former])))
        return self._with_heir([entry for entry in self.entries if entry is not gone], heir)

    def renamed(self, row: int, name: str) -> "Classes":
        _check_name(name)
        if others := [other for other in self._by_name(name) if other != row]:
            raise WarpeditError(f"{name!r} is taken, and classes are merged only by `merge`:{self._listed(others)}")
        old = self.entries[row]
        former = tuple(one for one in dict.fromkeys([*old.former, old.name]) if one != name)
        # The WordNet id stays. The synonyms go with the old name, which frees them for a new class.
        return self._with_heir(self.entries, replace(old, name=name, aliases=old.aliases[:1], former=former))

    def near_twins(self, names: Iterable[str]) -> list[tuple[str, str]]:
        """Pairs of one of `names` and another class that differs from it only in case or spacing."""
        if not (names := list(names)):
            return []
        groups = defaultdict(list)
        for name in self._rows_by_name:
            groups[_folded(name)].append(name)
        return [(name, other) for name in names for other in groups[_folded(name)] if other != name]

    @cached_property
    def _rows_by_name(self) -> Mapping[str, list[int]]:
        return _index((entry.name, row) for row, entry in enumerate(self.entries))

    @cached_property
    def _rows_by_alias(self) -> Mapping[str, list[int]]:
        return _index((alias, row) for row, entry in enumerate(self.entries) for alias in entry.aliases)

    def _by_name(self, name: str) -> list[int]:
        synset = re.match(r"n\d{8}(?![^\W_])", name)  # as in the folder name n01440764_tench
        return self._rows_by_name.get(name) or self._rows_by_alias.get(synset[0] if synset else name, [])

    def _by_id(self, name: str) -> list[int]:
        """For '#12', and for 'crane #134' as `unique_name` writes it."""
        match = re.fullmatch(r"(?:(.*) )?#(\d{1,9})", name)
        row = self.row_of.get(int(match[2])) if match else None
        if not match or row is None:
            return []
        return [row] if match[1] is None or row in self._by_name(match[1]) else []

    def _with_heir(self, entries: list[ClassEntry], heir: ClassEntry) -> "Classes":
        """With `heir` in place of the entry of its id. A former name belongs to the class that had it last."""
        taken = set(heir.former)
        entries = [heir if entry.id == heir.id else entry for entry in _without_former(entries, taken)]
        return Classes(entries, self.next_id, [name for name in self.retired if name not in taken])

    def _listed(self, rows: list[int]) -> str:
        entries = [self.entries[row] for row in rows]
        return listing(f"#{one.id} {one.name}" + (f" ({one.aliases[0]})" if one.aliases else "") for one in entries)


def _without_former(entries: list[ClassEntry], names: set[str]) -> list[ClassEntry]:
    return [
        replace(entry, former=tuple(name for name in entry.former if name not in names)) if entry.former else entry
        for entry in entries
    ]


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
