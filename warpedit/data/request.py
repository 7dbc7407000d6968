"""What a caller asks of DATA, and what a reader hands back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from warpedit.data.items import NOUNS, Item
from warpedit.errors import WarpeditError

# An item, or the "origin: reason" line of something that is left out.
Found = Item | str


@dataclass(frozen=True)
class Columns:
    """How to read a table or a data set with splits. None means "work it out"."""

    split: str | None = None
    image: str | None = None
    label: str | None = None
    text: str | None = None


@dataclass(frozen=True)
class Request:
    columns: Columns
    kind: str
    labelled: bool
    usual: Sequence[str]  # the splits to prefer
    streaming: bool = False  # then a missing or blank input keeps its place, as an item that cannot be opened

    def __post_init__(self) -> None:
        if self.kind not in NOUNS:
            raise WarpeditError(f"kind is {self.kind!r}. It must be one of: {', '.join(NOUNS)}.")
        other = "image" if self.kind == "text" else "text"
        if getattr(self.columns, other):
            raise WarpeditError(
                f"This model reads {NOUNS[self.kind]}s. Pass --{self.kind}-column, not --{other}-column."
            )

    @property
    def input_column(self) -> str | None:
        return self.columns.text or self.columns.image

    def with_split(self, split: str | None) -> "Request":
        return replace(self, columns=replace(self.columns, split=split))


@dataclass(frozen=True)
class Reading:
    """`found` may be lazy. `origin` and `held_out` are for the line that says how the data was read."""

    found: Iterable[Found]
    origin: str
    held_out: Sequence[str] = ()

    def beside(self, held_out: Sequence[str]) -> "Reading":
        return replace(self, held_out=[*self.held_out, *held_out])
