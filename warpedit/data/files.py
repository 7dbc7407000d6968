"""Folders and files: on disk, open, uploaded or in an archive, whose members are never written out by name."""

import heapq
import io
import mmap
import os
import posixpath
import tarfile
import tempfile
import threading
import unicodedata
import weakref
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from operator import attrgetter
from pathlib import Path
from typing import IO, Any, NamedTuple

from warpedit.errors import WarpeditError, listing
from warpedit.limits import MAX_ARCHIVE_BYTES, MAX_ARCHIVE_FILES, MAX_FILE_BYTES, MAX_FOLDER_DEPTH

_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_CLUTTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "icon\r", "@eadir", "$recycle.bin"}
_UNPACK = "Unpack it, and give the folder."
_POSITION = threading.Lock()  # several threads may be handed one open file


class Folder:
    """A folder on disk. It lists itself once, in order and without clutter, and keeps nothing of what is below."""

    in_archive = False

    def __init__(self, path: str) -> None:
        self.path = path
        self.name = path.rpartition(os.sep)[2]

    def __str__(self) -> str:
        return self.path

    def path_of(self, name: str) -> str:
        return name if self.path == "." else os.path.join(self.path, name)  # noqa: PTH118 (a Path is 10× slower)

    @cached_property
    def _listing(self) -> tuple[list[str], list[str]]:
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
        return sorted(files), sorted(folders)

    @property
    def folder_names(self) -> list[str]:
        return self._listing[1]

    @property
    def files(self) -> Iterator["File"]:
        return (File(self, name) for name in self._listing[0])

    @property
    def folders(self) -> list["Folder"]:
        return [self.inside(name) for name in self.folder_names]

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

    def contents(self) -> bytes:
        with self._reading() as stream:
            return stream.read()

    def lines(self) -> Iterator[str]:
        """Its text, as `text_lines` gives it. The file is open only while they are being read."""
        with self._reading() as stream:
            yield from text_lines(stream, str(self))

    @contextmanager
    def _reading(self) -> Iterator[IO[bytes]]:
        try:
            with self.open() as stream:
                yield stream
        except OSError as error:
            raise WarpeditError(f"{self} cannot be read: {error.strerror}.") from error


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
        entries: Iterable[Any] = heapq.merge(here.files, map(here.inside, here.folder_names), key=attrgetter("name"))
        for entry in entries:
            yield from below(entry, depth + 1) if isinstance(entry, Folder) else [entry]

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


def text_lines(stream: Any, origin: str) -> Iterator[str]:
    """The lines of an open UTF-8 file, with their ends and with accents joined to their letters. It stays open."""
    text = stream if isinstance(stream.read(0), str) else io.TextIOWrapper(stream, encoding="utf-8", newline="")
    try:
        for line in text:  # files that were joined have a byte-order mark where each of them starts
            yield unicodedata.normalize("NFC", line.removeprefix("\ufeff"))
    except UnicodeError as error:
        raise WarpeditError(f'{origin} is not UTF-8 text. Save it as UTF-8; in Excel, as "CSV UTF-8".') from error
    finally:
        if text is not stream and not stream.closed:
            text.detach()


def is_open_file(value: Any) -> bool:
    return callable(getattr(value, "read", None)) or callable(getattr(stream_of(value), "read", None))


def stream_of(file: Any) -> Any:
    """Starlette and Django keep it in `file`, and Werkzeug in `stream`. Starlette's own `read` is a coroutine."""
    inner = (getattr(file, attribute, None) for attribute in ("file", "stream"))
    return next((stream for stream in inner if hasattr(stream, "read")), file)


def name_of(file: Any) -> str | None:
    """An upload's `name` may be that of its form field, so `filename` comes first."""
    name = file.filename if hasattr(file, "filename") else getattr(file, "name", None)
    return os.fsdecode(name) if name and isinstance(name, (str, bytes, os.PathLike)) else None


def contents_of(file: Any) -> bytes:
    """All of it, even if it was just written or read. It stays open, and where it was."""
    stream = stream_of(file)
    if isinstance(stream, io.TextIOBase):
        raise WarpeditError('it is open as text; open it with "rb"')
    try:
        if getattr(stream, "seekable", bool)():
            with _POSITION:
                position = stream.tell()
                stream.seek(0)
                data = _bounded(stream)
                stream.seek(position)
        else:
            data = _bounded(stream)
    except (OSError, ValueError, TypeError) as error:  # closed, write-only or asynchronous
        raise WarpeditError(f"it cannot be read: {error}") from error
    if len(data) > MAX_FILE_BYTES:
        raise WarpeditError(f"it is past the limit of {MAX_FILE_BYTES >> 30} GiB for an open file; give its path")
    return data


def _bounded(stream: Any) -> bytes:
    data = bytearray()
    while len(data) <= MAX_FILE_BYTES and (chunk := stream.read(2**20)):
        data += chunk
    return bytes(data)


class Spool:
    """A nameless temporary file for bytes that can be read only once. Put all first; then any thread may read."""

    def put(self, data: bytes) -> Callable[[], bytes]:
        start = self._file.tell()
        self._file.write(data)
        return partial(self._get, start, len(data))

    def _get(self, start: int, length: int) -> bytes:
        return self._view[start : start + length] if length else b""

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(prefix="warpedit-")  # noqa: SIM115 (it lives as long as its items)
        weakref.finalize(self, file.close)
        return file

    @cached_property
    def _view(self) -> mmap.mmap:
        self._file.flush()
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)


def is_archive(name: str) -> bool:
    return name.lower().endswith(_ARCHIVE_SUFFIXES)


