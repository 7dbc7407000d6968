"""What `log` and `classes` show. Neither needs the model."""

from dataclasses import asdict

from warpedit.catalogue.results import ClassInfo, LogEntry
from warpedit.store.index import read_classes, read_index
from warpedit.store.workspace import Workspace


def log_entries(workspace: Workspace) -> list[LogEntry]:
    return [
        {
            "session": session.number,
            "action": session.action,
            "summary": session.summary,
            "created": session.created,
            "classes": session.class_count,
            "frozen_share": session.frozen_share,
            "frozen_of_freezable": session.frozen_of_freezable,
            "accuracy": session.accuracy.model_dump() if session.accuracy else None,
            "calibration": asdict(session.calibration) if session.calibration else None,
            "restores": session.restores,
            "pruned": session.state is None,
        }
        for session in workspace.manifest.sessions
    ]


def class_entries(workspace: Workspace) -> list[ClassInfo]:
    return read_classes(workspace, read_index(workspace, workspace.current)).describe()
