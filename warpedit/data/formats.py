"""CSV and TSV files, workbooks, JSON and data frames as tables. What people typed stays text."""

import csv
import io
import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, islice, pairwise, product, zip_longest
from typing import Any

from warpedit.data import columns
from warpedit.data.columns import SAMPLE, Row, Table, key, likeness_to_classes, names_an_image, numbered, role_of
from warpedit.data.files import suffix_of
from warpedit.data.request import Request, split_names
from warpedit.errors import WarpeditError
from warpedit.limits import MAX_JSON_BYTES, MAX_SENTENCE_LENGTH

logger = logging.getLogger(__name__)

CSV_SUFFIXES = frozenset({".csv", ".tsv"})
JSON_SUFFIXES = frozenset({".json", ".jsonl", ".ndjson"})
WORKBOOK_SUFFIXES = frozenset({".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"})
TABLE_SUFFIXES = CSV_SUFFIXES | JSON_SUFFIXES | WORKBOOK_SUFFIXES | {".parquet"}
_DELIMITERS = "\t;|,"  # of two that fit as well, the earlier is rarer in sentences
_NO_DELIMITER = "\x1f"  # in a table of one column, a comma is only a comma
_PREAMBLE = 20  # lines in which a header is looked for

# The number of a line or a row, and its cells.
Record = tuple[int, list[str]]


def text_table(lines: Iterator[str], origin: str, request: Request) -> Table:
    """JSON if `origin` ends so, and otherwise cells with a delimiter between them."""
    if suffix_of(origin) in JSON_SUFFIXES:
        return _json_table(lines, origin, request)
    head = list(islice(lines, SAMPLE))
    filled = [line for line in head if line.strip()]
    if filled and re.search(r"(^|\s)__label__\S", filled[0]):
        raise WarpeditError(f"{origin} is in fastText's format, which is not read. {columns.TEXT_FORMS}")
    delimiter = _delimiter(filled, request)
    _check_dialect(filled, delimiter, origin)
    found = records(chain(head, lines), delimiter, origin)
    return _headed_table(found, origin, "line", request)


def workbook_table(data: bytes, origin: str, request: Request) -> Table:
    """The sheet that lists inputs. Where several do, they are its splits."""
    sheets = workbook_sheets(data, origin)
    names = [name for name, found in sheets.items() if _lists_inputs(found, request)]
    if not names or request.columns.split in sheets:
        names = list(sheets)
    chosen = names[0] if len(names) == 1 else request.choose_split(names, origin)
    table = _headed_table(iter(sheets[chosen]), origin, f"sheet {chosen!r} row", request)
    splits = split_names(names)
    if len(names) > 1 or chosen == request.columns.split:
        table.as_split(chosen, splits)
    if unread := [name for name in sheets if name != chosen and name not in splits]:
        table.warnings.append(f"Only the sheet {chosen!r} of {origin} is read, and not {', '.join(map(repr, unread))}.")
    return table


def workbook_sheets(data: bytes, origin: str) -> dict[str, list[Record]]:
    """The sheets that hold anything. A merged cell counts in each of its rows."""
    from python_calamine import CalamineError, CalamineWorkbook, MergedCellsNotSupported

    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
        try:
            sheets = [workbook.get_sheet_by_name(name, load_merged_cells=True) for name in workbook.sheet_names]
        except MergedCellsNotSupported:  # an .ods file
            sheets = [workbook.get_sheet_by_name(name, load_merged_cells=False) for name in workbook.sheet_names]
    except CalamineError as error:
        raise WarpeditError(
            f'{origin} cannot be read as a workbook: {error}. Save it as .xlsx or "CSV UTF-8".'
        ) from error
    found = {}
    for sheet in sheets:
        rows = [list(map(_cell_text, row)) for row in sheet.to_python(skip_empty_area=False)]
        for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
            for row in rows[top + 1 : bottom + 1]:
                row[left : left + 1] = rows[top][left : left + 1]
        if any(map(any, rows)):
            found[sheet.name] = list(enumerate(rows, 1))
    if not found:
        raise WarpeditError(f"{origin} is empty.")
    return found


