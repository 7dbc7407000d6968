"""Rows of any kind of table, and which of its columns hold the inputs, the classes and the split."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from warpedit.data.images import IMAGE_SUFFIXES
from warpedit.data.places import suffix_of
from warpedit.data.splits import is_generic, split_of
from warpedit.errors import WarpeditError

IN_MEMORY = "the data"  # the origin of a table that has no file
# Where a row is, for messages, and its cells by column.
Row = tuple[str, Mapping[str, Any]]

# Column names as `key` spells them. A name in an earlier group wins; two in one group are ambiguous.
_NAMES = {
    "image": (
        "image",
        "img",
        "filename file filepath filepaths path imagepath imagefile imagefilename imagename imgpath imgname fname "
        "images photo picture imageurl",
        "imageid imgid fileid photoid idcode",
        "id",
    ),
    "text": (
        "text",
        "sentence utterance query message content body review reviewtext tweet comment commenttext question "
        "document phrase sms texts sentences",
    ),
    "label": (
        "label",
        "labels",
        "class classname labelname labeltext category intent choice",
        "target classes breed species sentiment topic tag tags diagnosis",
        "classid labelid categoryid y",
    ),
}
_SPLIT_COLUMNS = {"split", "set", "subset", "dataset", "partition"}
# What pandas and labelling tools write beside the data.
_BOOKKEEPING = re.compile(
    r"|id|idx|index|unnamed\d+|column\d+|annotator|annotationid|createdat|updatedat|leadtime|agreement|width|height"
)
_SAMPLE = 64


@dataclass
class Table:
    """Its rows can be gone through once. `head` is a copy of the first few."""

    origin: str
    rows: Iterator[Row]
    columns: list[str] = field(default_factory=list)
    typed: bool = False  # from Arrow, where a program wrote the cells and they are taken exactly
    image_columns: Collection[str] = ()
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of columns that hold their indices
    head: list[Mapping[str, Any]] = field(init=False)

    def __post_init__(self) -> None:
        first = list(islice(self.rows, 1 if self.typed else _SAMPLE))
        self.head, self.rows = [cells for _, cells in first], chain(first, self.rows)
        self.columns = self.columns or list(dict.fromkeys(name for cells in self.head for name in cells))

    def sample(self, column: str) -> list[Any]:
        """The first few cells that are not blank."""
        return [cell for cells in self.head if not is_blank(cell := cells.get(column))]

    @property
    def split_column(self) -> str | None:
        for column in () if self.typed else self.columns:
            cells = self.sample(column) if key(column) in _SPLIT_COLUMNS else ()
            if cells and all(isinstance(cell, str) and split_of(cell) and is_generic(cell) for cell in cells):
                return column
        return None

    def others(self, *taken: str | None) -> list[str]:
        """The columns that could still hold data."""
        taken = (*taken, self.split_column)
        return [name for name in self.columns if name not in taken and not _BOOKKEEPING.fullmatch(key(name))]

    def named(self, role: str) -> list[str]:
        """The columns with the most usual name for "image", "text" or "label"."""
        return _best_named(self.columns, role)

    def column(self, role: str, asked: str | None, candidates: Sequence[str]) -> str:
        """The one that was asked for, or else the only candidate."""
        if asked:
            candidates = [asked] if asked in self.columns else [c for c in self.columns if key(c) == key(asked)]
        if len(candidates) == 1:
            return candidates[0]
        if not self.columns:
            raise WarpeditError(f"{self.origin} is empty.")
        problem = f"has no column {asked!r}" if asked else f"has no single {role} column"
        advice = "" if self.typed or candidates else " Its first line must name the columns."
        shown = ", ".join(str(name)[:60] for name in self.columns[:40])
        raise WarpeditError(f"{self.origin} {problem}.{advice} Pass --{role}-column with one of: {shown}.")

    def input_candidates(self, kind: str, label: str | None = None) -> list[str]:
        if kind == "text":
            asked = [name for name in self.columns if label and key(name) == key(label)]
            labels = asked or self.named("label") or list(self.class_names)
            rest = [name for name in self.others(*labels) if any(isinstance(cell, str) for cell in self.sample(name))]
            return self.named("text") or (rest if labels else [])
        if self.typed and (usual := [name for name in ("image", "img") if name in self.columns]):
            return [usual[0]]
        filled = list(self.image_columns) or self.file_columns()
        return (_best_named(filled, "image") or filled) if filled else self.named("image")

    def file_columns(self) -> list[str]:
        """The columns that hold the names of image files."""
        return [name for name in self.columns if any(map(names_an_image, self.sample(name)))]


def key(name: object) -> str:
    """`File Name`, `file_name` and `filename` are one name."""
    return re.sub(r"[\W_]", "", str(name)).lower()


def role_of(name: object) -> str | None:
    """Whether a column of this name usually holds the "image", the "text" or the "label"."""
    return next((role for role in _NAMES if _best_named([str(name)], role)), None)


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def names_an_image(cell: Any) -> bool:
    return isinstance(cell, str) and suffix_of(cell.strip()) in IMAGE_SUFFIXES


def numbered(origin: str, records: Iterable[Any], first: int = 0) -> Iterator[Row]:
    for number, cells in enumerate(records, first):
        if not isinstance(cells, Mapping):
            raise WarpeditError(f"{origin} row {number} is a {type(cells).__name__}, not an object with named fields.")
        yield f"{origin} row {number}", cells


def _best_named(columns: Sequence[str], role: str) -> list[str]:
    for group in _NAMES[role]:
        if found := [name for name in columns if key(name) in group.split()]:
            return [group] if group in found else found
    return []
