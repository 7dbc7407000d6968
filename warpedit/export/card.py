"""The model card that goes with every export."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

from huggingface_hub import ModelCard, ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from warpedit.data.items import NOUNS
from warpedit.encoders.loading import licence
from warpedit.locations import HUB_ID
from warpedit.snapshot import Snapshot
from warpedit.store.manifest import Accuracy, Manifest

_MOST_LISTED = 300


def write_card(
    folder: Path,
    manifest: Manifest,
    snapshot: Snapshot,
    kind: str,
    repo: str | None = None,
    accuracy: Accuracy | None = None,
) -> None:
    """`kind` is an export's format, or "state" for a repo that only warpedit can load."""
    setup = manifest.setup
    session = manifest.sessions[-1]
    backbone = snapshot.backbone
    base_model = setup.model if setup.model and HUB_ID.fullmatch(setup.model) else None
    data = ModelCardData(
        base_model=base_model,
        library_name=backbone.stock_library if kind == "stock" else None,
        pipeline_tag=backbone.task,
        tags=["warpedit", "few-shot"],
        **_licence(setup.licence or licence(base_model), base_model),
    )
    measured = {one.number: one.accuracy for one in manifest.sessions if one.accuracy}
    loader = PackageLoader("warpedit", "export")
    environment = Environment(loader=loader, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"text": markdown_text, "percent": percent}
    template = environment.get_template("card.md.jinja")
    taught = [entry for entry in snapshot.classes.entries if not entry.builtin]
    text = template.render(
        front_matter=data.to_yaml(),
        base_model=base_model,
        setup=setup,
        session=session,
        calibration=snapshot.classifier.calibration,
        kind=kind,
        repo=repo,
        noun=NOUNS[backbone.kind],
        usage=backbone.usage(repo, f"session-{session.number}") if repo else backbone.usage("."),
        builtin=len(snapshot.classes) - len(taught),
        classes=taught[:_MOST_LISTED],
        unlisted=max(0, len(taught) - _MOST_LISTED),
        measured=measured | ({session.number: accuracy} if accuracy else {}),
    )
    ModelCard(text).save(folder / "README.md")


def _licence(fields: dict[str, str], base_model: str | None) -> dict[str, Any]:
    fields = {key: value for key, value in fields.items() if key.startswith("license")}
    if base_model and "license_link" in fields:  # a link to a file of that repo would lead nowhere from this one
        fields["license_link"] = urljoin(f"https://huggingface.co/{base_model}/blob/main/", fields["license_link"])
    return fields


def percent(share: Any) -> str:
    return "–" if share is None else f"{100 * share:.1f}%"


def markdown_text(text: str) -> str:
    """Character references for all that Markdown, HTML or a table could read as structure."""
    return re.sub(r"[\\`*_{}\[\]<>&|#~$@\x00-\x1f\x7f-\x9f]|:(?! )", lambda match: f"&#{ord(match[0])};", text)