def frame_table(frame: Any, origin: str) -> Table:
    """A pandas DataFrame."""
    names = _column_names([str(name) for name in frame.columns], origin)
    rows = frame.astype(object).where(frame.notna(), None).itertuples(index=False)
    return Table(origin, numbered(origin, (dict(zip(names, row, strict=True)) for row in rows)), names)


def rows_of_columns(data: Mapping[Any, Any], kind: str) -> list[dict[str, Any]] | None:
    """The rows of `{"text": [...], "label": [...]}`, which is a table and not two classes. None for anything else."""
    names = [name for name, cells in data.items() if isinstance(cells, (list, tuple))]
    inputs = columns.best_named(names, kind)
    labels = columns.best_named(names, "label")
    if not inputs or not labels or len(data[inputs[0]]) != len(data[labels[0]]):
        return None
    if labels != ["label"] and not likeness_to_classes(data[labels[0]]):
        return None
    return [dict(zip(names, row, strict=True)) for row in zip_longest(*(data[name] for name in names))]


def records(lines: Iterable[str], delimiter: str, origin: str) -> Iterator[Record]:
    """The trimmed cells of each record, with the line that it starts on.

    Many TSV files have no quoting, so there a line with all its cells is one record, whatever quotes it holds.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_SENTENCE_LENGTH))
    numbered_lines = enumerate(pairwise(chain(lines, [""])), 1)
    width = 2
    is_spaced = False
    for number, (line, following) in numbered_lines:
        is_whole = delimiter == "\t" and all(one.count("\t") + 1 >= width for one in (line, following or line))
        rest = () if is_whole else (more for _, (more, _) in numbered_lines)
        try:
            cells = next(csv.reader(chain([line], rest), delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error as error:
            if not is_whole:
                raise WarpeditError(
                    f"{origin} line {number} has a quote that is not closed where its cell ends, or a cell past the "
                    f'limit of {MAX_SENTENCE_LENGTH:,} characters ({error}). Inside a quoted cell, write a quote as "".'
                ) from error
            cells = line.split("\t")
        _check_swallowed_rows(cells, delimiter, is_spaced, f"{origin} line {number}")
        width = max(width, len(cells))
        if len(cells) == width and '"' not in line:
            is_spaced = f"{delimiter} " in line
        yield number, [cell.strip() for cell in cells]


def likeliest_delimiter(lines: Sequence[str], least_share: float) -> str:
    """The one that gives the most lines the same number of cells, if it splits more than `least_share` of them."""
    widths = Counter((delimiter, len(_cells(line, delimiter))) for delimiter, line in product(_DELIMITERS, lines))
    fits = [(delimiter, count) for (delimiter, width), count in widths.items() if width > 1]
    delimiter, count = max(fits, key=lambda fit: fit[1], default=(_NO_DELIMITER, 0))
    return delimiter if count > least_share * len(lines) else _NO_DELIMITER


def without_trailing_blanks(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Numbered lines, trimmed. A blank one keeps its place unless only blank ones follow."""
    first_blank = None
    for number, line in lines:
        if line := line.strip():
            yield from ((blank, "") for blank in range(first_blank or number, number))
            yield number, line
        first_blank = None if line else first_blank or number


def whole_text(lines: Iterable[str], origin: str) -> str:
    text = io.StringIO()
    for line in lines:
        text.write(line)
        if text.tell() > MAX_JSON_BYTES:
            raise WarpeditError(f"{origin} is past the limit of {MAX_JSON_BYTES >> 20} MiB. Use JSON Lines or CSV.")
    return text.getvalue()


