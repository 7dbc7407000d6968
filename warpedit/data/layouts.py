"""The one place that decides how a folder or an archive is laid out."""

import logging
import re
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from warpedit.data import arrow
from warpedit.data.columns import Table, key, role_of
from warpedit.data.files import File, Folder, search, walk
from warpedit.data.folders import (
    Locator,
    SeveralFiles,
    class_folders,
    count_inputs,
    has_loose_photos,
    inputs_in,
    refuse_detection,
)
from warpedit.data.formats import TABLE_SUFFIXES
from warpedit.data.items import Item
from warpedit.data.request import (
    NOTE_WORDS,
    PHOTO_WORDS,
    Reading,
    Request,
    held_out,
    is_generic,
    split_names,
    split_of,
    words,
)
from warpedit.data.tables import TableReader, one_hot_columns, open_table, read_table
from warpedit.errors import WarpeditError, listing
from warpedit.limits import MAX_FOLDER_DEPTH

logger = logging.getLogger(__name__)

_USUAL_NAME = re.compile(r"label|class|metadata|annotation|ground.?truth", re.IGNORECASE)
# What marks a file as one of several: -00000-of-00002, -0003, part-0.snappy, 7.
_SHARD = re.compile(r"-\d+-of-\d+.*|[-_]0\d+$|^(part|shard|chunk)[-_.]?\d.*|^(0\d+|\d{1,3})$")
_NUMBERED_SPLIT = re.compile(r"^(train|validation|test)[-_]\d{1,3}$")
_FEW_TABLES = 20  # past this, the files are notes on single photos, and only those with a usual name are looked into


class _Candidate(NamedTuple):
    """A table that may hold a folder's labels."""

    file: File
    readable: bool = True
    lists_inputs: bool = False
    has_classes: bool = False
    names_classes: bool = False  # by its header, and not only by having one column left

    @property
    def rank(self) -> tuple[bool, ...]:
        return self.has_classes, self.lists_inputs, _is_well_named(self.file)


def read_folder(folder: Folder, request: Request) -> Reading:
    """In this order: a dataset, split folders, a table of labels, a wrapper around any of them, class folders."""
    if reading := _dataset(folder, request):
        return reading
    if request.kind == "image" and not request.labelled:
        inner = _asked_folder(folder, request)
        if inner and (reading := _dataset(inner, request.with_split(None))):
            return reading
        if inner or not request.columns.split:
            return Reading(inputs_in(walk(inner or folder), "image"), folder.path)
    wrappers = _wrappers(folder)
    notes = []
    for here in wrappers:
        is_class = here is not folder and request.kind == "image" and has_loose_photos(here)
        if here is not folder and not is_class and (reading := _dataset(here, request)):
            return reading
        tables = _label_tables(here, request)
        if reading := _split(here, tables, request):
            return _checked_against(reading, tables, request)
        if tables and _tables_win(here, is_class, tables, request):
            return _read_chosen(tables, here, request)
        notes += tables
    if asked := request.columns.split:
        names = ", ".join(wrappers[-1].folder_names[:20]) or "none"
        raise WarpeditError(f"No such folder: {folder.path_of(asked)}. There is no split {asked!r}, only: {names}.")
    if not request.labelled:
        return Reading(inputs_in(walk(folder), "text", by_line=count_inputs(folder, "text", 2) < 2), folder.path)
    return _checked_against(_classes(wrappers, request.kind), notes, request)


def _dataset(folder: Folder, request: Request) -> Reading | None:
    """What `datasets` saves, or parquet files."""
    if _is_saved_dataset(folder):
        return read_table(arrow.dataset_table(arrow.saved_dataset(folder), folder.path, request), request)
    if request.kind == "image" and any(count_inputs(inner, "image") for inner in folder.folders):
        return None  # a parquet file here is a table of labels or of notes
    is_loose = request.kind == "image" and has_loose_photos(folder)
    if not (splits := _parquet_splits(folder, 0 if is_loose else 3)):
        return None
    splits |= {file.stem: [file] for files in splits.values() for file in files if file.stem == request.columns.split}
    split = request.choose_split(splits, folder.path)
    table = arrow.parquet_table(splits[split], folder.path).as_split(split, splits)
    return read_table(table, request, splits[split][0])


