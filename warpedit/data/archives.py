"""Zip and tar files as folders. No member is ever written under its own name, so none can land anywhere."""

import io
import posixpath
import tarfile
import threading
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

from warpedit.data.places import File, Folder
from warpedit.data.shelf import Shelf
from warpedit.errors import WarpeditError
from warpedit.limits import MAX_ARCHIVE_BYTES, MAX_ARCHIVE_FILES, MAX_FILE_BYTES, MAX_FOLDER_DEPTH

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_UNPACK = "Unpack it, and give the folder."


class _Packed(Folder):
    """`tree` maps a name to another tree, or to a member that `read` turns into bytes."""

    in_archive = True

    def __init__(self, path: str, tree: dict[str, Any], read: Callable[[Any], bytes], above: Folder | None) -> None:
        self.path, self.name = path, posixpath.basename(path)
        self._tree, self._read, self._above = tree, read, above

    def path_of(self, name: str) -> str:
        return f"{self.path}/{name}"

    @property
    def parent(self) -> Folder:
        return self._above or self

    @property
    def identity(self) -> str:
        return self.path

    def inside(self, name: str) -> Folder:
        return _Packed(self.path_of(name), self._tree[name], self._read, self)

    def find(self, relative: str) -> File | None:
        *folders, name = posixpath.normpath(relative).split("/")
        here: Any = self
        for step in folders:
            if step != ".." and not isinstance(here._tree.get(step), dict):
                return None
            here = here.parent if step == ".." else here.inside(step)
        return None if isinstance(here._tree.get(name, {}), dict) else File(here, name)

    def is_special(self, name: str) -> bool:
        return False

    def open(self, name: str) -> IO[bytes]:
        return io.BytesIO(self.fetch(name))

    def fetch(self, name: str) -> bytes:
        try:
            return self._read(self._tree[name])
        except Exception as error:  # each compression reports damage with its own exception type
            raise WarpeditError(f"{name} cannot be unpacked: {error}") from error

    def _entries(self) -> Iterator[tuple[str, bool]]:
        return ((name, isinstance(entry, dict)) for name, entry in self._tree.items())


class _Loose(_Packed):
    """The top of a tree that has no path of its own."""

    def path_of(self, name: str) -> str:
        return name


def folder_of(files: Mapping[str, bytes], origin: str) -> Folder:
    contents = _Contents(origin)
    for name, data in files.items():
        contents.add(contents.admit(name, len(data)), data)
    return _Loose(origin, contents.tree, bytes, None)


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES)


def open_archive(source: Path | IO[bytes], origin: str) -> Folder:
    """A zip is read in place. A tar, which cannot be, is copied once into a nameless temporary file."""
    contents = _Contents(origin)
    try:
        is_tar = is_archive(origin) and not origin.lower().endswith(".zip")
        read = _tar(source, contents) if is_tar else _zip(source, contents)
    except WarpeditError:
        raise
    except UnicodeDecodeError as error:
        raise WarpeditError(f"The file names in {origin} are not in UTF-8. {_UNPACK}") from error
    except Exception as error:
        raise WarpeditError(f"{origin} is damaged, incomplete or not an archive: {error}") from error
    return _Packed(origin, contents.tree, read, None)


class _Contents:
    """The tree of an archive's names, which is checked against the limits as it grows."""

    def __init__(self, origin: str) -> None:
        self.origin, self._count, self._bytes = origin, 0, 0
        self.tree: dict[str, Any] = {}

    def admit(self, name: str, size: int) -> list[str]:
        """The parts of a member's name. Windows tools separate them with backslashes."""
        parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
        self._count, self._bytes = self._count + 1, self._bytes + size
        if ".." in parts:
            raise WarpeditError(f"{self.origin} holds {name!r}, which points outside it. Pack it again without that.")
        if len(parts) > MAX_FOLDER_DEPTH:
            raise WarpeditError(f"{self.origin} is nested past the limit of {MAX_FOLDER_DEPTH} folders. Flatten it.")
        if self._count > MAX_ARCHIVE_FILES:
            raise WarpeditError(f"{self.origin} is past the limit of {MAX_ARCHIVE_FILES:,} files. {_UNPACK}")
        if size > MAX_FILE_BYTES:
            limit = f"the limit of {MAX_FILE_BYTES >> 30} GiB for one file"
            raise WarpeditError(f"{self.origin} holds {name!r}, which is past {limit}. {_UNPACK}")
        if self._bytes > MAX_ARCHIVE_BYTES:
            raise WarpeditError(f"{self.origin} unpacks past the limit of {MAX_ARCHIVE_BYTES >> 30} GiB. {_UNPACK}")
        return parts

    def add(self, parts: list[str], member: Any) -> None:
        """`member` is None for a folder."""
        here = self.tree
        for part in parts if member is None else parts[:-1]:
            here = here.setdefault(part, {})
            if not isinstance(here, dict):
                raise WarpeditError(f"{self.origin} holds a file and a folder called {part!r}. Pack it again.")
        if member is not None and parts and here.setdefault(parts[-1], member) is not member:
            raise WarpeditError(f"{self.origin} holds {'/'.join(parts)!r} twice. Pack it again.")


def _zip(source: Path | IO[bytes], contents: _Contents) -> Callable[[Any], bytes]:
    archive = zipfile.ZipFile(source, metadata_encoding="utf-8")  # macOS writes UTF-8 without saying so
    for member in archive.infolist():
        if member.flag_bits & 1:
            raise WarpeditError(f"{contents.origin} needs a password. {_UNPACK}")
        parts = contents.admit(member.filename, member.file_size)
        contents.add(parts, None if member.filename.endswith(("/", "\\")) else member)
    return partial(_unzipped, archive, threading.Lock())


def _unzipped(archive: zipfile.ZipFile, lock: threading.Lock, member: zipfile.ZipInfo) -> bytes:
    with lock, archive.open(member) as file:
        return file.read(member.file_size)  # never more than was declared and checked


def _tar(source: Path | IO[bytes], contents: _Contents) -> Callable[[Any], bytes]:
    shelf = Shelf()
    kept: dict[str, Callable[[], bytes]] = {}
    name, file = (source, None) if isinstance(source, Path) else (None, source)
    with tarfile.open(name, "r:*", file, encoding="utf-8") as archive:
        for member in archive:
            parts = contents.admit(member.name, member.size)
            if member.isdir():
                contents.add(parts, None)
            elif member.islnk() and member.linkname in kept:
                contents.add(parts, kept[member.linkname])
            elif member.isfile() and (data := archive.extractfile(member)):
                kept[member.name] = shelf.put(data.read())
                contents.add(parts, kept[member.name])
            else:
                raise WarpeditError(f"{contents.origin} holds {member.name!r}, which is a link or a device. {_UNPACK}")
    return lambda get: get()
