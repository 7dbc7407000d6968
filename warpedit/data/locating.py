"""From what a table calls a photo to its file. Nothing is ever fetched from a URL."""

import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from itertools import islice
from urllib.parse import unquote

from warpedit.data.folders import has_loose_photos
from warpedit.data.images import IMAGE_SUFFIXES
from warpedit.data.places import File, Folder, search
from warpedit.data.splits import NOTE_WORDS, split_names, split_of
from warpedit.errors import WarpeditError
from warpedit.limits import MAX_ARCHIVE_FILES

# A path on another machine or a URL, of which only the end can be expected here.
_FOREIGN = re.compile(r"/|~/|\.\./|[A-Za-z]:/|\w+://")
_LABEL_STUDIO_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_DEPTH = 5


class SeveralFiles(WarpeditError):
    """A name that several folders hold."""


class Locator:
    """Tries a cell as a path from the table, and then as the end of a path below it, with or without its ending."""

    def __init__(self, table: File) -> None:
        self._table, self._split = table, split_of(table.stem)
        beside = table.folder.name.lower() in NOTE_WORDS and not table.folder.names[1]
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
            files = [file for file in files if split_of(self.top_folder(file)) == wanted] or files
        if not files:
            raise WarpeditError(f"there is no photo {cell!r} in {self.root}")
        if len(files) > 1:
            raise SeveralFiles(f"{cell!r} could be {files[0]} or {files[1]}; write its folder too")
        return files[0]

    def top_folder(self, file: File | str) -> str:
        """The name of the folder in `root` that holds the file, or "" if there is none."""
        start = self.root.path_of("")
        top, found, _ = str(file).removeprefix(start).replace("\\", "/").partition("/")
        return top if found and str(file).startswith(start) else ""

    @cached_property
    def _own(self) -> list[Folder]:
        """The folders of the table's split: `train_images/` for `train.csv`."""
        names = split_names(self.root.names[1]) if self._split else ()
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
        walks = [search(one, _DEPTH, (one.name,)) for one in self._own] or [search(self.root, _DEPTH)]
        for trail, file in islice((found for walk in walks for found in walk), MAX_ARCHIVE_FILES):
            if file.suffix in IMAGE_SUFFIXES:
                parts = _folded("/".join((*trail, file.name))).split("/")
                for end in ("/".join(parts[start:]) for start in range(len(parts))):
                    index[end].append(file)
                    index[end.rpartition(".")[0]].append(file)
                index["/" + "/".join(parts)].append(file)
        return index

    def _matches(self, path: str) -> list[File]:
        foreign = bool(_FOREIGN.match(path))
        for spelling in dict.fromkeys((path, _plain(path))):
            parts = [part for part in _folded(spelling).split("/") if part not in ("", ".")][-_DEPTH - 1 :]
            for start in range(len(parts)):
                # `cup/1.jpg` is never `mug/1.jpg`: a relative path may lose only folders above the root.
                end = ("" if foreign or not start else "/") + "/".join(parts[start:])
                if files := self._index.get(end):
                    return files
        return []


def _plain(path: str) -> str:
    """Without what a URL and an upload to Label Studio add."""
    folder, slash, name = unquote(path).replace("?d=", "/").partition("?")[0].rpartition("/")
    return folder + slash + _LABEL_STUDIO_PREFIX.sub("", name)


def _folded(path: str) -> str:
    """Tables come from systems that ignore case, spell accents otherwise, or replace spaces."""
    return unicodedata.normalize("NFC", path).casefold().replace(" ", "_")
