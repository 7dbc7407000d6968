"""CSV and TSV files and lines of text, as people and spreadsheets save them. Every cell stays a string."""

import csv
import io
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import chain, islice, zip_longest
from typing import IO

from warpedit.data.places import File
from warpedit.data.request import Request
from warpedit.data.table import Row, Table, key, names_an_image, role_of
from warpedit.errors import WarpeditError
from warpedit.limits import MAX_SENTENCE_LENGTH

SHEET_SUFFIXES = frozenset({".csv", ".tsv"})
WORKBOOK_SUFFIXES = frozenset({".xlsx", ".xlsm", ".xls", ".ods", ".numbers"})
_DELIMITERS = "\t;,|"
_NO_DELIMITER = "\x1f"  # in a table of one column, a comma is only a comma
_PREAMBLE_LINES = 20


def lines_of(file: File) -> Iterator[str]:
    """With their line ends. The file is open only while they are being read."""
    if file.suffix in WORKBOOK_SUFFIXES:
        raise WarpeditError(f'{file} is a workbook. Save its sheet as "CSV UTF-8", and give that.')
    try:
        with file.open() as stream:
            yield from decoded_lines(stream, str(file))
    except OSError as error:
        raise WarpeditError(f"{file} cannot be read: {error.strerror}.") from error


def decoded_lines(stream: IO[bytes] | IO[str], origin: str) -> Iterator[str]:
    """The lines of an open file, which stays open. Accents that macOS spells with separate marks are joined."""
    is_text = isinstance(stream.read(0), str)
    text = stream if is_text else io.TextIOWrapper(stream, encoding="utf-8", newline="")  # type: ignore[type-var]
    try:
        for number, line in enumerate(text):
            if "\0" in line and not number:  # UTF-16 without a byte-order mark is valid UTF-8
                raise UnicodeError
            yield unicodedata.normalize("NFC", str(line).removeprefix("\ufeff"))
    except UnicodeError as error:
        raise WarpeditError(f'{origin} is not UTF-8 text. Save it as UTF-8; in Excel, as "CSV UTF-8".') from error
    finally:
        if isinstance(text, io.TextIOWrapper) and not is_text and not stream.closed:
            text.detach()


def records(lines: Iterable[str], delimiter: str, origin: str, first: int = 1) -> Iterator[tuple[int, list[str]]]:
    """The cells of each record, trimmed, after the number of the line that it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_SENTENCE_LENGTH))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = first + reader.line_num
    except csv.Error as error:
        raise WarpeditError(
            f"{origin} line {line} has a quote that is not closed where its cell ends, or a cell past the limit of "
            f'{MAX_SENTENCE_LENGTH:,} characters ({error}). Inside a quoted cell, write a quote as "".'
        ) from error


def split_line(line: str) -> tuple[str, list[str]]:
    """The delimiter that gives a line the most cells, and those cells."""
    start = line[:20_000].splitlines()[:1] or [""]

    def cells(delimiter: str) -> list[str]:
        return [cell.strip() for cell in next(csv.reader(start, delimiter=delimiter, skipinitialspace=True))]

    return max(((one, cells(one)) for one in _NO_DELIMITER + _DELIMITERS), key=lambda pair: len(pair[1]))


def read_sheet(lines: Iterator[str], origin: str, request: Request) -> Table:
    """Titles and notes above the header are passed over. A list of image files needs no header."""
    head = list(islice(lines, _PREAMBLE_LINES))
    if not any(line.strip() for line in head):
        raise WarpeditError(f"{origin} is empty.")
    start = _header_line([split_line(line)[1] for line in head], request)
    delimiter, cells = split_line(head[start])
    if request.kind == "image" and len(cells) == 1 and names_an_image(cells[0].rpartition(" ")[0]):
        delimiter, cells = " ", cells[0].split()
    found = records(chain(head[start:], lines), delimiter, origin, start + 1)
    if request.kind == "image" and any(map(names_an_image, cells)):
        columns = [f"#{number}" for number in range(1, len(cells) + 1) if any(cells[number - 1 :])]
    else:
        columns = _column_names(next(found)[1], origin)
    return Table(origin, _rows(found, columns, origin), columns)


def without_trailing_blanks(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Numbered lines, trimmed. A blank one keeps its place unless only blank ones follow."""
    first_blank = None
    for number, line in lines:
        if line := line.strip():
            yield from ((blank, "") for blank in range(first_blank or number, number))
            yield number, line
        first_blank = None if line else first_blank or number


def _header_line(lines: list[list[str]], request: Request) -> int:
    """Its index, or that of the first row of data if there is no header."""
    roles = {key(name): role for role in ("image", "text", "label") if (name := getattr(request.columns, role))}
    filled, lone = [sum(map(bool, cells)) for cells in lines], None
    for index, cells in enumerate(lines):
        known = {roles.get(key(cell)) or role_of(cell) for cell in cells} - {None}
        if request.kind == "image" and any(map(names_an_image, cells)):
            as_wide = [above for above in range(index) if filled[above] >= filled[index]]
            return as_wide[-1] if as_wide else index
        if len(known) > 1 or (known and lone is None and filled[index] > max([1, *filled[:index]])):
            return index
        if lone is None and known == {request.kind} and filled[index] == max(filled[: index + 1]) == 1:
            lone = index  # the header of a single column, unless it proves to be a title
    if lone is not None:
        return lone
    return next((index for index, count in enumerate(filled) if count > 1), filled.index(max(filled)))


def _column_names(header: list[str], origin: str) -> list[str]:
    columns = [name or f"column {number}" for number, name in enumerate(header, 1)]
    if len(set(columns)) < len(columns):
        twice = next(name for name in columns if columns.count(name) > 1)
        raise WarpeditError(f"{origin} has two columns called {twice!r}. Rename one.")
    return columns


def _rows(found: Iterator[tuple[int, list[str]]], columns: list[str], origin: str) -> Iterator[Row]:
    if len(columns) == 1:
        cells_by_line = ((line, "".join(cells)) for line, cells in found)
        yield from ((f"{origin} line {n}", {columns[0]: cell}) for n, cell in without_trailing_blanks(cells_by_line))
        return
    for line, cells in found:
        if any(cells[len(columns) :]):
            raise WarpeditError(
                f"{origin} line {line} has {len(cells)} cells, and the table has {len(columns)} columns. "
                "Put quotes around a cell that holds the separator."
            )
        if any(cells):
            yield f"{origin} line {line}", dict(zip_longest(columns, cells[: len(columns)], fillvalue=""))
