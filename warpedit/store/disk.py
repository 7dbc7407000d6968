"""What the store asks of a file system: whole writes, reads that outlive a deletion, and scratch folders."""

import ctypes
import errno
import mmap
import os
import re
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from filelock import FileLock
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

PARTIAL = r"\.partial-[0-9a-f]{32}"
_SCRATCH = re.compile(r"(\.warpedit-[0-9a-f]{32})(\.lock)?")
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EISDIR)
_SMALLEST_MAPPED = 2**15  # bytes; a smaller file is cheaper to copy
_MOST_MAPPED = 20_000  # files; Linux gives a process 65,530 mappings for everything

Content = Any  # bytes, or a read-only mapping of a file: `bytes(content)` reads either

_mappings: weakref.WeakValueDictionary[int, Content] = weakref.WeakValueDictionary()

# Windows refuses to replace, delete or open a file for as long as another process has it open.
patiently = retry(
    retry=retry_if_exception_type(PermissionError),
    wait=wait_exponential(multiplier=0.01),
    stop=stop_after_attempt(9),
    reraise=True,
)


def write_atomically(path: Path, data: bytes, *, sync: bool = True, durable: bool = True) -> None:
    """Write a file so that a crash leaves the old content or the new.

    Args:
        path: The file, in a folder that exists.
        data: Its new content.
        sync: Whether to sync the folder too. A caller that writes many files does that once, itself.
        durable: Whether to wait for the disk. Without that, a power cut may leave a damaged file.
    """
    partial = path.with_name(f".partial-{uuid.uuid4().hex}")
    try:
        with partial.open("xb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        patiently(partial.replace)(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    if sync:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Make the renames in a folder durable, where that can be done. Windows and WSL's shares cannot."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def sizes_in(folder: Path) -> dict[str, int]:
    """The size of each plain file in a folder, which need not exist."""
    sizes = {}
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):  # another process is pruning
                if entry.is_file(follow_symlinks=False):
                    sizes[entry.name] = entry.stat().st_size
    return sizes


def held(path: Path) -> Content:
    """A file's content, in a form that stays readable if the file is deleted, and that keeps no file open."""
    with path.open("rb") as file:
        return _mapped(file) or file.read()


def spilled(data: bytes) -> Content:
    """`data`, moved out of memory into a file with no name, which the system frees however the process ends."""
    if len(data) < _SMALLEST_MAPPED:
        return data
    with suppress(OSError), tempfile.TemporaryFile() as file:
        file.write(data)
        file.flush()
        return _mapped(file) or data
    return data


def _mapped(file: IO[bytes]) -> Content | None:
    """Python's own `mmap` keeps a descriptor for each file, and a long history has more files than are allowed."""
    size = os.fstat(file.fileno()).st_size
    if os.name != "posix" or size < _SMALLEST_MAPPED or len(_mappings) >= _MOST_MAPPED:
        return None
    address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == ctypes.c_void_p(-1).value:
        return None
    content = (ctypes.c_char * size).from_address(address)
    weakref.finalize(content, _libc().munmap, address, size).atexit = False
    _mappings[address] = content
    return content


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


@contextmanager
def scratch_folder(home: Path | None = None) -> Iterator[Path]:
    """A folder that is deleted after the block or, if the process is killed, by the next one made beside it.

    Args:
        home: The folder to make it in, whose permissions it then inherits, so that files can be moved out of it.
            By default it is a private folder among the system's temporary files.
    """
    sweep_scratch(home)
    folder = (home or Path(tempfile.gettempdir())) / f".warpedit-{uuid.uuid4().hex}"
    with _owning(folder):
        folder.mkdir(mode=0o777 if home else 0o700)
        yield folder


def abandoned_scratch(home: Path | None = None) -> Iterator[Path]:
    """The scratch folders in `home` whose processes have died. Each is deleted when the caller moves on."""
    home = home or Path(tempfile.gettempdir())
    names = set()
    with suppress(OSError), os.scandir(home) as entries:
        names = {match[1] for entry in entries if (match := _SCRATCH.fullmatch(entry.name))}
    for name in names:
        folder = home / name
        with suppress(OSError):  # it is in use, or another user's
            if not folder.is_symlink() and not folder.with_suffix(".lock").is_symlink():
                with _owning(folder):
                    yield folder


def sweep_scratch(home: Path | None = None) -> None:
    """Delete what killed processes left in `home`, or among the system's temporary files."""
    for _ in abandoned_scratch(home):
        pass


@contextmanager
def _owning(folder: Path) -> Iterator[None]:
    """Lock a scratch folder, and delete it afterwards. The system drops the lock of a process that dies."""
    marker = folder.with_suffix(".lock")
    lock = FileLock(marker, timeout=0)
    lock.acquire()
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()
        with suppress(OSError):
            marker.unlink()
