"""Named photos that are decoded on demand, and the check that runs over them before any work."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image

from warpedit.data.images import UnreadableImage, content_hash, open_image
from warpedit.errors import WarpeditError, listing
from warpedit.progress import track

logger = logging.getLogger(__name__)

# In classes this large one doubly labelled photo is noise, as public data sets have, not a filing mistake.
_LARGE_CLASS = 50


@dataclass(frozen=True, slots=True)
class Item:
    origin: str  # where it came from, for messages; never stored
    fetch: Callable[[], Any]
    label: str | None = None
    digest: str = ""  # set by `checked`

    def open(self) -> Image.Image:
        try:
            return open_image(self.fetch())
        except UnreadableImage as error:
            raise UnreadableImage(f"{self.origin}: {error}") from error


@dataclass(frozen=True)
class Items:
    """`skipped` holds one "origin: reason" line for each file that is left out."""

    items: list[Item]
    skipped: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.items)

    @property
    def names(self) -> list[str]:
        """The class names, in order of first appearance."""
        return [name for name in dict.fromkeys(photo.label for photo in self.items) if name is not None]

    def warn_of_skips(self) -> None:
        if self.skipped:
            logger.warning("Skipped %d file(s):%s", len(self.skipped), listing(self.skipped, most=10))


def class_name(value: object) -> str:
    """The name as text. macOS spells accents in file names with separate marks; they are joined."""
    return unicodedata.normalize("NFC", str(value))


def decoded(photos: Iterable[Item]) -> Iterator[tuple[Item, Image.Image]]:
    """Each photo with its picture. After a failure the rest are only tried, and all failures are raised."""
    failures = []
    for photo in photos:
        try:
            image = photo.open()
        except UnreadableImage as error:
            failures.append(error)
            continue
        if not failures:
            yield photo, image
    if failures:
        raise WarpeditError(f"{len(failures)} image(s) cannot be read. Replace or remove them:{listing(failures)}")


def checked(photos: Items) -> Items:
    """Decode every photo once, so that all unreadable ones are listed together, and hash its content."""
    items = decoded(track(photos.items, "Checking photos"))
    return Items([replace(photo, digest=content_hash(image)) for photo, image in items], photos.skipped)


def distinct(photos: Items) -> Items:
    """Checked photos with repeats left out, in an order that file names and row order do not affect."""
    sizes = Counter(photo.label for photo in photos.items)
    first: dict[str, Item] = {}
    kept: dict[tuple[str | None, str], Item] = {}
    skipped, conflicts = list(photos.skipped), []
    for photo in photos.items:
        twin = kept.setdefault((photo.label, photo.digest), photo)
        other = first.setdefault(photo.digest, photo)
        if twin is not photo:
            skipped.append(f"{photo.origin}: the same photo as {twin.origin}")
        elif other is not photo:
            line = f"{other.origin} in {other.label!r} and {photo.origin} in {photo.label!r}"
            if min(sizes[other.label], sizes[photo.label]) < _LARGE_CLASS:
                conflicts.append(line)
            else:
                logger.warning("The same photo is in two classes: %s", line)
    if conflicts:
        raise WarpeditError(f"The same photo is in two classes. Keep it in one:{listing(conflicts)}")
    order = {name: index for index, name in enumerate(photos.names)}
    return Items(sorted(kept.values(), key=lambda p: (order.get(p.label or "", 0), p.digest)), skipped)
