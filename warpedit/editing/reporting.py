"""What the HTML report shows, measured on test data or read from the history."""

import os
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from PIL import ImageOps

from warpedit.catalogue.examples import rehash
from warpedit.catalogue.metrics import evaluation, scores
from warpedit.data.items import NOUNS, Items
from warpedit.editing.learners import learner_of
from warpedit.editing.measuring import TestSet
from warpedit.editing.version import Version, as_accuracy
from warpedit.errors import WarpeditError
from warpedit.export.report import Measured, Miss, WeakClass, render_report
from warpedit.export.staging import write_page
from warpedit.store.erasing import forgotten
from warpedit.store.rewriting import History

_WEAKEST = 8
_THUMBNAILS = 4
_MOST_MISSES = 5000  # listed; past that, each class gets an equal share


def write_report(version: Version, out: str | os.PathLike[str], items: Items | None) -> None:
    path = Path(out).expanduser()
    if path.suffix.lower() not in (".html", ".htm"):
        raise WarpeditError(f"The report is a web page. End its name in .html, unlike {out}.")
    write_page(path, _page(version, items))


def _page(version: Version, items: Items | None) -> str:
    manifest = version.workspace.manifest
    noun = NOUNS[version.backbone.kind]
    if items is None:
        recorded = {session.number: session.accuracy for session in manifest.sessions if session.accuracy}
        return render_report(manifest, noun, recorded, _weakest_by_estimate(version))
    version.classifier.require_classes()
    test = TestSet.of(items, version.classifier.classes)
    accuracies = {}
    past = version
    vectors_under = learner_of(past.origin).reader(test.items)
    for number in manifest.kept:
        origin = past.origin
        past = past.at(number)
        if past.origin is not origin:
            vectors_under = learner_of(past.origin).reader(test.items)
        rows = test.rows(past.classifier.classes)
        if (rows >= 0).any():
            predicted = past.classifier.best_rows(vectors_under(past.backbone))
            if accuracy := as_accuracy(scores(past.classifier.classes, predicted, rows)):
                accuracies[number] = accuracy
    return render_report(manifest, noun, accuracies, *_mistakes(version, test, rows, predicted))


def _mistakes(
    version: Version, test: TestSet, rows: np.ndarray, predicted: np.ndarray
) -> tuple[list[WeakClass], Measured]:
    classes = version.classifier.classes
    is_text = version.backbone.kind == "text"
    names = classes.unique_names
    counts = Counter(rows.tolist())
    wrong = defaultdict(list)
    for item, row, answer in zip(test.items, rows.tolist(), predicted.tolist(), strict=True):
        if row != answer:
            wrong[row].append((item, names[answer]))
    ranked = sorted(wrong, key=lambda row: (-len(wrong[row]) / counts[row], -counts[row]))
    hidden = forgotten(History(version.workspace))  # they count in the figures, but a report may be passed on
    shown = {row: [pair for pair in wrong[row] if rehash(pair[0].digest) not in hidden] for row in ranked}
    weakest = []
    for row in ranked[:_WEAKEST]:
        photos = [] if is_text else shown[row][:_THUMBNAILS]
        small = [(ImageOps.cover(item.open(), (128, 128)), answer) for item, answer in photos]
        accuracy = 1 - len(wrong[row]) / counts[row]
        answers = Counter(answer for _, answer in wrong[row])
        weakest.append(WeakClass(names[row], accuracy, counts[row], [*answers.most_common(3)], small))
    most = None if sum(map(len, wrong.values())) <= _MOST_MISSES else max(1, _MOST_MISSES // len(wrong))
    misses = {
        names[row]: [Miss(item.origin, item.open() if is_text else None, answer) for item, answer in shown[row][:most]]
        for row in ranked
    }
    return weakest, Measured(evaluation(classes, predicted, rows, test.origins)["confusion"], misses)


def _weakest_by_estimate(version: Version) -> list[WeakClass]:
    workspace = version.workspace
    names = {entry.id: entry.name for entry in version.classifier.classes.entries}
    reports = [workspace.read_json(session.report) for session in workspace.manifest.sessions if session.report]
    latest = {one["id"]: one for report in reports for one in report.get("classes", [])}
    estimates = [
        WeakClass(names[key], one["leave_one_out"], one["added"], [(name, None) for name in one["nearest"]], [])
        for key, one in latest.items()
        if key in names and one["leave_one_out"] is not None
    ]
    return sorted(estimates, key=lambda weak: weak.accuracy)[:_WEAKEST]
