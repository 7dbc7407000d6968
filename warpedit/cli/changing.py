"""Commands that make a session."""

from collections import Counter
from enum import StrEnum
from typing import Annotated, Any

import typer

from warpedit.cli.options import Data, ImageColumn, Json, LabelColumn, Split, Work
from warpedit.cli.output import percent, say, show_json, show_table
from warpedit.cli.workspaces import edited
from warpedit.errors import CheckFailed
from warpedit.store.workspace import check_vacant

Head = StrEnum("Head", ["whitened", "prototype", "gkeal"])
Tune = StrEnum("Tune", ["warp", "none", "full"])
Name = Annotated[str, typer.Argument(help="A class's name, or '#' and its id.")]


def init(
    work: Work,
    model: Annotated[str, typer.Option(metavar="NAME_OR_DIR", help="A Hub id, timm name or model folder.")],
    base: Annotated[
        str | None, typer.Option(metavar="DATA", help="Labelled photos whose classes replace the model's own.")
    ] = None,
    reference: Annotated[
        str | None, typer.Option(metavar="DATA", help="Unlabelled photos of what the model must keep knowing.")
    ] = None,
    head: Annotated[Head | None, typer.Option(help="The head to build on --base.", show_default="whitened")] = None,
    tune: Annotated[
        Tune | None,
        typer.Option(help="How sessions tune the last blocks.", show_default="warp with --base, else none"),
    ] = None,
    base_epochs: Annotated[int, typer.Option(min=0, help="Epochs of tuning on --base first.")] = 0,
    image_size: Annotated[int | None, typer.Option(help="Input size in pixels.", show_default="the model's")] = None,
    seed: Annotated[int, typer.Option(help="Seeds the augmentation.")] = 0,
    split: Split = None,
    image_column: ImageColumn = None,
    label_column: LabelColumn = None,
    json: Json = False,
) -> None:
    """Create a workspace from a pretrained model."""
    check_vacant(work)
    from warpedit.editor import Editor

    editor = Editor.create(
        model,
        base=base,
        reference=reference,
        head=head and head.value,
        tune=tune and tune.value,
        base_epochs=base_epochs,
        image_size=image_size,
        seed=seed,
        split=split,
        image_column=image_column,
        label_column=label_column,
    )
    editor.save(work)
    _show_session(editor.log()[-1], json)


def add(
    work: Work,
    data: Data,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Report, and change nothing.")] = False,
    check: Annotated[
        str | None, typer.Option(metavar="DATA", help="Labelled photos of old classes, to measure forgetting on.")
    ] = None,
    max_drop: Annotated[
        float | None, typer.Option(metavar="POINTS", help="Change nothing if --check loses more than this.")
    ] = None,
    split: Split = None,
    image_column: ImageColumn = None,
    label_column: LabelColumn = None,
    json: Json = False,
) -> None:
    """Teach new classes, or give known ones more photos."""
    show = show_json if json else _show_added
    columns = {"split": split, "image_column": image_column, "label_column": label_column}
    try:
        with edited(work) as editor:
            report = editor.add(data, dry_run=dry_run, check=check, max_drop=max_drop, **columns)
    except CheckFailed as error:
        show(error.report)
        raise
    show(report)


def remove(work: Work, name: Name, json: Json = False) -> None:
    """Retire a class."""
    with edited(work) as editor:
        editor.remove(name)
    _show_session(editor.log()[-1], json)


def rename(
    work: Work, old: Name, new: Annotated[str, typer.Argument(help="Its new name.")], json: Json = False
) -> None:
    """Rename a class. It keeps its id."""
    with edited(work) as editor:
        editor.rename(old, new)
    _show_session(editor.log()[-1], json)


def rollback(
    work: Work, session: Annotated[int, typer.Argument(help="A number from `log`.")], json: Json = False
) -> None:
    """Go back to the state after an earlier session. The history is kept."""
    with edited(work) as editor:
        editor.rollback(session)
    _show_session(editor.log()[-1], json)


def calibrate(
    work: Work,
    data: Data,
    reject_rate: Annotated[float, typer.Option(help="The share of known photos to call unknown.")] = 0.05,
    split: Split = None,
    image_column: ImageColumn = None,
    label_column: LabelColumn = None,
    json: Json = False,
) -> None:
    """Fit a temperature and an "unknown" threshold on held-out photos."""
    with edited(work) as editor:
        report = editor.calibrate(
            data, reject_rate=reject_rate, split=split, image_column=image_column, label_column=label_column
        )
    if json:
        return show_json(report)
    return say(
        f"Session {report['session']}: temperature {report['temperature']:.3f}, from {report['count']} photos.\n"
        f"Calibration error on them: {report['calibration_error_before']:.3f} before, "
        f"{report['calibration_error']:.3f} after.\n"
        f"The threshold for unknown is {report['threshold']:.3f}, which rejects {percent(report['rejected'])} of them."
    )


def _show_session(entry: dict[str, Any], json: bool) -> None:
    if json:
        return show_json(entry)
    return say(f"Session {entry['session']}: {entry['summary']}.")


def _show_added(report: dict[str, Any]) -> None:
    if not report["classes"]:
        return say(f"Nothing to add: every photo is already counted ({report['skipped']} skipped).")
    show_table(
        ["id", "class", "added", "total", "leave-one-out", "nearest"],
        (
            [c["id"], c["name"], c["added"], c["examples"], percent(c["leave_one_out"]), "; ".join(c["nearest"])]
            for c in report["classes"]
        ),
    )
    forgetting, frozen = report["forgetting"], report["frozen_share"]
    if isinstance(forgetting, str):
        say(f"Forgetting: {forgetting}. Pass --check with photos of old classes to measure it.")
    else:
        say(
            f"Forgetting: {forgetting['drop']:.1f} points ({percent(forgetting['before'])} to "
            f"{percent(forgetting['after'])}) on {forgetting['count']} {forgetting['measured_on']} photos."
        )
        for (thief, owner), count in Counter((t["taken_by"], t["label"]) for t in forgetting["taken"]).most_common(5):
            say(f"  {thief} took {count} from {owner}")
    say(f"Frozen share of the tuned weights: {'no masks in use' if frozen is None else percent(frozen)}.")
    if report["skipped"]:
        say(f"Skipped files: {report['skipped']}.")
    return say("Nothing was saved." if report["session"] is None else f"Saved as session {report['session']}.")
