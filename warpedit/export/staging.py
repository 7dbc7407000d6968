"""Writes beside the target and renames, so that a failure leaves the old export or report as it was."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from warpedit.errors import WarpeditError

# The files that an export of any library may have. One that the next export lacks would mislead its loader.
EXPORTED = re.compile(
    r"(\d+_\w+/)?(model\.(safetensors|onnx\.data)|vocab\.(txt|json)|merges\.txt|(config|modules|tokenizer|"
    r"special_tokens_map|added_tokens|config_sentence_transformers|"
    r"(preprocessor|processor|tokenizer|sentence_bert)_config)\.json)"
)


def is_single_file(out: str | os.PathLike[str], kind: str) -> bool:
    """Whether `out` asks for model.onnx alone."""
    target = Path(out).expanduser()
    return kind != "stock" and target.suffix == ".onnx" and not target.is_dir()


@contextmanager
def staged(out: str | os.PathLike[str], kind: str) -> Iterator[Path]:
    """A folder to write into, whose files move to `out` only if the block succeeds.

    `out` may be new, empty or an earlier export of this kind. An ONNX export may also be one `.onnx` file.
    """
    target, single = Path(out).expanduser().absolute(), is_single_file(out, kind)
    if not single and target.exists() and not (target.is_dir() and _replaceable(target, kind)):
        raise WarpeditError(f"{out} exists and is not an earlier {kind} export. Choose a new or empty folder.")
    with _scratch(target if target.is_dir() else target.parent, out) as scratch:
        folder = scratch / "export"
        folder.mkdir()
        yield folder
        files = files_in(folder)
        for file in files.values():  # safetensors writes owner-only files, which a server could not read
            file.chmod(folder.stat().st_mode & 0o666)
        if single:
            (folder / "model.onnx").replace(target)
        elif target.is_dir():
            _replace_files(files, target)
        else:
            folder.replace(target)


def files_in(folder: Path) -> dict[str, Path]:
    """By their paths from `folder`, written with slashes."""
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def _replace_files(files: dict[str, Path], target: Path) -> None:
    for name in files:  # first, since only this step takes space
        (target / name).parent.mkdir(parents=True, exist_ok=True)
    for name, file in files.items():
        file.replace(target / name)
    for name, file in files_in(target).items():
        if name not in files and EXPORTED.fullmatch(name):
            file.unlink()
            with suppress(OSError):  # unless it holds more
                file.parent.rmdir()


def write_page(out: str | os.PathLike[str], text: str) -> None:
    target = Path(out).expanduser().resolve()
    with _scratch(target.parent, out) as scratch:
        (scratch / "page").write_text(text, encoding="utf-8", errors="backslashreplace")  # file names may be any bytes
        (scratch / "page").replace(target)


@contextmanager
def _scratch(home: Path, out: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary folder in `home`: on the target's file system, so that moves are renames."""
    try:
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".warpedit-", dir=home) as scratch:
            yield Path(scratch)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise WarpeditError(
            f"Cannot write {out}: {cause}. What was there is unchanged. Free some space, or choose another place."
        ) from error


def _replaceable(folder: Path, kind: str) -> bool:
    try:
        return json.loads((folder / "config.json").read_bytes())["warpedit"]["format"] == kind
    except (OSError, ValueError, KeyError, TypeError):
        return all(entry.name.startswith(".") for entry in folder.iterdir())
