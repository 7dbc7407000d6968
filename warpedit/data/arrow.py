"""Parquet files, `datasets` objects and Hub datasets. Photos stay on disk until they are needed."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from warpedit.data.columns import Table, image_in, numbered
from warpedit.data.files import File, Folder
from warpedit.data.request import Request
from warpedit.errors import WarpeditError


def parquet_table(files: Sequence[File], origin: str) -> Table:
    """Read in place: `load_dataset` would take the names for globs, cache a copy, and trust that copy later."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def schema_then_rows() -> Iterator[Any]:
        first = None
        for file in files:
            try:
                with file.open() as stream:
                    reader = pq.ParquetFile(stream, pre_buffer=False, buffer_size=2**20)
                    if first is None:
                        yield (first := reader.schema_arrow)
                    elif not first.equals(reader.schema_arrow):
                        raise WarpeditError(f"{file} has other columns than {files[0]}. Give one of them.")
                    for batch in reader.iter_batches(batch_size=64, use_threads=False):
                        yield from batch.to_pylist()
            except (pa.ArrowException, OSError) as error:
                raise WarpeditError(f"{file} cannot be read as parquet: {error}") from error

    rows = schema_then_rows()
    schema = next(rows)
    try:
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    except (AttributeError, ValueError) as error:
        raise WarpeditError(f"{files[0]} cannot be read as parquet: its description is damaged.") from error
    return _described(origin, rows, schema.names, features)


def saved_dataset(folder: Folder) -> Any:
    """What `save_to_disk` wrote, memory-mapped."""
    import datasets

    if folder.in_archive:
        raise WarpeditError(f"{folder} is a saved dataset, which cannot be read inside an archive. Unpack it.")
    try:
        return datasets.load_from_disk(str(Path(folder.path).resolve()))
    except Exception as error:  # from Arrow, JSON or the file system
        raise WarpeditError(f"{folder} cannot be read as a saved dataset: {error}") from error


def dataset_table(dataset: Any, origin: str, request: Request) -> Table:
    """The split in use, in memory, on disk or streamed. Its images are left for our own reader to decode."""
    import datasets

    if isinstance(dataset, Mapping):
        names = [str(name) for name in dataset]
        split = request.choose_split(names, origin)
        return dataset_table(dataset[split], origin, request).as_split(split, names)
    dataset = dataset.with_format(None)
    features = dataset.features.to_dict() if dataset.features else {}
    if isinstance(dataset, datasets.IterableDataset):
        return _described(origin, iter(dataset.decode(False) if features else dataset), list(features), features)
    heavy = [name for name, feature in features.items() if _holds_images(feature)]
    cells = {name: dataset.select_columns([name]).with_format("arrow") for name in heavy}
    light = dataset.remove_columns(heavy).with_format("arrow")

    def rows() -> Iterator[dict[str, Any]]:
        for start in range(0, len(dataset), 256):
            batch = light[start : start + 256].to_pylist() if light.column_names else None
            for row in range(start, min(start + 256, len(dataset))):
                yield (batch[row - start] if batch else {}) | {name: partial(_cell, cells[name], row) for name in heavy}

    return _described(origin, rows(), list(features), features)


def hub_table(repo: str, request: Request) -> Table:
    """The split in use. No other is downloaded."""
    import datasets

    # Apart from the ordinary cache, where `load_dataset` would take one split for the whole data set.
    place = re.sub(r"\W", "_", request.columns.split or "_".join(request.usual))
    cache = str(Path(datasets.config.HF_DATASETS_CACHE) / "warpedit" / place)
    try:
        config, request = _config(repo, request, cache)
        builder = datasets.load_dataset_builder(repo, config, cache_dir=cache)
        files = builder.config.data_files  # None offline, where the cache holds just what was read before
        names = [str(name) for name in files or builder.info.splits]
        split = request.choose_split(names, repo)
        if files:
            builder.config.data_files = type(files)({split: files[split]})
        builder.download_and_prepare(verification_mode="no_checks")
        return dataset_table(builder.as_dataset(split=split), repo, request).as_split(split, names)
    except WarpeditError:
        raise
    except Exception as error:  # the client, the network and the builders each raise their own
        raise WarpeditError(
            f"There is no folder or file {repo} here, and it could not be loaded as a Hub dataset: {error}"
        ) from error


def _config(repo: str, request: Request, cache: str) -> tuple[str | None, Request]:
    """The config that `split` names, if any, and the request without it."""
    import datasets

    asked = request.columns.split or ""
    if "/" in asked:
        config, _, split = asked.rpartition("/")
        return config, request.with_split(split or None)
    module = datasets.load.dataset_module_factory(repo, cache_dir=cache).builder_configs_parameters
    configs = [config.name for config in module.builder_configs or ()]
    if len(configs) > 1 and asked in configs:
        return asked, request.with_split(None)
    if len(configs) > 1 and not module.default_config_name:
        example = f"{configs[0]}/{asked or request.usual[0]}"
        raise WarpeditError(f"{repo} has several configs: {', '.join(configs)}. Pass `split` as in {example}.")
    return None, request


def _described(origin: str, rows: Iterator[Any], columns: list[str], features: Mapping[str, Any]) -> Table:
    """`features` are those of `datasets`, as plain dicts."""
    class_names = {}
    for name, feature in features.items():
        one = feature[0] if isinstance(feature, list) else feature.get("feature", feature)  # or a list of them
        if isinstance(one, dict) and one.get("_type") == "ClassLabel":
            class_names[name] = one["names"]
    images = [name for name, one in features.items() if isinstance(one, dict) and one.get("_type") == "Image"]
    rows = (row | {name: _image(row[name]) for name in images} for row in rows)
    return Table(origin, numbered(origin, rows), columns, typed=True, image_columns=images, class_names=class_names)


def _holds_images(feature: Any) -> bool:
    return isinstance(feature, dict) and (
        feature.get("_type") == "Image" or "bytes" in feature or "binary" in str(feature.get("dtype"))
    )


def _cell(column: Any, row: int) -> Any:
    image = _image(column[row].column(0)[0].as_py())
    return image() if callable(image) else image


def _image(cell: Any) -> Any:
    """A Hub dataset's photo may be at an address, perhaps inside an archive."""
    image = image_in(cell)
    return partial(_remote, image) if isinstance(image, str) and "://" in image else image


def _remote(path: str) -> Any:
    import datasets

    try:
        return datasets.Image().decode_example({"bytes": None, "path": path})
    except Exception as error:  # from the network or the decoder
        raise WarpeditError(f"{path} cannot be fetched: {error}") from error
