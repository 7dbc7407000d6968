"""What files dropped on the page mean. The reader of the command line decides.

A dropped folder may be far larger than a request, so its photos come by name alone, and a placeholder stands for
each. The page is told the class of each, and then sends them in parts.
"""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from warpedit.data.files import is_archive
from warpedit.data.items import Items, class_name
from warpedit.data.sources import read_files, read_items
from warpedit.errors import WarpeditError
from warpedit.serve.schemas import MAX_BODY_BYTES
from warpedit.serve.teaching import input_warnings
from warpedit.serve.uploads import named_file


def read_drop(contents: Mapping[str, bytes], names: Sequence[str], kind: str, labelled: bool) -> dict[str, Any]:
    """The inputs in a drop, `notes` on all that is left out, and the reader's `warnings`.

    Args:
        contents: The files that were sent, by their relative paths.
        names: The relative paths of those that were not.
        kind: What the model reads.
        labelled: Whether the drop gives the classes. If not, each file is read by itself.

    Returns:
        In `inputs`, each has a `label`, and its `text`, its `place` in `names`, or its `name` and base64 `data`.
    """
    places = {f"\0file {place}".encode(): place for place in range(len(names))}
    files = {**dict(zip(names, places, strict=True)), **contents}
    with input_warnings() as warnings:
        found = _classes(files, kind) if labelled else _each_file(contents, kind)
    inputs: list[dict[str, Any]] = []
    notes = list(found.skipped)
    unpacked_bytes = 0
    for item in found.items:
        try:
            content = item.open() if kind == "text" else item.fetch()
        except WarpeditError as error:
            notes.append(str(error))
            continue
        if kind == "text":
            inputs.append({"label": item.label, "text": content})
        elif not isinstance(content, bytes):
            notes.append(f"{item.origin}: it is not among the files that were dropped")
        elif content in places:
            inputs.append({"label": item.label, "place": places[content]})
        else:
            unpacked_bytes += len(content)
            if unpacked_bytes > 2 * MAX_BODY_BYTES:
                raise WarpeditError("That unpacks to too much for the page. Unpack it, and drop the folder.")
            inputs.append({"label": item.label, "name": item.origin, "data": base64.b64encode(content).decode()})
    used = {one.get("place") for one in inputs}
    mentioned = {note.partition(": ")[0] for note in notes}
    unused = [name for place, name in enumerate(names) if place not in used and name not in mentioned]
    notes += [f"{name}: it is held out, or has no class" for name in unused]
    return {"inputs": inputs, "notes": notes, "warnings": warnings}


def _classes(files: Mapping[str, bytes], kind: str) -> Items:
    paths = [PurePosixPath(name) for name in files]
    if len(paths) == 1 and is_archive(paths[0].name):
        return read_items(named_file(*next(iter(files.items()))), kind=kind)
    try:
        return read_files(files, kind)
    except WarpeditError:
        are_lists = {path.suffix.lower() for path in paths} == {".txt"} and len({path.parent for path in paths}) == 1
        if kind == "text" and are_lists:
            return _each_file(files, kind)
        raise


def _each_file(files: Mapping[str, bytes], kind: str) -> Items:
    """Each file's inputs, labelled with its name."""
    found = Items([], [])
    for name, content in sorted(files.items()):
        try:
            own = read_items([named_file(name, content)], kind=kind, labelled=False)
        except WarpeditError as error:
            found.skipped.append(str(error) if name in str(error) else f"{name}: {error}")
            continue
        found.items.extend(replace(item, label=class_name(PurePosixPath(name).stem)) for item in own.items)
        found.skipped.extend(own.skipped)
    return found
