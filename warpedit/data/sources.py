"""From whatever a user passes as DATA to photos."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from warpedit.data.folders import class_folders, photos_under
from warpedit.data.items import Item, Items, class_name
from warpedit.errors import WarpeditError
from warpedit.locations import is_hub_id

TRAINING_SPLITS = ("train",)
HELD_OUT_SPLITS = ("validation", "valid", "val", "test")


@dataclass(frozen=True)
class Columns:
    """How to read a table or a data set with splits. None means "work it out"."""

    split: str | None = None
    image: str | None = None
    label: str | None = None
    text: str | None = None


def read_items(
    data: Any,
    columns: Columns | None = None,
    *,
    kind: str = "image",
    labelled: bool = True,
    usual: Sequence[str] = TRAINING_SPLITS,
) -> Items:
    """The photos of a folder, parquet file, Hub dataset, `datasets` object or `{"name": images}` mapping.

    Unlabelled data may also be one image or a list of images and folders. Nothing is decoded yet. `usual`
    lists the splits to prefer when there are several.
    """
    if kind == "text":
        classes = data.items() if labelled else [(None, data)]
        return Items([replace(one, label=name) for name, texts in classes for one in stream_items(texts, kind=kind)])
    photos = _read(data, columns or Columns(), labelled, usual, "the data")
    if not photos.items:
        raise WarpeditError(f"No photos found in {data if _is_path(data) else 'the data'}.")
    return photos


def stream_items(data: Any, columns: Columns | None = None, *, kind: str = "image") -> Iterator[Item]:
    """Unlabelled inputs, in order. A string is never a Hub id, and for text it is the sentence itself."""
    if kind == "text":
        for text in [data] if isinstance(data, str) else data:
            yield Item(text, partial(_itself, text), kind=kind)
    else:
        data = [data] if isinstance(data, str) else data
        yield from _read(data, columns or Columns(), False, HELD_OUT_SPLITS, "").items


def _read(data: Any, columns: Columns, labelled: bool, usual: Sequence[str], origin: str) -> Items:
    if isinstance(data, Items):
        return data
    if _is_path(data):
        return _read_path(data, columns, labelled, usual)
    if (datasets := sys.modules.get("datasets")) and isinstance(data, (datasets.Dataset, datasets.DatasetDict)):
        from warpedit.data import tables

        if isinstance(data, datasets.DatasetDict):
            data = data[tables.choose_split(data, columns.split, usual, origin)]
        return tables.table_photos(data, origin, columns.image, columns.label, labelled)
    if isinstance(data, Mapping):
        return _joined(_class(name, images, labelled) for name, images in data.items())
    if labelled:
        raise WarpeditError(
            f"Cannot read classes from a {type(data).__name__}. Pass a folder of class folders, a parquet "
            'file, a Hub dataset id, a datasets.Dataset or {"name": [images]}.'
        )
    return _loose(data, "image", columns)


def _class(name: Any, images: Any, labelled: bool) -> Items:
    photos = _loose(images, f"{name!r} image", Columns())
    if not photos.items:
        raise WarpeditError(f"Class {name!r} has no photos. Give it some, or leave it out.")
    label = class_name(name) if labelled else None
    return Items([replace(photo, label=label) for photo in photos.items], photos.skipped)


def _loose(images: Any, noun: str, columns: Columns) -> Items:
    single = _is_path(images) or isinstance(images, (bytes, Image.Image)) or not isinstance(images, Iterable)
    parts = []
    for index, image in enumerate([images] if single or hasattr(images, "shape") else images):
        if _is_path(image):
            parts.append(_read_path(image, columns, False, HELD_OUT_SPLITS, hub=False))
        elif isinstance(image, Item):
            parts.append(Items([image]))
        else:
            parts.append(Items([Item(f"{noun} {index}", partial(_itself, image), in_memory=True)]))
    return _joined(parts)


def _read_path(data: Any, columns: Columns, labelled: bool, usual: Sequence[str], hub: bool = True) -> Items:
    path, origin = Path(data).expanduser(), os.fspath(data)
    if not path.exists():
        if not (hub and is_hub_id(data)):
            raise WarpeditError(f"No such folder or file: {origin}")
        from warpedit.data import tables

        return _read(tables.read_hub(origin), columns, labelled, usual, origin)
    if splits := _parquet_splits(path):
        from warpedit.data import tables

        asked = columns.split if path.is_dir() else None
        files = splits[tables.choose_split(splits, asked, usual, origin)]
        return _read(tables.read_parquet(files), columns, labelled, usual, origin)
    if path.is_dir():
        if columns.split:
            return _read_path(path / columns.split, Columns(), labelled, usual)
        return class_folders(path) if labelled else photos_under(path)
    if labelled:
        raise WarpeditError(f"{origin} is a file. Give a folder of class folders or a .parquet file.")
    return Items([Item(origin, partial(_itself, path))])


def _parquet_splits(path: Path) -> dict[str, list[Path]]:
    """Parquet files by split, named as on the Hub: `train.parquet` or `data/train-00000-of-00002.parquet`."""
    if not path.is_dir():
        return {path.stem: [path]} if path.suffix.lower() == ".parquet" else {}
    splits = defaultdict(list)
    for file in sorted([*path.glob("[!.]*.parquet"), *path.glob("data/[!.]*.parquet")]):
        splits[re.sub(r"-\d+-of-\d+.*", "", file.stem)].append(file)
    # Where there are photos too, the table is only notes beside the class folders.
    return {} if splits and any(Path(photo.origin).parent != path for photo in photos_under(path).items) else splits


def _joined(parts: Iterable[Items]) -> Items:
    joined = Items([])
    for part in parts:
        joined.items.extend(part.items)
        joined.skipped.extend(part.skipped)
    return joined


def _is_path(data: Any) -> bool:
    return isinstance(data, (str, os.PathLike))


def _itself(value: Any) -> Any:
    return value
