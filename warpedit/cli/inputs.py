"""Inputs that are given one by one: as arguments, in a file, or on standard input."""

import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from warpedit.errors import WarpeditError

logger = logging.getLogger(__name__)

File = Annotated[Path | None, typer.Option(help="A table of inputs, or a text file with one sentence a line.")]


def gathered(kind: str, given: list[str] | None, file: Path | None) -> list[Any]:
    """As the editor takes them. For text an argument is a sentence, and `-` or no input at all is standard input."""
    inputs: list[Any] = [*(given or []), *filter(None, [file])]
    if kind != "text":
        if not inputs:
            raise WarpeditError("Give photos, or folders of them.")
        return inputs
    if not inputs and sys.stdin.isatty():
        raise WarpeditError("Give sentences as arguments, with --file, or on standard input.")
    for name in filter(os.path.isfile, given or []):
        logger.warning("%r is read as a sentence. For the sentences in that file, use --file.", name)
    return [sys.stdin.buffer if one == "-" else one for one in inputs or ["-"]]
