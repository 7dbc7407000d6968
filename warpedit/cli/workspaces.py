"""Opening a workspace for a command."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from warpedit.store.workspace import Workspace, locked

if TYPE_CHECKING:
    from warpedit.editor import Editor


def opened(work: Path, device: str | None = None) -> "Editor":
    Workspace.open(work)  # a wrong path fails here, before seconds of imports
    from warpedit.editor import Editor

    return Editor.load(work, device=device)


@contextmanager
def edited(work: Path, device: str | None = None) -> Iterator["Editor"]:
    """The editor, under the workspace's lock. It is saved if the block ends well and changed it."""
    Workspace.open(work)
    with locked(work):
        editor = opened(work, device)
        before = editor.log()
        yield editor
        if editor.log() != before:
            editor.save(work)