def parse_json(text: str, origin: str, first_line: int = 1) -> Any:
    """Decimals stay as they are written."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(fields := dict(pairs)) < len(pairs):
            twice = Counter(name for name, _ in pairs).most_common(1)[0][0]
            raise WarpeditError(f"{origin} has the key {twice!r} twice in one object. Keep one, or join them.")
        return fields

    try:
        return json.loads(text, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=unique)
    except WarpeditError:
        raise
    except json.JSONDecodeError as error:
        raise WarpeditError(f"{origin} line {first_line + error.lineno - 1} is not valid JSON: {error.msg}.") from error
    except (RecursionError, ValueError) as error:
        raise WarpeditError(f"{origin} is nested too deeply, or holds a number that is too long.") from error


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader(line[:20_000].splitlines()[:1], delimiter=delimiter, skipinitialspace=True), [])


def _cell_text(value: Any) -> str:
    """A workbook keeps every number as a float."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else unicodedata.normalize("NFC", str(value)).strip()


def _roles(cells: Iterable[str], request: Request) -> set[str]:
    """Those that the cells would name, if they were a header."""
    asked = {key(name): role for role in ("image", "text", "label") if (name := getattr(request.columns, role))}
    return {role for cell in cells if not cell.isdecimal() and (role := asked.get(key(cell)) or role_of(cell))}


def _delimiter(lines: Sequence[str], request: Request) -> str:
    """That of the header, if it has the usual names."""
    for line, delimiter in product(lines[:_PREAMBLE], _DELIMITERS):
        if len(_roles(_cells(line, delimiter), request)) > 1:
            return delimiter
    first = lines[0].strip() if lines else ""
    if _roles([first], request) == {request.kind}:
        return _NO_DELIMITER
    is_table = request.labelled or any(_roles(_cells(first, delimiter), request) for delimiter in _DELIMITERS)
    delimiter = likeliest_delimiter(lines, 0 if is_table else 0.5)
    is_spaced_list = request.kind == "image" and names_an_image(first.rpartition(" ")[0])
    return " " if delimiter == _NO_DELIMITER and is_spaced_list else delimiter


def _check_dialect(lines: Sequence[str], delimiter: str, origin: str) -> None:
    """A mark that every line has belongs to the format, and would end up in the sentences or the class names."""
    if len(lines) < 2 or delimiter == _NO_DELIMITER:
        return
    trimmed = [line.strip() for line in lines]
    for other in _DELIMITERS.replace(delimiter, ""):
        if all(line.endswith(other) for line in trimmed):
            raise WarpeditError(
                f"{origin} separates its cells with {delimiter!r}, and every line ends in {other!r}, as when a "
                "spreadsheet has saved a file that it did not split. Remove those, or export the table again."
            )
    if all(line.startswith("'") and line.endswith("'") for line in trimmed):
        raise WarpeditError(f"{origin} has its cells in single quotes. Save it with double quotes, or with none.")


def _check_swallowed_rows(cells: list[str], delimiter: str, is_spaced: bool, where: str) -> None:
    """Stray quotes can make one valid cell of several rows.

    A comma with a space after it is prose, unless `is_spaced` says that the rows above have such spaces too.
    """
    lines = [line for line in delimiter.join(cells).splitlines() if line]
    if len(lines) < 2 or len(cells) < 2:
        return
    between_cells = re.escape(delimiter) + ("(?!$)" if is_spaced else "(?! |$)")
    if all(len(re.findall(between_cells, line)) == len(cells) - 1 for line in lines):
        message = (
            f"{where} opens a quote that makes one row of {len(lines)} lines, each of which could be a row. If they "
            'are rows, put quotes around each cell that holds a quote, and write that one as "".'
        )
        if delimiter == "\t" or len(lines) > 2:
            raise WarpeditError(f"{message} If not, save the table as a workbook or as JSON Lines.")
        logger.warning(message)  # two such lines also occur by chance


