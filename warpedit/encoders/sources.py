"""Where a model's name points: a folder, a Hub repo, or an architecture in a library."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from warpedit.encoders.registry import NAMES
from warpedit.errors import WarpeditError
from warpedit.locations import is_hub_id

_HUB_PREFIXES = ("hf-hub:", "hf_hub:")
_LICENCE_FIELDS = ("license", "license_name", "license_link")


@dataclass(frozen=True)
class Source:
    name: str
    place: Literal["folder", "hub", "library"]
    revision: str | None = None
    library: str | None = None  # if the user named it

    def file(self, name: str) -> Path | None:
        """One of the model's files, fetched if need be, or None if it has no such file."""
        if self.place != "hub":
            return path if self.place == "folder" and (path := Path(self.name, name)).is_file() else None
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return self.needed(name)
        except EntryNotFoundError:
            return None

    def needed(self, name: str) -> Path:
        if self.place == "hub":
            from huggingface_hub import hf_hub_download

            return Path(hf_hub_download(self.name, name, revision=self.revision))
        if path := self.file(name):
            return path
        raise WarpeditError(
            f"{self.name} has no {name}. Give a folder saved by timm, transformers or sentence-transformers, or "
            "give the architecture as --model and a checkpoint file as --weights."
        )

    @cached_property
    def config(self) -> dict[str, Any]:
        path = self.file("config.json")
        return json.loads(path.read_bytes()) if path else {}

    def card(self) -> str:
        """The model card, or nothing. Fetching it also leaves it in the Hub's cache for `licence`."""
        with suppress(Exception):  # no model needs its card
            return self.needed("README.md").read_text(encoding="utf-8")
        return ""


def locate(model: str | os.PathLike[str]) -> Source:
    """Makes no request."""
    written = os.fspath(model)
    name = written.removeprefix("local-dir:").removeprefix("hf-hub:").removeprefix("hf_hub:")
    path, (repo, _, revision) = Path(name).expanduser(), name.partition("@")
    if written.startswith(_HUB_PREFIXES):
        return Source(repo, "hub", revision or None)
    if path.is_dir():
        return Source(str(path), "folder")
    if path.is_file() and (path.suffix or name != path.name):
        raise WarpeditError(f"{name} is a file. Give a checkpoint as --weights, and its architecture as --model.")
    if isinstance(model, str) and written == name:
        library, _, architecture = name.replace("torchvision/", "torchvision:").partition(":")
        if architecture and library in NAMES:
            return Source(architecture, "library", library=library)
        if is_hub_id(repo):
            return Source(repo, "hub", revision or None)
    if isinstance(model, str) and name == path.name:
        return Source(name, "library")
    raise WarpeditError(f"No such folder: {name}. Nor is it a Hub id (owner/name) or timm name.")


def origin(name: str) -> Source:
    """Where a live transformers model says that it was loaded from, for the files beside its weights."""
    if name and Path(name).is_dir():
        return Source(name, "folder")
    return Source(name, "hub" if re.fullmatch(r"\w[\w.-]*", name) or is_hub_id(name) else "library")


def hub_id(model: Any) -> str | None:
    """The Hub repo that `model` names, if it names one, without a revision. A local path is never recorded."""
    try:
        source = locate(model) if isinstance(model, str) else None
    except WarpeditError:
        return None
    if source and source.place == "library" and source.library in (None, "timm"):
        import timm

        return timm.get_pretrained_cfg_value(source.name, "hf_hub_id") if timm.is_model(source.name) else None
    return source.name if source and source.place == "hub" and is_hub_id(source.name) else None


def licence(model: Any) -> dict[str, str]:
    """The licence fields of the model's card, if that is in its folder or the Hub's cache. Makes no request."""
    from huggingface_hub import metadata_load, try_to_load_from_cache

    with suppress(Exception):  # a live model, no card, or a card that is not YAML
        source, repo = locate(model), hub_id(model)
        card = try_to_load_from_cache(repo, "README.md", revision=source.revision) if repo else source.file("README.md")
        fields = metadata_load(str(card)) or {}
        return {key: fields[key] for key in _LICENCE_FIELDS if isinstance(fields.get(key), str)}
    return {}
