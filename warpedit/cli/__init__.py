"""The command line: arguments in, one call, text or JSON out. Heavy imports wait until a command needs them."""

import io
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import typer

from warpedit.cli import (
    changing,
    correcting,
    finding,
    finetuning,
    predicting,
    reading,
    research,
    serving,
    shipping,
    starting,
)
from warpedit.cli.output import show_error, showing_logs, with_flags
from warpedit.errors import WarpeditError

app = typer.Typer(
    help="Teach a pretrained model something new from a few examples, and keep what it knew.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_PANELS: dict[str, Sequence[Callable[..., None]]] = {
    "Start": (research.demo, starting.init, starting.rebuild),
    "Change": (changing.add, changing.calibrate, changing.rollback),
    "Correct": (
        correcting.forget,
        correcting.move,
        correcting.merge,
        correcting.rename,
        correcting.remove,
        correcting.prune,
    ),
    "Answer": (predicting.predict, predicting.embed, serving.serve),
    "Find": (finding.find, finding.review, finding.reject),
    "Look": (reading.evaluate, reading.classes, reading.examples, reading.log, reading.report),
    "Ship": (shipping.export, shipping.push, shipping.pull),
    "Fine-tune": (finetuning.finetune,),
    "Research": (research.run,),
}
for _panel, _commands in _PANELS.items():
    for _command in _commands:
        app.command(rich_help_panel=_panel)(_command)


def _version(asked: bool) -> None:
    if asked:
        from warpedit import __version__

        typer.echo(f"warpedit {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(False, "--version", callback=_version, is_eager=True, help="Show the version."),
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale cannot encode must not end a command
        sys.stdout.reconfigure(errors="backslashreplace")
    running = next(iter(sys.argv[1:] if arguments is None else arguments), None)

    def reword(message: str) -> str:
        message = message.replace("as one named class", "to add with --class NAME")
        message = message.replace("`private=False`", "--public")
        if "`" not in message:
            return message
        group: Any = typer.main.get_command(app)
        return with_flags(message, group.commands, running)

    try:
        with showing_logs(reword), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Image size")  # Pillow's limit, where ours is the one that holds
            app(arguments, prog_name="warpedit", windows_expand_args=False)  # a sentence is no pattern
    except (WarpeditError, OSError) as error:
        show_error(error, reword)
        raise SystemExit(1) from None
