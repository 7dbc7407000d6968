"""What `log` shows."""

from typing import Any

from warpedit.store.workspace import Workspace


def log_entries(workspace: Workspace) -> list[dict[str, Any]]:
    return [
        {
            "session": session.number,
            "action": session.action,
            "summary": session.summary,
            "created": session.created,
            "classes": session.class_count,
            "frozen_share": session.frozen_share,
            "accuracy": session.accuracy and session.accuracy.model_dump(),
            "calibration": session.calibration and session.calibration.model_dump(),
        }
        for session in workspace.manifest.sessions
    ]
