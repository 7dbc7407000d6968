"""Commands that answer for each input. Answers are written as they come, so memory does not grow with their number."""

import csv
import json as jsonlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from warpedit.cli.inputs import File, gathered
from warpedit.cli.options import Device, Json, TextColumn, Work
from warpedit.cli.output import inert, say, show_json, show_table
from warpedit.cli.workspaces import opened
from warpedit.errors import WarpeditError

if TYPE_CHECKING:
    from warpedit.data.items import Item
    from warpedit.editor import Editor

Inputs = Annotated[
    list[str] | None,
    typer.Argument(metavar="INPUT...", help="Photos, or folders of them. Or sentences, where - is standard input."),
]
Answer = Mapping[str, Any]


def predict(
    work: Work,
    images: Inputs = None,
    top: Annotated[int, typer.Option(min=1, help="How many classes --json and --jsonl rank.")] = 5,
    json: Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print a row for each input, as it is answered.")] = False,
    jsonl: Annotated[
        bool, typer.Option("--jsonl", help="Print a line of JSON for each input, as it is answered.")
    ] = False,
    explain: Annotated[int, typer.Option(min=0, metavar="N", help="Show the N nearest examples.")] = 0,
    keep_going: Annotated[bool, typer.Option("--keep-going", help="Report unreadable inputs, and go on.")] = False,
    file: File = None,
    text_column: TextColumn = None,
    device: Device = None,
) -> None:
    """Classify photos or sentences."""
    if json + as_csv + jsonl > 1:
        raise WarpeditError("Choose one of --json, --jsonl and --csv.")
    editor = opened(work, device)
    inputs = _inputs(editor, images, file, text_column)
    answers = editor.iter_predict(inputs, top=top, explain=explain, on_error="report" if keep_going else "raise")
    if json:
        show_json(list(answers))
    elif jsonl:
        for answer in answers:
            sys.stdout.write(jsonlib.dumps(answer) + "\n")
            sys.stdout.flush()
    elif as_csv:
        _write_csv(answers, explain, keep_going)
    else:
        show_table(_columns(explain), _rows(answers, explain))


def embed(
    work: Work,
    images: Inputs = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE.npy", help="Write a NumPy array there.")] = None,
    json: Json = False,
    file: File = None,
    text_column: TextColumn = None,
    device: Device = None,
) -> None:
    """Turn photos or sentences into vectors: a row for each input, in the order that predict uses."""
    if out and out.suffix != ".npy":
        raise WarpeditError(f"--out is a NumPy file. End its name in .npy, unlike {out}.")
    import io

    import numpy as np

    from warpedit.store.disk import write_atomically

    editor = opened(work, device)
    rows = editor.embed(_inputs(editor, images, file, text_column))
    if out is None:
        return show_json(rows.tolist()) if json else np.savetxt(sys.stdout, rows, "%.8g", ",")
    buffer = io.BytesIO()
    np.save(buffer, rows)
    write_atomically(out, buffer.getvalue())
    return show_json({"path": str(out), "shape": rows.shape}) if json else say(f"Wrote {len(rows)} rows to {out}.")


def _inputs(editor: "Editor", given: list[str] | None, file: Path | None, column: str | None) -> Iterable[Any]:
    from warpedit.data.sources import Columns, stream_items

    if column and not (file and editor.kind == "text"):
        raise WarpeditError("--text-column names a column of the table in --file, for a model that reads text.")
    inputs = gathered(editor.kind, given, file)
    if editor.kind != "text":
        return inputs
    return map(_named_by_sentence, stream_items(inputs, Columns(None, None, None, column), kind="text"))


def _named_by_sentence(item: "Item") -> "Item":
    """Only a line that cannot be read is better known by its number."""
    with suppress(WarpeditError):
        return replace(item, origin=item.open())
    return item


def _columns(explain: int) -> list[str]:
    columns = ["input", "label", "score", "familiarity"]
    return [*columns, "nearest"] if explain else columns


def _rows(answers: Iterable[Answer], explain: int) -> Iterator[list[str]]:
    for answer in answers:
        cells = {"input": answer["input"]}
        if "error" in answer:
            cells["label"] = f"(error: {answer['error']})"
        else:
            cells["label"] = answer["label"] or "(unknown)"
            cells["score"] = f"{answer['score']:.3f}"
            cells["familiarity"] = f"{answer['familiarity']:.3f}"
            cells["nearest"] = _nearest(answer)
        yield [cells.get(column, "-") for column in _columns(explain)]


def _write_csv(answers: Iterable[Answer], explain: int, keep_going: bool) -> None:
    keys = _columns(explain)
    if keep_going:
        keys.append("error")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(keys)
    for answer in answers:
        cells = {**answer, "nearest": _nearest(answer)}
        writer.writerow([csv_cell(cells.get(key)) for key in keys])
        sys.stdout.flush()


def csv_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{inert(value)}" if is_formula else inert(value)


def _nearest(answer: Answer) -> str:
    found = answer.get("nearest", [])
    return "; ".join(f"{one['label']}: {one['source'] or one['id']} ({one['similarity']:.2f})" for one in found)
