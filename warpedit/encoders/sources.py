"""Where a model's name points (a folder, a Hub repo or an architecture), and what else the user says of it."""

import json
import logging
import os
import pkgutil
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from warpedit.encoders.checkpoints import Checkpoint
from warpedit.encoders.pixels import Overrides
from warpedit.errors import WarpeditError
from warpedit.locations import is_hub_id

logger = logging.getLogger(__name__)

# Each library that supplies models is one file here, `<library>_models.py`.
LIBRARIES = tuple(
    file.name.removesuffix("_models").replace("_", "-")
    for file in pkgutil.iter_modules([str(Path(__file__).parent)])
    if file.name.endswith("_models")
)
_HUB_PREFIXES = ("hf-hub:", "hf_hub:")
_LICENCE_FIELDS = ("license", "license_name", "license_link")


class HubUnreachable(WarpeditError):
    """The Hub could not be asked for a file, so it is not known whether the model has one."""


@dataclass(frozen=True)
class Source:
    name: str
    place: Literal["folder", "hub", "library"]
    revision: str | None = None
    library: str | None = None  # if the user named it
    is_guess: bool = False  # where a live model says that it came from

    def file(self, name: str) -> Path | None:
        """One of the model's files, fetched if need be. None means that it is known to have no such file."""
        if self.place != "hub":
            return path if self.place == "folder" and (path := Path(self.name, name)).is_file() else None
        from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, RemoteEntryNotFoundError

        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError as error:
            if isinstance(error.__cause__, HfHubHTTPError) and error.__cause__.response.status_code == 404:
                return None  # as a mirror says it, without the Hub's own headers
            if try_to_load_from_cache(self.name, name, revision=self.revision) is _CACHED_NO_EXIST:
                return None
            raise HubUnreachable(
                f"The Hub cannot be reached, and its cache does not say whether {self.name} has a {name}. Load the "
                "model once with a connection, or give a folder that holds all its files."
            ) from error

    def needed(self, name: str) -> Path:
        if path := self.file(name):
            return path
        raise WarpeditError(
            f"{self.name} has no {name}. Give a folder saved by timm, transformers or sentence-transformers, or "
            "give the architecture as `model` and a checkpoint file as `weights`."
        )

    def ask_for(self, *names: str) -> None:
        """Fetch optional files ahead of a library that would take one it cannot fetch for one that is absent."""
        for name in names:
            self.file(name)

    @cached_property
    def config(self) -> dict[str, Any]:
        path = self.file("config.json")
        return json.loads(path.read_bytes()) if path else {}

    def card(self) -> str:
        """The model card, or "" if there is none. Fetching it also leaves it in the Hub's cache for `licence`."""
        path = self.file("README.md")
        return path.read_text(encoding="utf-8", errors="replace") if path else ""


def locate(model: str | os.PathLike[str]) -> Source:
    """Makes no request."""
    written = os.fspath(model)
    name = written.removeprefix("local-dir:").removeprefix("hf-hub:").removeprefix("hf_hub:")
    path = Path(name).expanduser()
    repo, _, revision = name.partition("@")
    if written.startswith(_HUB_PREFIXES):
        return Source(repo, "hub", revision or None)
    if path.is_dir():
        return Source(str(path), "folder")
    if path.is_file() and (path.suffix or name != path.name):
        raise WarpeditError(f"{name} is a file. Give a checkpoint as `weights`, and its architecture as `model`.")
    if isinstance(model, str) and written == name:
        library, _, architecture = name.replace("torchvision/", "torchvision:").partition(":")
        if architecture and library in LIBRARIES:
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
    return Source(name, "hub" if re.fullmatch(r"\w[\w.-]*", name) or is_hub_id(name) else "library", is_guess=True)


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
        source = locate(model)
        repo = hub_id(model)
        card = try_to_load_from_cache(repo, "README.md", revision=source.revision) if repo else source.file("README.md")
        fields = metadata_load(str(card)) or {}
        return {key: fields[key] for key in _LICENCE_FIELDS if isinstance(fields.get(key), str)}
    return {}


@dataclass(frozen=True)
class Options:
    weights: Checkpoint | None = None
    image_size: int | None = None
    processor: Any = None
    model_args: dict[str, Any] = field(default_factory=dict)
    preprocessing: Overrides | None = None

    def refuse(self, model: str, *names: str) -> None:
        """Refuse those of the options `names` that were given, since `model` has no use for them."""
        if given := [f"`{name}`" for name in names if getattr(self, name)]:
            raise WarpeditError(f"{model} has no use for {' or '.join(given)}. Leave that out.")

    def pass_over(self, model: str, name: str) -> None:
        """For an option that `model` has no use for, but that programs may already give."""
        if getattr(self, name):
            logger.warning("%s has no use for `%s`.", model, name)