def _headed_table(found: Iterator[Record], origin: str, unit: str, request: Request) -> Table:
    """Find the header among titles and notes, or that there is none."""
    head = list(islice(found, SAMPLE))
    rows = [cells for _, cells in head]
    if not any(map(any, rows)):
        raise WarpeditError(f"{origin} is empty.")
    least = min(2, max(sum(map(bool, cells)) for cells in rows))
    wide = [index for index, cells in enumerate(rows) if sum(map(bool, cells)) >= least][:_PREAMBLE]
    start, is_header, is_sure = _first_row(rows, wide, request)
    width = min(len(rows[index]) for index in wide if index >= start)
    names = _column_names(rows[start], origin) if is_header else [f"#{number + 1}" for number in range(width)]
    body = chain(head[start + is_header :], found)
    table = Table(origin, _rows(body, names, f"{origin} {unit}"), names)
    above = [
        number for index, (number, cells) in enumerate(head[:start]) if index in wide or (any(cells) and not is_header)
    ]
    table.skipped[:0] = [f"{origin} {unit} {number}: above the table" for number in above]
    if not is_sure:
        table.warnings.append(
            f"{origin} {unit} {head[start][0]} is read as {'the header' if is_header else 'an example'}. If it is not, "
            "begin the table with a header that calls its columns text and label."
        )
    return table


def _first_row(rows: list[list[str]], wide: list[int], request: Request) -> tuple[int, bool, bool]:
    """Which of the `wide` rows the table starts at, whether that is a header, and whether this is beyond doubt."""
    data = [index for index in wide if _is_data(rows[index], rows, request)]
    counts = [sum(map(columns.is_sentence, rows[index])) for index in wide]
    sentences = list(compress(wide, counts))
    # One usual name may also be a class, so it must come before any sentence, and have rows below it.
    possible = [wide[0], *(index for index in wide[:-1] if index < min(sentences, default=len(rows)))]
    named = [index for index in wide if len(_roles(rows[index], request)) > 1]
    named += [index for index in possible if _roles(rows[index], request) and index not in data]
    if named:
        return named[0], True, True
    if (first := list(filter(None, rows[wide[0]]))) == list(map(str, range(len(first)))):  # pandas' column numbers
        return wide[0], True, True
    if wide[0] in data:
        return wide[0], False, True
    if request.kind == "image":
        return (wide[wide.index(data[0]) - 1] if data else wide[0]), True, True
    asks_questions = counts[0] > max([1, *counts[1:]])  # as the header of a form's answers does
    return wide[0], not counts[0] or asks_questions, False


def _is_data(cells: list[str], rows: list[list[str]], request: Request) -> bool:
    """A header names no photo, and holds neither a number nor a class that other rows have."""
    others = [row for row in rows if row != cells]
    if any(cell and cell == other for row in others for cell, other in zip(cells, row, strict=False)):
        return True
    if request.kind == "image":
        return any(map(names_an_image, cells))
    return any(map(columns.is_number, cells)) and not _roles(cells, request)


def _lists_inputs(sheet: list[Record], request: Request) -> bool:
    top = [cells for _, cells in sheet[:_PREAMBLE]]
    return any(request.kind in _roles(cells, request) or any(map(names_an_image, cells)) for cells in top)


