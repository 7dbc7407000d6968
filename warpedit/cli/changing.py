"""Commands that teach, calibrate or go back."""

from collections import Counter
from typing import Annotated

import typer

from warpedit.catalogue.results import AddReport, Forgetting
from warpedit.cli.inputs import File, gathered
from warpedit.cli.options import Device, ImageColumn, Json, LabelColumn, Split, TextColumn, Work
from warpedit.cli.output import percent, say, show_json, show_session, show_table
from warpedit.cli.workspaces import edited
from warpedit.errors import CheckFailed, WarpeditError


def add(
    work: Work,
    data: Annotated[
        list[str] | None,
        typer.Argument(metavar="DATA", help="Labelled data, or with --class, photos, folders or sentences."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would happen, and change nothing.")] = False,
    check: Annotated[
        str | None, typer.Option(metavar="DATA", help="Labelled data of old classes, to measure forgetting on.")
    ] = None,
    max_drop: Annotated[
        float | None, typer.Option(metavar="POINTS", help="Change nothing if accuracy on --check falls by more.")
    ] = None,
    split: Split = None,
    image_column: ImageColumn = None,
    label_column: LabelColumn = None,
    json: Json = False,
    name: Annotated[str | None, typer.Option("--class", metavar="NAME", help="The class of all these inputs.")] = None,
    text_column: TextColumn = None,
    device: Device = None,
    top_up: Annotated[bool, typer.Option("--top-up", help="Take examples of the model's own classes too.")] = False,
    file: File = None,
    time_budget: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="For training the backbone on a large session.")
    ] = None,
) -> None:
    """Teach new classes, or give known ones more examples.

    Inputs that were taught before are skipped, so it is safe to run again.
    """
    data = data or []
    if name is None and (file or not data):
        raise WarpeditError("Give labelled DATA, or name one class for the inputs with --class NAME.")
    if name is None and len(data) > 1:
        raise WarpeditError(f"add takes one DATA, and got {len(data)}. To put them all in one class, add --class NAME.")
    if name is not None and (split or (not check and (image_column or label_column or text_column))):
        raise WarpeditError("--class takes the inputs themselves, so there is no split or column to choose.")
    show = show_json if json else _show_added
    try:
        with edited(work, device) as editor:
            given = data[0] if name is None else {name: gathered(editor.kind, data, file)}
            report = editor.add(
                given,
                dry_run=dry_run,
                check=check,
                max_drop=max_drop,
                top_up=top_up,
                time_budget=time_budget,
                split=split,
                image_column=image_column,
                label_column=label_column,
                text_column=text_column,
            )
    except CheckFailed as error:
        show(error.report)
        raise
    show(report)


def rollback(
    work: Work,
    session: Annotated[int, typer.Argument(metavar="SESSION", help="A session's number, as the log command lists it.")],
    json: Json = False,
    device: Device = None,
) -> None:
    """Go back to the state after an earlier session. The history is kept."""
    with edited(work, device) as editor:
        editor.rollback(session)
    show_session(editor.log()[-1], json)


def calibrate(
    work: Work,
    data: Annotated[
        str | None,
        typer.Argument(
            metavar="[DATA]", help="Labelled data that was not taught.", show_default="the examples, left out in turn"
        ),
    ] = None,
    reject_rate: Annotated[float, typer.Option(help="The share of known inputs to call unknown.")] = 0.05,
    split: Split = None,
    image_column: ImageColumn = None,
    label_column: LabelColumn = None,
    json: Json = False,
    negatives: Annotated[str | None, typer.Option(metavar="DATA", help="Inputs that should be unknown.")] = None,
    text_column: TextColumn = None,
    device: Device = None,
) -> None:
    """Let the model answer "unknown", and make its scores match how often it is right."""
    with edited(work, device) as editor:
        report = editor.calibrate(
            data,
            reject_rate=reject_rate,
            split=split,
            image_column=image_column,
            label_column=label_column,
            text_column=text_column,
            negatives=negatives,
        )
    if json:
        return show_json(report)
    return say(
        f"Session {report['session']}: temperature {report['temperature']:.3f}, from {report['count']} inputs.\n"
        f"Calibration error on them: {report['calibration_error_before']:.3f} before, "
        f"{report['calibration_error']:.3f} after.\n"
        f"The rule for unknown rejects {percent(report['rejected'])} of them. "
        f"Stock exports use a threshold of {report['threshold']:.3f} on the logits."
    )


def _show_added(report: AddReport) -> None:
    if not report["classes"]:
        return say(f"Nothing to add: every input is already counted ({report['skipped']} skipped).")
    show_table(
        ["id", "class", "added", "total", "leave-one-out", "nearest"],
        (
            [c["id"], c["name"], c["added"], c["examples"], percent(c["leave_one_out"]), "; ".join(c["nearest"])]
            for c in report["classes"]
        ),
    )
    if report["adaptation"]:
        say(f"Adapted the backbone: {report['adaptation']}.")
    _show_forgetting(report["forgetting"])
    if report["frozen_share"] is not None:
        frozen = percent(report["frozen_share"])
        of_freezable = percent(report["frozen_of_freezable"])
        say(f"Frozen share of the tuned weights: {frozen}, which is {of_freezable} of what can be frozen.")
    if report["skipped"]:
        say(f"Skipped files: {report['skipped']}.")
    return say("Nothing was saved." if report["session"] is None else f"Saved as session {report['session']}.")


def _show_forgetting(forgetting: Forgetting | str) -> None:
    if isinstance(forgetting, str):
        say(f"Forgetting: {forgetting}. Pass --check with data of old classes to measure it.")
        return
    say(
        f"Forgetting: {forgetting['drop']:.1f} points ({percent(forgetting['before'])} to "
        f"{percent(forgetting['after'])}) on {forgetting['count']} {forgetting['measured_on']} inputs."
    )
    pairs = Counter((taken["taken_by"], taken["label"]) for taken in forgetting["taken"])
    for (new, old), count in pairs.most_common(5):
        say(f"  {new} took {count} from {old}")
