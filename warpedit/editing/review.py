"""What the HTML report shows, measured on test photos or read from the history."""

from collections import Counter

from PIL import ImageOps
from torch import Tensor

from warpedit.data.items import Items
from warpedit.editing.answers import TestSet, best_rows, features_of, score
from warpedit.editing.state import State, as_accuracy
from warpedit.sessions.encoder import Memo
from warpedit.shipping.report import WeakClass, render_report

_WEAKEST = 8
_THUMBNAILS = 4


def report_page(state: State, photos: Items | None) -> str:
    manifest = state.workspace.manifest
    if photos is None:
        recorded = {session.number: session.accuracy for session in manifest.sessions if session.accuracy}
        return render_report(manifest, recorded, _weakest_by_estimate(state), measured=False)
    test, accuracies = TestSet.of(photos, state.catalogue), {}
    memo = Memo() if state.learner.layers else None
    features = {}  # by the file of tuned weights, which many sessions share
    with state.transaction():
        for session in manifest.sessions:
            state.checkout(session)
            if session.tuned not in features:
                features[session.tuned] = features_of(state, test.photos, memo)
            rows, predicted = test.rows(state.catalogue), best_rows(state, features[session.tuned])
            if (rows >= 0).any() and (accuracy := as_accuracy(score(state.catalogue, predicted, rows))):
                accuracies[session.number] = accuracy
    return render_report(manifest, accuracies, _weakest(state, test, rows, predicted), measured=True)


def _weakest(state: State, test: TestSet, rows: Tensor, predicted: Tensor) -> list[WeakClass]:
    names, counts, missed = state.catalogue.unique_names, Counter(rows.tolist()), predicted != rows
    misses = Counter(rows[missed].tolist())
    weakest = []
    for row in sorted(misses, key=lambda row: (-misses[row] / counts[row], -counts[row]))[:_WEAKEST]:
        wrong = (missed & (rows == row)).nonzero()[:, 0].tolist()
        answers = [names[predicted[index]] for index in wrong]
        small = [ImageOps.cover(test.photos[index].open(), (128, 128)) for index in wrong[:_THUMBNAILS]]
        accuracy, mistakes = 1 - len(wrong) / counts[row], list(zip(small, answers, strict=False))
        weakest.append(WeakClass(names[row], accuracy, counts[row], [*Counter(answers).most_common(3)], mistakes))
    return weakest


def _weakest_by_estimate(state: State) -> list[WeakClass]:
    workspace, names = state.workspace, {entry.id: entry.name for entry in state.catalogue.entries}
    reports = [workspace.files.read_json(s.report) for s in workspace.manifest.sessions if s.report]
    latest = {one["id"]: one for report in reports for one in report.get("classes", [])}
    estimates = [
        WeakClass(names[key], one["leave_one_out"], one["added"], [(name, None) for name in one["nearest"]], [])
        for key, one in latest.items()
        if key in names and one["leave_one_out"] is not None
    ]
    return sorted(estimates, key=lambda weak: weak.accuracy)[:_WEAKEST]