def _is_saved_dataset(folder: Folder) -> bool:
    files = {file.name for file in folder.files}
    return "dataset_dict.json" in files or ("state.json" in files and "dataset_info.json" in files)


def _parquet_splits(folder: Folder, depth: int) -> dict[str, list[File]]:
    """By "split" or "config/split": `train.parquet`, `en/train-00000-of-00002.parquet`, `train/0000.parquet`."""
    splits = defaultdict(list)
    for trail, file in search(folder, depth):
        if file.suffix == ".parquet":
            parts = [name for name in trail if name != "data"]
            stem = _NUMBERED_SPLIT.sub(r"\1", _SHARD.sub("", file.stem))
            in_split_folder = parts and split_of(parts[-1]) and split_of(stem) in (None, split_of(parts[-1]))
            parts += [stem] if stem and not in_split_folder else []
            splits["/".join(parts) or "train"].append(file)
    return splits


def _split(folder: Folder, tables: list[_Candidate], request: Request) -> Reading | None:
    """The split folder in use, unless it has its classes from one of `tables`."""
    splits = _split_folders(folder, request)
    inner = _asked_folder(folder, request)
    if splits and not inner:
        inner = folder.inside(request.choose_split(splits, folder.path))
    is_listed = any(table.lists_inputs for table in tables)
    if not inner or (is_listed and (request.columns.label or not _is_labelled(inner, request, by_name=True))):
        return None
    others = [one for one in folder.folders if inner.name in splits and one.name not in splits]
    if strays := [one.name for one in others if count_inputs(one, request.kind)]:
        logger.warning(
            "%s is read as splits, without %s. If its folders are classes, rename %s.", folder, _some(strays), inner
        )
    reading = read_folder(_unwrapped(inner), request.with_split(None))
    return reading.beside([f"{name}/" for name in held_out(splits, inner.name)])


def _split_folders(folder: Folder, request: Request) -> list[str]:
    """Their names, unless they are classes that happen to be called `train` and `test`."""
    names = split_names(folder.folder_names)
    training = [name for name in names if split_of(name) == "train"]
    if not any(_is_labelled(folder.inside(name), request) for name in training or names):
        return []
    others = (count_inputs(inner, request.kind) for inner in folder.folders if inner.name not in names)
    return names if 0 < len(training) < len(names) or not any(others) else []


def _is_labelled(folder: Folder, request: Request, *, by_name: bool = False) -> bool:
    """Whether a split's folder gives classes by itself. With `by_name`, `batch1/` and `batch2/` are none."""
    for here in _wrappers(folder):
        if _is_saved_dataset(here) or _label_tables(here, request):
            return True
        names = here.folder_names
        if not all(map(is_generic, names)) or (len(names) > 1 and not by_name and not _are_containers(names)):
            return len(names) > 1 or not has_loose_photos(here)
    return False


def _label_tables(folder: Folder, request: Request) -> list[_Candidate]:
    """Those that list inputs, and those that look meant to: their fault is reported, not passed over."""
    places = [folder, *(inner for inner in folder.folders if inner.name.lower() in NOTE_WORDS)]
    files = [file for place in places for file in place.files if _may_be_table(file)]
    if len(files) > _FEW_TABLES:
        files = list(filter(_is_well_named, files))[:_FEW_TABLES]
    found = [_look_into(file, request) for file in files]
    suspects = [one for one in found if one.file.suffix != ".txt" and (_is_well_named(one.file) or not one.readable)]
    if listing_inputs := [one for one in found if one.lists_inputs]:
        return listing_inputs + [one for one in suspects if not one.readable and split_of(one.file.stem)]
    return [one for one in suspects if _is_well_named(one.file) or one.file.suffix != ".json"]


def _may_be_table(file: File) -> bool:
    is_table = file.suffix in TABLE_SUFFIXES or (file.suffix == ".txt" and _is_well_named(file))
    is_answer_sheet = "submission" in file.name.lower()  # a competition's example, with made-up classes
    is_lock = file.name.startswith("~$")  # Excel's, beside a file that is open
    return is_table and not is_answer_sheet and not is_lock and not file.folder.is_special(file.name)


