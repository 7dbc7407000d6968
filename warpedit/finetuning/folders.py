"""An adapter's folder: how it is put in place, and how it records the files that it was taught."""

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from warpedit.errors import WarpeditError, listing

logger = logging.getLogger(__name__)

REPORT = "report.json"


def fingerprint(path: Path, out: Path) -> dict[str, str]:
    """How a later run finds a file again. The adapter's folder may be shared, so it holds none of the examples."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    try:
        place = os.path.relpath(path.resolve(), out.resolve())
    except ValueError:  # another drive
        place = str(path.resolve())
    return {"path": Path(place).as_posix(), "sha256": digest}


def taught_files(adapter: Path, data: Path, is_replaced: bool) -> list[Path]:
    """The files that `adapter` was taught, but `data`. If `is_replaced`, the user names what must stay."""
    if not (adapter / "adapter_config.json").is_file():
        raise WarpeditError(f"{adapter} has no adapter_config.json. Give the folder of a PEFT adapter as `adapter`.")
    try:
        entries = json.loads((adapter / REPORT).read_bytes())["data"]
        recorded = {(adapter / entry["path"]).resolve(): entry["sha256"] for entry in entries}
    except (OSError, ValueError, KeyError, TypeError):
        if not is_replaced:
            logger.warning("%s does not say what it was taught. Give its prompts as `keep` to protect them.", adapter)
        return []
    recorded.pop(data.resolve(), None)
    found = [path for path in recorded if path.is_file() and fingerprint(path, adapter)["sha256"] == recorded[path]]
    if len(found) < len(recorded) and not is_replaced:
        lost = [path for path in recorded if path not in found]
        raise WarpeditError(
            f"{adapter} was taught files that have moved or changed, so it would forget them. "
            f"Give their examples as `keep`:{listing(lost)}"
        )
    return found


@contextmanager
def staging(out: Path) -> Iterator[Path]:
    """A folder beside `out`. It is made first, so that a place that cannot be written is known before training."""
    if not _is_free(out):
        raise WarpeditError(f"{out} exists and is not an empty folder. Choose another `out`.")
    parent = out.resolve().parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".finetune-", dir=parent) as folder:
        yield Path(folder, "adapter")


def publish(draft: Path, out: Path, passed: bool) -> Path:
    """Move `draft` to `out`, or to a free name beside it if it failed its check or `out` has been filled since."""
    place = out.resolve()
    if passed and _is_free(place):
        if place.exists():
            for file in draft.iterdir():
                file.rename(place / file.name)
        else:
            draft.rename(place)
        return out
    stem = f"{place.name}-{'new' if passed else 'rejected'}"
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return draft.rename(next(place.with_name(name) for name in names if not place.with_name(name).exists()))


def _is_free(place: Path) -> bool:
    return not place.exists() or (place.is_dir() and not any(place.iterdir()))
