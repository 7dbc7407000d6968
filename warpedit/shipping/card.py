"""The model card that goes with every export."""

import re
from importlib.resources import files
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from jinja2 import Environment, StrictUndefined

from warpedit.classifier.catalogue import Catalogue
from warpedit.locations import HUB_ID
from warpedit.store.manifest import Accuracy, Manifest

_MOST_LISTED = 300


def write_card(
    folder: Path,
    manifest: Manifest,
    catalogue: Catalogue,
    kind: str,
    repo: str | None = None,
    accuracy: Accuracy | None = None,
) -> None:
    """`kind` is "stock", "onnx", or "state" for a repo that only warpedit can load."""
    setup, session = manifest.setup, manifest.sessions[-1]
    base_model = setup.model if setup.model and HUB_ID.fullmatch(setup.model) else None
    data = ModelCardData(
        base_model=base_model,
        library_name=setup.library if kind == "stock" else None,
        pipeline_tag="image-classification",
        tags=["warpedit", "few-shot"],
    )
    measured = {one.number: one.accuracy for one in manifest.sessions if one.accuracy}
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"text": markdown_text, "percent": percent}
    template = environment.from_string(files(__package__).joinpath("card.md.jinja").read_text("utf-8"))
    taught = [entry for entry in catalogue.entries if not entry.builtin]
    text = template.render(
        front_matter=data.to_yaml(),
        base_model=base_model,
        setup=setup,
        session=session,
        kind=kind,
        repo=repo,
        builtin=len(catalogue) - len(taught),
        classes=taught[:_MOST_LISTED],
        unlisted=max(0, len(taught) - _MOST_LISTED),
        measured=measured | ({session.number: accuracy} if accuracy else {}),
    )
    ModelCard(text).save(folder / "README.md")


def percent(share: Any) -> str:
    return "–" if share is None else f"{100 * share:.1f}%"


def markdown_text(text: str) -> str:
    """Character references for all that Markdown, HTML or a table could read as structure."""
    return re.sub(r"[\\`*_{}\[\]<>&|#~$@\x00-\x1f\x7f-\x9f]|:(?! )", lambda match: f"&#{ord(match[0])};", text)
