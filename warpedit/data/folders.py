"""The photos or text files in folders: by class folder, or by what a table calls them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import chain, islice
from urllib.parse import unquote

from warpedit.data.columns import TEXT_FORMS, detection_error
from warpedit.data.files import File, Folder, search, walk
from warpedit.data.formats import whole_text, without_trailing_blanks
from warpedit.data.images import IMAGE_SUFFIXES, looks_like_image
from warpedit.data.items import NOUNS, Item, class_name, holding
from warpedit.data.request import NOTE_WORDS, Found, Reading, split_names, split_of
from warpedit.errors import WarpeditError, listing
from warpedit.limits import MAX_ARCHIVE_FILES

# A path on another machine or a URL, of which only the end can be expected here.
_FOREIGN = re.compile(r"/|~/|\.\./|[A-Za-z]:/|\w+://")
_LABEL_STUDIO_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_SEARCH_DEPTH = 5


def inputs_in(files: Iterable[File], kind: str, label: str | None = None, by_line: bool = False) -> Iterator[Found]:
    """Each photo, or each `.txt` file: whole, or one sentence a line."""
    for file in files:
        if file.folder.is_special(file.name):
            yield f"{file}: not a regular file"
        elif kind == "image" and (file.suffix in IMAGE_SUFFIXES or looks_like_image(file)):
            yield Item(str(file), file.fetch, label)
        elif kind == "image" or file.suffix != ".txt" or file.stem.lower() in ("readme", "license", "licence"):
            yield f"{file}: not {'an image' if kind == 'image' else 'a .txt file of examples'}"
        elif by_line:
            yield from sentences_in(file.lines(), str(file), label)
        else:
            yield Item(str(file), partial(_text_of, file), label, kind="text")


def sentences_in(lines: Iterable[str], origin: str, label: str | None = None, blanks: bool = False) -> Iterator[Item]:
    """One a line. With `blanks`, a blank line keeps its place, so that answers line up with the lines."""
    for number, line in without_trailing_blanks(enumerate(lines, 1)):
        if line or blanks:
            yield Item(f"{origin} line {number}", holding(line), label, kind="text")


def count_inputs(folder: Folder, kind: str, most: int = 1) -> int:
    """How many files in and below the folder are inputs, up to `most`."""
    items = (found for found in inputs_in(walk(folder), kind) if isinstance(found, Item))
    return len(list(islice(items, most)))


def has_loose_photos(folder: Folder) -> bool:
    return any(isinstance(found, Item) for found in inputs_in(folder.files, "image"))


def class_folders(root: Folder, kind: str) -> Reading:
    """The inputs of each folder in `root`, at any depth, under that folder's name."""
    noun = NOUNS[kind]
    if has_loose_photos(root) and kind == "image":
        loose = [found.origin for found in inputs_in(root.files, kind) if isinstance(found, Item)]
        raise WarpeditError(
            f"These images are outside any class folder. Move each into {root}/<class name>/, list them in a "
            f"labels.csv with the columns file_name and label, or give them as one named class:{listing(loose, 20)}"
        )
    found: list[Found] = [f"{file}: not in a class folder" for file in root.files]
    if not root.folders or (kind == "text" and not any(count_inputs(folder, kind) for folder in root.folders)):
        forms = TEXT_FORMS if kind == "text" else "It needs one folder of photos for each class."
        files = f" If one of these is the data, give it directly:{listing(root.files, 10)}" if found else ""
        raise WarpeditError(f"{root} holds no class folders, and no table of {noun}s. {forms}{files}")
    by_line = kind == "text" and all(count_inputs(folder, kind, 2) < 2 for folder in root.folders)
    empty = []
    for folder in root.folders:
        own = list(inputs_in(walk(folder), kind, class_name(folder.name), by_line))
        found += own
        if not any(isinstance(one, Item) for one in own):
            empty.append(folder)
    if empty:
        raise WarpeditError(f"These class folders hold no {noun}s. Fill or remove them:{listing(empty)}")
    unit = f", one a {'line' if by_line else 'file'}" if kind == "text" else ""
    return Reading(found, f"the folders in {root}{unit}")


def refuse_detection(root: Folder) -> None:
    """Raise if boxes or masks lie beside the photos, as in the COCO, YOLO and Pascal VOC formats."""
    stems = set()
    marks = []
    for trail, file in search(root, 3):
        if re.search(r"\.(coco|createml)\.json$|^instances_.*\.json$", file.name.lower()):
            raise detection_error(f"{root} (see {file})")
        is_mask = bool(trail) and trail[-1].lower() == "masks"
        if file.suffix == ".xml" or is_mask or (file.suffix == ".txt" and _holds_boxes(file, trail)):
            marks.append(file)
        elif file.suffix in IMAGE_SUFFIXES:
            stems.add(file.stem)
    if paired := [file for file in marks if file.stem in stems]:
        raise detection_error(f"{root} (see {paired[0]})")


