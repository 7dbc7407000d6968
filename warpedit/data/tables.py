"""Parquet files, `datasets` objects and Hub datasets. Rows stay on disk until a photo is needed."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from warpedit.data.items import Item, Items, class_name
from warpedit.errors import WarpeditError, listing


def read_parquet(files: Sequence[Path]) -> datasets.Dataset:
    """The files as one memory-mapped dataset.

    `load_dataset` would read the names as globs, keep a copy in its cache, and trust that copy later.
    """
    with tempfile.TemporaryDirectory(prefix="warpedit-", ignore_cleanup_errors=True) as folder:
        unpacked, file = Path(folder) / "rows.arrow", files[0]
        try:
            with pa.ipc.new_stream(str(unpacked), pq.read_schema(file)) as writer:
                for file in files:
                    for batch in pq.ParquetFile(file, pre_buffer=False).iter_batches(batch_size=64):
                        writer.write_batch(batch)
        except (pa.ArrowException, OSError) as error:
            raise WarpeditError(f"{file} cannot be read as parquet: {error}") from error
        return datasets.Dataset.from_file(str(unpacked))


def read_hub(repo: str) -> Any:
    try:
        return datasets.load_dataset(repo)
    except Exception as error:  # the client, the network and the builders each raise their own
        raise WarpeditError(
            f"No such folder or file: {repo}. It could not be loaded as a Hub dataset either: {error}"
        ) from error


def choose_split(splits: Mapping[str, Any], asked: str | None, usual: Sequence[str], origin: str) -> str:
    for name in [asked] if asked else [*usual, *(splits if len(splits) == 1 else ())]:
        if name in splits:
            return name
    problem = f"has no split {asked!r}" if asked else "has several splits"
    raise WarpeditError(f"{origin} {problem}. Pass --split with one of: {', '.join(splits)}.")


def table_photos(
    table: datasets.Dataset, origin: str, image_column: str | None, label_column: str | None, labelled: bool
) -> Items:
    """One photo for each row. With a `ClassLabel`, classes come in its order."""
    table = table.with_format(None)
    image_column = _column(table, image_column, datasets.Image, ("image", "img"), origin, "image")
    images = table.select_columns([image_column])
    if isinstance(table.features[image_column], datasets.Image):
        images = images.cast_column(image_column, datasets.Image(decode=False))  # only our reader decodes
    labels: list[Any] = [None] * len(table)
    order: Sequence[int] = range(len(table))
    if labelled:
        label_column = _column(table, label_column, datasets.ClassLabel, ("label", "labels"), origin, "label")
        labels, feature = table[label_column][:], table.features[label_column]
        named = isinstance(feature, datasets.ClassLabel)
        bad = [row for row, x in enumerate(labels) if not isinstance(x, (str, int)) or (named and int(x) < 0)]
        if bad:
            raise WarpeditError(
                f"{len(bad)} row(s) of {origin} have no single class in column {label_column!r}. "
                f"Label or remove them:{listing(f'row {row}: {labels[row]!r}' for row in bad[:20])}"
            )
        order = sorted(order, key=labels.__getitem__)
        labels = [class_name(feature.names[x] if named else x) for x in labels]
    fetch = partial(_cell, images, image_column)
    return Items([Item(f"{origin} row {row}", partial(fetch, row), labels[row]) for row in order])


def _cell(images: datasets.Dataset, column: str, row: int) -> Any:
    cell = images[row][column]
    path = cell.get("path") if isinstance(cell, dict) and not cell.get("bytes") else None
    if path and "://" in path:  # a Hub dataset's photo that sits inside a downloaded archive
        return datasets.Image().decode_example(cell)
    return os.fspath(path) if path else cell


def _column(table: Any, asked: str | None, kind: type, usual: Sequence[str], origin: str, role: str) -> str:
    typed = [name for name, feature in table.features.items() if isinstance(feature, kind)]
    for name in [asked] if asked else [*usual, *(typed if len(typed) == 1 else ())]:
        if name in table.column_names:
            return name
    problem = f"has no column {asked!r}" if asked else f"has no single {role} column"
    raise WarpeditError(f"{origin} {problem}. Pass --{role}-column with one of: {', '.join(table.features)}.")
