"""Opening a workspace for a command."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from warpedit.store.workspace import Workspace, locked

if TYPE_CHECKING:
    from warpedit.editor import Editor


def opened(work: Path) -> "Editor":
    Workspace.open(work)  # a wrong path fails here, before seconds of imports
    from warpedit.editor import Editor

    return Editor.load(work)


@contextmanager
def edited(work: Path) -> Iterator["Editor"]:
    """The editor, under the workspace's lock. It is saved if the block ends well and made a session."""
    Workspace.open(work)
    with locked(work):
        editor = opened(work)
        sessions = len(editor.log())
        yield editor
        if len(editor.log()) > sessions:
            editor.save(work)
