"""Folders of photos. Folder names are class names, exactly, and nothing is guessed from file names."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from warpedit.data.images import RAW_SUFFIXES, looks_like_image
from warpedit.data.items import Item, Items, class_name
from warpedit.errors import WarpeditError, listing

# A file with one of these endings is meant to be a photo, so failing to read it is an error, not a skip.
_IMAGE_SUFFIXES = RAW_SUFFIXES | {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".heic", ".heif", ".hif"),
    *(".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".jp2", ".jxl"),
}
_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "icon\r", "@eadir", "$recycle.bin"}
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


def photos_under(folder: Path, label: str | None = None) -> Items:
    """Every photo in `folder` and below it."""
    return _photos(list(_files(folder, set())), label)


def class_folders(root: Path) -> Items:
    """The photos of each folder in `root`, at any depth, under that folder's name."""
    entries = _entries(root)
    folders = [entry for entry in entries if entry.is_dir()]
    loose = _photos([entry for entry in entries if not entry.is_dir()], None)
    if loose.items:
        raise WarpeditError(
            f"These images are outside any class folder. Move each into {root}/<class name>/:"
            + listing(photo.origin for photo in loose.items)
        )
    if not folders:
        raise WarpeditError(f"{root} holds no class folders. It needs one folder of photos for each class.")
    if all(f.name.lower() in _SPLITS for f in folders) and _hold_the_same_folders(folders):
        raise WarpeditError(
            f"{root} holds splits ({', '.join(f.name for f in folders)}), not classes. "
            f"Name one of them, such as {folders[0]}, or pass --split."
        )
    classes = {folder: photos_under(folder, class_name(folder.name)) for folder in folders}
    if empty := [folder for folder, photos in classes.items() if not photos.items]:
        raise WarpeditError(f"These class folders hold no photos. Fill or remove them:{listing(empty)}")
    return Items(
        [photo for photos in classes.values() for photo in photos.items],
        loose.skipped + [line for photos in classes.values() for line in photos.skipped],
    )


def _hold_the_same_folders(folders: list[Path]) -> bool:
    inner = [{entry.name for entry in _entries(folder) if entry.is_dir()} for folder in folders]
    return len(set.intersection(*inner)) > (len(folders) == 1)


def _photos(files: list[Path], label: str | None) -> Items:
    items, skipped = [], []
    for path in files:
        if path.exists() and not path.is_file():  # opening a pipe would wait for ever
            skipped.append(f"{path}: not a regular file")
        elif path.suffix.lower() in _IMAGE_SUFFIXES or looks_like_image(path):
            items.append(Item(str(path), partial(Path, path), label))
        else:
            skipped.append(f"{path}: not an image")
    return Items(items, skipped)


def _entries(folder: Path) -> list[Path]:
    entries = sorted(folder.iterdir())
    if absent := [entry for entry in entries if entry.name.startswith(".") and entry.suffix == ".icloud"]:
        raise WarpeditError(f"These files are iCloud placeholders. Download them first:{listing(absent)}")
    return [e for e in entries if not e.name.startswith(".") and e.name.lower() not in _CLUTTER]


def _files(folder: Path, seen: set[Path]) -> Iterator[Path]:
    if folder.resolve() in seen:  # a link back to a folder that is already read
        return
    seen.add(folder.resolve())
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _files(entry, seen)
        else:
            yield entry
