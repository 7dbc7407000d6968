"""One session as the page shows it. Each part is computed once, when it is first asked for."""

import re
import threading
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, TypeVar

from warpedit.data.items import NOUNS, Item
from warpedit.editor import Editor
from warpedit.spelling import plain_form

T = TypeVar("T")

USUAL_REJECT_RATE = 0.05
UNKNOWN_LEVELS = {"Never": 0, "Seldom": 0.01, "Normal": USUAL_REJECT_RATE, "Readily": 0.15}

_ID_LENGTH = 12
# How the log's summaries begin, and what the page says instead.
_REWORDINGS = {
    r"Forgot (\d+) negative(s?)$": r"Took back the no to \1 {noun}\2",
    r"Forgot (\d+) example": r"Deleted \1 {noun}",
    r"Moved (\d+) example": r"Moved \1 {noun}",
    r"Rejected (\d+) input(s?) as of no class$": r"Said “none of these” to \1 {noun}\2",
    r"Rejected (\d+) input(s?) as not ": r"Said no to \1 {noun}\2 for ",
}


def example_id(item: Item) -> str:
    """The id that a checked input has once it is an example."""
    return item.digest[:_ID_LENGTH]


def _once(compute: Callable[["Overview"], T]) -> T:
    """A cached property. Threads that ask at the same time wait for one computation."""
    name = compute.__name__

    @wraps(compute)
    def cached(self: "Overview") -> T:
        with self._locks.setdefault(name, threading.Lock()):
            if name not in self._parts:
                self._parts[name] = compute(self)
        return self._parts[name]

    return property(cached)  # type: ignore[return-value]


class Overview:
    """Holds an editor that no longer changes."""

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self.log = editor.log()
        self.session = self.log[-1]["session"]
        self._parts: dict[str, Any] = {}
        self._locks: dict[str, threading.Lock] = {}

    @property
    def awaits_unknown(self) -> bool:
        """Whether the page switches "unknown" on by itself.

        It does in a model that began empty, until a level is chosen. Any other may have clients that expect a label.
        """
        return self.log[0]["classes"] == 0 and self.log[-1]["calibration"] is None

    @_once
    def classes(self) -> dict[int, dict[str, Any]]:
        """By id. A class's `handle` names it, and no other, to the editor."""
        entries = self.editor.classes()
        uses = Counter(entry["name"] for entry in entries)
        has_builtin = any(entry["examples"] == 0 for entry in entries)
        return {
            entry["id"]: {
                **entry,
                "handle": entry["name"] if uses[entry["name"]] == 1 else f"{entry['name']} #{entry['id']}",
                "builtin": has_builtin and entry["session"] == 0,
            }
            for entry in entries
        }

    @_once
    def by_handle(self) -> dict[str, dict[str, Any]]:
        return {entry["handle"]: entry for entry in self.classes.values()}

    @_once
    def examples(self) -> dict[str, list[Any]]:
        """By class name, oldest first."""
        held = defaultdict(list)
        for example in sorted(self.editor.examples(), key=lambda example: example["session"]):
            held[example["label"]].append(example)
        return dict(held)

    @_once
    def rejected(self) -> list[Any]:
        return self.editor.examples(rejected=True)

    @_once
    def by_id(self) -> dict[str, Any]:
        """Examples and rejected inputs."""
        examples = [example for held in self.examples.values() for example in held]
        return {example["id"]: example for example in [*self.rejected, *examples]}

    @_once
    def content_ids(self) -> set[str]:
        """Those of `by_id`, without the numbers that tell several uses of one input apart."""
        return {one[:_ID_LENGTH] for one in self.by_id}

    @_once
    def confusions(self) -> list[Any]:
        return self.editor.confusions()

    @_once
    def history(self) -> list[dict[str, Any]]:
        """The log in the page's words, oldest first."""
        steps: list[dict[str, Any]] = []
        origins: list[int] = []  # for each session, the one that made its state: itself, unless it went back
        for entry in self.log:
            restores = entry["restores"]
            if restores is None:
                text = _in_plain_words(entry, NOUNS[self.editor.kind])
            elif origins[-1] > 0 and origins[origins[-1] - 1] == origins[restores]:
                text = f"Undid: {steps[origins[-1]]['text']}"
            else:
                text = f"Went back to: {steps[origins[restores]]['text']}"
            origins.append(entry["session"] if restores is None else origins[restores])
            steps.append({"text": text, **{key: entry[key] for key in ("session", "created", "pruned")}})
        return steps

    def named(self, name: str) -> list[dict[str, Any]]:
        """The classes that go by `name`, in any form. A built-in one such as "ant, emmet" goes by each synonym."""
        if name in self.by_handle:
            return [self.by_handle[name]]
        return self._by_plain_name.get(plain_form(name), [])

    def only(self, name: str) -> dict[str, Any] | None:
        """The class that goes by `name`, unless there are several."""
        entries = self.named(name)
        return entries[0] if len(entries) == 1 else None

    def search(self, text: str) -> list[dict[str, Any]]:
        """The classes whose names hold every word of `text`, whatever their case, accents and separators."""
        words = _folded(text).split()
        return [entry for name, entry in self._folded_names if all(word in name for word in words)]

    @_once
    def _by_plain_name(self) -> dict[str, list[dict[str, Any]]]:
        found = defaultdict(list)
        for entry in self.classes.values():
            synonyms = entry["name"].split(", ") if entry["builtin"] else []
            for name in {plain_form(one) for one in [entry["name"], *synonyms]}:
                found[name].append(entry)
        return dict(found)

    @_once
    def _folded_names(self) -> list[tuple[str, dict[str, Any]]]:
        return [(_folded(entry["name"]).replace(" ", ""), entry) for entry in self.classes.values()]


def _folded(text: str) -> str:
    letters = unicodedata.normalize("NFKD", text.casefold())
    return re.sub(r"[\s_.,/-]+", " ", re.sub("[\u0300-\u036f]", "", letters))


def _in_plain_words(entry: Mapping[str, Any], noun: str) -> str:
    if entry["session"] == 0:
        return "The start"
    if entry["action"] == "calibrate" and entry["calibration"]:
        rate = entry["calibration"]["reject_rate"]
        level = next((name for name, its_rate in UNKNOWN_LEVELS.items() if its_rate == rate), f"{100 * rate:g}%")
        return f"Set “unknown” to {level}"
    text = entry["summary"]
    for beginning, wording in _REWORDINGS.items():
        text = re.sub(f"^{beginning}", wording.format(noun=noun), text)
    return text
