"""Which of the tables in a folder holds its labels."""

import re
from collections import defaultdict
from dataclasses import dataclass

from warpedit.data.labels import label_candidates, one_hot_columns
from warpedit.data.locating import Locator, SeveralFiles
from warpedit.data.places import File, Folder
from warpedit.data.request import Reading, Request
from warpedit.data.splits import NOTE_WORDS, choose_split, held_out, split_of
from warpedit.data.table import Table, key
from warpedit.data.tables import TABLE_SUFFIXES, open_table, read_table
from warpedit.errors import WarpeditError, listing

_USUAL_NAME = re.compile(r"label|class|metadata|annotation|ground.?truth", re.IGNORECASE)
_FEW = 20  # past this, the files are notes on single photos, and only those with a usual name are looked into


@dataclass(frozen=True)
class Candidate:
    file: File
    lists_inputs: bool
    has_classes: bool
    readable: bool

    @property
    def well_named(self) -> bool:
        return _well_named(self.file)

    @property
    def rank(self) -> tuple[bool, ...]:
        return self.has_classes, self.lists_inputs, self.well_named


def label_tables(folder: Folder, request: Request) -> list[Candidate]:
    """Those that list inputs, and those that look meant to: their fault is reported, not passed over."""
    places = [folder, *(inner for inner in folder.folders if inner.name.lower() in NOTE_WORDS)]
    files = [file for place in places for file in place.files if _may_be_table(file, request)]
    files = files if len(files) <= _FEW else [file for file in files if _well_named(file)][:_FEW]
    found = [_looked_into(file, request) for file in files]
    suspects = [one for one in found if one.file.suffix != ".txt" and (one.well_named or not one.readable)]
    if listing_inputs := [one for one in found if one.lists_inputs]:
        return listing_inputs + [one for one in suspects if not one.readable and split_of(one.file.stem)]
    return [one for one in suspects if one.well_named or one.file.suffix != ".json"]


def read_chosen(candidates: list[Candidate], folder: Folder, request: Request) -> Reading:
    """The table of the split in use. One whose name mentions no split is the training table if there is no other."""
    has_training = any(split_of(one.file.stem) == "train" and one.has_classes for one in candidates)
    groups = defaultdict(list)
    for one in candidates:
        if split := split_of(one.file.stem) or ("" if has_training else "train"):
            groups[split].append(one)
    if named := [one for one in candidates if request.columns.split in (one.file.stem, one.file.name)]:
        split, rivals, request = split_of(named[0].file.stem) or "train", named, request.with_split(None)
    elif len(groups) == 1:  # the table may have splits of its own
        ((split, rivals),) = groups.items()
    else:
        split = choose_split(sorted(groups), request, folder.path)
        rivals, request = groups[split], request.with_split(None)
    best, *others = sorted(rivals, key=lambda one: one.rank, reverse=True)
    if tied := [one.file for one in others if one.rank == best.rank]:
        raise WarpeditError(
            f"{folder} holds several tables that could be the data. Give the path of one:{listing([best.file, *tied])}"
        )
    reading = read_table(open_table(best.file, request), request, best.file, report_unlisted=len(candidates) == 1)
    return reading.beside([groups[name][0].file.name for name in held_out(groups, split)])


def _may_be_table(file: File, request: Request) -> bool:
    is_list = file.suffix == ".txt" and request.kind == "image" and _well_named(file)
    is_answer_sheet = "submission" in file.name.lower()  # a competition's example, with made-up classes
    is_lock = file.name.startswith("~$")  # Excel's, beside a file that is open
    wanted = (file.suffix in TABLE_SUFFIXES or is_list) and not is_answer_sheet and not is_lock
    return wanted and not file.folder.is_special(file.name)


def _well_named(file: File) -> bool:
    return bool(_USUAL_NAME.search(file.stem) or split_of(file.stem))


def _looked_into(file: File, request: Request) -> Candidate:
    try:
        table = open_table(file, request)
    except WarpeditError:
        return Candidate(file, lists_inputs=False, has_classes=False, readable=False)
    try:
        candidates = table.input_candidates(request.kind, request.columns.label)
        column = table.column(request.kind, request.input_column, candidates[:1])
    except WarpeditError:
        return Candidate(file, lists_inputs=False, has_classes=False, readable=True)
    lists_inputs = request.kind == "text" or column in table.file_columns() or _names_a_file(table, column, file)
    if asked := request.columns.label:
        has_classes = key(asked) in map(key, table.columns)
    else:
        has_classes = bool(label_candidates(table, column) or one_hot_columns(table, column))
    return Candidate(file, lists_inputs, lists_inputs and has_classes, readable=True)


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
