"""Writes that leave the old file or the new one, whatever happens."""

import os
import uuid
from pathlib import Path

PARTIAL = r"\.partial-[0-9a-f]{32}"


def write_atomically(path: Path, data: bytes, *, sync: bool = True, durable: bool = True) -> None:
    """Without `sync`, the caller syncs the folder. Without `durable`, a power cut may leave a damaged file."""
    partial = path.with_name(f".partial-{uuid.uuid4().hex}")
    try:
        with partial.open("xb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    if sync:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sizes_in(folder: Path) -> dict[str, int]:
    """The plain files of a folder, which need not exist."""
    if not folder.is_dir():
        return {}
    with os.scandir(folder) as entries:
        return {entry.name: entry.stat().st_size for entry in entries if entry.is_file(follow_symlinks=False)}
