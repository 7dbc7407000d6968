"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Work = Annotated[Path, typer.Argument(metavar="WORK", help="The workspace folder.", show_default=False)]
Data = Annotated[
    str, typer.Argument(metavar="DATA", help="A folder of class folders, a parquet file or a Hub dataset id.")
]
Repo = Annotated[str, typer.Argument(metavar="REPO", help="A Hub model repo, as owner/name.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON to stdout.")]

_TABLES = "Tables and data sets"
Split = Annotated[str | None, typer.Option(help="The split to read.", rich_help_panel=_TABLES)]
ImageColumn = Annotated[str | None, typer.Option(help="The column of images.", rich_help_panel=_TABLES)]
LabelColumn = Annotated[str | None, typer.Option(help="The column of classes.", rich_help_panel=_TABLES)]
