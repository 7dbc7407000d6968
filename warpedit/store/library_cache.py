"""WORK/local/library: the vectors of libraries' inputs, so that each is computed once.

No manifest lists these files, so they are never pushed, and any of them may be deleted. Each holds a few hundred
vectors, with the hash of each input's content and its stamp, such as a hash of its file's path, size and times.
"""

import hashlib
import logging
import uuid
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from warpedit.store.disk import write_atomically

logger = logging.getLogger(__name__)

_FOLDER = Path("local", "library")


class Entry(NamedTuple):
    stamp: str  # "" for an image in memory
    digest: str
    vector: np.ndarray


class LibraryCache:
    """One library's vectors from one encoder. Other libraries' vectors of the same inputs are used too.

    Args:
        workspace: Its folder, or None to keep nothing on disk.
        library: Any name that tells this library from others.
        encoder: Any name that changes when the encoder does.
    """

    def __init__(self, workspace: Path | None, library: str, encoder: str) -> None:
        self._folder = None if workspace is None else _folder_in(workspace)
        self._library = short_hash(library)
        self._encoder = short_hash(encoder)
        self._by_stamp: dict[str, Entry] = {}
        self._by_digest: dict[str, Entry] = {}
        self._stored: set[tuple[str, str]] = set()
        for path in self._files("*", self._encoder):
            entries = _read(path)
            if not entries:
                with suppress(OSError):
                    path.unlink()
            self.remember(entries)
            if path.name.startswith(self._library):
                self._stored.update((entry.stamp, entry.digest) for entry in entries)

    def remember(self, entries: Sequence[Entry]) -> None:
        """Hold these entries in memory."""
        self._by_stamp.update((entry.stamp, entry) for entry in entries if entry.stamp)
        self._by_digest.update((entry.digest, entry) for entry in entries)

    def with_stamp(self, stamp: str) -> Entry | None:
        return self._by_stamp.get(stamp)

    def with_digest(self, digest: str) -> Entry | None:
        return self._by_digest.get(digest)

    def store(self, entries: Sequence[Entry]) -> None:
        """Write those of `entries` that this library's files lack. Failing to costs only time."""
        self.remember(entries)
        fresh = {(entry.stamp, entry.digest): entry for entry in entries}
        fresh = {key: entry for key, entry in fresh.items() if key not in self._stored}
        if not fresh or self._folder is None:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            name = f"{self._library}-{self._encoder}-{uuid.uuid4().hex}.safetensors"
            _write(self._folder / name, list(fresh.values()))
            self._stored.update(fresh)
        except OSError as error:
            logger.warning("The library's vectors cannot be kept in %s: %s", self._folder, error.strerror)
            self._folder = None

    def keep_only(self, entries: Sequence[Entry] | None) -> None:
        """Drop this library's vectors from other encoders and, if `entries` are given, those of other inputs."""
        wanted = self._stored if entries is None else {(entry.stamp, entry.digest) for entry in entries}
        with suppress(OSError):
            for path in self._files(self._library, "*"):
                if not path.name.startswith(f"{self._library}-{self._encoder}"):
                    path.unlink(missing_ok=True)
                elif not self._stored <= wanted:
                    _filter(path, lambda entry: (entry.stamp, entry.digest) in wanted)

    def _files(self, library: str, encoder: str) -> list[Path]:
        return [] if self._folder is None else sorted(self._folder.glob(f"{library}-{encoder}-*.safetensors"))


def erase_from_libraries(workspace: Path, digests: Collection[str]) -> None:
    """Take the inputs that have these hashes out of every library's vectors in the folder `workspace`."""
    unwanted = set(digests)
    folder = _folder_in(workspace)
    if not unwanted or folder is None:
        return
    for path in sorted(filter(Path.is_file, folder.glob("*"))):
        _filter(path, lambda entry: entry.digest not in unwanted)


def digests_in_libraries(workspace: Path) -> set[str]:
    """The hashes of the inputs whose vectors some library keeps in the folder `workspace`."""
    folder = _folder_in(workspace)
    paths = filter(Path.is_file, folder.glob("*")) if folder else ()
    return {entry.digest for path in paths for entry in _read(path)}


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]


def _folder_in(workspace: Path) -> Path | None:
    """None for a link, since files are deleted there."""
    return None if (workspace / _FOLDER).is_symlink() else workspace / _FOLDER


def _filter(path: Path, wanted: Callable[[Entry], bool]) -> None:
    """A file that cannot be read, such as one whose writer was killed, is deleted."""
    entries = _read(path)
    kept = [entry for entry in entries if wanted(entry)]
    if not kept:
        path.unlink(missing_ok=True)
    elif len(kept) < len(entries):
        _write(path, kept)


def _read(path: Path) -> list[Entry]:
    """No entries, if the file is damaged or gone."""
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata()
            vectors = file.get_tensor("vectors")
        if metadata["checksum"] != _checksum(vectors):
            return []
        return [
            Entry(*one)
            for one in zip(metadata["stamps"].split(","), metadata["digests"].split(","), vectors, strict=True)
        ]
    except (OSError, SafetensorError, KeyError, TypeError, ValueError):
        return []


def _write(path: Path, entries: Sequence[Entry]) -> None:
    vectors = np.stack([entry.vector for entry in entries])
    metadata = {
        "stamps": ",".join(entry.stamp for entry in entries),
        "digests": ",".join(entry.digest for entry in entries),
        "checksum": _checksum(vectors),
    }
    write_atomically(path, save({"vectors": vectors}, metadata), sync=False, durable=False)


def _checksum(vectors: np.ndarray) -> str:
    return hashlib.sha256(vectors.tobytes()).hexdigest()
