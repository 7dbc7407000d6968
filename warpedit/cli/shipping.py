"""Commands that move a model out of a workspace, or into one."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from warpedit.cli.options import Device, Json, Repo, Work
from warpedit.cli.output import percent, say, show_json
from warpedit.cli.workspaces import opened
from warpedit.store.history import log_entries
from warpedit.store.manifest import MANIFEST
from warpedit.store.workspace import check_vacant

Format = StrEnum("Format", ["stock", "onnx", "app"])


def export(
    work: Work,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder, or an earlier export.")],
    format: Annotated[
        Format,
        typer.Option(help="stock loads in the model's own library, onnx in onnxruntime, and app takes raw pixels."),
    ] = Format.stock,
    json: Json = False,
    int8: Annotated[bool, typer.Option("--int8", help="Store an app export's weights in 8 bits.")] = False,
    device: Device = None,
) -> None:
    """Write an ordinary model, then reload it and compare its answers."""
    result = opened(work, device).export(out, format=format.value, int8=int8)
    if json:
        return show_json(result)
    if int8:
        size = result["size_ratio"]
        agreement = percent(result["agreement"])
        return say(
            f"Exported to {out}, at {size:.2f} of the size. It agrees with float32 on {agreement} of the checks."
        )
    return say(f"Exported to {out}. Reloaded without warpedit, it gives the same answers.")


def push(
    work: Work,
    repo: Repo,
    public: Annotated[bool, typer.Option("--public", help="Create, or push to, a public repo.")] = False,
    data: Annotated[
        str | None, typer.Option("--data", metavar="DATA", help="Labelled data to measure the card's accuracy on.")
    ] = None,
    json: Json = False,
    model_only: Annotated[
        bool, typer.Option("--model-only", help="Send the export alone, without the examples' vectors.")
    ] = False,
    last_only: Annotated[bool, typer.Option("--last-only", help="Make one commit, of the last session.")] = False,
    device: Device = None,
) -> None:
    """Upload each new session to the Hub, as a commit tagged session-N."""
    result = opened(work, device).push_to_hub(
        repo, private=not public, data=data, model_only=model_only, last_only=last_only
    )
    if json:
        return show_json(result)
    return say(f"Pushed {len(result['sessions'])} session(s). {result['url']} is at {result['tag']}.")


def pull(
    repo: Repo,
    work: Work,
    revision: Annotated[str | None, typer.Option(metavar="TAG", help="The session to take, such as session-2.")] = None,
    json: Json = False,
) -> None:
    """Download a pushed workspace, or bring an earlier copy of it up to date."""
    from warpedit.export import hub

    if not (work / MANIFEST).exists():
        check_vacant(work)
    workspace = hub.pull(repo, revision)
    workspace.save(work)
    if json:
        return show_json(log_entries(workspace)[-1])
    return say(f"Pulled session {workspace.current.number} into {work}.")
