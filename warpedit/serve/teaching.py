"""Teaching as the page does it: each input that can be learnt is, and each that cannot is named with the reason."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from warpedit.data.items import NOUNS, Item, Items, digest_of
from warpedit.editor import Editor
from warpedit.errors import WarpeditError
from warpedit.progress import track
from warpedit.serve.overview import USUAL_REJECT_RATE, Overview, example_id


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
        name = before.by_handle.get(item.label or "", {}).get("name", item.label)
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
    if fresh:
        editor.add(Items(fresh), top_up=top_up)
    if fresh and before.awaits_unknown:
        with suppress(WarpeditError):  # there are too few examples so far
            editor.calibrate(reject_rate=USUAL_REJECT_RATE)
    after = Overview(editor)
    return {
        "session": after.session,
        "added": len(fresh),
        "moved": len(strays),
        "refused": [{"place": place, "reason": reason} for place, reason in sorted(refused.items())],
        "ids": {label: after.by_handle[label]["id"] for label in _labels(batch.items) if label in after.by_handle},
        "removed": [entry["name"] for entry in before.classes.values() if entry["id"] not in after.classes],
    }


def names_builtin(overview: Overview, name: str) -> bool:
    """Whether the editor takes `name` for a built-in class that has no examples. They have synonyms too."""
    if name in overview.by_handle:
        return overview.by_handle[name]["examples"] == 0
    if not any(entry["builtin"] for entry in overview.classes.values()):
        return False
    try:
        overview.editor.examples(name)
    except WarpeditError:
        return False
    return True


def _labels(items: Sequence[Item]) -> list[str]:
    return Items(list(items)).names
