"""Small copies of the photos given through the server. They stay on this machine."""

import io
from pathlib import Path

from PIL import Image

from warpedit.store.disk import write_atomically
from warpedit.store.local import LOCAL

_SIDE = 256


class Thumbnails:
    def __init__(self, work: Path) -> None:
        self._folder = work / LOCAL / "thumbnails"

    def path(self, example: str) -> Path:
        return self._folder / f"{example}.jpg"

    def ids(self) -> set[str]:
        return {path.stem for path in self._folder.glob("*.jpg")}

    def keep(self, example: str, jpeg: bytes) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        if not self.path(example).exists():
            write_atomically(self.path(example), jpeg)


def thumbnail(photo: Image.Image) -> bytes:
    small, file = photo.copy(), io.BytesIO()
    small.thumbnail((_SIDE, _SIDE))
    small.info = {}  # no place, time or comment
    small.save(file, "JPEG", quality=85)
    return file.getvalue()
