"""What the HTML report shows, measured on test data or read from the history."""

import os
from collections import Counter
from pathlib import Path

from PIL import ImageOps
from torch import Tensor

from warpedit.classifier.metrics import scores
from warpedit.data.items import Items
from warpedit.editing.measuring import TestSet, best_rows, features_of
from warpedit.editing.version import Version, as_accuracy
from warpedit.errors import WarpeditError
from warpedit.sessions.encoder import Cache
from warpedit.shipping.report import WeakClass, render_report
from warpedit.shipping.staging import write_page

_WEAKEST = 8
_THUMBNAILS = 4


def write_report(version: Version, out: str | os.PathLike[str], items: Items | None) -> None:
    path = Path(out).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise WarpeditError(f"The report is a web page. End its name in .html, unlike {out}.")
    page = _page(version, items)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_page(path, page)


def _page(version: Version, items: Items | None) -> str:
    manifest = version.workspace.manifest
    if items is None:
        recorded = {session.number: session.accuracy for session in manifest.sessions if session.accuracy}
        return render_report(manifest, recorded, _weakest_by_estimate(version), measured=False)
    version.snapshot.require_classes()
    test, accuracies, cache, past = TestSet.of(items, version.snapshot.catalogue), {}, Cache(), version
    for number in manifest.kept:
        earlier, past = past, past.at(number)
        cache = cache if past.origin is earlier.origin else Cache()
        rows = test.rows(past.snapshot.catalogue)
        if (rows >= 0).any():
            predicted = best_rows(past.snapshot, features_of(past.plan, past.snapshot, test.items, cache))
            if accuracy := as_accuracy(scores(past.snapshot.catalogue, predicted, rows)):
                accuracies[number] = accuracy
    return render_report(manifest, accuracies, _weakest(version, test, rows, predicted), measured=True)


def _weakest(version: Version, test: TestSet, rows: Tensor, predicted: Tensor) -> list[WeakClass]:
    names, counts, missed = version.snapshot.catalogue.unique_names, Counter(rows.tolist()), predicted != rows
    misses = Counter(rows[missed].tolist())
    weakest = []
    for row in sorted(misses, key=lambda row: (-misses[row] / counts[row], -counts[row]))[:_WEAKEST]:
        wrong = (missed & (rows == row)).nonzero()[:, 0].tolist()
        answers = [names[predicted[index]] for index in wrong]
        small = [ImageOps.cover(test.items[index].open(), (128, 128)) for index in wrong[:_THUMBNAILS]]
        accuracy, mistakes = 1 - len(wrong) / counts[row], list(zip(small, answers, strict=False))
        weakest.append(WeakClass(names[row], accuracy, counts[row], [*Counter(answers).most_common(3)], mistakes))
    return weakest


def _weakest_by_estimate(version: Version) -> list[WeakClass]:
    workspace, names = version.workspace, {entry.id: entry.name for entry in version.snapshot.catalogue.entries}
    reports = [workspace.read_json(session.report) for session in workspace.manifest.sessions if session.report]
    latest = {one["id"]: one for report in reports for one in report.get("classes", [])}
    estimates = [
        WeakClass(names[key], one["leave_one_out"], one["added"], [(name, None) for name in one["nearest"]], [])
        for key, one in latest.items()
        if key in names and one["leave_one_out"] is not None
    ]
    return sorted(estimates, key=lambda weak: weak.accuracy)[:_WEAKEST]
