"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Work = Annotated[
    Path,
    typer.Argument(metavar="WORK", help="The workspace: a folder with the model and its history.", show_default=False),
]
Data = Annotated[
    str, typer.Argument(metavar="DATA", help="Class folders, a table, a zip, a saved data set or a Hub dataset id.")
]
Name = Annotated[str, typer.Argument(help="A class's name, or '#' and its id.")]
Device = Annotated[
    str | None, typer.Option(help="Where the model runs, such as cpu or cuda:1.", show_default="cuda if there is one")
]
Repo = Annotated[str, typer.Argument(metavar="REPO", help="A Hub model repo, as owner/name.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON to stdout.")]

_TABLES = "Tables and data sets"
Split = Annotated[str | None, typer.Option(help="The split to read, such as train or test.", rich_help_panel=_TABLES)]
ImageColumn = Annotated[str | None, typer.Option(help="The column of images.", rich_help_panel=_TABLES)]
LabelColumn = Annotated[str | None, typer.Option(help="The column of classes.", rich_help_panel=_TABLES)]
TextColumn = Annotated[str | None, typer.Option(help="The column of sentences.", rich_help_panel=_TABLES)]

_MODEL = "Your own checkpoint"
Weights = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A checkpoint for --model's architecture.", rich_help_panel=_MODEL)
]
Labels = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The names of its classes, as text or JSON.", rich_help_panel=_MODEL)
]
Mean = Annotated[
    str | None,
    typer.Option(metavar="R,G,B", help="The mean that is subtracted from each pixel.", rich_help_panel=_MODEL),
]
Std = Annotated[
    str | None,
    typer.Option(metavar="R,G,B", help="The deviation that each pixel is divided by.", rich_help_panel=_MODEL),
]
Crop = Annotated[
    str | None,
    typer.Option(
        metavar="SHARE", help="How much of the resized photo to keep, or none to squash it.", rich_help_panel=_MODEL
    ),
]
Interpolation = Annotated[
    str | None, typer.Option(help="How to resize, such as bilinear or bicubic.", rich_help_panel=_MODEL)
]
ImageSize = Annotated[
    int | None, typer.Option(help="The side of the model's input, in pixels.", show_default="the model's")
]
Reference = Annotated[
    str | None, typer.Option(metavar="DATA", help="Unlabelled inputs whose answers the new classes must not take.")
]
