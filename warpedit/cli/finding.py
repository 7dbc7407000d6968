"""Commands that find classes in a library of unlabelled inputs, and that say "no"."""

import csv
import io
import logging
import os
import re
import sys
from collections.abc import Mapping, Sequence
from itertools import count as counting
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from warpedit.cli.inputs import File, gathered
from warpedit.cli.options import Device, ImageColumn, Json, Split, TextColumn, Work
from warpedit.cli.output import say, show_json, show_session, show_table
from warpedit.cli.predicting import Inputs, csv_cell
from warpedit.cli.workspaces import edited, opened
from warpedit.errors import WarpeditError

if TYPE_CHECKING:
    from warpedit.data.items import Item
    from warpedit.editing.finding import InputLibrary

logger = logging.getLogger(__name__)

LibraryPath = Annotated[
    str, typer.Argument(metavar="LIBRARY", help="Unlabelled inputs: a folder, a zip, a table or a file of sentences.")
]
OneClass = Annotated[str | None, typer.Option("--class", metavar="NAME", help="Only this class.")]

_USUAL_TOP = 50
# What some system does not allow in a file's name, and the dots and spaces at its ends that some drop.
_UNFIT = re.compile(r'[<>:"/\\|?*\x00-\x1f]|^[. ]|[. ]$')
_LONGEST_NAME = 200  # bytes


def find(
    work: Work,
    library: LibraryPath,
    label: OneClass = None,
    top: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="How many to list.", show_default="50, or every match with --copy-to"),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="List the whole library.")] = False,
    copy_to: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Copy the listed photos that match to DIR/CLASS/.")
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print a row for each input.")] = False,
    json: Json = False,
    split: Split = None,
    image_column: ImageColumn = None,
    text_column: TextColumn = None,
    device: Device = None,
) -> None:
    """Find your classes in a library of unlabelled photos or sentences, best first."""
    if json and as_csv:
        raise WarpeditError("Choose one of --json and --csv.")
    if everything and top:
        raise WarpeditError("Choose one of --top and --all.")
    editor = opened(work, device)
    if copy_to:
        _check_copying(editor.kind, Path(library), copy_to)
    editor.find([], label)  # a wrong name fails before the library is read
    inputs = editor.library(library, split=split, image_column=image_column, text_column=text_column)
    found = editor.find(inputs, label, top or (None if everything or copy_to else _USUAL_TOP))
    matches = [one for one in found if one["match"]]
    if copy_to:
        _copy(inputs, matches, copy_to.expanduser())
        found = found if top or everything else matches

    keys = ["input", "label", "score", "match"]
    if json:
        show_json(found)
    elif as_csv:
        rows = ([csv_cell(value) for value in one.values()] for one in found)
        csv.writer(sys.stdout, lineterminator="\n").writerows([keys, *rows])
    else:
        show_table(keys, ([*_cells(one), "yes" if one["match"] else "no"] for one in found))
    if not (top or everything or copy_to) and len(matches) == _USUAL_TOP < len(inputs):
        logger.info("All of the first %d match. --top or --all lists more.", _USUAL_TOP)


def review(
    work: Work,
    library: LibraryPath,
    count: Annotated[int, typer.Option(min=1, metavar="N", help="How many questions.")] = 20,
    label: OneClass = None,
    json: Json = False,
    split: Split = None,
    image_column: ImageColumn = None,
    text_column: TextColumn = None,
    device: Device = None,
) -> None:
    """List the inputs of a library whose yes or no would teach the most."""
    editor = opened(work, device)
    editor.find([], label)  # a wrong name fails before the library is read
    inputs = editor.library(library, split=split, image_column=image_column, text_column=text_column)
    questions = editor.review(inputs, count, label)
    if json:
        return show_json(questions)
    if not questions:
        return say("There is nothing left to ask: every input has been answered.")
    show_table(["input", "label", "score"], map(_cells, questions))
    return say(
        "Is each input of that class? For a yes, run: warpedit add WORK INPUT... --class NAME\n"
        "For a no, run: warpedit reject WORK INPUT... --class NAME"
    )


def reject(
    work: Work,
    images: Inputs = None,
    label: Annotated[
        str | None,
        typer.Option("--class", metavar="NAME", help="The class that they are not.", show_default="any class"),
    ] = None,
    json: Json = False,
    file: File = None,
    device: Device = None,
) -> None:
    """Say "no" to inputs, for finding and for "unknown". The forget command takes it back."""
    with edited(work, device) as editor:
        report = editor.reject(gathered(editor.kind, images, file), label)
    if json or report["session"] is not None:
        return show_session(report, json)
    return say("Nothing to change: these have been rejected already.")


def _cells(result: Mapping[str, Any]) -> list[str]:
    return [result["input"], result["label"], f"{result['score']:.3f}"]


def _check_copying(kind: str, library: Path, target: Path) -> None:
    if kind == "text":
        raise WarpeditError("--copy-to copies photos. To keep the sentences that are found, use --csv.")
    target = target.expanduser().resolve()
    if target.is_relative_to(library.expanduser().resolve()):
        raise WarpeditError(f"{target} is in the library, where the copies would be found again. Copy elsewhere.")
    if target.is_file():
        raise WarpeditError(f"{target} is a file. --copy-to takes a folder.")


def _copy(library: "InputLibrary", matches: Sequence[Mapping[str, Any]], target: Path) -> None:
    """No file is replaced. A name that another photo has gets a number, and a copy that is there already is left."""
    from warpedit.store.disk import write_atomically

    target.mkdir(parents=True, exist_ok=True)
    for match in matches:
        name, contents = _as_file(library.items[library.row_of(match["input"])])
        first = target / _fit(match["label"]) / _fit(name)
        first.parent.mkdir(exist_ok=True)
        paths = (first.with_stem(f"{first.stem}-{number}") if number > 1 else first for number in counting(1))
        path = next(one for one in paths if not os.path.lexists(one) or _holds(one, contents))
        if not path.exists():
            write_atomically(path, contents, sync=False, durable=False)
    logger.info("%d matching photo(s) are copied to %s.", len(matches), target)


def _holds(path: Path, contents: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(contents) and path.read_bytes() == contents


def _as_file(item: "Item") -> tuple[str, bytes]:
    """A photo's name and its file's bytes. One that has no file of its own, as in a parquet table, becomes a PNG."""
    from warpedit.data.images import IMAGE_SUFFIXES

    stored = item.fetch()
    name = Path(item.origin)
    if isinstance(stored, (str, os.PathLike)):
        return name.name, Path(stored).read_bytes()
    if isinstance(stored, bytes) and name.suffix.lower() in IMAGE_SUFFIXES:
        return name.name, stored
    buffer = io.BytesIO()
    item.open().save(buffer, "PNG")
    return f"{name.name}.png", buffer.getvalue()


def _fit(name: str) -> str:
    """`name`, as that of one file or folder."""
    return _UNFIT.sub("_", name.encode(errors="replace")[-_LONGEST_NAME:].decode(errors="ignore"))
