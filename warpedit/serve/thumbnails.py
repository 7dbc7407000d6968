"""Small copies of the photos given through the server. They stay on this machine."""

import io
import logging
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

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
                write_atomically(self.path(example), thumbnail(item.open()), sync=False)
            except (OSError, WarpeditError) as error:
                logger.warning("The thumbnail of %s was not written: %s", item.origin, error)


def thumbnail(photo: Image.Image) -> bytes:
    small = photo.copy()
    small.thumbnail((_SIDE, _SIDE))
    small.info = {}  # no place, time or comment
    file = io.BytesIO()
    small.save(file, "JPEG", quality=85)
    return file.getvalue()
