"""Writes beside the target and renames, so that a failure leaves the old export or report as it was."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from warpedit.errors import WarpeditError
from warpedit.store.disk import abandoned_scratch, patiently, scratch_folder

# The files that an export of any library may have. One that the next export lacks would mislead its loader.
EXPORTED = re.compile(
    r"(\d+_\w+/)?(model\.(safetensors|onnx\.data)|vocab\.(txt|json)|merges\.txt|(config|modules|tokenizer|"
    r"special_tokens_map|added_tokens|config_sentence_transformers|"
    r"(preprocessor|processor|tokenizer|sentence_bert)_config)\.json)"
)
_CONFIG = "config.json"  # no library loads a folder without it
# In the scratch folder: the new files, the files that they replace, and the new ones' names while they are moving.
_NEW = "export"
_OLD = "old"
_MOVING = "moving.json"


def is_single_file(out: str | os.PathLike[str], kind: str) -> bool:
    """Whether `out` asks for model.onnx alone."""
    target = Path(out).expanduser()
    return kind != "stock" and target.suffix == ".onnx" and not target.is_dir()


@contextmanager
def staged(out: str | os.PathLike[str], kind: str) -> Iterator[Path]:
    """A folder to write into, whose files move to `out` only if the block succeeds.

    `out` may be new, empty or an earlier export of this kind. An ONNX export may also be one `.onnx` file.
    """
    target = Path(out).expanduser().absolute()
    single = is_single_file(out, kind)
    for scratch in abandoned_scratch(target):
        _put_back(scratch, target)
    if not single and target.exists() and not (target.is_dir() and _replaceable(target, kind)):
        raise WarpeditError(f"{out} exists and is not an earlier {kind} export. Choose a new or empty folder.")
    with _scratch(target if target.is_dir() else target.parent, out) as scratch:
        folder = scratch / _NEW
        folder.mkdir()
        yield folder
        files = files_in(folder)
        for file in files.values():  # safetensors writes owner-only files, which a server could not read
            file.chmod(folder.stat().st_mode & 0o666)
        if single:
            patiently((folder / "model.onnx").replace)(target)
        elif target.is_dir():
            _replace_files(list(files), scratch, target)
        else:
            folder.replace(target)


def files_in(folder: Path) -> dict[str, Path]:
    """By their paths from `folder`, written with slashes."""
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def _replace_files(names: list[str], scratch: Path, target: Path) -> None:
    """Move the new files in, or none of them. The folder itself stays: it may be mounted, or hold the user's files.

    The config leaves first and arrives last, so that no reader can load one export's labels on another's weights.
    """
    present = files_in(target)
    stale = [name for name in present if name not in names and EXPORTED.fullmatch(name)]
    for name in [*names, *stale]:  # first, since only these steps take space
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / _OLD / name).parent.mkdir(parents=True, exist_ok=True)
    others = [name for name in names if name != _CONFIG]
    for name in present.keys() & others:
        try:
            os.link(target / name, scratch / _OLD / name)
        except OSError:
            shutil.copy2(target / name, scratch / _OLD / name)
    (scratch / _MOVING).write_text(json.dumps(others), encoding="utf-8")
    try:
        for name in [_CONFIG, *stale]:
            if name in present:
                patiently((target / name).replace)(scratch / _OLD / name)
        for name in [*others, _CONFIG]:
            patiently((scratch / _NEW / name).replace)(target / name)
    except BaseException:
        _put_back(scratch, target)
        raise
    for name in stale:
        with suppress(OSError):  # unless it holds more
            (target / name).parent.rmdir()


def _put_back(scratch: Path, target: Path) -> None:
    """Undo a `_replace_files` that failed or was killed before the new config arrived."""
    if (target / _CONFIG).exists():
        return
    try:
        names = json.loads((scratch / _MOVING).read_bytes())
    except (FileNotFoundError, ValueError):  # nothing had moved yet
        return
    old = files_in(scratch / _OLD)
    arrived = files_in(target).keys() & set(names) - files_in(scratch / _NEW).keys()
    for name in arrived - old.keys():
        (target / name).unlink()
    for name in sorted(old, key=lambda name: name == _CONFIG):
        if name in arrived or not (target / name).exists():
            old[name].replace(target / name)


def write_page(out: str | os.PathLike[str], text: str) -> None:
    """Replace the file `out` with this text."""
    target = Path(out).expanduser().resolve()
    with _scratch(target.parent, out) as scratch:
        (scratch / "page").write_text(text, encoding="utf-8", errors="backslashreplace")  # file names may be any bytes
        patiently((scratch / "page").replace)(target)


@contextmanager
def _scratch(home: Path, out: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary folder in `home`: on the target's file system, so that moves are renames."""
    try:
        home.mkdir(parents=True, exist_ok=True)
        with scratch_folder(home) as scratch:
            yield scratch
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        mend = "Close any program that has it open" if isinstance(error, PermissionError) else "Free some space"
        message = f"Cannot write {out}: {cause}. What was there is unchanged. {mend}, or choose another place."
        raise WarpeditError(message) from error


def _replaceable(folder: Path, kind: str) -> bool:
    try:
        return json.loads((folder / _CONFIG).read_bytes())["warpedit"]["format"] == kind
    except (OSError, ValueError, KeyError, TypeError):
        return all(entry.name.startswith(".") for entry in folder.iterdir())
