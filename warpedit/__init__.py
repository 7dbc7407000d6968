"""Teach a pretrained classifier new classes from a few photos each, and keep what it knew."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from warpedit.errors import CheckFailed, WarpeditError

if TYPE_CHECKING:
    from warpedit.editor import Editor
    from warpedit.rotation.transform import fold_model, protect, rotate_model, rotation_summary
    from warpedit.sessions.trainer import SessionTrainer

__version__ = "0.1.0"

__all__ = [
    "CheckFailed",
    "Editor",
    "SessionTrainer",
    "WarpeditError",
    "fold_model",
    "protect",
    "rotate_model",
    "rotation_summary",
]

# Imported on first use, so that `import warpedit` loads no model library.
_HOMES = {
    "Editor": "warpedit.editor",
    "SessionTrainer": "warpedit.sessions.trainer",
    "fold_model": "warpedit.rotation.transform",
    "protect": "warpedit.rotation.transform",
    "rotate_model": "warpedit.rotation.transform",
    "rotation_summary": "warpedit.rotation.transform",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'warpedit' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