def _is_well_named(file: File) -> bool:
    return bool(_USUAL_NAME.search(file.stem) or split_of(file.stem))


def _look_into(file: File, request: Request) -> _Candidate:
    try:
        table = open_table(file, request)
    except WarpeditError:
        return _Candidate(file, readable=False)
    try:
        column = table.column(request.kind, request.input_column, table.input_candidates(request)[:1])
    except WarpeditError:
        return _Candidate(file)
    if asked := request.columns.label:
        labels = [name for name in table.columns if key(name) == key(asked)]
    else:
        labels = one_hot_columns(table, column) or table.label_candidates(column)
    if request.kind == "image":
        lists_inputs = column in table.file_columns() or _names_a_file(table, column, file)
    else:
        lists_inputs = bool(labels) or file.suffix != ".txt"
    has_classes = lists_inputs and bool(labels)
    return _Candidate(
        file, True, lists_inputs, has_classes, has_classes and (len(labels) > 1 or bool(role_of(labels[0])))
    )


def _names_a_file(table: Table, column: str, file: File) -> bool:
    """For a column of ids, which may be anything."""
    locator = Locator(file)
    for cell in table.sample(column):
        try:
            if isinstance(cell, (str, int)):
                return bool(locator(str(cell)))
        except SeveralFiles:
            return True
        except WarpeditError:
            continue
    return False


def _tables_win(folder: Folder, is_class: bool, tables: list[_Candidate], request: Request) -> bool:
    """Folders with names of their own are classes, and a table beside them, or in the only one, is just notes."""
    if request.kind == "text":
        has_classes = any(table.has_classes for table in tables)
        return has_classes or not any(count_inputs(inner, "text") for inner in folder.folders)
    if has_loose_photos(folder) and not is_class:
        return True
    names = [folder.name] if is_class else [inner.name for inner in folder.folders if count_inputs(inner, "image")]
    if all(map(is_generic, names)) or (request.columns.label and any(table.has_classes for table in tables)):
        return True
    one_container = len(names) == 1 or all(PHOTO_WORDS.intersection(words(name)) for name in names)
    meant = [table for table in tables if table.has_classes or (not table.readable and table.file.suffix != ".json")]
    return one_container and any(_is_well_named(table.file) for table in meant)


def _read_chosen(tables: list[_Candidate], folder: Folder, request: Request) -> Reading:
    """The table of the split in use. One whose name mentions no split is the training table if there is no other."""
    has_training = any(split_of(one.file.stem) == "train" and one.has_classes for one in tables)
    groups = defaultdict(list)
    for one in tables:
        if split := split_of(one.file.stem) or ("" if has_training else "train"):
            groups[split].append(one)
    rivals = [one for one in tables if request.columns.split in (one.file.stem, one.file.name)]
    if rivals or len(groups) > 1:
        split = (
            (split_of(rivals[0].file.stem) or "train") if rivals else request.choose_split(sorted(groups), folder.path)
        )
        request = request.with_split(None)
    else:  # the table may have splits of its own
        (split,) = groups
    best, *others = sorted(rivals or groups[split], key=lambda one: one.rank, reverse=True)
    if tied := [one.file for one in others if one.rank == best.rank]:
        raise WarpeditError(
            f"{folder} holds several tables that could be the data. Give the path of one:{listing([best.file, *tied])}"
        )
    passed_over = [one for one in tables if one in others or (has_training and not split_of(one.file.stem))]
    if unread := [one.file.name for one in passed_over if one.has_classes and one is not best]:
        logger.warning("%s is read, and not %s. For another table, give its path.", best.file, _some(unread))
    reading = read_table(open_table(best.file, request), request, best.file, list_unlisted=len(tables) == 1)
    return reading.beside([groups[name][0].file.name for name in held_out(groups, split)])