def _column_names(header: list[str], origin: str) -> list[str]:
    names = [name or f"column {number}" for number, name in enumerate(header, 1)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise WarpeditError(f"{origin} has two columns called {twice[0]!r}. Rename one.")
    return names


def _rows(found: Iterator[Record], names: list[str], place: str) -> Iterator[Row]:
    if len(names) == 1:
        lines = without_trailing_blanks((number, "".join(cells)) for number, cells in found)
        yield from ((f"{place} {number}", {names[0]: line}) for number, line in lines)
        return
    for number, cells in found:
        if any(cells[len(names) :]):
            raise WarpeditError(
                f"{place} {number} has {len(cells)} cells, and the table has {len(names)} columns. "
                "Put quotes around a cell that holds the separator."
            )
        if any(cells):
            yield f"{place} {number}", dict(zip_longest(names, cells[: len(names)], fillvalue=""))


def _json_table(lines: Iterator[str], origin: str, request: Request) -> Table:
    """One object a line, whatever the file's ending, or else one document."""
    head = list(islice(lines, _PREAMBLE))
    filled = [line.strip() for line in head if line.strip()]
    if not filled:
        raise WarpeditError(f"{origin} is empty.")
    if len(filled) > 1 and filled[0].startswith("{") and filled[0].rstrip(",").endswith("}"):
        return Table(origin, map(_task_as_row, _json_lines(chain(head, lines), origin)))
    document = parse_json(whole_text(chain(head, lines), origin), origin)
    parts = [name for name, value in document.items() if _holds_rows(value)] if isinstance(document, dict) else []
    if not parts or {"images", "annotations"} <= document.keys() or rows_of_columns(document, request.kind):
        return _document_table(document, origin, request)
    if len(parts) == 1:
        return _document_table(document[parts[0]], origin, request)
    if not split_names(parts):
        raise columns.nested_error(origin)
    split = request.choose_split(parts, origin)
    return _document_table(document[split], origin, request).as_split(split, parts)


def _holds_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], (dict, list))


def _json_lines(lines: Iterable[str], origin: str) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        if not isinstance(cells := parse_json(line.strip(), origin, number), dict):
            raise WarpeditError(f"{origin} line {number} is not a JSON object with named fields.")
        yield f"{origin} line {number}", cells


def _document_table(document: Any, origin: str, request: Request) -> Table:
    if isinstance(document, dict):
        document = _object_as_rows(document, origin, request.kind)
    if not isinstance(document, list):
        raise WarpeditError(f"{origin} holds one JSON value, not a table.")
    if document and all(isinstance(row, list) for row in document):
        if any(isinstance(cell, (dict, list)) for row in document for cell in row):
            raise columns.nested_error(origin)
        return _headed_table(enumerate((list(map(_cell_text, row)) for row in document), 1), origin, "row", request)
    rows = ({request.kind: row} if isinstance(row, str) else row for row in document)
    return Table(origin, map(_task_as_row, numbered(origin, rows, 1)))


def _object_as_rows(document: dict[str, Any], origin: str, kind: str) -> list[Any]:
    """Photos with their classes, columns, classes with their inputs, or one row."""
    if {"images", "annotations"} <= document.keys():
        raise columns.detection_error(origin)
    if any(map(names_an_image, document)):
        return [{"image": name, "label": label} for name, label in document.items()]
    if rows := rows_of_columns(document, kind):
        return rows
    if not all(isinstance(inputs, list) for inputs in document.values()):
        return [document]
    if empty := [name for name, inputs in document.items() if not inputs]:
        raise WarpeditError(f"The class {empty[0]!r} in {origin} is empty. Fill it, or leave it out.")
    return [{kind: one, "label": name} for name, inputs in document.items() for one in inputs]


def _task_as_row(row: Row) -> Row:
    """A Label Studio task becomes a plain row, whose label is the list of what was chosen."""
    where, cells = row
    if not (isinstance(cells.get("data"), dict) and isinstance(cells.get("annotations"), list)):
        return row
    chosen = []
    try:
        for annotation in cells["annotations"]:
            for result in () if annotation.get("was_cancelled") else annotation["result"]:
                if {"x", "points", "rle", "start"} & result["value"].keys():
                    raise columns.detection_error(where)
                chosen += result["value"].get("choices", [])
        return where, cells["data"] | {"label": list(dict.fromkeys(chosen)), "annotation_id": None}
    except (AttributeError, KeyError, TypeError) as error:
        raise WarpeditError(f"{where} is not a task as Label Studio exports it.") from error
