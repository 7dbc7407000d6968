"""A model's own class names, in the order of its outputs."""

from collections.abc import Mapping
from typing import Any


def by_index(names: Any) -> list[str] | None:
    """From a list of names, {index: name} or {name: index}. None for anything else."""
    if isinstance(names, (list, tuple)):
        return list(names) if all(isinstance(name, str) for name in names) else None
    if not isinstance(names, Mapping):
        return None
    if all(type(index) is int for index in names.values()):
        names = {index: name for name, index in names.items()}
    table = {str(index): name for index, name in names.items()}
    return by_index([table.get(str(index)) for index in range(len(names))])


def numbered(count: int) -> list[str]:
    """What the libraries call classes that have no names."""
    return [f"LABEL_{index}" for index in range(count)]
