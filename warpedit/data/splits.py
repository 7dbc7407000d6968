"""What the names of folders and tables say about their role, and which split to read."""

import re
from collections.abc import Collection

from warpedit.data.request import Request
from warpedit.errors import WarpeditError

TRAINING_SPLITS = ("train",)
HELD_OUT_SPLITS = ("validation", "valid", "val", "test")

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
PHOTO_WORDS = {"image", "images", "img", "imgs", "photos", "pictures", "pics", "jpg", "jpeg", "jpegimages", "png"}
NOTE_WORDS = {"labels", "annotations", "meta", "metadata", "split", "splits"}
_FILLERS = PHOTO_WORDS | NOTE_WORDS | {"data", "dataset", "set", "files", "batch", "part", "raw", "all", "v"}


def words(name: str) -> list[str]:
    """`trainLabels_2` has the words "train" and "labels"."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_of(name: str) -> str | None:
    """Which of "train", "validation" and "test" the name mentions, if just one."""
    found = {_SPLITS[word] for word in words(name) if word in _SPLITS}
    return found.pop() if len(found) == 1 else None


def is_generic(name: str) -> bool:
    """Whether a folder's name, such as `images` or `train_set`, says nothing of what its photos show."""
    return bool(found := words(name)) and all(word in _FILLERS or word in _SPLITS for word in found)


def split_names(names: Collection[str]) -> list[str]:
    """`train` and `test_set` are splits, as are `seg_train` beside `seg_test`. `test_tube` is not."""
    rests = {name: [word for word in words(name) if word not in _SPLITS] for name in names if split_of(name)}
    splits: dict[str, set[str | None]] = {}
    for name, rest in rests.items():
        splits.setdefault(" ".join(rest), set()).add(split_of(name))
    return [name for name, rest in rests.items() if is_generic(name) or len(splits[" ".join(rest)]) > 1]


def choose_split(names: Collection[str], request: Request, origin: str) -> str:
    """One of `names`, which are "split" or "config/split". Either part may be asked for alone."""
    asked = request.columns.split or ""
    if asked in names:
        return asked
    configs = {name.rpartition("/")[0] for name in names}
    config, _, split = (asked, "", "") if asked in configs else asked.rpartition("/")
    if not config and "" not in configs:
        config = next(iter(configs)) if len(configs) == 1 else "default"
    own = {name.rpartition("/")[2]: name for name in names if name.rpartition("/")[0] == config}
    wanted = [split] if split else request.usual
    choices = []
    for one in wanted:
        choices += [[one] if one in own else [], [name for name in own if one in _SPLITS and one in words(name)]]
    choices += [[name for name in own if split_of(name) == _SPLITS.get(one.lower(), "")] for one in wanted]
    for choice in [*choices, [] if split else list(own)]:
        if len(choice) == 1:
            return own[choice[0]]
    problem = f"has no split {asked!r}" if split and own else "has several splits" if own else "has several configs"
    raise WarpeditError(f"{origin} {problem}. Pass --split with one of: {', '.join(names)}.")


def held_out(names: Collection[str], chosen: str) -> list[str]:
    """The splits that reading `chosen` leaves for measuring."""
    config, _, split = chosen.rpartition("/")
    others = [name for name in names if name != chosen and name.rpartition("/")[0] == config]
    return [] if split_of(split) in ("validation", "test") else others