class SeveralFiles(WarpeditError):
    """A name that several folders hold."""


class Locator:
    """Finds the photo that a table names. Nothing is ever fetched from a URL.

    It tries a cell as a path from the table, and then as the end of a path below it, with or without its ending.
    """

    def __init__(self, table: File) -> None:
        self._table = table
        self._split = split_of(table.stem)
        beside = table.folder.name.lower() in NOTE_WORDS and not table.folder.folder_names
        self.root = table.folder.parent if beside and not has_loose_photos(table.folder) else table.folder

    def __call__(self, cell: str, label: str | None = None, split: str | None = None) -> File:
        """`label` and `split` are the row's, and settle a name that several folders hold."""
        path = cell.strip().replace("\\", "/")
        if file := self._table.folder.find(path):
            return file
        for home in self._homes:
            if file := home.find(path):
                return file
        files = self._matches(path)
        if len(files) > 1 and label:
            files = self._matches(f"{label}/{path}") or files
        if 1 < len(files) <= 3:
            wanted = split_of(split or self._split or "train")
            files = [file for file in files if split_of(self._top_folder(file)) == wanted] or files
        if not files:
            raise WarpeditError(f"there is no photo {cell!r} in {self.root}")
        if len(files) > 1:
            raise SeveralFiles(f"{cell!r} could be {files[0]} or {files[1]}; write its folder too")
        return files[0]

    def _top_folder(self, file: File) -> str:
        """The name of the folder in `root` that holds the file, or "" if there is none."""
        start = self.root.path_of("")
        top, found, _ = str(file).removeprefix(start).replace("\\", "/").partition("/")
        return top if found and str(file).startswith(start) else ""

    @cached_property
    def _own(self) -> list[Folder]:
        """The folders of the table's split: `train_images/` for `train.csv`."""
        names = split_names(self.root.folder_names) if self._split else ()
        return [self.root.inside(name) for name in names if split_of(name) == self._split]

    @cached_property
    def _homes(self) -> list[Folder]:
        """Where the usual tables' files are, so that those need no index."""
        folders = self._own or [folder for folder in self.root.folders if folder.name.lower() not in NOTE_WORDS]
        return [*([] if self.root is self._table.folder else [self.root]), *(folders if len(folders) == 1 else ())]

    @cached_property
    def _index(self) -> dict[str, list[File]]:
        """The photos by each end of their path. A whole path is also listed with a slash before it."""
        index = defaultdict(list)
        searches = [search(one, _SEARCH_DEPTH, (one.name,)) for one in self._own] or [search(self.root, _SEARCH_DEPTH)]
        for trail, file in islice(chain(*searches), MAX_ARCHIVE_FILES):
            if file.suffix in IMAGE_SUFFIXES:
                parts = _folded("/".join((*trail, file.name))).split("/")
                for end in ("/".join(parts[start:]) for start in range(len(parts))):
                    index[end].append(file)
                    index[end.rpartition(".")[0]].append(file)
                index["/" + "/".join(parts)].append(file)
        return index

    def _matches(self, path: str) -> list[File]:
        foreign = bool(_FOREIGN.match(path))
        for spelling in dict.fromkeys((path, _without_upload_marks(path))):
            parts = [part for part in _folded(spelling).split("/") if part not in ("", ".")][-_SEARCH_DEPTH - 1 :]
            for start in range(len(parts)):
                # `cup/1.jpg` is never `mug/1.jpg`: a relative path may lose only folders above the root.
                end = ("" if foreign or not start else "/") + "/".join(parts[start:])
                if files := self._index.get(end):
                    return files
        return []


def _without_upload_marks(path: str) -> str:
    """Without what a URL and an upload to Label Studio add."""
    folder, slash, name = unquote(path).replace("?d=", "/").partition("?")[0].rpartition("/")
    return folder + slash + _LABEL_STUDIO_PREFIX.sub("", name)


def _folded(path: str) -> str:
    """Tables come from systems that ignore case, spell accents otherwise, or replace spaces."""
    return unicodedata.normalize("NFC", path).casefold().replace(" ", "_")


def _holds_boxes(file: File, trail: tuple[str, ...]) -> bool:
    """A YOLO line is a class number and at least four coordinates."""
    if NOTE_WORDS.intersection(trail):
        return True
    if file.folder.is_special(file.name):
        return False
    with file.open() as stream:
        fields = stream.readline(200).split()
    return len(fields) >= 5 and all(field.replace(b".", b"").isdigit() for field in fields[:5])


def _text_of(file: File) -> str:
    return re.sub(r"\r\n?", "\n", whole_text(file.lines(), str(file))).strip()
