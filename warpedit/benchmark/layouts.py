"""The benchmark data sets as they are distributed."""

import csv
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from warpedit.benchmark.recipe import DataSet
from warpedit.data.items import Item
from warpedit.data.sources import Columns, read_items
from warpedit.errors import WarpeditError


@dataclass(frozen=True)
class Corpus:
    names: list[str]  # in label order
    train: list[Item]
    test: list[Item]

    def by_list_entry(self) -> dict[str, Item]:
        """Training photos by how the standard lists name them: a row number, or a file name."""
        return {list_entry(photo.origin.rpartition(" row ")[2]): photo for photo in self.train}


def list_entry(line: str) -> str:
    return PurePosixPath(line.strip().replace("\\", "/")).name


def read_corpus(spec: DataSet, data: Path) -> Corpus:
    if not data.is_dir():
        raise WarpeditError(f"No such folder: {data}. --data is the data set's folder.")
    root = data / spec.folder if spec.folder and (data / spec.folder).is_dir() else data
    if spec.layout == "splits":
        train, test = (read_items(root, Columns(split)) for split in ("train", "test"))
        return Corpus(train.names, train.items, test.items)
    try:
        return _cub200(root) if spec.layout == "cub200" else _miniimagenet(root)
    except (FileNotFoundError, KeyError, ValueError) as error:
        layout = f"the {spec.layout} layout of docs/reference/recipes.md"
        raise WarpeditError(f"{root} does not have {layout}: {error}") from error


def read_old_photos(spec: DataSet, data: Path) -> list[Item]:
    """In row order, from the folder inside `data` or beside it."""
    inside, beside = (folder / (spec.old_folder or "") for folder in (data, data.resolve().parent))
    photos = read_items(beside if beside.is_dir() and not inside.is_dir() else inside, Columns("test")).items
    return sorted(photos, key=lambda photo: photo.origin.rpartition(" row ")[2].zfill(12))


def _cub200(root: Path) -> Corpus:
    def table(name: str) -> dict[str, str]:
        return dict(line.split(maxsplit=1) for line in (root / name).read_text("utf-8-sig").splitlines() if line)

    is_train = table("train_test_split.txt")
    files = table("images.txt")
    photos = {key: _photo(root / "images" / file, file.partition("/")[0]) for key, file in files.items()}
    train, test = ([photo for key, photo in photos.items() if is_train[key] == flag] for flag in "10")
    return Corpus(sorted({photo.label or "" for photo in train}), train, test)


def _miniimagenet(root: Path) -> Corpus:
    def split(name: str) -> list[Item]:
        with (root / "split" / f"{name}.csv").open(encoding="utf-8-sig", newline="") as file:
            return [_photo(root / "images" / row["filename"], row["label"]) for row in csv.DictReader(file)]

    train = split("train")
    return Corpus(list(dict.fromkeys(photo.label or "" for photo in train)), train, split("test"))


def _photo(path: Path, label: str) -> Item:
    return Item(str(path), partial(Path, path), label)
