"""Commands that choose the model."""

from enum import StrEnum
from typing import Annotated

import typer

from warpedit.cli.options import (
    Crop,
    Data,
    Device,
    ImageColumn,
    ImageSize,
    Interpolation,
    Json,
    LabelColumn,
    Labels,
    Mean,
    Reference,
    Split,
    Std,
    TextColumn,
    Weights,
    Work,
)
from warpedit.cli.output import show_session
from warpedit.cli.workspaces import edited
from warpedit.store.workspace import check_vacant

Tune = StrEnum("Tune", ["warp", "none", "full"])


def init(
    work: Work,
    model: Annotated[str, typer.Option(metavar="NAME_OR_DIR", help="A Hub id, an architecture's name or a folder.")],
    base: Annotated[
        str | None, typer.Option(metavar="DATA", help="Labelled inputs whose classes replace the model's own.")
    ] = None,
    reference: Reference = None,
    head: Annotated[
        str | None,
        typer.Option(
            help="The classifier for --base or --empty: whitened, logistic, prototype or gkeal.",
            show_default="whitened for photos, logistic for text",
        ),
    ] = None,
    tune: Annotated[
        Tune | None,
        typer.Option(
            help="Whether add tunes the backbone: with protection, not at all, or without protection.",
            show_default="warp with --base photos, else none",
        ),
    ] = None,
    base_epochs: Annotated[
        int | None,
        typer.Option(min=0, help="Epochs of tuning on --base first.", show_default="chosen on held-out base photos"),
    ] = None,
    image_size: ImageSize = None,
    seed: Annotated[int, typer.Option(help="The seed for the crops of each photo.")] = 0,
    split: Split = None,
    image_column: ImageColumn = None,
    label_column: LabelColumn = None,
    json: Json = False,
    empty: Annotated[bool, typer.Option("--empty", help="Start with no classes.")] = False,
    weights: Weights = None,
    labels: Labels = None,
    mean: Mean = None,
    std: Std = None,
    crop: Crop = None,
    interpolation: Interpolation = None,
    text_column: TextColumn = None,
    device: Device = None,
    time_budget: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="For adapting the model to each large session.")
    ] = None,
) -> None:
    """Create a workspace from a pretrained model.

    The model keeps its own classes, unless --base or --empty replaces them.
    """
    check_vacant(work)
    from warpedit.editor import Editor

    editor = Editor.create(
        model,
        base=base,
        reference=reference,
        head=head,
        tune=tune and tune.value,
        base_epochs=base_epochs,
        image_size=image_size,
        seed=seed,
        split=split,
        image_column=image_column,
        label_column=label_column,
        text_column=text_column,
        empty=empty,
        weights=weights,
        labels=labels,
        preprocessing=_given(mean=mean, std=std, crop=crop, interpolation=interpolation),
        device=device,
        time_budget=time_budget,
    )
    editor.save(work)
    show_session(editor.log()[-1], json)


def rebuild(
    work: Work,
    data: Data,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME_OR_DIR", help="Another model to move to.", show_default="the workspace's own"),
    ] = None,
    allow_missing: Annotated[bool, typer.Option("--allow-missing", help="Drop examples that DATA lacks.")] = False,
    reference: Reference = None,
    base_epochs: Annotated[
        int | None, typer.Option(min=0, help="Epochs of tuning on the base classes.", show_default="as before")
    ] = None,
    image_size: ImageSize = None,
    split: Split = None,
    image_column: ImageColumn = None,
    json: Json = False,
    weights: Weights = None,
    labels: Labels = None,
    mean: Mean = None,
    std: Std = None,
    crop: Crop = None,
    interpolation: Interpolation = None,
    text_column: TextColumn = None,
    device: Device = None,
) -> None:
    """Learn the present classes again from their examples in DATA, on the same model or another."""
    with edited(work, device) as editor:
        result = editor.rebuild(
            model,
            data,
            allow_missing=allow_missing,
            reference=reference,
            base_epochs=base_epochs,
            image_size=image_size,
            weights=weights,
            labels=labels,
            preprocessing=_given(mean=mean, std=std, crop=crop, interpolation=interpolation),
            split=split,
            image_column=image_column,
            text_column=text_column,
        )
    show_session(result, json)


def _given(**settings: str | None) -> dict[str, str] | None:
    return {key: value for key, value in settings.items() if value is not None} or None
