"""Files named by their content: where each one is, and whether it is whole."""

import hashlib
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from warpedit.errors import WarpeditError
from warpedit.limits import MAX_JSON_BYTES
from warpedit.store.disk import write_atomically
from warpedit.store.local import Local
from warpedit.store.manifest import STATE, Manifest, Stored


class Files:
    """Those of the workspace folders that were opened or saved to, and new ones in a scratch folder until then."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folders = [folder] if folder else []  # a save adds its own, so either copy may be deleted
        self.local = Local(self.folders)
        self.made: dict[str, Stored] = {}
        self.last_manifest: tuple[bytes, Manifest] | None = None  # so that a save need not parse its own again
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()  # the workspaces over these files that are in use
        self._fresh: set[str] = set()
        self._mapped: dict[str, Any] = {}

    @cached_property
    def _scratch(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="warpedit-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder

    def put(self, role: str, suffix: str, data: bytes) -> Stored:
        digest = hashlib.sha256(data).hexdigest()
        stored = Stored(name=f"{role}-{digest[:16]}.{suffix}", sha256=digest, size=len(data))
        if stored.name not in self._fresh:
            write_atomically(self._scratch / stored.name, data, sync=False, durable=False)
            self._fresh.add(stored.name)
        self.made[stored.name] = stored
        return stored

    def put_json(self, role: str, value: Any) -> Stored:
        return self.put(role, "json", json.dumps(value, separators=(",", ":")).encode())

    def also_in(self, folder: Path) -> None:
        if folder not in self.folders:
            self.folders.append(folder)

    def release(self, folder: Path, saved: Mapping[str, Stored]) -> None:
        """Drop the scratch copies of files that `folder` now holds.

        Each is first mapped from there. That costs no memory, and keeps it readable if the folder is deleted.
        """
        import torch

        for name in self._mapped.keys() - saved.keys():  # pruned, unless a copy of the editor still has it
            if not any(name in user.listed for user in list(self.users)):
                self._mapped.pop(name, None)
        for name in self._fresh & saved.keys() if os.name == "posix" else ():
            with suppress(RuntimeError):  # where a file cannot be mapped, its copy stays
                path = str(folder / STATE / name)
                self._mapped[name] = torch.from_file(path, shared=False, size=saved[name].size, dtype=torch.uint8)
                self._fresh.discard(name)
                (self._scratch / name).unlink()

    def path(self, stored: Stored) -> Path:
        """Where the file is, after checking that it is there and has its size."""
        places = [folder / STATE / stored.name for folder in self.folders]
        if stored.name in self._mapped and not any(place.exists() for place in places):
            role, suffix = stored.name.partition("-")[0], stored.name.partition(".")[2]
            self.put(role, suffix, self._mapped[stored.name].numpy().tobytes())
        if stored.name in self._fresh or not places:
            places.insert(0, self._scratch / stored.name)
        path = next((place for place in places if place.exists()), places[-1])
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
        try:
            data = self.path(stored).read_bytes()
        except FileNotFoundError:  # another thread has just saved it, and dropped the scratch copy
            data = self.path(stored).read_bytes()
        if hashlib.sha256(data).hexdigest() != stored.sha256:
            raise _damaged(self.path(stored))
        return data

    def read_json(self, stored: Stored) -> Any:
        if stored.size > MAX_JSON_BYTES:
            check_json_size(self.path(stored))
        try:
            return json.loads(self.read(stored))
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise _damaged(self.path(stored)) from error


def check_json_size(path: Path) -> None:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise WarpeditError(f"{path} is past the limit of {MAX_JSON_BYTES // 2**20} MiB for a JSON file.")


def _damaged(path: Path) -> WarpeditError:
    return WarpeditError(f"{path} is damaged: it is not the file that was saved. Restore it, or pull again.")
