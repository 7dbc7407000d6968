"""Results on stdout, and progress, warnings and errors on stderr. Users' text is shown, never interpreted."""

import json
import logging
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.table import Table

# Control characters but newline, lone surrogates, and the marks that reverse the direction of text.
_UNSAFE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
# A Python argument in a message, as `name` or `name=value`. The first branch passes over a listed line of users' text.
_ARGUMENT = re.compile(r"""^ .*|`(?P<name>[a-z][a-z0-9_]*)(?:=["']?(?P<value>[^`"']+)["']?)?`""", re.MULTILINE)
_SECONDS_BETWEEN_LINES = 5
_MOST_LAID_OUT = 200  # rows; rich takes seconds over thousands


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 10_000  # a pipe wants whole lines
    return console


def inert(text: object) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(text: str) -> None:
    _console().print(inert(text), soft_wrap=True)


def show_json(value: Any) -> None:
    sys.stdout.write(json.dumps(value, indent=2) + "\n")


def show_session(entry: Mapping[str, Any], json: bool) -> None:
    return show_json(entry) if json else say(f"Session {entry['session']}: {entry['summary']}.")


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The first rows set the columns' widths, and the rest follow as they come. A failure keeps those before it."""
    first: list[list[str]] = []
    cells = ([inert(cell).replace("\n", "\\n") for cell in row] for row in rows)
    try:
        first.extend(islice(cells, _MOST_LAID_OUT + 1))
    except BaseException:
        if first:
            _lay_out(headers, first)
        raise
    if len(first) <= _MOST_LAID_OUT:
        return _lay_out(headers, first)
    widths = [min(60, max(map(len, column))) for column in zip(headers, *first, strict=True)]
    for row in chain([headers], first, cells):
        sys.stdout.write("  ".join(map(str.ljust, row, widths)).rstrip() + "\n")
    return None


def _lay_out(headers: Sequence[str], cells: list[list[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in cells:
        table.add_row(*row)
    _console().print(table)


def with_flags(message: str, commands: Mapping[str, Any], running: str | None) -> str:
    """A library's message in the command line's terms.

    The library names Python arguments in backticks. Here `max_drop` becomes --max-drop, `format="onnx"` becomes
    --format onnx, and `empty=True` becomes --empty. Anything else in backticks stays as it is.

    Args:
        message: An error or a warning.
        commands: The click commands, by name.
        running: The command that was called. Its arguments come first, then commands' names, then others' flags.
    """
    spellings: dict[str, str] = {}
    for command in commands.values():
        spellings |= _spellings(command, "option")
    for name in commands:
        spellings.pop(name, None)
    if running and running in commands:
        spellings |= _spellings(commands[running], "argument")
        spellings |= _spellings(commands[running], "option")

    def spell(match: re.Match[str]) -> str:
        spelling = spellings.get(match["name"])
        if spelling is None or match["value"] == "False":
            return match[0]
        return spelling if match["value"] in (None, "True") else f"{spelling} {match['value']}"

    return _ARGUMENT.sub(spell, message)


def _spellings(command: Any, kind: str) -> dict[str, str]:
    """How a command's options, or its positional arguments, are typed, by their Python names."""
    spellings = {}
    for parameter in command.params:
        if parameter.param_type_name != kind:
            continue
        if kind == "argument":
            spellings[parameter.name] = (parameter.metavar or parameter.name.upper()).strip("[].")
        else:
            flag = max(parameter.opts, key=len)
            spellings[parameter.name] = flag
            spellings[flag.removeprefix("--").replace("-", "_")] = flag
    return spellings


def show_error(error: Exception, reword: Callable[[str], str] = str) -> None:
    text = reword(str(error))
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    _console(stderr=True).print(inert(f"Error: {text}"), style="red", soft_wrap=True)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.1f}%"


class _Handler(logging.Handler):
    """A progress bar on a terminal, and a line every few seconds anywhere else."""

    def __init__(self, reword: Callable[[str], str]) -> None:
        super().__init__()
        self.reword = reword
        self.console = _console(stderr=True)
        columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        self.bar = Progress(*columns, console=self.console, transient=True, redirect_stdout=False)
        self.tasks: dict[str, TaskID] = {}
        self.last_line = float("-inf")

    def emit(self, record: logging.LogRecord) -> None:
        if progress := getattr(record, "progress", None):
            self._advance(record, *progress)
        elif record.levelno >= logging.WARNING:
            self.console.print(inert(f"Warning: {self.reword(record.getMessage())}"), style="yellow", soft_wrap=True)
        elif record.levelno >= logging.INFO:
            self.console.print(inert(self.reword(record.getMessage())), soft_wrap=True)

    def _advance(self, record: logging.LogRecord, task: str, done: int, total: int | None) -> None:
        if not self.console.is_terminal:
            if time.monotonic() - self.last_line >= _SECONDS_BETWEEN_LINES:
                self.last_line = time.monotonic()
                self.console.print(record.getMessage())
            return
        if task not in self.tasks:
            self.bar.start()
            self.tasks[task] = self.bar.add_task(task, total=total)
        self.bar.update(self.tasks[task], completed=done)
        if done == total:
            self.bar.remove_task(self.tasks.pop(task))
            if not self.tasks:
                self.bar.stop()


@contextmanager
def showing_logs(reword: Callable[[str], str] = str) -> Iterator[None]:
    logger = logging.getLogger("warpedit")
    handler = _Handler(reword)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        if handler.tasks:
            handler.bar.stop()
        logger.removeHandler(handler)
        logger.setLevel(level)
