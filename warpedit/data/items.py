"""Named photos or sentences that are read on demand, and the check that runs over them before any work."""

import hashlib
import logging
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from warpedit.data.images import FULL_WHITE, content_hash, dimmed, open_image
from warpedit.errors import WarpeditError, listing
from warpedit.limits import MAX_SENTENCE_LENGTH
from warpedit.progress import track
from warpedit.spelling import plain_form

logger = logging.getLogger(__name__)

# What messages call an input of each kind.
NOUNS = {"image": "photo", "text": "sentence"}
# In classes this large one doubly labelled photo is noise, as public data sets have, not a filing mistake.
_LARGE_CLASS = 50


@dataclass(frozen=True, slots=True)
class Item:
    """One photo or sentence. `fetch` gives it, in any form that `open_image` takes or as a str."""

    origin: str  # where it came from, for messages; never stored
    fetch: Callable[[], Any]
    label: str | None = None
    digest: str = ""  # set by `checked`
    kind: str = "image"
    in_memory: bool = False  # then `origin` is only a position
    depth: "SharedDepth | None" = field(default=None, compare=False, repr=False)

    @property
    def source(self) -> str | None:
        """What a person knows it by: the file's name or the sentence. None for an image that has no name."""
        if self.kind == "text":
            return self.open()
        return None if self.in_memory else self.origin

    def open(self) -> Any:
        """An RGB PIL image, or a str if `kind` is "text"."""
        try:
            if self.kind == "text":
                return _sentence(self.fetch())
            image = open_image(self.fetch(), self.origin, quiet=bool(self.digest))  # `checked` has warned
        except WarpeditError as error:
            raise type(error)(f"{self.origin}: {error}") from error
        return self.depth.applied(image) if self.depth else image


class SharedDepth:
    """One scale for the 16-bit frames of a set, since a dark frame alone looks like one with fewer bits.

    Args:
        members: Lists the set. It is called only when a frame seems to have fewer than 16 bits.
        least: The white of the frames that the model has learnt from, or 0.
    """

    def __init__(self, members: Callable[[], Iterable[object]], least: int = 0) -> None:
        self._members = members
        self.white = least  # the highest so far

    def applied(self, image: Any) -> Any:
        own = image.info.get("white")
        if not own:
            return image
        self.white = max(self.white, own)
        if self.white < FULL_WHITE:
            self.white = max(self.white, self._highest_white)
        return dimmed(image, self.white) if own < self.white else image

    @cached_property
    def _highest_white(self) -> int:
        highest = 0
        with suppress(WarpeditError):  # what cannot be read is reported in its own turn
            for item in self._members():
                if isinstance(item, Item) and highest < FULL_WHITE:
                    with suppress(WarpeditError):
                        image = open_image(item.fetch(), item.origin, quiet=True)
                        highest = max(highest, image.info.get("white", 0))
        return highest


@dataclass(frozen=True)
class Items:
    """`skipped` holds one "origin: reason" line for each file or row that is left out."""

    items: list[Item]
    skipped: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.items)

    @property
    def names(self) -> list[str]:
        """The class names, in order of first appearance."""
        return [name for name in dict.fromkeys(item.label for item in self.items) if name is not None]

    @property
    def noun(self) -> str:
        """What messages call one of them: "photo" or "sentence"."""
        return NOUNS[self.items[0].kind if self.items else "image"]

    @property
    def white(self) -> int:
        """Once they are checked, what was taken for white in 16-bit frames, or 0."""
        return max((item.depth.white for item in self.items if item.depth), default=0)

    def warn_of_skips(self) -> None:
        if self.skipped:
            logger.warning("Skipped %d input(s):%s", len(self.skipped), listing(self.skipped, most=10))


def holding(value: Any) -> Callable[[], Any]:
    """The `fetch` of something that is already at hand."""
    return partial(_itself, value)


def failing(reason: str) -> Callable[[], Any]:
    """The `fetch` of an input that keeps its place among others, to be reported when it is opened."""
    return partial(_refuse, reason)


def class_name(value: object) -> str:
    """The name as text. macOS spells accents in file names with separate marks; they are joined."""
    return unicodedata.normalize("NFC", str(value))


def digest_of(opened: Any) -> str:
    """Identifies what `Item.open` gave, whatever file or row held it."""
    if isinstance(opened, str):
        return hashlib.sha256(b"text:" + unicodedata.normalize("NFC", opened.strip()).encode()).hexdigest()[:24]
    return content_hash(opened)


def decoded(items: Iterable[Item]) -> Iterator[tuple[Item, Any]]:
    """Each item with its picture or sentence. After a failure the rest are only tried, and all are raised."""
    failures = []
    for item in items:
        try:
            opened = item.open()
        except WarpeditError as error:
            failures.append(str(error))
            continue
        if not failures:
            yield item, opened
    if failures:
        noun = "sentence" if item.kind == "text" else "image"
        raise WarpeditError(f"{len(failures)} {noun}(s) cannot be read. Replace or remove them:{listing(failures)}")


def checked(given: Items) -> Items:
    """Open every item once, so that all unreadable ones are listed together, and hash its content."""
    items = decoded(track(given.items, f"Checking {given.noun}s"))
    return Items([replace(item, digest=digest_of(opened)) for item, opened in items], given.skipped)


def distinct(given: Items) -> Items:
    """Checked items with repeats left out, in an order that file names and row order do not affect."""
    sizes = Counter(item.label for item in given.items)
    noun = given.noun
    first: dict[str, Item] = {}
    kept: dict[tuple[str, str], Item] = {}
    skipped = list(given.skipped)
    conflicts = []
    for item in given.items:
        repeated = kept.setdefault((plain_form(item.label or ""), item.digest), item)
        other = first.setdefault(item.digest, item)
        if repeated is not item:
            skipped.append(f"{item.origin}: the same {noun} as {repeated.origin}")
        elif other is not item:
            line = f"{other.origin} in {other.label!r} and {item.origin} in {item.label!r}"
            if item.kind == "text" and item.origin != item.source:
                line += f": {item.open()[:100]!r}"
            if min(sizes[other.label], sizes[item.label]) < _LARGE_CLASS:
                conflicts.append(line)
            else:
                logger.warning("The same %s is in two classes: %s", noun, line)
    if conflicts:
        raise WarpeditError(f"The same {noun} is in two classes. Keep it in one:{listing(conflicts)}")
    order = {name: index for index, name in enumerate(given.names)}
    return Items(sorted(kept.values(), key=lambda item: (order.get(item.label or "", 0), item.digest)), skipped)


def _sentence(value: Any) -> str:
    if value is None or (isinstance(value, str) and not value.strip()):
        raise WarpeditError("the sentence is empty")
    if not isinstance(value, str):
        raise WarpeditError(f"this model reads text, so it needs a str, not {type(value).__name__}")
    if len(value) > MAX_SENTENCE_LENGTH:
        raise WarpeditError(f"its {len(value):,} characters are past the limit of {MAX_SENTENCE_LENGTH:,}; shorten it")
    try:
        value.encode()
    except UnicodeEncodeError as error:  # a terminal's bytes in another encoding
        raise WarpeditError("the sentence is not valid UTF-8") from error
    return str(value)


def _itself(value: Any) -> Any:
    return value


def _refuse(reason: str) -> None:
    raise WarpeditError(reason)
