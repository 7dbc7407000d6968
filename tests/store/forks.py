"""Runs the real `add` command in forked processes, and kills them. Prints what became of the workspace."""

import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from warpedit import Editor
from warpedit.cli import main
from warpedit.store.workspace import Workspace


def add(work, data):
    try:
        main(["add", str(work), str(data)])
    except SystemExit as stop:
        return stop.code or 0


def forked(work, data, prepare=lambda: None):
    if child := os.fork():
        return child
    code = 70
    try:
        prepare()
        code = add(work, data)
    finally:
        os._exit(code)


def wait(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def die_at(step):
    """SIGKILL just before or just after a call that makes a write durable or visible."""
    steps = itertools.count()

    def lethal(call):
        def wrapped(*args):
            for act in (lambda: None, lambda: call(*args)):
                act()
                if next(steps) == step:
                    os.kill(os.getpid(), signal.SIGKILL)

        return wrapped

    os.fsync, os.replace = lethal(os.fsync), lethal(os.replace)


def state(work):
    """The hashes of all that the workspace holds, each checked against its file."""
    workspace = Workspace.open(work)
    return [workspace.files.verified(stored).name for stored in workspace.manifest.files().values()]


def kills(when, original, data):
    work, dice, outcomes = original.with_name("copy"), random.Random(0), []

    def reset():
        shutil.rmtree(work, ignore_errors=True)
        shutil.copytree(original, work)

    reset()
    assert add(work, data) == 0
    old, new = state(original), state(work)
    reset()
    started = time.monotonic()
    assert wait(forked(work, data)) == 0
    seconds = time.monotonic() - started  # only to spread the kills over the command's life
    for step in itertools.count() if when == "each-write" else range(20):
        reset()
        if when == "each-write":
            if wait(forked(work, data, lambda step=step: die_at(step))) == 0:
                break
        else:
            child = forked(work, data)
            time.sleep(dice.uniform(0, seconds))
            with contextlib.suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
            wait(child)
        outcomes.append({tuple(old): "old", tuple(new): "new"}.get(tuple(state(work)), "neither"))
        assert add(work, data) == 0
        assert state(work) == new
        assert sorted(path.name for path in (work / "state").iterdir()) == sorted(new)
    return outcomes


if __name__ == "__main__":
    mode, (work, *data) = sys.argv[1], map(Path, sys.argv[2:])
    tempfile.tempdir = str(work.parent)  # a killed process cannot clear its scratch files
    Editor.load(work)
    result = (
        [wait(child) for child in [forked(work, one) for one in data]]
        if mode == "together"
        else kills(mode, work, *data)
    )
    sys.stdout.write(json.dumps(result) + "\n")