def _checked_against(reading: Reading, tables: list[_Candidate], request: Request) -> Reading:
    """A reading by folders, unless a table of labels beside them sorts the same photos otherwise."""
    rivals = [table for table in tables if table.has_classes and request.labelled]
    labels = {one.origin: one.label for one in reading.found if isinstance(one, Item)} if rivals else {}
    for table in rivals:
        try:
            found = TableReader(open_table(table.file, request), request.with_split(None), table.file).labelled().found
        except WarpeditError:
            continue
        pairs = {(labels[one.origin], one.label) for one in found if isinstance(one, Item) and one.origin in labels}
        if any(ours != theirs for ours, theirs in pairs):
            message = (
                f"{table.file} gives the same photos other labels than {reading.origin}. To use the table, give it in "
                "place of the folder, or name its column with `label_column`."
            )
            only_renames = len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values()))
            if table.names_classes and not only_renames:
                raise WarpeditError(f"{message} To use the folders, move the table away.")
            logger.warning("%s The folders are used.", message)
    return reading


def _classes(wrappers: list[Folder], kind: str) -> Reading:
    """Class folders. An archive's wrapper is no choice of the user's, so it is passed through; a folder's may be."""
    innermost = wrappers[-1]
    holds_classes = len(innermost.folder_names) > 1
    root = wrappers[0]
    if root.in_archive:
        root = innermost if holds_classes or len(wrappers) == 1 else wrappers[-2]
    names = root.folder_names
    if kind == "image" and (
        has_loose_photos(root) or any(_are_containers(one.folder_names) for one in (root, innermost))
    ):
        refuse_detection(root)
    reading = class_folders(root, kind)
    if holds_classes and root is not innermost:
        raise WarpeditError(
            f"{root} could be one class, {names[0]!r}, or hold the classes {_some(innermost.folder_names)}. For "
            f"those classes, give {innermost}. For one class, give that folder as one named class."
        )
    if _are_containers(names):
        advice = "put the inputs in one folder for each class, or list them in a table with a label column."
        if not {name.lower() for name in names} <= {"train", "test"}:  # these are also everyday things
            raise WarpeditError(
                f"The folders in {root}, {_some(names)}, are not named as classes. Rename them, or {advice}"
            )
        logger.warning("%s in %s are read as classes. If they are not classes, %s", _some(names), root, advice)
    return reading


def _wrappers(folder: Folder) -> list[Folder]:
    """The folder, then the only folder in it if no photo lies beside that, and so on."""
    chain = [folder]
    while len(chain[-1].folder_names) == 1 and not has_loose_photos(chain[-1]):
        if len(chain) > MAX_FOLDER_DEPTH:
            raise WarpeditError(f"{folder} is nested past the limit of {MAX_FOLDER_DEPTH} folders. Flatten it.")
        inner = chain[-1].folders[0]
        if inner.identity in {outer.identity for outer in chain}:
            break
        chain.append(inner)
    return chain


def _unwrapped(split: Folder) -> Folder:
    """Past `seg_train/seg_train/` and `train/images/`, where classes lie below."""
    for outer, inner in pairwise(_wrappers(split)):
        has_table = any(file.suffix in TABLE_SUFFIXES for file in outer.files)
        if has_table or not inner.folder_names or not (inner.name == outer.name or is_generic(inner.name)):
            return outer
        split = inner
    return split


def _asked_folder(folder: Folder, request: Request) -> Folder | None:
    """The split that is asked for may be any folder below."""
    if not (asked := request.columns.split):
        return None
    if not folder.in_archive:
        return Folder(str(path)) if (path := Path(folder.path, asked)).is_dir() else None
    for name in filter(None, asked.split("/")):
        if name not in folder.folder_names:
            return None
        folder = folder.inside(name)
    return folder


def _are_containers(names: list[str]) -> bool:
    """Whether folders are named for what kind of file they hold, as `images/` and `labels/` are, or for a split."""
    kinds = PHOTO_WORDS | NOTE_WORDS
    found = [name for name in names if is_generic(name) and (split_of(name) or kinds.intersection(words(name)))]
    return bool(found) and all(name in found or name.lower() in ("masks", "imagesets") for name in names)


def _some(names: list[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (f" and {len(names) - 5} more" if names[5:] else "")
