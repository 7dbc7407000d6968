"""Teaching as the page does it: each input that can be learnt is, and each that cannot is named with the reason."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from warpedit.data.items import NOUNS, Item, Items, digest_of
from warpedit.editor import Editor
from warpedit.errors import WarpeditError
from warpedit.progress import track
from warpedit.serve.overview import USUAL_REJECT_RATE, Overview, example_id
from warpedit.spelling import plain_form

_INPUT_LOGGERS = ("warpedit.data", "warpedit.encoders", "warpedit.catalogue.classes")


@dataclass
class Batch:
    """Inputs that could be read, by their places in the request, and why each of the others is left out."""

    readable: dict[int, Item] = field(default_factory=dict)
    refused: dict[int, str] = field(default_factory=dict)

    @property
    def items(self) -> list[Item]:
        return list(self.readable.values())


def check(inputs: Sequence[Item]) -> Batch:
    """Open each input once, and hash its content."""
    batch = Batch()
    for place, item in enumerate(track(inputs, f"Checking {NOUNS[inputs[0].kind]}s")):
        try:
            batch.readable[place] = replace(item, digest=digest_of(item.open()))
        except WarpeditError as error:
            batch.refused[place] = str(error).removeprefix(f"{item.origin}: ")
    return batch


def teach(editor: Editor, batch: Batch, *, move: bool, top_up: bool) -> dict[str, Any]:
    """Add the inputs to the classes that their labels name.

    Args:
        editor: It is changed.
        batch: Labelled inputs.
        move: Whether an input that another class holds is moved. If not, it is left out.
        top_up: Whether the labels were chosen among the known classes. If not, none may name a built-in one.
    """
    before = Overview(editor)
    clashes = set() if top_up else {label for label in _labels(batch.items) if names_builtin(before, label)}
    holders = {example["id"]: name for name, held in before.examples.items() for example in held}
    refused = dict(batch.refused)
    fresh: list[Item] = []
    strays: list[Item] = []
    for place, item in batch.readable.items():
        known = before.only(item.label or "")
        name = known["name"] if known else plain_form(item.label or "")
        holder = holders.get(example_id(item))
        if item.label in clashes:
            refused[place] = f"“{name}” is the name of a built-in class. Choose that class, or another name"
        elif holder is None:
            fresh.append(item)
            holders[example_id(item)] = name
        elif holder != name and move:
            strays.append(item)
        elif holder != name:
            refused[place] = f"it is already in {holder}"

    for label in _labels(strays):
        editor.move([example_id(item) for item in strays if item.label == label], to=label)
    with input_warnings() as warnings:
        if fresh:
            editor.add(Items(fresh), top_up=top_up)
    if fresh and before.awaits_unknown:
        editor.calibrate(reject_rate=USUAL_REJECT_RATE)
    after = Overview(editor)
    return {
        **_outcome(before, after, refused),
        "added": len(fresh),
        "moved": len(strays),
        "warnings": warnings,
        "ids": {label: entry["id"] for label in _labels(batch.items) if (entry := after.only(label))},
    }


def reject(editor: Editor, batch: Batch, label: str | None) -> dict[str, Any]:
    """Say that the inputs are not of the class `label`, or of none. Any that was an example of it is one no longer."""
    before = Overview(editor)
    given = {example_id(item) for item in batch.items}
    if mistaken := [example["id"] for example in editor.examples(label) if example["id"] in given]:
        editor.forget(mistaken)
    if batch.items:
        editor.reject(batch.items, label=label)
    if label is None and batch.items and before.awaits_unknown and editor.classes():
        editor.calibrate(reject_rate=USUAL_REJECT_RATE)
    return _outcome(before, Overview(editor), batch.refused)


def names_builtin(overview: Overview, name: str) -> bool:
    """Whether the editor takes `name` for a built-in class that has no examples. They have synonyms too."""
    if entry := overview.only(name):
        return entry["examples"] == 0
    if not any(entry["builtin"] for entry in overview.classes.values()):
        return False
    try:
        overview.editor.examples(name)
    except WarpeditError:
        return False
    return True


@contextmanager
def input_warnings() -> Iterator[list[str]]:
    """Collects this thread's warnings about inputs, such as a column that was not read or a sentence that was cut."""
    collector = _Collector()
    logging.getLogger("warpedit").addHandler(collector)
    try:
        yield collector.messages
    finally:
        logging.getLogger("warpedit").removeHandler(collector)


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []
        self._thread = threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread and record.name.startswith(_INPUT_LOGGERS):
            self.messages.append(record.getMessage())


def _outcome(before: Overview, after: Overview, refused: dict[int, str]) -> dict[str, Any]:
    return {
        "session": after.session,
        "refused": [{"place": place, "reason": reason} for place, reason in sorted(refused.items())],
        "removed": [entry["name"] for entry in before.classes.values() if entry["id"] not in after.classes],
    }


def _labels(items: Sequence[Item]) -> list[str]:
    return Items(list(items)).names
