"""Threads, and Ctrl-C at any moment."""

import copy
import itertools
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from tests.builders import BASE, PROBES, new_editor, photos, scores
from warpedit import Editor


def answer(prediction):
    return {one["label"]: one["score"] for one in prediction["top"]}


def test_5000_predictions_beside_adds_and_rollbacks_each_come_from_one_whole_session():
    editor, answers = new_editor(), []

    def read(thread):
        chosen = [(thread + step) % len(PROBES) for step in range(5)]
        batches = (editor.predict([PROBES[index] for index in chosen], top=99) for _ in range(32))
        return [pair for batch in batches for pair in zip(chosen, map(answer, batch), strict=True)]

    def teach(name):
        return lambda: editor.add(photos([name], 2))

    rounds = [[teach("mug"), teach("nut"), teach("oil")], [partial(editor.rollback, 1), teach("pen")]]
    with ThreadPoolExecutor(11) as pool:
        for changes in [*rounds, [partial(editor.rollback, 3)], [teach("rug")]]:
            changing = [pool.submit(change) for change in changes]
            answers += [one for found in pool.map(read, range(8)) for one in found]
            for change in changing:
                change.result()
    assert {one["name"] for one in editor.classes()} == {*BASE, "mug", "nut", "oil", "rug"}

    serial, last = [], len(editor.log())
    for session in range(last):
        editor.rollback(session)
        serial.append(list(map(answer, editor.predict(PROBES, top=99))))

    def session_of(probe, got):
        same = (n for n in range(last) if serial[n][probe].keys() == got.keys())
        return next((n for n in same if all(abs(serial[n][probe][name] - got[name]) < 1e-5 for name in got)), None)

    sessions = {session_of(*one) for one in answers}
    assert len(answers) >= 5000
    assert None not in sessions
    assert len(sessions) >= 3


def test_reading_does_not_wait_for_a_change(monkeypatch):
    editor, inside, release = new_editor(), threading.Event(), threading.Event()
    before = scores(editor)
    monkeypatch.setattr("warpedit.tuning.few_shot.PolyakSGD.step", lambda *_: (inside.set(), release.wait(60)))
    with ThreadPoolExecutor(1) as pool:
        adding = pool.submit(editor.add, photos(["mug"]))
        assert inside.wait(60)
        try:
            assert scores(editor) == before
            assert editor.embed(PROBES).shape[0] == len(PROBES)
            assert editor.evaluate(photos(BASE, 2, first=20))["count"] == 6
            assert not adding.done()
        finally:
            release.set()
    assert adding.result()["session"] == 1


def run_until(stop, call):
    """Raise KeyboardInterrupt at the `stop`-th line of this package that runs. Returns how many did."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("warpedit"):
            return None
        if event == "line" and next(lines) == stop:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
        torch.set_grad_enabled(True)
    return next(lines)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("tune", "count"), [("warp", 25), ("none", 75)])
def test_an_interrupted_add_leaves_the_old_state_or_the_new(tmp_path, tune, count):
    start, shots, probes = new_editor(tune=tune), photos(["mug"], 2), PROBES[2:4]
    copy.copy(start).add(shots)  # what is done only once must not count as lines
    finished = copy.copy(start)
    lines = run_until(None, lambda: finished.add(shots))
    states = {1: (start.classes(), scores(start, probes)), 2: (finished.classes(), scores(finished, probes))}
    outcomes = set()
    for trial, stop in enumerate([*range(lines - 5, lines), *random.Random(0).sample(range(lines), count - 5)]):
        editor = copy.copy(start)
        run_until(stop, lambda editor=editor: editor.add(shots))
        outcomes.add(len(editor.log()))
        assert (editor.classes(), scores(editor, probes)) == states[len(editor.log())]
        if trial % 20 == 19:
            editor.add(shots)
            editor.save(tmp_path / str(trial))
            assert scores(Editor.load(tmp_path / str(trial)), probes) == pytest.approx(states[2][1], abs=1e-6)
    assert outcomes == {1, 2}
