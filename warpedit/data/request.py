"""What a caller asks of the data, which split that means, and what a reader hands back."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from warpedit.data.items import NOUNS, Item
from warpedit.errors import WarpeditError

TRAINING_SPLITS = ("train",)
HELD_OUT_SPLITS = ("validation", "valid", "val", "test")
PHOTO_WORDS = {"image", "images", "img", "imgs", "photos", "pictures", "pics", "jpg", "jpeg", "jpegimages", "png"}
NOTE_WORDS = {"labels", "annotations", "meta", "metadata", "split", "splits"}
_FILLERS = PHOTO_WORDS | NOTE_WORDS | {"data", "dataset", "set", "files", "batch", "part", "raw", "all", "v"}
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "validate", "valid", "val", "dev", "eval", "evaluation", "holdout"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}

# An item, or the "origin: reason" line of something that is left out.
Found = Item | str


@dataclass(frozen=True)
class Columns:
    """The split to read, and the columns of a table that hold photos, classes and sentences. None works it out."""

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
            raise WarpeditError(f"`kind` is {self.kind!r}. It must be one of: {', '.join(NOUNS)}.")
        other = "image" if self.kind == "text" else "text"
        if getattr(self.columns, other):
            raise WarpeditError(f"This model reads {self.noun}s. Pass `{self.kind}_column`, not `{other}_column`.")

    @property
    def noun(self) -> str:
        return NOUNS[self.kind]

    @property
    def input_column(self) -> str | None:
        return self.columns.text or self.columns.image

    def with_split(self, split: str | None) -> "Request":
        return replace(self, columns=replace(self.columns, split=split))

    def choose_split(self, names: Collection[str], origin: str) -> str:
        """One of `names`, which are "split" or "config/split". Either part may be asked for alone."""
        asked = self.columns.split or ""
        if asked in names:
            return asked
        configs = {name.rpartition("/")[0] for name in names}
        config, _, split = (f"{asked}/" if asked in configs else asked).rpartition("/")
        if not config and "" not in configs:
            config = next(iter(configs)) if len(configs) == 1 else "default"
        own = {name.rpartition("/")[2]: name for name in names if name.rpartition("/")[0] == config}
        wanted = [split] if split else self.usual
        choices = []
        for one in wanted:
            choices.append([one] if one in own else [])
            choices.append([name for name in own if one in _SPLITS and one in words(name)])
        choices += [[name for name in own if split_of(name) == _SPLITS.get(one.lower(), "")] for one in wanted]
        for choice in [*choices, [] if split else list(own)]:
            if len(choice) == 1:
                return own[choice[0]]
        problem = f"has no split {asked!r}" if split and own else "has several splits" if own else "has several configs"
        raise WarpeditError(f"{origin} {problem}. Pass `split` with one of: {', '.join(names)}.")


@dataclass(frozen=True)
class Reading:
    """`found` may be lazy. `origin` and `held_out` are for the line that says how the data was read."""

    found: Iterable[Found]
    origin: str
    held_out: Sequence[str] = ()

    def beside(self, held_out: Sequence[str]) -> "Reading":
        return replace(self, held_out=[*self.held_out, *held_out])


def words(name: str) -> list[str]:
    """`trainLabels_2` has the words "train" and "labels"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"[^\W\d_]+", re.sub(r"h[eo]ld[\W_]?out", "holdout", spaced))


def split_of(name: str) -> str | None:
    """Which of "train", "validation" and "test" the name mentions, if just one."""
    found = {_SPLITS[word] for word in words(name) if word in _SPLITS}
    return found.pop() if len(found) == 1 else None


def is_generic(name: str) -> bool:
    """Whether a name, such as `images` or `train_set`, says nothing of what the inputs show."""
    return bool(found := words(name)) and all(word in _FILLERS or word in _SPLITS for word in found)


def split_names(names: Collection[str]) -> list[str]:
    """`train` and `test_set` are splits, as are `seg_train` beside `seg_test`. `test_tube` is not."""
    stems = {name: tuple(word for word in words(name) if word not in _SPLITS) for name in names if split_of(name)}
    splits = defaultdict(set)
    for name, stem in stems.items():
        splits[stem].add(split_of(name))
    return [name for name, stem in stems.items() if is_generic(name) or len(splits[stem]) > 1]


def held_out(names: Collection[str], chosen: str) -> list[str]:
    """The splits that reading `chosen` leaves for measuring."""
    config, _, split = chosen.rpartition("/")
    others = [name for name in names if name != chosen and name.rpartition("/")[0] == config]
    return [] if split_of(split) in ("validation", "test") else others
