"""Commands that run a whole experiment."""

from pathlib import Path
from typing import Annotated

import typer

from warpedit.cli.options import Device, Json
from warpedit.cli.output import percent, say, show_json, show_table


def demo(
    out: Annotated[Path | None, typer.Option(help="Keep the workspace and the export in this folder.")] = None,
    json: Json = False,
    device: Device = None,
) -> None:
    """Teach a pretrained ResNet-18 new classes from five images each. Needs no data."""
    from warpedit.demo import run_demo

    result = run_demo(out, device)
    if json:
        return show_json(result)
    show_table(
        ["session", "change", "held-out images", "old accuracy", "new accuracy"],
        (
            [number, s["summary"], s["count"], percent(s["base_accuracy"]), percent(s["novel_accuracy"])]
            for number, s in enumerate(result["sessions"])
        ),
    )
    return say(
        f"Exported, and reloaded with stock timm: {percent(result['timm_accuracy'])} on all held-out images, "
        f"with probabilities within {result['largest_difference']:.0e} of predict's."
    )


def run(
    recipe: Annotated[str, typer.Argument(metavar="RECIPE", help="A recipe's name, or a TOML file.")],
    data: Annotated[Path, typer.Option("--data", metavar="DATA", help="The data set's folder.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where results go. Run again to resume.")],
    base_weights: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A trained base model, which skips base training.")
    ] = None,
    splits: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A folder of the standard session_N.txt lists.")
    ] = None,
    method: Annotated[list[str] | None, typer.Option(help="Run only this method. Repeatable.")] = None,
    setting: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in protocol.shots=20. Repeatable."),
    ] = None,
    tracker: Annotated[str | None, typer.Option(help="An Accelerate tracker for base training.")] = None,
    json: Json = False,
    device: Device = None,
) -> None:
    """Run a benchmark recipe, and write JSON, a table, plots and a workspace."""
    from warpedit.benchmark.recipe import load_recipe

    loaded = load_recipe(recipe, setting or [], method or [])
    from warpedit.benchmark.runner import run_recipe

    results = run_recipe(loaded, data, out, base_weights=base_weights, splits=splits, tracker=tracker, device=device)
    if results is not None:  # only the first process reports
        return show_json(results) if json else say((out / "results.md").read_text(encoding="utf-8"))
    return None
