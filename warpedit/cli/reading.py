"""Commands that leave the workspace as it is."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from warpedit.cli.options import Data, Device, ImageColumn, Json, LabelColumn, Split, TextColumn, Work
from warpedit.cli.output import percent, say, show_json, show_table
from warpedit.cli.workspaces import opened
from warpedit.store.history import class_entries, log_entries
from warpedit.store.workspace import Workspace

_SHOWN = 10


def evaluate(
    work: Work,
    data: Data,
    split: Split = None,
    image_column: ImageColumn = None,
    label_column: LabelColumn = None,
    json: Json = False,
    text_column: TextColumn = None,
    negatives: Annotated[
        str | None, typer.Option(metavar="DATA", help="Inputs of no class, with which to measure precision and recall.")
    ] = None,
    device: Device = None,
) -> None:
    """Measure accuracy on labelled data, and list the mistakes."""
    columns = {"image_column": image_column, "label_column": label_column, "text_column": text_column}
    record = opened(work, device).evaluate(data, split=split, negatives=negatives, **columns)
    if json:
        return show_json(record)
    shares = map(
        percent, (record["accuracy"], record["base_accuracy"], record["novel_accuracy"], record["harmonic_mean"])
    )
    show_table(["inputs", "all", "base", "novel", "harmonic mean"], [[record["count"], *shares]])
    if "negatives" in record:
        precision = percent(record["precision"])
        say(f"With {record['negatives']} negatives, precision is {precision} and recall {percent(record['recall'])}.")
    weakest = sorted(record["per_class"].items(), key=lambda item: item[1])[:5]
    say("Weakest: " + ", ".join(f"{name} {percent(share)}" for name, share in weakest))
    if mistakes := record["mistakes"]:
        pairs = Counter((one["label"], one["predicted"]) for one in mistakes).most_common(_SHOWN)
        say("")
        show_table(["class", "taken for", "times"], ([*pair, count] for pair, count in pairs))
        say("")
        show_table(["input", "class", "taken for"], (list(one.values()) for one in mistakes[:_SHOWN]))
        if len(mistakes) > _SHOWN:
            say(f"... and {len(mistakes) - _SHOWN} more mistakes. --json has them all, and the confusion matrix.")
    return None


def classes(work: Work, json: Json = False) -> None:
    """List the classes, and how many examples each has."""
    _list(class_entries(Workspace.open(work)), ["id", "name", "session", "examples"], json)


def examples(
    work: Work,
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="List only the examples of this class.")] = None,
    json: Json = False,
    rejected: Annotated[bool, typer.Option("--rejected", help="List the inputs that were rejected instead.")] = False,
) -> None:
    """List the examples, with the ids that the commands forget and move take."""
    _list(opened(work, "cpu").examples(name, rejected=rejected), ["id", "label", "session", "source"], json)


def log(work: Work, json: Json = False) -> None:
    """List the history. Each change is a numbered session."""
    entries = log_entries(Workspace.open(work))
    _list(entries, ["session", "created", "classes", "summary"], json)
    if json:
        return
    if pruned := sum(entry["pruned"] for entry in entries):
        say(f"Sessions before {pruned} are pruned, and cannot be rolled back to.")
    if (frozen := entries[-1]["frozen_of_freezable"]) is not None:
        say(f"Of the weights that can be frozen, {percent(frozen)} are.")
    if (calibration := entries[-1]["calibration"]) and calibration["stale"]:
        say(f"The calibration from session {calibration['session']} is stale. Run calibrate again.")


def report(
    work: Work,
    out: Annotated[Path, typer.Argument(metavar="OUT.html", help="The page to write.")],
    data: Annotated[
        str | None, typer.Option("--data", metavar="DATA", help="Labelled data to measure every session on.")
    ] = None,
    split: Split = None,
    image_column: ImageColumn = None,
    label_column: LabelColumn = None,
    json: Json = False,
    text_column: TextColumn = None,
    device: Device = None,
) -> None:
    """Write the classes and the history as one HTML page, with accuracy and mistakes if given data."""
    opened(work, device).report(
        out, data=data, split=split, image_column=image_column, label_column=label_column, text_column=text_column
    )
    return show_json({"path": str(out)}) if json else say(f"Wrote {out}.")


def _list(entries: Sequence[Mapping[str, Any]], keys: list[str], json: bool) -> None:
    rows = (["-" if entry[key] is None else entry[key] for key in keys] for entry in entries)
    return show_json(entries) if json else show_table(keys, rows)
