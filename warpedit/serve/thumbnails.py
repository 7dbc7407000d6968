"""Small copies of the photos given through the server. They stay on this machine."""

import io
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image

from warpedit.data.images import open_image
from warpedit.data.items import Item
from warpedit.errors import WarpeditError
from warpedit.serve.overview import Overview, example_id
from warpedit.store.disk import write_atomically
from warpedit.store.local import LOCAL

logger = logging.getLogger(__name__)

_SIDE = 256


class Thumbnails:
    def __init__(self, work: Path) -> None:
        self._folder = work / LOCAL / "thumbnails"

    def path(self, example: str) -> Path:
        return self._folder / f"{example.partition('-')[0]}.jpg"

    def keep(self, inputs: Sequence[Item], saved: Overview) -> None:
        """Write those of the checked `inputs` that `saved` holds. The change stands even if that fails."""
        for item in inputs:
            example = example_id(item)
            if item.kind == "text" or example not in saved.content_ids or self.path(example).exists():
                continue
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                write_atomically(self.path(example), thumbnail(item), sync=False)
            except (OSError, WarpeditError) as error:
                logger.warning("The thumbnail of %s was not written: %s", item.origin, error)


def thumbnail(item: Item) -> bytes:
    """An upright JPEG of a photo that has been read before."""
    small = _opened_small(item).copy()
    small.thumbnail((_SIDE, _SIDE))
    small.info = {}  # no place, time or comment
    file = io.BytesIO()
    small.save(file, "JPEG", quality=85)
    return file.getvalue()


def _opened_small(item: Item) -> Image.Image:
    """A JPEG is decoded at a fraction of its size, which is several times as fast."""
    source = item.fetch()
    if isinstance(source, (str, os.PathLike, bytes)):
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        with suppress(OSError, Image.DecompressionBombError), Image.open(file, formats=["JPEG"]) as photo:
            photo.draft(None, (_SIDE, _SIDE))
            photo.load()
            return open_image(photo, quiet=True)
    return item.open()
