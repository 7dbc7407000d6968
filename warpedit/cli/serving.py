"""The command that serves a workspace."""

import logging
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import Annotated

import typer

from warpedit.cli.options import Device, Work
from warpedit.cli.output import say
from warpedit.errors import WarpeditError
from warpedit.store.manifest import MANIFEST
from warpedit.store.workspace import Workspace, check_vacant


def serve(
    work: Work,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME_OR_DIR", help="Create WORK, with no classes, on this model if it does not exist."),
    ] = None,
    library: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Unlabelled photos or sentences, in which the page finds your classes."),
    ] = None,
    host: Annotated[str, typer.Option(help="The address. Any but loopback needs WARPEDIT_TOKEN set.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port. 0 takes any free one.")] = 8000,
    read_only: Annotated[bool, typer.Option("--read-only", help="Answer, and refuse every change.")] = False,
    device: Device = None,
) -> None:
    """Serve predictions and changes over HTTP, with a page to teach the model on."""
    if not all(map(find_spec, ("fastapi", "uvicorn", "python_multipart", "prometheus_client"))):
        raise WarpeditError('Serving needs the serve extra. In the warpedit folder, run: pip install ".[serve]"')
    from warpedit.serve import listening

    if library is not None and not library.expanduser().exists():
        raise WarpeditError(f"No such folder or file: {library}. Give --library a folder of your photos or sentences.")
    token = listening.token_for(host)
    is_new = _is_new(work.expanduser(), model, read_only)
    with listening.listen(host, port) as listener:
        from warpedit.editor import Editor
        from warpedit.serve.app import create_app
        from warpedit.serve.service import LiveWorkspace

        if is_new:
            Editor.create(model, empty=True, device=device).save(work)
        app = create_app(LiveWorkspace(work, device), token=token, read_only=read_only, library=library)
        say(f"Serving {work} at {listening.address(listener)} (Ctrl-C stops it)")
        for handler in logging.getLogger("warpedit").handlers:
            handler.addFilter(_Seldom())
        with suppress(KeyboardInterrupt):
            listening.server_for(app).run([listener])


class _Seldom(logging.Filter):
    """Shows each kind of warning once a minute. Some would otherwise come with every request."""

    def __init__(self) -> None:
        self._next: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        place = record.pathname, record.lineno
        if is_due := monotonic() >= self._next.get(place, 0):
            self._next[place] = monotonic() + 60
        return is_due


def _is_new(work: Path, model: str | None, read_only: bool) -> bool:
    if (work / MANIFEST).exists():
        names = [setup.model for setup in Workspace.open(work).manifest.setups]
        if model is not None and model not in names:
            from warpedit.encoders.sources import hub_id

            if hub_id(model) not in names:
                raise WarpeditError(
                    f"{work} was made from {names[-1] or 'a local model'}, not {model}. Leave --model out, choose "
                    "another folder, or use `rebuild`."
                )
        return False
    if model is None:
        raise WarpeditError(
            f"There is no workspace at {work}. To start an empty one there, add --model facebook/dinov2-small for "
            "photos, or --model sentence-transformers/all-MiniLM-L6-v2 for text."
        )
    if read_only:
        raise WarpeditError("A new workspace has no classes, and with --read-only it never would. Leave that out.")
    check_vacant(work)
    return True
