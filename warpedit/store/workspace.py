"""A manifest and its files, and the one way in which they reach a disk.

History only grows, and files never change. So a save writes the new files beside the old ones and then
renames the manifest into place: a crash at any point leaves one of two whole states, and readers need no lock.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from warpedit.errors import WarpeditError
from warpedit.limits import MAX_JSON_BYTES
from warpedit.store.manifest import MANIFEST, STATE, STORED_NAME, Manifest, Session, Stored, read_manifest

logger = logging.getLogger(__name__)

_LOCK = ".lock"
_PARTIAL = r"\.partial-[0-9a-f]{32}"


class Files:
    """Stored files: those of the folder that was opened, and new ones in a scratch folder until they are saved."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folders = [folder] if folder else []  # a save adds its own, so either copy may be deleted
        self._fresh: set[str] = set()

    @cached_property
    def _scratch(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="warpedit-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder

    def put(self, role: str, suffix: str, data: bytes) -> Stored:
        digest = hashlib.sha256(data).hexdigest()
        stored = Stored(name=f"{role}-{digest[:16]}.{suffix}", sha256=digest, size=len(data))
        if stored.name not in self._fresh:
            (self._scratch / stored.name).write_bytes(data)
            self._fresh.add(stored.name)
        return stored

    def put_json(self, role: str, value: Any) -> Stored:
        return self.put(role, "json", json.dumps(value).encode())

    def path(self, stored: Stored) -> Path:
        """Where the file is, after checking that it is there and has its size."""
        folders = [self._scratch] if stored.name in self._fresh else self.folders
        path = next((f for f in folders if (f / stored.name).exists()), folders[0]) / stored.name
        if path.is_symlink() or not path.is_file():
            raise WarpeditError(f"{path} is missing, or is not a plain file. Restore it, or pull again.")
        if path.stat().st_size != stored.size:
            raise _damaged(path)
        return path

    def verified(self, stored: Stored) -> Path:
        path = self.path(stored)
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != stored.sha256:
                raise _damaged(path)
        return path

    def read(self, stored: Stored) -> bytes:
        path = self.path(stored)
        data = path.read_bytes()
        if hashlib.sha256(data).hexdigest() != stored.sha256:
            raise _damaged(path)
        return data

    def read_json(self, stored: Stored) -> Any:
        _check_json_size(self.path(stored))
        try:
            return json.loads(self.read(stored))
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise _damaged(self.path(stored)) from error


class Workspace:
    def __init__(self, manifest: Manifest, files: Files) -> None:
        self.manifest, self.files = manifest, files

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Workspace":
        folder = Path(path).expanduser()
        if not folder.is_dir():
            raise WarpeditError(f"No such folder: {path}. `warpedit init` creates a workspace.")
        if (manifest := _manifest_in(folder)) is None:
            raise WarpeditError(f"{path} is not a workspace: it has no {MANIFEST}. `warpedit init` creates one.")
        files = Files(folder.absolute() / STATE)
        for stored in manifest.files().values():
            files.path(stored)
        return cls(manifest, files)

    @property
    def current(self) -> Session:
        return self.manifest.sessions[-1]

    def session(self, number: int) -> Session:
        if not 0 <= number <= self.current.number:
            raise WarpeditError(f"There is no session {number}. Sessions run from 0 to {self.current.number}.")
        return self.manifest.sessions[number]

    def append(self, session: Session) -> None:
        self.manifest = Manifest(setup=self.manifest.setup, sessions=[*self.manifest.sessions, session])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write to a new folder, or bring a folder with an earlier state of this history up to date."""
        folder = Path(path).expanduser()
        if not (folder / MANIFEST).exists():
            check_vacant(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            there = _manifest_in(folder)
            if there and not self.manifest.continues(there):
                raise WarpeditError(
                    f"{path} holds sessions that this model lacks, and saving would lose them. "
                    "Load it again and repeat the change, or use another folder."
                )
            (folder / STATE).mkdir(exist_ok=True)
            try:
                saved = there.files() if there else {}
                for name, stored in self.manifest.files().items():
                    if name not in saved or not _intact(Files(folder / STATE), stored, name in self._needed):
                        write_atomically(folder / STATE / name, self.files.read(stored))
                write_atomically(folder / MANIFEST, self.manifest.to_bytes())
            finally:
                _sweep(folder)
        if folder.absolute() / STATE not in self.files.folders:
            self.files.folders.append(folder.absolute() / STATE)

    @property
    def _needed(self) -> dict[str, Stored]:
        return self.manifest.files([self.current])


def check_vacant(path: str | os.PathLike[str]) -> None:
    """Refuse a folder that holds anything but the remains of an interrupted first save."""
    folder = Path(path).expanduser()
    if (folder / MANIFEST).exists():
        raise WarpeditError(f"{path} is already a workspace. Choose another folder, or delete this one.")
    if folder.exists() and not (folder.is_dir() and all(map(_is_ours, folder.iterdir()))):
        raise WarpeditError(f"{path} exists and is not empty. Choose a new or empty folder.")


@contextmanager
def locked(path: str | os.PathLike[str]) -> Iterator[None]:
    """Hold the workspace against other writers. The system drops the lock if the process dies."""
    lock = FileLock(Path(path).expanduser().resolve() / _LOCK, is_singleton=True)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        logger.warning("Waiting for another command to finish with %s", path)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _manifest_in(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    for link in (path, folder / STATE):
        if link.is_symlink():
            raise WarpeditError(f"{link} is a link. A workspace must hold its own files: copy them in.")
    if not path.is_file():
        return None
    _check_json_size(path)
    return read_manifest(path.read_bytes(), str(path))


def _intact(files: Files, stored: Stored, thoroughly: bool) -> bool:
    with suppress(WarpeditError):
        return bool(files.verified(stored) if thoroughly else files.path(stored))
    return False


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f".partial-{uuid.uuid4().hex}")
    with partial.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
    if os.name == "posix":  # the rename must be on disk before the next one is
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _sweep(folder: Path) -> None:
    """Delete what an interrupted or failed save left behind."""
    manifest = _manifest_in(folder)
    wanted = manifest.files() if manifest else {}
    for path in [*folder.glob(".partial-*"), *(folder / STATE).iterdir()]:
        if path.name not in wanted and re.fullmatch(f"{_PARTIAL}|{STORED_NAME}", path.name):
            path.unlink()


def _is_ours(path: Path) -> bool:
    if path.name == STATE:
        return path.is_dir() and all(map(_is_ours, path.iterdir()))
    return path.name in (_LOCK, ".DS_Store") or bool(re.fullmatch(f"{_PARTIAL}|{STORED_NAME}", path.name))


def _check_json_size(path: Path) -> None:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise WarpeditError(f"{path} is past the limit of {MAX_JSON_BYTES // 2**20} MiB for a JSON file.")


def _damaged(path: Path) -> WarpeditError:
    return WarpeditError(f"{path} is damaged: it is not the file that was saved. Restore it, or pull again.")
