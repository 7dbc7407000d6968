"""The library names Python arguments, and the command line shows its own flags in their place."""

import logging

import pytest
import typer

from warpedit.cli import app, main
from warpedit.cli.output import with_flags
from warpedit.errors import WarpeditError


@pytest.mark.parametrize(
    ("running", "message", "shown"),
    [
        ("add", "`max_drop` needs `check`.", "--max-drop needs --check."),
        ("add", "Pass `top_up=True`.", "Pass --top-up."),
        ("add", """Export with `format="onnx"`, or `head='gkeal'`.""", "Export with --format onnx, or --head gkeal."),
        ("add", "`data` has no classes.", "DATA has no classes."),
        ("report", "`data` has no classes.", "--data has no classes."),
        ("forget", "`rebuild` mends that, and `no_such_argument` stays.", None),
        ("add", "With `top_up=False` it is refused.", None),
        ("add", "Raise `max_drop`:\n  run `check` first", "Raise --max-drop:\n  run `check` first"),
    ],
)
def test_arguments_become_flags(running, message, shown):
    commands = typer.main.get_command(app).commands
    assert with_flags(message, commands, running) == (shown or message)


def test_errors_and_warnings_are_shown_with_flags(monkeypatch, capsys, tmp_path):
    def fail(path):
        logging.getLogger("warpedit.store").warning("Set `image_size`.")
        raise WarpeditError("Give `base`.")

    monkeypatch.setattr("warpedit.cli.starting.check_vacant", fail)
    with pytest.raises(SystemExit):
        main(["init", str(tmp_path), "--model", "resnet18"])
    assert capsys.readouterr().err == "Warning: Set --image-size.\nError: Give --base.\n"