def open_archive(source: Path | IO[bytes], origin: str) -> Folder:
    """A zip is read in place. A tar, which cannot be, is copied once into a nameless temporary file."""
    root = _Archive(origin)
    try:
        if is_archive(origin) and suffix_of(origin) != ".zip":
            _read_tar(source, root)
        else:
            _read_zip(source, root)
    except WarpeditError:
        raise
    except UnicodeDecodeError as error:
        raise WarpeditError(f"The file names in {origin} are not in UTF-8. {_UNPACK}") from error
    except Exception as error:  # each compression reports damage with its own exception type
        raise WarpeditError(f"{origin} is damaged, incomplete or not an archive: {error}") from error
    return root


def folder_of(files: Mapping[str, bytes], origin: str) -> Folder:
    """Files in memory, by their relative paths, which are also what messages call them."""
    root = _Archive(origin, prefix="")
    for name, data in files.items():
        root.add(root.admit(name, len(data)), partial(bytes, data))
    return root


class _Packed(Folder):
    """A folder in an archive. `tree` maps a name to another tree, or to the function that reads that file."""

    in_archive = True

    def __init__(self, path: str, tree: dict[str, Any], above: Folder | None) -> None:
        self.path = path
        self.name = posixpath.basename(path)
        self.prefix = f"{path}/"
        self.tree = tree
        self._above = above

    def path_of(self, name: str) -> str:
        return self.prefix + name

    @property
    def parent(self) -> Folder:
        return self._above or self

    @property
    def identity(self) -> str:
        return self.path

    def inside(self, name: str) -> Folder:
        return _Packed(self.path_of(name), self.tree[name], self)

    def find(self, relative: str) -> File | None:
        *folders, name = posixpath.normpath(relative).split("/")
        here: Any = self
        for step in folders:
            if step != ".." and not isinstance(here.tree.get(step), dict):
                return None
            here = here.parent if step == ".." else here.inside(step)
        return File(here, name) if callable(here.tree.get(name)) else None

    def is_special(self, name: str) -> bool:
        return False

    def open(self, name: str) -> IO[bytes]:
        return io.BytesIO(self.fetch(name))

    def fetch(self, name: str) -> bytes:
        try:
            return self.tree[name]()
        except Exception as error:  # as in `open_archive`
            raise WarpeditError(f"{name} cannot be unpacked: {error}") from error

    def _entries(self) -> Iterator[tuple[str, bool]]:
        return ((name, isinstance(entry, dict)) for name, entry in self.tree.items())


class _Archive(_Packed):
    """The top folder of an archive, which is checked against the limits as it is filled."""

    def __init__(self, origin: str, prefix: str | None = None) -> None:
        super().__init__(origin, {}, None)
        self.prefix = self.prefix if prefix is None else prefix
        self._count = 0
        self._bytes = 0

    def admit(self, name: str, size: int) -> list[str]:
        """The parts of a member's name. Windows tools separate them with backslashes."""
        parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".")]
        self._count += 1
        self._bytes += size
        if ".." in parts:
            raise WarpeditError(f"{self} holds {name!r}, which points outside it. Pack it again without that.")
        if len(parts) > MAX_FOLDER_DEPTH:
            raise WarpeditError(f"{self} is nested past the limit of {MAX_FOLDER_DEPTH} folders. Flatten it.")
        if self._count > MAX_ARCHIVE_FILES:
            raise WarpeditError(f"{self} is past the limit of {MAX_ARCHIVE_FILES:,} files. {_UNPACK}")
        if size > MAX_FILE_BYTES:
            raise WarpeditError(f"{name!r} in {self} is past the limit of {MAX_FILE_BYTES >> 30} GiB. {_UNPACK}")
        if self._bytes > MAX_ARCHIVE_BYTES:
            raise WarpeditError(f"{self} unpacks past the limit of {MAX_ARCHIVE_BYTES >> 30} GiB. {_UNPACK}")
        return parts

    def add(self, parts: list[str], read: Callable[[], bytes] | None) -> None:
        """`read` is None for a folder."""
        here = self.tree
        for part in parts if read is None else parts[:-1]:
            here = here.setdefault(part, {})
            if not isinstance(here, dict):
                raise WarpeditError(f"{self} holds a file and a folder called {part!r}. Pack it again.")
        if read is not None and parts and here.setdefault(parts[-1], read) is not read:
            raise WarpeditError(f"{self} holds {'/'.join(parts)!r} twice. Pack it again.")


def _read_zip(source: Path | IO[bytes], root: _Archive) -> None:
    archive = zipfile.ZipFile(source, metadata_encoding="utf-8")  # macOS writes UTF-8 without saying so
    lock = threading.Lock()

    def read(member: zipfile.ZipInfo) -> bytes:
        with lock, archive.open(member) as file:
            return file.read(member.file_size)  # never more than was declared and checked

    for member in archive.infolist():
        if member.flag_bits & 1:
            raise WarpeditError(f"{root} needs a password. {_UNPACK}")
        parts = root.admit(member.filename, member.file_size)
        root.add(parts, None if member.filename.endswith(("/", "\\")) else partial(read, member))


def _read_tar(source: Path | IO[bytes], root: _Archive) -> None:
    spool = Spool()
    kept: dict[str, Callable[[], bytes]] = {}
    given: dict[str, Any] = {"name" if isinstance(source, Path) else "fileobj": source}
    with tarfile.open(**given, encoding="utf-8") as archive:
        for member in archive:
            parts = root.admit(member.name, member.size)
            if member.isdir():
                root.add(parts, None)
            elif member.islnk() and member.linkname in kept:
                root.add(parts, kept[member.linkname])
            elif member.isfile() and (data := archive.extractfile(member)):
                kept[member.name] = spool.put(data.read())
                root.add(parts, kept[member.name])
            else:
                raise WarpeditError(f"{root} holds {member.name!r}, which is a link or a device. {_UNPACK}")
