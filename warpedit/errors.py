"""The errors that a user can cause, and the helpers that word them."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class WarpeditError(ValueError):
    """A mistake in the input. The message names the cause and the fix, and nothing has changed."""


class CheckFailed(WarpeditError):
    """An `add` lost more accuracy than `max_drop` allows. `report` says which class took which images."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known names; empty if none is near."""
    near = get_close_matches(name, list(known), n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def listing(items: Iterable[object], most: int | None = None) -> str:
    """One indented line for each item, to follow a colon."""
    lines = list(items)
    if most is not None and len(lines) > most:
        lines[most:] = [f"... and {len(lines) - most} more"]
    return "".join(f"\n  {line}" for line in lines)
