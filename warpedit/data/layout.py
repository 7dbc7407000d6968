"""The one place that decides how a folder or an archive is laid out."""

import logging
from itertools import pairwise
from pathlib import Path

from warpedit.data import arrow
from warpedit.data.discovery import Candidate, label_tables, read_chosen
from warpedit.data.folders import class_folders, has_loose_photos, has_photos, photos_under, refuse_detection
from warpedit.data.items import Item
from warpedit.data.places import Folder
from warpedit.data.request import Reading, Request
from warpedit.data.splits import (
    NOTE_WORDS,
    PHOTO_WORDS,
    choose_split,
    held_out,
    is_generic,
    split_names,
    split_of,
    words,
)
from warpedit.data.tables import TABLE_SUFFIXES, of_split, open_table, read_dataset, read_table
from warpedit.errors import WarpeditError
from warpedit.limits import MAX_FOLDER_DEPTH

logger = logging.getLogger(__name__)


def read_folder(folder: Folder, request: Request) -> Reading:
    """In this order: a dataset, split folders, a table of labels, a wrapper around any of them, class folders."""
    if reading := _dataset(folder, request):
        return reading
    if request.kind == "image" and not request.labelled:
        inner = _asked_folder(folder, request)
        if inner and (reading := _dataset(inner, request.with_split(None))):
            return reading
        if inner or not request.columns.split:
            return Reading(photos_under(inner or folder), folder.path)
    wrappers, notes = _wrappers(folder), []
    for here in wrappers:
        is_class = here is not folder and request.kind == "image" and has_loose_photos(here)
        if here is not folder and not is_class and (reading := _dataset(here, request)):
            return reading
        tables = label_tables(here, request)
        if reading := _split(here, tables, request):
            return _against(reading, tables, request)
        if tables and _tables_win(here, is_class, tables, request):
            return read_chosen(tables, here, request)
        notes += tables
    if request.kind == "text":
        raise WarpeditError(
            f"{folder} holds no table of sentences. Give a CSV, TSV, JSON Lines or parquet file with a text and a "
            "label column."
        )
    if asked := request.columns.split:
        raise WarpeditError(
            f"No such folder or file: {folder.path_of(asked)}. {folder} has no split {asked!r}, only the folders: "
            + (", ".join(wrappers[-1].names[1][:20]) or "none")
            + "."
        )
    return _against(_classes(wrappers), notes, request)


def _dataset(folder: Folder, request: Request) -> Reading | None:
    """What `datasets` saves, or parquet files."""
    if arrow.is_saved_dataset(folder):
        return read_dataset(arrow.saved_dataset(folder), request, folder.path)
    if request.kind == "image" and any(map(has_photos, folder.folders)):
        return None  # a parquet file here is a table of labels or of notes
    loose = request.kind == "image" and has_loose_photos(folder)
    if not (splits := arrow.parquet_splits(folder, 0 if loose else 3)):
        return None
    splits |= {file.stem: [file] for files in splits.values() for file in files if file.stem == request.columns.split}
    split = choose_split(splits, request, folder.path)
    table = arrow.parquet_table(splits[split], folder.path)
    return of_split(read_table(table, request.with_split(None), splits[split][0]), split, held_out(splits, split))


def _split(folder: Folder, tables: list[Candidate], request: Request) -> Reading | None:
    """The split folder in use, unless it has its classes from one of `tables`."""
    listed = any(table.lists_inputs for table in tables)
    splits = _split_folders(folder, request)
    inner = _asked_folder(folder, request)
    if splits and not inner:
        inner = folder.inside(choose_split(splits, request, folder.path))
    if not inner or (listed and (request.columns.label or not _is_labelled(inner, request, by_name=True))):
        return None
    if strays := [
        one.name for one in folder.folders if inner.name in splits and one.name not in splits and has_photos(one)
    ]:
        logger.warning(
            "%s is read as splits, without %s. If its folders are classes, rename %s.", folder, _some(strays), inner
        )
    reading = read_folder(_unwrapped(inner), request.with_split(None))
    return reading.beside([f"{name}/" for name in held_out(splits, inner.name)])


def _split_folders(folder: Folder, request: Request) -> list[str]:
    """Their names, unless they are classes that happen to be called `train` and `test`."""
    names = split_names(folder.names[1])
    training = [name for name in names if split_of(name) == "train"]
    if not any(_is_labelled(folder.inside(name), request) for name in training or names):
        return []
    others = (folder.inside(name) for name in folder.names[1] if name not in names)
    return names if 0 < len(training) < len(names) or not any(map(has_photos, others)) else []


