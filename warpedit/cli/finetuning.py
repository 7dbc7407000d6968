"""The command that fine-tunes a language model."""

from pathlib import Path
from typing import Annotated, Any

import typer

from warpedit.cli.options import Device, Json
from warpedit.cli.output import percent, say, show_json, show_table
from warpedit.errors import CheckFailed

_TRAINING = "Training"
_LONGEST_SHOWN = 100  # characters


def _training(text: str, default: str | bool = True) -> Any:
    return typer.Option(help=text, show_default=default, rich_help_panel=_TRAINING)


def finetune(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A causal language model: a Hub id or a folder.")],
    data: Annotated[Path, typer.Argument(metavar="DATA", help="A file of text, prompts with answers, or chats.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the adapter and its report.")],
    adapter: Annotated[
        Path | None, typer.Option(metavar="DIR", help="An earlier adapter to go on from. The new one holds both.")
    ] = None,
    keep: Annotated[Path | None, typer.Option(metavar="DATA", help="Prompts whose answers must stay.")] = None,
    max_kl: Annotated[
        float | None, typer.Option(metavar="X", help="Fail, and put the adapter aside, if other answers move further.")
    ] = None,
    json: Json = False,
    device: Device = None,
    epochs: Annotated[int | None, _training("Passes over the examples.", "by their number and kind")] = None,
    learning_rate: Annotated[float | None, _training("The highest rate.", "by the model's width")] = None,
    strength: Annotated[
        float | None, _training("More keeps more, and learns more slowly.", "4 for answers, 2 for prose")
    ] = None,
    rank: Annotated[int | None, _training("The rank of a new adapter.", "16")] = None,
    four_bit: Annotated[
        bool, typer.Option("--four-bit", help="Load the model in 4 bits, with bitsandbytes.", rich_help_panel=_TRAINING)
    ] = False,
    seed: Annotated[int, _training("Seeds all that is random.")] = 0,
) -> None:
    """Teach a language model with LoRA, keep its other answers, and report both."""
    from warpedit.finetuning.finetune import finetune as run

    show = show_json if json else _show
    try:
        report = run(
            model,
            data,
            out,
            adapter=adapter,
            keep=keep,
            max_kl=max_kl,
            epochs=epochs,
            learning_rate=learning_rate,
            strength=strength,
            rank=rank,
            four_bit=four_bit,
            device=device,
            seed=seed,
        )
    except CheckFailed as error:
        show(error.report)
        raise
    show(report)


def _show(report: dict[str, Any]) -> None:
    show_table(
        [f"{report['examples']:,} example(s)", "loss", "recalled word for word"],
        ([when, f"{found['loss']:.2f}", percent(found["recalled"])] for when, found in report["learned"].items()),
    )
    say(f"\nOn held-out inputs, KL is {report['kl']:.3f} and {percent(report['changed'])} of top tokens changed.")
    say("These changed most:")
    for entry in report["worst"]:
        say(f"  {_line(entry['input'])}")
        say(f"    before: {_line(entry['before'])}")
        say(f"    after:  {_line(entry['after'])}")
    say(f"\nThe adapter and report.json are in {report['out']}.")


def _line(text: object) -> str:
    words = " ".join(str(text).split())
    return words if len(words) <= _LONGEST_SHOWN else f"{words[:_LONGEST_SHOWN]}..."
