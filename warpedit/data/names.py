"""A model's class names, in the order of its outputs."""

import os
from pathlib import Path
from typing import Any

from warpedit.data.items import class_name


def read_names(source: Any) -> list[str]:
    """The names in a text file of one name a line, or in a list."""
    if isinstance(source, (str, os.PathLike)):
        source = Path(source).read_text("utf-8-sig").splitlines()
    return [class_name(name) for name in source]