def _is_labelled(folder: Folder, request: Request, *, by_name: bool = False) -> bool:
    """Whether a split's folder gives classes by itself. With `by_name`, `batch1/` and `batch2/` are none."""
    for here in _wrappers(folder):
        if arrow.is_saved_dataset(here) or label_tables(here, request):
            return True
        names = here.names[1]
        if not all(map(is_generic, names)) or (len(names) > 1 and not by_name and not _are_heaps(names)):
            return len(names) > 1 or not has_loose_photos(here)
    return False


def _tables_win(folder: Folder, is_class: bool, tables: list[Candidate], request: Request) -> bool:
    """Folders with names of their own are classes, and a table beside them, or in the only one, is just notes."""
    if request.kind == "text" or (has_loose_photos(folder) and not is_class):
        return True
    names = [folder.name] if is_class else [inner.name for inner in folder.folders if has_photos(inner)]
    if all(map(is_generic, names)) or (request.columns.label and any(table.has_classes for table in tables)):
        return True
    one_heap = len(names) == 1 or all(PHOTO_WORDS.intersection(words(name)) for name in names)
    meant = [table for table in tables if table.has_classes or (not table.readable and table.file.suffix != ".json")]
    return one_heap and any(table.well_named for table in meant)


def _against(reading: Reading, tables: list[Candidate], request: Request) -> Reading:
    """A reading by folders, with a warning if a table beside them labels the same photos otherwise."""
    rivals = [table for table in tables if table.has_classes and request.labelled]
    labels = {one.origin: one.label for one in reading.found if isinstance(one, Item)} if rivals else {}
    for table in rivals:
        try:
            found = read_table(open_table(table.file, request), request.with_split(None), table.file).found
        except WarpeditError:
            continue
        if any(labels.get(one.origin, one.label) != one.label for one in found if isinstance(one, Item)):
            logger.warning(
                "The classes are read from %s, but %s gives the same photos other labels. To use those, give that "
                "table in place of the folder, or name its column with --label-column.",
                *(reading.origin, table.file),
            )
    return reading


def _classes(wrappers: list[Folder]) -> Reading:
    """Class folders. An archive's wrapper is no choice of the user's, so it is passed through; a folder's is."""
    innermost = wrappers[-1]
    holds_classes = len(innermost.names[1]) > 1
    root = wrappers[0]
    if root.in_archive:
        root = innermost if holds_classes or len(wrappers) == 1 else wrappers[-2]
    names = root.names[1]
    if has_loose_photos(root) or _are_heaps(names) or _are_heaps(innermost.names[1]):
        refuse_detection(root)
    found = class_folders(root)
    if holds_classes and root is not innermost:
        logger.warning(
            "%s is read as one class, %r. If the classes are %s, give %s instead.",
            *(root, names[0], _some(innermost.names[1]), innermost),
        )
    elif _are_heaps(names):
        logger.warning(
            "The folders in %s are read as the classes %s. If they are not classes, put the photos in one folder "
            "for each class, or list them in a labels.csv with the columns file_name and label.",
            *(root, _some(names)),
        )
    return Reading(found, f"the folders in {root}")


def _wrappers(folder: Folder) -> list[Folder]:
    """The folder, then the only folder in it if no photo lies beside that, and so on."""
    chain, seen = [folder], {folder.identity}
    while len(chain[-1].names[1]) == 1 and not has_loose_photos(chain[-1]):
        if len(chain) > MAX_FOLDER_DEPTH:
            raise WarpeditError(f"{folder} is nested past the limit of {MAX_FOLDER_DEPTH} folders. Flatten it.")
        if (inner := chain[-1].folders[0]).identity in seen:
            break
        chain.append(inner)
        seen.add(inner.identity)
    return chain


def _unwrapped(split: Folder) -> Folder:
    """Past `seg_train/seg_train/` and `train/images/`, where classes lie below."""
    for outer, inner in pairwise(_wrappers(split)):
        has_table = any(file.suffix in TABLE_SUFFIXES for file in outer.files)
        if has_table or not inner.names[1] or not (inner.name == outer.name or is_generic(inner.name)):
            return outer
        split = inner
    return split


def _asked_folder(folder: Folder, request: Request) -> Folder | None:
    """`--split` may name any folder below."""
    if not (asked := request.columns.split):
        return None
    if not folder.in_archive:
        return Folder(str(path)) if (path := Path(folder.path, asked)).is_dir() else None
    for name in filter(None, asked.split("/")):
        if name not in folder.names[1]:
            return None
        folder = folder.inside(name)
    return folder


def _are_heaps(names: list[str]) -> bool:
    """Whether folders are named for what kind of file they hold, as `images/` and `labels/` are, or for a split."""
    kinds = PHOTO_WORDS | NOTE_WORDS
    heaps = [name for name in names if is_generic(name) and (split_of(name) or kinds.intersection(words(name)))]
    return bool(heaps) and all(name in heaps or name.lower() in ("masks", "imagesets") for name in names)


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if names[5:] else "")
