"""The libraries that supply models. Each is one file here, `<library>_models.py`, imported when first needed.

Such a file defines a `Backbone` whose `library` is its name, and the three functions of `Library`. It then
gets the names `<library>:NAME`, the live modules of the package `<library>`, and the folders and Hub repos
whose config.json says `"library": "<library>"`.
"""

import pkgutil
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from warpedit.errors import WarpeditError

if TYPE_CHECKING:
    from warpedit.encoders.backbone import Backbone
    from warpedit.encoders.options import Options
    from warpedit.encoders.sources import Source

_SUFFIX = "_models"
NAMES = tuple(
    file.name.removesuffix(_SUFFIX).replace("_", "-")
    for file in pkgutil.iter_modules([str(Path(__file__).parent)])
    if file.name.endswith(_SUFFIX)
)


class Library(Protocol):
    def from_source(self, source: "Source", options: "Options") -> "Backbone":
        """Load a name, a folder or a Hub repo."""

    def from_module(self, model: Any, options: "Options") -> "Backbone":
        """Copy a live model, and leave it as it is."""

    def unpack(self, description: dict[str, Any], weights: bytes) -> "Backbone":
        """The inverse of `Backbone.pack`. The description may come from a stranger."""


def library(name: str) -> Library:
    if name not in NAMES:
        raise WarpeditError(f"This warpedit has no model library {name!r}, only {', '.join(NAMES)}. Upgrade it.")
    return cast(Library, import_module(f"warpedit.encoders.{name.replace('-', '_')}{_SUFFIX}"))


def owner(model: object) -> str | None:
    """The library that defines the class of `model`, or a base of it."""
    packages = (kind.__module__.partition(".")[0].replace("_", "-") for kind in type(model).__mro__)
    return next((package for package in packages if package in NAMES), None)
