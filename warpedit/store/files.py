"""Files named by their content: where each one is, and whether it is whole."""

import hashlib
import json
import os
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from warpedit.errors import WarpeditError
from warpedit.limits import MAX_JSON_BYTES
from warpedit.store.disk import Content, held, spilled
from warpedit.store.local import Local
from warpedit.store.manifest import STATE, Stored

_MOST_COPIED = 2**28  # bytes that one call of `hold` reads into memory, where files cannot be mapped


class Files:
    """The files of the folders that were opened or saved to, and new ones that no folder has yet.

    Every file's content is also held, at little cost in memory. So an editor goes on working when another process
    prunes its workspace, or the folder is deleted.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.folders = [folder] if folder else []  # a save adds its own, so either copy may be deleted
        self.local = Local(self.folders)
        self.made: dict[str, Stored] = {}
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()  # the workspaces over these files that are in use
        self.stored_sessions: set[str] = set()  # the ids of those that a folder or a repo was seen to hold
        self.erased: dict[str, set[str]] = {}  # the hashes of what was erased, by the id of the session that did it
        self._unsaved: set[str] = set()
        self._held: dict[str, Content] = {}

    def put(self, role: str, suffix: str, data: bytes) -> Stored:
        """Name `data` after its content, and keep it for the next save."""
        digest = hashlib.sha256(data).hexdigest()
        stored = Stored(name=f"{role}-{digest[:16]}.{suffix}", sha256=digest, size=len(data))
        if stored.name not in self._unsaved:
            self._held[stored.name] = spilled(data)
            self._unsaved.add(stored.name)
        self.made[stored.name] = stored
        return stored

    def put_json(self, role: str, value: Any) -> Stored:
        return self.put(role, "json", json.dumps(value, separators=(",", ":")).encode())

    def hold(self, folder: Path, listed: Mapping[str, Stored]) -> None:
        """Hold the `listed` files from `folder`, newest first. Raises `FileNotFoundError` if one is gone."""
        if folder not in self.folders:
            self.folders.append(folder)
        room = _MOST_COPIED
        for name in reversed(list(listed)):
            if name in self._held and name not in self._unsaved:
                continue
            if os.name == "posix" or listed[name].size <= room:
                self._held[name] = held(folder / STATE / name)
                room -= listed[name].size
            else:
                self._held.pop(name, None)
            self._unsaved.discard(name)
        self.local.hold(folder, listed)

    def release(self, folder: Path, saved: Mapping[str, Stored]) -> None:
        """Let go of what was pruned from `folder`, unless a copy of the editor still has it."""
        users = list(self.users)
        for name in self._held.keys() - saved.keys() - self._unsaved:
            if not any(name in user.listed for user in users):
                self._held.pop(name, None)

    def read(self, stored: Stored) -> bytes:
        """A file's content, checked against its hash."""
        path, data = self._find(stored)
        if hashlib.sha256(data).hexdigest() != stored.sha256:
            raise damaged(path)
        return data

    def verified(self, stored: Stored) -> Stored:
        """`stored`, once its file has been found whole."""
        self.read(stored)
        return stored

    def read_json(self, stored: Stored) -> Any:
        check_json_size(stored.name, stored.size)
        try:
            return json.loads(self.read(stored))
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise damaged(stored.name) from error

    def _find(self, stored: Stored) -> tuple[Path, bytes]:
        path = Path(stored.name)
        for folder in [] if stored.name in self._unsaved else self.folders:
            path = folder / STATE / stored.name
            with suppress(FileNotFoundError):
                if path.is_file() and not path.is_symlink():
                    with path.open("rb") as file:
                        return path, file.read(stored.size + 1)
        if (content := self._held.get(stored.name)) is None:
            raise missing(path)
        return path, bytes(content)


def check_json_size(path: Path | str, size: int) -> None:
    if size > MAX_JSON_BYTES:
        raise WarpeditError(f"{path} is past the limit of {MAX_JSON_BYTES // 2**20} MiB for a JSON file.")


def damaged(path: Path | str) -> WarpeditError:
    return WarpeditError(f"{path} is damaged: it is not the file that was saved. Restore it, or pull again.")


def missing(path: Path) -> WarpeditError:
    return WarpeditError(f"{path} is missing, or is not a plain file. Restore it, or pull again.")
