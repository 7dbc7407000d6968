"""Commands that move a model out of a workspace, or into one."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from warpedit.cli.options import Json, Repo, Work
from warpedit.cli.output import say, show_json
from warpedit.cli.workspaces import opened
from warpedit.store.history import log_entries
from warpedit.store.manifest import MANIFEST
from warpedit.store.workspace import check_vacant

Format = StrEnum("Format", ["stock", "onnx"])


def export(
    work: Work,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder, or an earlier export.")],
    format: Annotated[Format, typer.Option(help="For timm and transformers, or onnxruntime.")] = Format.stock,
    json: Json = False,
) -> None:
    """Write an ordinary model, then reload it and compare its answers."""
    opened(work).export(out, format=format.value)
    if json:
        return show_json({"path": str(out), "format": format.value})
    return say(f"Exported to {out}. Reloaded without warpedit's layers, it gives the same probabilities.")


def push(
    work: Work,
    repo: Repo,
    public: Annotated[bool, typer.Option("--public", help="Create, or push to, a public repo.")] = False,
    data: Annotated[
        str | None, typer.Option("--data", metavar="DATA", help="Labelled photos to measure the card's accuracy on.")
    ] = None,
    json: Json = False,
) -> None:
    """Upload each new session to the Hub, as a commit tagged session-N."""
    result = opened(work).push_to_hub(repo, private=not public, data=data)
    if json:
        return show_json(result)
    return say(f"Pushed {len(result['sessions'])} session(s). {result['url']} is at {result['tag']}.")


def pull(
    repo: Repo,
    work: Work,
    revision: Annotated[str | None, typer.Option(metavar="TAG", help="Such as session-2.")] = None,
    json: Json = False,
) -> None:
    """Download a pushed workspace, or bring an earlier copy of it up to date."""
    from warpedit.shipping import hub

    if not (work / MANIFEST).exists():
        check_vacant(work)
    workspace = hub.pull(repo, revision)
    workspace.save(work)
    if json:
        return show_json(log_entries(workspace)[-1])
    return say(f"Pulled session {workspace.current.number} into {work}.")
