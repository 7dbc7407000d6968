"""Commands that leave the workspace as it is."""

from pathlib import Path
from typing import Annotated

import typer

from warpedit.cli.options import Data, ImageColumn, Json, LabelColumn, Split, Work
from warpedit.cli.output import percent, say, show_json, show_table
from warpedit.cli.workspaces import opened
from warpedit.store.catalogue import Catalogue
from warpedit.store.history import log_entries
from warpedit.store.workspace import Workspace


def predict(
    work: Work,
    images: Annotated[list[str], typer.Argument(metavar="IMAGE_OR_DIR...", help="Photos, or folders of them.")],
    top: Annotated[int, typer.Option(min=1, help="How many classes --json ranks.")] = 5,
    json: Json = False,
) -> None:
    """Classify photos."""
    answers = opened(work).predict(images, top=top)
    if json:
        return show_json(answers)
    rows = ([one["input"], one["label"] or "(unknown)", f"{one['score']:.3f}"] for one in answers)
    return show_table(["input", "label", "score"], rows)


def evaluate(
    work: Work,
    data: Data,
    split: Split = None,
    image_column: ImageColumn = None,
    label_column: LabelColumn = None,
    json: Json = False,
) -> None:
    """Measure accuracy on labelled photos."""
    record = opened(work).evaluate(data, split=split, image_column=image_column, label_column=label_column)
    if json:
        return show_json(record)
    shares = (percent(record[key]) for key in ("accuracy", "base_accuracy", "novel_accuracy", "harmonic_mean"))
    show_table(["photos", "all", "base", "novel", "harmonic mean"], [[record["count"], *shares]])
    weakest = sorted(record["per_class"].items(), key=lambda item: item[1])[:5]
    return say("Weakest: " + ", ".join(f"{name} {percent(share)}" for name, share in weakest))


def classes(work: Work, json: Json = False) -> None:
    """List the classes."""
    workspace = Workspace.open(work)
    entries = Catalogue.of(workspace, workspace.current).describe()
    keys = ["id", "name", "session", "examples"]
    return show_json(entries) if json else show_table(keys, ([entry[key] for key in keys] for entry in entries))


def log(work: Work, json: Json = False) -> None:
    """List the sessions."""
    entries = log_entries(Workspace.open(work))
    if json:
        return show_json(entries)
    keys = ["session", "created", "classes", "summary"]
    show_table(keys, ([entry[key] for key in keys] for entry in entries))
    if (calibration := entries[-1]["calibration"]) and calibration["stale"]:
        say(f"The calibration from session {calibration['session']} is stale. Run calibrate again.")
    return None


def report(
    work: Work,
    out: Annotated[Path, typer.Argument(metavar="OUT.html", help="The page to write.")],
    data: Annotated[
        str | None, typer.Option("--data", metavar="DATA", help="Labelled photos to measure every session on.")
    ] = None,
    split: Split = None,
    image_column: ImageColumn = None,
    label_column: LabelColumn = None,
    json: Json = False,
) -> None:
    """Write a self-contained HTML report."""
    opened(work).report(out, data=data, split=split, image_column=image_column, label_column=label_column)
    return show_json({"path": str(out)}) if json else say(f"Wrote {out}.")
