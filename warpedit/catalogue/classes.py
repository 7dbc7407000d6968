"""The classes, in the order of the head's rows, and how names find them."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from warpedit.catalogue.results import ClassInfo
from warpedit.errors import WarpeditError, listing, suggest
from warpedit.limits import MAX_CLASSES, MAX_NAME_LENGTH
from warpedit.spelling import loose_form, number_in, plain_form

logger = logging.getLogger(__name__)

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
            meant = " or ".join(repr(self.entries[row].name) for row in self._own_rows_like(name))
            hint = f" If it stands for {meant}, write that name." if meant else suggest(name, self._rows_by_name)
            raise WarpeditError(f"There is no class {name!r}.{hint}")
        if len(rows) > 1:
            raise WarpeditError(f"{name!r} is ambiguous. Name one by its id, as '#id':{self._listed(rows)}")
        return rows[0]

    def entry(self, name: str) -> ClassEntry:
        return self.entries[self.row(name)]

    def matched(self, names: Iterable[str]) -> dict[str, int | None]:
        """The rows for the names in test data, where a former name still counts and a retired one gives None."""
        former = {name: row for row, entry in enumerate(self.entries) for name in entry.former}
        exact: dict[str, int | None] = dict.fromkeys(self.retired) | former
        earlier = {plain_form(name): row for name, row in exact.items()}
        found: dict[str, int | None] = {}
        failures = []
        for name in names:
            try:
                if name in exact and name not in self._rows_by_name and name not in self._rows_by_alias:
                    found[name] = exact[name]
                elif plain_form(name) in earlier and not self._by_name(name):
                    found[name] = earlier[plain_form(name)]
                else:
                    found[name] = self.row(name)
            except WarpeditError as error:
                failures.append(error)
                if len(failures) == _MOST_FAILURES:
                    break
        if failures:
            raise WarpeditError(f"The data names classes that the model cannot match:{listing(failures)}")
        return found

    def with_classes(self, names: Sequence[str], session: int, top_up: bool = False) -> "Classes":
        """With an empty class for each name that is not there yet. Names that differ only in form are one class.

        The name of one of the model's own classes may be a coincidence, so its first examples need `top_up`.
        """
        spellings: dict[str, str] = {}  # of the new classes, by plain form
        for name in names:
            rows = self._by_name(name) or (self._by_id(name) if top_up else [])
            if not top_up and any(self.entries[row].builtin and not self.entries[row].examples for row in rows):
                raise WarpeditError(
                    f"{name!r} is already one of the model's own classes. If these are examples of it, pass `top_up`. "
                    f"If not, give the new class another name, or `remove` or `rename` the old one:{self._listed(rows)}"
                )
            if not rows:
                _check_name(name)
                if name == plain_form(name) or plain_form(name) not in spellings:
                    spellings[plain_form(name)] = name
        new = [ClassEntry(class_id, name, session) for class_id, name in enumerate(spellings.values(), self.next_id)]
        if len(self) + len(new) > MAX_CLASSES:
            raise WarpeditError(
                f"That makes {len(self) + len(new):,} classes, and the limit is {MAX_CLASSES:,}. "
                "Remove some, or split the classes over several catalogues."
            )
        self._check_against_own(spellings.values())
        self._warn_of_spellings(names, spellings)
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

    def _check_against_own(self, new: Iterable[str]) -> None:
        """Labels such as 0 and 1, or `negative`, may be the model's own classes in other words.

        They are refused if that holds for half of those classes. Among a thousand, it is more often chance.
        """
        pairs = [(name, row) for name in new for row in self._own_rows_like(name)]
        if not pairs:
            return
        message = (
            "These labels could be new classes, or stand for the model's own. For its own, write their names and pass "
            f"`top_up`. For new classes, use names such as {'new ' + pairs[0][0]!r}:"
        )
        readings = listing((f"{name!r} could be {self.entries[row].name!r}" for name, row in pairs), 10)
        if 2 * len({row for _, row in pairs}) >= sum(entry.builtin for entry in self.entries):
            raise WarpeditError(message + readings)
        logger.warning("New classes are made. %s%s", message, readings)

    def _warn_of_spellings(self, names: Iterable[str], new: Mapping[str, str]) -> None:
        """Name the labels that go to a class with another spelling, and the new classes that are spelt like others."""
        respelt = []
        for name in names:
            rows = self._by_name(name)
            usual = self.entries[rows[0]].name if rows else new.get(plain_form(name), name)
            if usual != name and plain_form(usual) == plain_form(name):
                respelt.append(f"{name!r} is read as {usual!r}")
        if respelt:
            logger.warning("Names that differ only in form are one class:%s", listing(respelt, 10))
        first: dict[str, str] = {}
        twins = []
        for name in new.values():
            known = [self.entries[row] for row in self._rows_by_form.get(loose_form(name), ())]
            other = first.setdefault(loose_form(name), next((one.name for one in known if not one.builtin), name))
            if other != name:
                twins.append(f"{name!r} becomes a new class, separate from {other!r}")
        if twins:
            logger.warning("If these are one class, `merge` them:%s", listing(twins, 10))

    def _own_rows_like(self, name: str) -> list[int]:
        """The model's own classes that have nearly this name, or have it as their index and are not numbered."""
        rows = list(self._rows_by_form.get(loose_form(name), ()))
        number = number_in(name.removeprefix("LABEL_"))
        if number is not None and number.is_integer() and (row := self.row_of.get(int(number))) is not None:
            rows += [row] if number_in(self.entries[row].name) is None else []
        return [row for row in rows if self.entries[row].builtin]

    @cached_property
    def _rows_by_name(self) -> Mapping[str, tuple[int, ...]]:
        return _index((entry.name, row) for row, entry in enumerate(self.entries))

    @cached_property
    def _rows_by_alias(self) -> Mapping[str, tuple[int, ...]]:
        return _index((alias, row) for row, entry in enumerate(self.entries) for alias in entry.aliases)

    @cached_property
    def _rows_by_form(self) -> Mapping[str, tuple[int, ...]]:
        return _index((loose_form(entry.name), row) for row, entry in enumerate(self.entries))

    def _by_name(self, name: str) -> list[int]:
        """The exact name comes first, since a workspace may hold several forms of one."""
        synset = re.match(r"n\d{8}(?![^\W_])", name)  # as in the folder name n01440764_tench
        if rows := self._rows_by_name.get(name) or self._rows_by_alias.get(synset[0] if synset else name):
            return list(rows)
        alike = self._rows_by_form.get(loose_form(name), ())
        return [row for row in alike if plain_form(self.entries[row].name) == plain_form(name)]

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


def _index(pairs: Iterable[tuple[str, int]]) -> dict[str, tuple[int, ...]]:
    """Of tuples, since ten thousand new lists would set off a full garbage collection."""
    index: dict[str, tuple[int, ...]] = {}
    for key, row in pairs:
        index[key] = (*index.get(key, ()), row)
    return index


def _check_name(name: str) -> None:
    if not name.strip() or len(name) > MAX_NAME_LENGTH:
        raise WarpeditError(f"A class name must have 1 to {MAX_NAME_LENGTH} characters, unlike {name[:300]!r}.")
    if re.search("[\ud800-\udfff]", name):
        raise WarpeditError(f"The class name {name!a} is not valid UTF-8. Rename its folder.")
    if re.search("[\x00-\x1f\x7f-\x9f]", name):
        raise WarpeditError(f"The class name {name!a} has a control character. Leave that out.")
