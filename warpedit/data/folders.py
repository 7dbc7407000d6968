"""Folders of photos. Folder names are class names, exactly, and nothing is guessed from file names."""

from collections.abc import Iterable, Iterator

from warpedit.data.images import IMAGE_SUFFIXES, looks_like_image
from warpedit.data.items import Item, class_name
from warpedit.data.places import File, Folder, search, walk
from warpedit.data.request import Found
from warpedit.data.splits import NOTE_WORDS
from warpedit.errors import WarpeditError, listing

ONE_CLASS_EACH = "warpedit learns one class for each whole input"


def photo_item(file: File, label: str | None = None) -> Item:
    return Item(str(file), file.fetch, label)


def photos_under(folder: Folder, label: str | None = None) -> Iterator[Found]:
    """Every photo in `folder` and below it."""
    return _photos(walk(folder), label)


def has_photos(folder: Folder) -> bool:
    return any(isinstance(found, Item) for found in photos_under(folder))


def has_loose_photos(folder: Folder) -> bool:
    return any(isinstance(found, Item) for found in _photos(folder.files, None))


def class_folders(root: Folder) -> list[Found]:
    """The photos of each folder in `root`, at any depth, under that folder's name."""
    found = list(_photos(root.files, None))
    if loose := [one.origin for one in found if isinstance(one, Item)]:
        raise WarpeditError(
            f"These images are outside any class folder. Move each into {root}/<class name>/, list them in a "
            f"labels.csv with the columns file_name and label, or name their class with --class:{listing(loose, 20)}"
        )
    if not root.folders:
        raise WarpeditError(
            f"{root} holds no class folders. It needs one folder of photos for each class."
            + (f" If one of these is the data, give it directly:{listing(root.files, 10)}" if found else "")
        )
    empty = []
    for folder in root.folders:
        its_own = list(photos_under(folder, class_name(folder.name)))
        found += its_own
        if not any(isinstance(one, Item) for one in its_own):
            empty.append(folder)
    if empty:
        raise WarpeditError(f"These class folders hold no photos. Fill or remove them:{listing(empty)}")
    return found


def refuse_detection(root: Folder) -> None:
    """Raise if boxes or masks lie beside the photos, as in the COCO, YOLO and Pascal VOC formats."""
    stems, marks = set(), []
    for trail, file in search(root, 3):
        name, last = file.name.lower(), trail[-1].lower() if trail else ""
        if name.endswith((".coco.json", ".createml.json")) or (
            name.startswith("instances_") and file.suffix == ".json"
        ):
            marks.append((file, True))
        elif file.suffix == ".xml" or last == "masks" or (file.suffix == ".txt" and _holds_boxes(file, trail)):
            marks.append((file, False))
        elif file.suffix in IMAGE_SUFFIXES:
            stems.add(file.stem)
    for file, certain in marks:
        if certain or file.stem in stems:
            raise detection_error(f"{root} (see {file})")


def detection_error(origin: str) -> WarpeditError:
    return WarpeditError(
        f"{origin} is detection or segmentation data: it marks regions, and {ONE_CLASS_EACH}. "
        "Export it for classification, or cut each region out into its class's folder."
    )


def _holds_boxes(file: File, trail: tuple[str, ...]) -> bool:
    """A YOLO line is a class number and at least four coordinates."""
    if NOTE_WORDS.intersection(trail):
        return True
    if file.folder.is_special(file.name):
        return False
    with file.open() as stream:
        fields = stream.readline(200).split()
    return len(fields) >= 5 and all(field.replace(b".", b"").isdigit() for field in fields[:5])


def _photos(files: Iterable[File], label: str | None) -> Iterator[Found]:
    for file in files:
        if file.folder.is_special(file.name):
            yield f"{file}: not a regular file"
        elif file.suffix in IMAGE_SUFFIXES or looks_like_image(file):
            yield photo_item(file, label)
        else:
            yield f"{file}: not an image"
