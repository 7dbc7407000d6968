"""Folders and files, with the few operations that a disk and an archive both have."""

import heapq
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple

from warpedit.errors import WarpeditError, listing
from warpedit.limits import MAX_FOLDER_DEPTH

_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "icon\r", "@eadir", "$recycle.bin"}


class Folder:
    """A folder on disk. It keeps its own names once listed, and nothing of the folders below it."""

    in_archive = False

    def __init__(self, path: str) -> None:
        self.path, self.name = path, path.rpartition(os.sep)[2]

    def __str__(self) -> str:
        return self.path

    def path_of(self, name: str) -> str:
        return name if self.path == "." else os.path.join(self.path, name)  # noqa: PTH118 (a Path is 10× slower)

    @cached_property
    def names(self) -> tuple[list[str], list[str]]:
        """Those of its files and those of its folders, sorted and without clutter."""
        files: list[str] = []
        folders: list[str] = []
        absent = []
        for name, is_folder in self._entries():
            if name.startswith(".") and name.endswith(".icloud"):
                absent.append(self.path_of(name))
            elif not name.startswith(".") and name.lower() not in _CLUTTER:
                (folders if is_folder else files).append(name)
        if absent:
            raise WarpeditError(f"These files are iCloud placeholders. Download them first:{listing(sorted(absent))}")
        files.sort()
        return files, sorted(folders)

    @property
    def files(self) -> Iterator["File"]:
        return (File(self, name) for name in self.names[0])

    @property
    def folders(self) -> list["Folder"]:
        return [self.inside(name) for name in self.names[1]]

    @property
    def parent(self) -> "Folder":
        return Folder(os.path.normpath(self.path_of("..")))

    @property
    def identity(self) -> str:
        """Equal for a folder and a link to it."""
        return os.path.realpath(self.path)

    def inside(self, name: str) -> "Folder":
        return Folder(self.path_of(name))

    def find(self, relative: str) -> "File | None":
        path = os.path.normpath(self.path_of(relative))
        if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
            return None
        folder, name = os.path.split(path)
        return File(self if folder == self.path else Folder(folder or "."), name)

    def is_special(self, name: str) -> bool:
        """Whether it is a pipe or a device, which could wait for ever when opened."""
        path = self.path_of(name)
        return not os.path.isfile(path) and os.path.exists(path)  # noqa: PTH110, PTH113

    def open(self, name: str) -> IO[bytes]:
        return Path(self.path_of(name)).open("rb")

    def fetch(self, name: str) -> str | bytes:
        """The file in a form that `open_image` takes."""
        return self.path_of(name)

    def _entries(self) -> Iterator[tuple[str, bool]]:
        try:
            with os.scandir(self.path) as entries:
                for entry in entries:
                    yield entry.name, entry.is_dir()
        except OSError as error:
            raise WarpeditError(f"The folder {self.path[:300]} cannot be read: {error.strerror}.") from error


class File(NamedTuple):
    folder: Folder
    name: str

    def __str__(self) -> str:
        return self.folder.path_of(self.name)

    @property
    def stem(self) -> str:
        return self.name.rpartition(".")[0] or self.name

    @property
    def suffix(self) -> str:
        return suffix_of(self.name)

    def open(self) -> IO[bytes]:
        return self.folder.open(self.name)

    def fetch(self) -> str | bytes:
        return self.folder.fetch(self.name)


def suffix_of(name: str) -> str:
    """In lower case, with its dot."""
    return name[name.rfind(".") :].lower() if "." in name else ""


def file_at(path: Path) -> File:
    return File(Folder(str(path.parent)), path.name)


def walk(folder: Folder) -> Iterator[File]:
    """Every file in `folder` and below it, by name. A link to a folder that is already read is passed over."""
    seen: set[str] = set()

    def below(here: Folder, depth: int) -> Iterator[File]:
        if depth > MAX_FOLDER_DEPTH:
            raise WarpeditError(f"{folder} is nested past the limit of {MAX_FOLDER_DEPTH} folders. Flatten it.")
        if (identity := here.identity) in seen:
            return
        seen.add(identity)
        files, folders = here.names
        for name, is_folder in heapq.merge(((name, False) for name in files), ((name, True) for name in folders)):
            if is_folder:
                yield from below(here.inside(name), depth + 1)
            else:
                yield File(here, name)

    return below(folder, 0)


def search(folder: Folder, depth: int, trail: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], File]]:
    """Files at most `depth` folders down, each with the folders that lead to it. Unreadable ones are passed over."""
    try:
        folders = folder.folders if depth else []
        yield from ((trail, file) for file in folder.files)
    except WarpeditError:
        return
    for inner in folders:
        yield from search(inner, depth - 1, (*trail, inner.name))
