"""WORK/local: what stays on this machine. No manifest lists it, so it is never pushed, and any of it may be deleted.

It holds the examples' file names or sentences, the server's thumbnails, and the tuned layers as they now are.
"""

import hashlib
import json
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from warpedit.store.disk import PARTIAL, Content, held, sizes_in, write_atomically

LOCAL = "local"
THUMBNAILS = "thumbnails"
WEIGHTS = r"weights(-[0-9a-f]{16}){2}\.safetensors"
_EXAMPLES = re.compile(r"examples-([0-9a-f]{16})\.safetensors")
_SOURCES = re.compile(r"sources-([0-9a-f]{16})\.json")


class Local:
    """The local files of the folders that one editor has opened or saved to."""

    def __init__(self, folders: list[Path]) -> None:
        self._folders = folders  # shared with the owner, who adds to it
        self._sources: dict[str, Content] = {}

    def put_sources(self, examples_file: str, sources: Sequence[str | None]) -> None:
        if any(sources):
            self._sources[_sources_name(examples_file)] = json.dumps(list(sources)).encode()

    def sources(self, examples_file: str, count: int) -> list[str | None]:
        with suppress(ValueError, TypeError, RecursionError):
            found = json.loads(self._read(_sources_name(examples_file)) or b"")
            if isinstance(found, list) and len(found) == count:
                return [one if isinstance(one, str) else None for one in found]
        return [None] * count

    def pass_on_sources(self, folder: Path, old: Mapping[str, list[str]], new: Mapping[str, list[str]]) -> None:
        """Give the files that were rewritten elsewhere the sources that `folder` has for their inputs.

        `old` and `new` hold the hashes of the inputs in each file of examples, before the save and after it.
        """
        lacking = [name for name in new if name not in old and _sources_name(name) not in self._sources]
        if not lacking:
            return
        self.hold(folder, old)
        known: dict[str, str] = {}
        for name, digests in old.items():
            known |= {digest: one for digest, one in zip(digests, self.sources(name, len(digests)), strict=True) if one}
        for name in lacking:
            self.put_sources(name, [known.get(digest) for digest in new[name]])

    def save_sources(self, folder: Path, listed: Iterable[str]) -> None:
        present = set(_names_in(folder))
        for name in (_sources_name(one) for one in listed if _EXAMPLES.fullmatch(one)):
            if name not in present and (data := self._read(name)):
                (folder / LOCAL).mkdir(exist_ok=True)
                write_atomically(folder / LOCAL / name, data, sync=False)

    def hold(self, folder: Path, listed: Iterable[str]) -> None:
        """Keep the sources of these files readable, whatever another process deletes."""
        wanted = {_sources_name(name) for name in listed if _EXAMPLES.fullmatch(name)} - self._sources.keys()
        for name in wanted & sizes_in(folder / LOCAL).keys():
            with suppress(FileNotFoundError):
                self._sources[name] = held(folder / LOCAL / name)

    def weights(self, key: str) -> bytes | None:
        """The tuned layers that `key` names, if some folder has them whole."""
        for path in (path for folder in self._folders for path in (folder / LOCAL).glob(f"weights-{key}-*")):
            with suppress(OSError):
                if path.is_file() and path.name == _weights_name(key, data := path.read_bytes()):
                    return data
        return None

    def keep_weights(self, folder: Path, key: str | None, make: Callable[[], bytes]) -> None:
        """Hold this one copy, so that opening need not apply every session's change. Failing to costs only time."""
        copies = [name for name in _names_in(folder) if re.fullmatch(WEIGHTS, name)]
        if key and any(name.startswith(f"weights-{key}-") for name in copies):
            return
        with suppress(OSError):
            for name in copies:
                (folder / LOCAL / name).unlink()
            if key:
                (folder / LOCAL).mkdir(exist_ok=True)
                data = make()
                write_atomically(folder / LOCAL / _weights_name(key, data), data, sync=False, durable=False)

    def _read(self, name: str) -> bytes | None:
        return bytes(self._sources[name]) if name in self._sources else None


def unwanted_in(folder: Path, listed: Container[str], example_ids: Callable[[], Container[str]]) -> list[Path]:
    """The files of `folder`/local that belong to no `listed` state file, or to no example in those."""
    unwanted = []
    for name in _names_in(folder):
        match = _SOURCES.fullmatch(name)
        if (match and f"examples-{match[1]}.safetensors" not in listed) or re.fullmatch(PARTIAL, name):
            unwanted.append(folder / LOCAL / name)
    thumbnails = folder / LOCAL / THUMBNAILS
    if not thumbnails.is_symlink() and (names := sizes_in(thumbnails)):
        ids = example_ids()
        unwanted += [thumbnails / name for name in names if name.partition(".")[0].partition("-")[0] not in ids]
    return unwanted


def _names_in(folder: Path) -> list[str]:
    return [path.name for path in (folder / LOCAL).iterdir()] if (folder / LOCAL).is_dir() else []


def _sources_name(examples_file: str) -> str:
    return f"sources-{examples_file.partition('-')[2].partition('.')[0]}.json"


def _weights_name(key: str, data: bytes) -> str:
    return f"weights-{key}-{hashlib.sha256(data).hexdigest()[:16]}.safetensors"
