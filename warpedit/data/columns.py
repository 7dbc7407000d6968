"""A table of any format, and which of its columns hold the inputs, the classes and the split."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice
from typing import Any, Self

from warpedit.data.files import Spool, suffix_of
from warpedit.data.images import IMAGE_SUFFIXES
from warpedit.data.request import Request, held_out, split_names, split_of
from warpedit.errors import WarpeditError
from warpedit.spelling import plain_form

IN_MEMORY = "the data"  # the origin of a table that has no file
SAMPLE = 256  # rows, by which columns are judged
ONE_CLASS_EACH = "warpedit learns one class for each whole input"
TEXT_FORMS = (
    "Sentences are read from a table with a text and a label column (CSV, TSV, a workbook, JSON Lines or parquet), "
    'from JSON such as {"refund": ["a sentence", "another"]}, or from class folders of .txt files.'
)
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
_ROLES = {name: role for role, groups in _NAMES.items() for name in " ".join(groups).split()}
_SPLIT_COLUMNS = {"split", "set", "subset", "dataset", "partition", "fold", "usage", "mluse"}
# What pandas and labelling tools write beside the data.
_BOOKKEEPING = re.compile(
    r"id|idx|index|unnamed0|annotator|annotationid|(cre|upd)atedat|timestamp|leadtime|agreement|width|height"
)
_BITS = dict.fromkeys(("true", "yes", "y", "x", "✓", "✔"), 1) | dict.fromkeys(("false", "no", "n"), 0)
_LONGEST_NAME = 64  # characters of a cell that could be a column's name
_LONGEST_LIST = 10  # a longer cell is an embedding, or at least no class


@dataclass
class Table:
    """Its rows can be gone through once, unless it is loaded. A column with no header is called `#1`, `#2`..."""

    origin: str
    rows: Iterable[Row]
    columns: list[str] = field(default_factory=list)
    typed: bool = False  # from Arrow, where a program wrote the cells and they are taken exactly
    image_columns: Collection[str] = ()
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of columns that hold their indices
    split: str = ""  # which of its source's splits or sheets it is
    held_out: Sequence[str] = ()
    skipped: list[str] = field(default_factory=list)  # an "origin: reason" line for each row that is left out
    warnings: list[str] = field(default_factory=list)  # logged only if the table is used
    head: list[Mapping[str, Any]] = field(init=False)  # the first rows, or all once it is loaded

    def __post_init__(self) -> None:
        rows = self._without_headers(self.rows)
        first = list(islice(rows, 1 if self.typed else SAMPLE))
        self._look_at(first)
        self.rows = chain(first, rows)

    def as_split(self, split: str, splits: Collection[str]) -> Self:
        """Record that it is this one of its source's `splits`."""
        self.split = split
        self.held_out = held_out(splits, split)
        return self

    def load(self) -> None:
        """Read every row, so that none decides less for coming late. Photos wait in a temporary file."""
        spool = Spool()

        def light(cell: Any) -> Any:
            cell = image_in(cell)
            if isinstance(cell, bytes):
                return spool.put(cell)
            return cell[:_LONGEST_LIST] if isinstance(cell, list) else cell

        self.rows = [(where, {name: light(cell) for name, cell in cells.items()}) for where, cells in self.rows]
        self._look_at(self.rows)

    def sample(self, column: str) -> list[Any]:
        """The first cells that are not blank."""
        return list(islice((cell for cells in self.head if not is_blank(cell := cells.get(column))), SAMPLE))

    def others(self, *taken: str | None) -> list[str]:
        """The columns that could still hold data."""
        return [name for name in self.columns if name not in taken and not self._is_bookkeeping(name)]

    def column(self, role: str, asked: str | None, candidates: Sequence[str]) -> str:
        """The column for "image", "text" or "label": the one that was asked for, or else the only candidate."""
        if asked:
            candidates = [asked] if asked in self.columns else [one for one in self.columns if key(one) == key(asked)]
        if len(candidates) == 1:
            return candidates[0]
        if not self.columns:
            raise WarpeditError(f"{self.origin} is empty.")
        if role == "text" and any(isinstance(cell, (list, Mapping)) for cell in self.head[0].values()):
            raise nested_error(self.origin)
        problem = f"has no column {asked!r}" if asked else f"has no single {role} column"
        shown = ", ".join(str(name)[:60] for name in self.columns[:40])
        is_text = role == "text" or (role == "label" and len(self.columns) == 1 and not self.file_columns())
        forms = f" {TEXT_FORMS}" if is_text and not asked else ""
        raise WarpeditError(f"{self.origin} {problem}. Pass `{role}_column` with one of: {shown}.{forms}")

    def input_candidates(self, request: Request) -> list[str]:
        """By name, or else by what they hold."""
        if request.kind == "image":
            if self.typed and {"image", "img"}.intersection(self.columns):
                return best_named(self.columns, "image")
            filled = list(self.image_columns) or self.file_columns()
            return best_named(filled or self.columns, "image") or filled
        asked = [name for name in self.columns if key(name) == key(request.columns.label or "")]
        labels = asked or best_named(self.columns, "label") or list(self.class_names)
        rest = [name for name in self.others(*labels, self.split_column()) if self.holds_words(name)]
        if not labels and len(rest) > 1:
            least = min(likeness_to_classes(self.sample(name)) for name in rest)
            rest = [name for name in rest if likeness_to_classes(self.sample(name)) == least]
        return best_named(self.columns, "text") or rest

    def label_candidates(self, input_column: str) -> list[str]:
        """By name, by type, or as the only column that is left and could hold classes."""
        named = [name for name in best_named(self.columns, "label") if name != input_column]
        if named and (key(named[0]) in ("label", "labels") or not self.class_names):
            return named
        others = self.others(input_column, self.split_column())
        if self.class_names or input_column in self.image_columns:
            return [name for name in self.class_names if name in others]
        others = [name for name in others if key(name) not in ("text", "caption", "captions", "description", "prompt")]
        if input_column.startswith("#"):
            others = [name for name in others if likeness_to_classes(self.sample(name))]
        return others if len(others) == 1 and likeness_to_classes(self.sample(others[0])) else []

    def file_columns(self) -> list[str]:
        """The columns that hold the names of image files."""
        return [name for name in self.columns if any(map(names_an_image, self.sample(name)))]

    def holds_words(self, column: str) -> bool:
        return any(isinstance(cell, str) and not is_number(cell) for cell in self.sample(column))

    def split_column(self, *taken: str) -> str | None:
        """The column, whatever its name, that holds the names of splits, or flags one as `is_test` does."""
        for column in self.columns:
            if column in taken or _ROLES.get(key(column)) in ("label", "text"):
                continue
            marks = Counter(self._mark(column, cells) for cells in self.head)
            del marks[""]
            if marks and key(column) == "split" and not self.typed:
                return column
            known = split_names([mark for mark in marks if len(mark) < _LONGEST_NAME] if len(marks) < SAMPLE else [])
            count = sum(marks[mark] for mark in known)
            is_meant = key(column) in _SPLIT_COLUMNS or len(known) in (len(marks), 2, 3)
            # A `valid` that is mostly true says which rows are sound, not which are held out.
            is_sound = split_of(column) == "validation" and 2 * marks["validation"] > len(self.head)
            if is_meant and 2 * count > marks.total() and not is_sound:
                return column
        return None

    def split_in(self, column: str | None, cells: Mapping[str, Any]) -> str:
        """A row's split. One that is not assigned is for training."""
        mark = plain_form(self._mark(column, cells)) if column else ""
        return "train" if mark in ("", "training") else mark

    def _mark(self, column: str, cells: Mapping[str, Any]) -> str:
        cell = cells.get(column)
        if (names := self.class_names.get(column)) and isinstance(cell, int) and 0 <= cell < len(names):
            cell = names[cell]
        if not isinstance(cell, (str, int, float)):
            return ""
        if (flagged := _flagged_split(column)) and (bit := bit_in(cell)) is not None:
            return flagged if bit else "test" if flagged == "train" else "train"
        mark = str(cell)[:_LONGEST_NAME].strip().lower()
        return "" if mark == "unassigned" else mark

    def _is_bookkeeping(self, column: str) -> bool:
        """A column with no name is, if it is empty or numbers the rows."""
        if not re.fullmatch(r"#\d+|column \d+|Unnamed: [1-9]\d*", column):
            return bool(_BOOKKEEPING.fullmatch(key(column)))
        cells = self.sample(column)
        is_index = len(self.columns) > 2 and column[-2:] in ("#1", " 1") and all(map(is_number, cells))
        return not cells or (is_index and (column != "#1" or len(set(cells)) == len(cells)))

    def _look_at(self, rows: Sequence[Row]) -> None:
        self.head = [cells for _, cells in rows]
        self.columns = list(dict.fromkeys(chain(self.columns, *self.head)))

    def _without_headers(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Files that were joined bring their headers along, perhaps in other words or in another order."""
        own = set(map(_meaning, self.columns)) - {None}
        for where, cells in rows:
            filled = {name: cell for name, cell in cells.items() if not is_blank(cell)}
            if len(self.columns) == 1:
                is_header = any(isinstance(cell, str) and cell == name for name, cell in filled.items())
            else:
                is_header = all(_meaning(cell) in own or _meaning(cell) in _NAMES for cell in filled.values())
                is_header = is_header and len(set(map(_meaning, filled.values()))) > 1
            if not is_header:
                yield where, cells
            elif any(_meaning(cell) in own - {_meaning(name)} for name, cell in filled.items()):
                raise WarpeditError(f"{where} is a second header, with the columns in another order. Use one order.")
            else:
                self.skipped.append(f"{where}: the header again")


def key(name: object) -> str:
    """`File Name`, `file_name` and `filename` are one name."""
    return re.sub(r"[\W_]", "", str(name)).lower()


def role_of(name: object) -> str | None:
    """Whether a column of this name usually holds the "image", the "text" or the "label"."""
    return _ROLES.get(key(name))


def best_named(columns: Sequence[str], role: str) -> list[str]:
    """The columns with the most usual name for a role."""
    for group in _NAMES[role]:
        if found := [name for name in columns if key(name) in group.split()]:
            return [group] if group in found else found
    return []


def likeness_to_classes(cells: Sequence[Any]) -> int:
    """2 for cells that repeat, 1 for ones that are only short, and 0 for sentences."""
    texts = list(map(str, cells))
    if 4 * len(set(texts)) <= 3 * len(texts):
        return 2
    return int(not any(map(is_sentence, texts)))


def is_sentence(cell: str) -> bool:
    return len(cell.split(maxsplit=3)) > 3 or cell.endswith(("?", "!", "。", "？", "！"))


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def is_number(cell: Any) -> bool:
    return isinstance(cell, (str, int, float)) and bool(re.fullmatch(r"[-+−]?\d+([.,]\d+)?", str(cell)))


def bit_in(cell: Any) -> bool | None:
    """What a cell of a one-hot or a yes-or-no column says. A blank is False, and anything else is None."""
    text = "0" if is_blank(cell) else str(cell).strip().lower()
    try:
        return {0.0: False, 1.0: True}.get(float(_BITS.get(text, text)))
    except ValueError:
        return None


def names_an_image(cell: Any) -> bool:
    return isinstance(cell, str) and suffix_of(cell.strip()) in IMAGE_SUFFIXES


def image_in(cell: Any) -> Any:
    """The bytes or the path in a `{"bytes", "path"}` cell. Any other cell is returned as it is."""
    return (cell.get("bytes") or cell.get("path") or cell) if isinstance(cell, Mapping) else cell


def numbered(origin: str, records: Iterable[Any], first: int = 0) -> Iterator[Row]:
    for number, cells in enumerate(records, first):
        if not isinstance(cells, Mapping):
            raise WarpeditError(f"{origin} row {number} is a {type(cells).__name__}, not an object with named fields.")
        yield f"{origin} row {number}", {str(name): cell for name, cell in cells.items()}


def nested_error(origin: str) -> WarpeditError:
    return WarpeditError(f"{origin} has its sentences nested in lists or objects. {TEXT_FORMS}")


def detection_error(origin: str) -> WarpeditError:
    return WarpeditError(
        f"{origin} is detection or segmentation data: it marks regions, and {ONE_CLASS_EACH}. "
        "Export it for classification, or cut each region out into its class's folder."
    )


def _meaning(cell: Any) -> str | None:
    """What a cell would stand for in a header."""
    if not isinstance(cell, str) or len(cell) > _LONGEST_NAME:
        return None
    return role_of(cell) or (cell if cell.startswith("#") else key(cell))


@lru_cache
def _flagged_split(column: str) -> str | None:
    return split_of(column) if split_names([re.sub(r"(?i)^(is|in|for)_?", "", column)]) else None
