"""A manifest and its files, and the one way in which they reach a disk.

Files never change. So a save writes the new files beside the old ones and then renames the manifest into place:
a crash at any point leaves one of two whole states, and readers need no lock.
"""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from warpedit.catalogue.examples import ID_LENGTH
from warpedit.errors import WarpeditError
from warpedit.store.disk import PARTIAL, patiently, sizes_in, sweep_scratch, sync_folder, write_atomically
from warpedit.store.files import Files, check_json_size, damaged, missing
from warpedit.store.library_cache import erase_from_libraries
from warpedit.store.local import LOCAL, WEIGHTS, unwanted_in
from warpedit.store.manifest import MANIFEST, STATE, STORED_NAME, Manifest, Session, Setup, Stored, read_manifest

logger = logging.getLogger(__name__)

_LOCK = ".lock"
_OURS = re.compile(f"{PARTIAL}|{STORED_NAME}|{WEIGHTS}")

_last_read: dict[bytes, Manifest] = {}  # one entry, so that a save need not parse what it has just read or written


class Workspace:
    """Immutable: a new session gives a new workspace, over the same `files`."""

    def __init__(self, manifest: Manifest, files: Files) -> None:
        self.manifest = manifest
        self.files = files
        files.users.add(self)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Workspace":
        """The workspace in a folder, as it was at one moment, whatever another process is doing to it."""
        folder = Path(path).expanduser().absolute()
        if not folder.is_dir():
            raise WarpeditError(f"No such folder: {path}. `warpedit init` creates a workspace.")
        while manifest := _manifest_in(folder):
            workspace = cls(manifest, Files(folder))
            try:
                workspace._hold(folder)
                return workspace
            except WarpeditError:
                if _manifest_in(folder) == manifest:  # or else a prune has just replaced those files
                    raise
        raise WarpeditError(f"{path} is not a workspace: it has no {MANIFEST}. `warpedit init` creates one.")

    def _hold(self, folder: Path) -> None:
        sizes = sizes_in(folder / STATE)
        for name, stored in self.listed.items():
            if name not in sizes:
                raise missing(folder / STATE / name)
            if sizes[name] != stored.size:
                raise damaged(folder / STATE / name)
        try:
            self.files.hold(folder, self.listed)
        except FileNotFoundError as error:
            raise missing(Path(error.filename)) from error
        self.mark_stored()

    def mark_stored(self) -> None:
        """Note that a folder or a repo holds these sessions."""
        self.files.stored_sessions.update(session.id for session in self.manifest.sessions)

    @property
    def unsaved_sessions(self) -> list[int]:
        return [session.number for session in self.manifest.sessions if session.id not in self.files.stored_sessions]

    @cached_property
    def listed(self) -> dict[str, Stored]:
        return self.manifest.files()

    @property
    def current(self) -> Session:
        return self.manifest.sessions[-1]

    def session(self, number: int) -> Session:
        if not 0 <= number <= self.current.number:
            raise WarpeditError(f"There is no session {number}. Sessions run from 0 to {self.current.number}.")
        if not self.manifest.sessions[number].state:
            raise WarpeditError(f"Session {number} was pruned. The oldest that is kept is {self.manifest.kept[0]}.")
        return self.manifest.sessions[number]

    def stored(self, name: str) -> Stored:
        """A file of the manifest, or one that was just put."""
        if found := self.listed.get(name) or self.files.made.get(name):
            return found
        raise WarpeditError(f"The workspace is damaged: it needs {name}, which {MANIFEST} does not list.")

    def read_json(self, name: str) -> Any:
        return self.files.read_json(self.stored(name))

    def appended(self, needs: Iterable[str], fields: Mapping[str, Any], new_setup: Setup | None = None) -> "Workspace":
        """With one more session, which has these `fields` and `needs` the files of these names."""
        setups = [*self.manifest.setups, *filter(None, [new_setup])]
        sessions = self.manifest.sessions
        fields = {
            "setup": len(setups) - 1 if new_setup else self.current.setup,
            "white": sessions[-1].white if sessions else 0,
            **fields,
            "id": "",
            "number": len(sessions),
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "files": [self.stored(name) for name in dict.fromkeys(needs) if name not in self.listed],
        }
        session = Session(**fields)
        chain = [sessions[-1].id if sessions else "", session.model_dump(mode="json")]
        session = session.model_copy(update={"id": hashlib.sha256(json.dumps(chain).encode()).hexdigest()[:16]})
        return Workspace(Manifest(setups=setups, sessions=[*sessions, session]), self.files)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write to a new folder, or bring a folder with an earlier state of this history up to date."""
        folder = Path(path).expanduser().absolute()
        if not (folder / MANIFEST).exists():
            check_vacant(path)
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            there = _manifest_in(folder)
            if there and not self.manifest.continues(there):
                raise WarpeditError(
                    f"{path} holds sessions that this model lacks, and saving would lose them. "
                    "Load it again and repeat the change, or use another folder."
                )
            if there and there.kept[0] > self.manifest.kept[0]:
                raise WarpeditError(
                    f"{path} has been pruned, and saving would bring back what was dropped. "
                    "Load it again and repeat the change, or use another folder."
                )
            (folder / STATE).mkdir(exist_ok=True)
            manifest = self._keeping_withheld(there) if there else self.manifest
            self._write(folder, manifest, there)
            written = manifest.files()
            self.files.hold(folder, {name: stored for name, stored in self.listed.items() if name in written})
            self.mark_stored()

    def _keeping_withheld(self, there: Manifest) -> Manifest:
        """The manifest to save over `there`. What a push left out stays, so that a `forget` can still be undone."""
        ours = self.manifest
        new = ours.sessions[len(there.sessions) :]
        lacking = any(ours.sessions[one.number].withheld and not one.withheld for one in there.sessions)
        if not lacking or ours.kept[0] != there.kept[0] or any(session.erases for session in new):
            return ours
        if not new:
            return there
        saved = there.files()
        needed = ours.up_to(new[0].number).files()
        first = new[0].model_copy(update={"files": [stored for name, stored in needed.items() if name not in saved]})
        return Manifest(setups=ours.setups, sessions=[*there.sessions, first, *new[1:]])

    def _write(self, folder: Path, manifest: Manifest, there: Manifest | None) -> None:
        saved = there.files() if there else {}
        listed = manifest.files()
        sizes = sizes_in(folder / STATE)
        for name, stored in listed.items():
            if name not in saved or sizes.get(name) != stored.size:
                write_atomically(folder / STATE / name, self.files.read(stored), sync=False)
        sync_folder(folder / STATE)  # those renames must be on disk before the manifest's is
        if there and (saved.keys() - listed.keys() or manifest is not self.manifest):
            self.files.local.pass_on_sources(folder, _digests_of(folder, saved), _digests_of(folder, listed))
        self.files.local.save_sources(folder, listed)
        if erasing := [one for one in manifest.sessions[len(there.sessions) if there else 0 :] if one.erases]:
            # A session that was pulled does not say what it erased, but the files that it replaces do.
            digests = set().union(*_digests_of(folder, saved).values())
            digests = digests.difference(*_digests_of(folder, listed).values())
            erase_from_libraries(folder, digests.union(*(self.files.erased.get(one.id, ()) for one in erasing)))
        data = manifest.to_bytes()
        _remember(data, manifest)
        write_atomically(folder / MANIFEST, data)


def check_vacant(path: str | os.PathLike[str]) -> None:
    """Refuse a folder that holds anything but the remains of an interrupted first save."""
    folder = Path(path).expanduser()
    if (folder / MANIFEST).exists():
        raise WarpeditError(f"{path} is already a workspace. Choose another folder, or delete this one.")
    if folder.exists() and not (folder.is_dir() and all(map(_is_ours, folder.iterdir()))):
        raise WarpeditError(f"{path} exists and is not empty. Choose a new or empty folder.")


@contextmanager
def locked(path: str | os.PathLike[str]) -> Iterator[None]:
    """Hold the workspace against other writers. The system drops the lock if the process dies.

    Every writer tidies the folder as it leaves, whether it saved, failed or had nothing to do. So what a killed
    one left undone is finished by the next.
    """
    folder = Path(path).expanduser().resolve()
    lock = FileLock(folder / _LOCK, is_singleton=True)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        logger.warning("Waiting for another command to finish with %s", path)
        lock.acquire()
    try:
        yield
    finally:
        try:
            if lock.lock_counter == 1:
                _sweep(folder)
        finally:
            lock.release()


def _manifest_in(folder: Path) -> Manifest | None:
    path = folder / MANIFEST
    for link in (path, folder / STATE, folder / LOCAL):
        if link.is_symlink():
            raise WarpeditError(f"{link} is a link. A workspace must hold its own files: copy them in.")
    if not path.is_file():
        return None
    check_json_size(path, path.stat().st_size)
    data = patiently(path.read_bytes)()
    return _last_read.get(data) or _remember(data, read_manifest(data, str(path)))


def _remember(data: bytes, manifest: Manifest) -> Manifest:
    _last_read.clear()
    _last_read[data] = manifest
    return manifest


def _sweep(folder: Path) -> None:
    """Delete what was pruned or erased, and what a failed or killed change left behind."""
    sweep_scratch()
    try:
        unwanted = _unwanted(folder)
    except (WarpeditError, OSError, SafetensorError):  # in a damaged workspace, any file may be what saves it
        return
    for path in unwanted:
        try:
            patiently(path.unlink)(missing_ok=True)
        except OSError as error:
            logger.warning("%s could not be deleted (%s). The next change will try again.", path, error.strerror)


def _unwanted(folder: Path) -> list[Path]:
    manifest = _manifest_in(folder)
    listed = manifest.files() if manifest else {}
    unlisted = [folder / STATE / name for name in sizes_in(folder / STATE).keys() - listed.keys()]
    ours = [path for path in [*folder.glob(".partial-*"), *unlisted] if _OURS.fullmatch(path.name)]

    def example_ids() -> set[str]:
        return {digest[:ID_LENGTH] for name in listed for digest in _digests_in(folder / STATE / name)}

    return ours + unwanted_in(folder, listed, example_ids)


def _digests_of(folder: Path, names: Iterable[str]) -> dict[str, list[str]]:
    """The hashes of the inputs in each of these state files that has some and can be read."""
    found = {}
    for name in names:
        with suppress(OSError, SafetensorError):
            found[name] = _digests_in(folder / STATE / name)
    return {name: digests for name, digests in found.items() if digests}


def _digests_in(path: Path) -> list[str]:
    return _read_digests(path) if path.name.startswith("examples-") else []


@lru_cache(4096)
def _read_digests(block: Path) -> list[str]:
    with safe_open(block, "np") as file:
        return [digest.tobytes().hex() for digest in file.get_tensor("digests")]


def _is_ours(path: Path) -> bool:
    if path.name in (STATE, LOCAL):
        return path.is_dir() and all(map(_is_ours, path.iterdir()))
    return path.name in (_LOCK, ".DS_Store") or bool(_OURS.fullmatch(path.name))
