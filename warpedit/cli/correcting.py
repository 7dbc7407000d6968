"""Commands that put a mistake right, or drop what is no longer wanted."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from warpedit.cli.options import Device, Json, Name, Work
from warpedit.cli.output import say, show_json, show_session
from warpedit.cli.workspaces import edited

Chosen = Annotated[
    list[str], typer.Argument(metavar="EXAMPLE...", help="The examples' ids, or the photos or sentences themselves.")
]
Erase = Annotated[bool, typer.Option("--erase", help="Also take it out of every local file. This cannot be undone.")]


def forget(work: Work, examples: Chosen, json: Json = False, erase: Erase = False, device: Device = None) -> None:
    """Take examples back, as if they had not been taught."""
    with edited(work, device) as editor:
        report = editor.forget(examples, erase=erase)
    _show(report, json)


def move(
    work: Work,
    examples: Chosen,
    to: Annotated[str, typer.Option(metavar="NAME", help="Their right class, which may be new.")],
    json: Json = False,
    device: Device = None,
) -> None:
    """Put examples in another class."""
    with edited(work, device) as editor:
        report = editor.move(examples, to)
    _show(report, json)


def merge(
    work: Work,
    name: Name,
    into: Annotated[str, typer.Option(metavar="NAME", help="The class that stays.")],
    json: Json = False,
    device: Device = None,
) -> None:
    """Join two classes, by giving all the examples of one to the other."""
    with edited(work, device) as editor:
        report = editor.merge(name, into)
    _show(report, json)


def remove(work: Work, name: Name, json: Json = False, erase: Erase = False, device: Device = None) -> None:
    """Remove a class, so that it is never the answer."""
    with edited(work, device) as editor:
        erasure = editor.remove(name, erase=erase)
    entry = editor.log()[-1]
    if erasure is None:
        return show_session(entry, json)
    return _show({**entry, **erasure}, json)


def rename(
    work: Work,
    old: Name,
    new: Annotated[str, typer.Argument(metavar="NEW", help="Its new name.")],
    json: Json = False,
    device: Device = None,
) -> None:
    """Rename a class. It keeps its id."""
    with edited(work, device) as editor:
        editor.rename(old, new)
    show_session(editor.log()[-1], json)


def prune(
    work: Work,
    keep: Annotated[int, typer.Option(min=1, metavar="N", help="How many of the last sessions stay.")],
    json: Json = False,
    device: Device = None,
) -> None:
    """Delete older sessions' files, and with them any forgotten example. This cannot be undone."""
    with edited(work, device) as editor:
        report = editor.prune(keep)
    return show_json(report) if json else say(f"{report['summary']}.")


def _show(report: Mapping[str, Any], json: bool) -> None:
    if json:
        return show_json(report)
    if report["session"] is None:
        return say("Nothing to change.")
    show_session(report, json)
    if report["removed"]:
        say(f"Classes that are gone: {', '.join(report['removed'])}.")
    if "erased" in report:
        return say("\n".join([f"Erased {report['erased']} input(s) from every local file.", *report["cannot_reach"]]))
    return say(report["note"]) if report["note"] else None
