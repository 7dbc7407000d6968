"""Teach a pretrained model something new from a few examples, and keep what it knew."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from warpedit.errors import CheckFailed, WarpeditError

if TYPE_CHECKING:
    from warpedit.catalogue.catalogue import Catalogue
    from warpedit.catalogue.library import Library
    from warpedit.editor import Editor
    from warpedit.rotation.adapter import protect_adapter
    from warpedit.rotation.forgetting import forgetting_report
    from warpedit.rotation.sampling import sample_inputs
    from warpedit.rotation.saving import load_rotation, save_rotation
    from warpedit.rotation.transform import fold_model, protect, rotate_model, rotation_summary
    from warpedit.trainer import SessionTrainer

__version__ = "0.3.0"

__all__ = [
    "Catalogue",
    "CheckFailed",
    "Editor",
    "Library",
    "SessionTrainer",
    "WarpeditError",
    "fold_model",
    "forgetting_report",
    "load_rotation",
    "protect",
    "protect_adapter",
    "rotate_model",
    "rotation_summary",
    "sample_inputs",
    "save_rotation",
]

# Imported on first use, so that `import warpedit` loads no model library.
_HOMES = {
    "Catalogue": "warpedit.catalogue.catalogue",
    "Editor": "warpedit.editor",
    "Library": "warpedit.catalogue.library",
    "SessionTrainer": "warpedit.trainer",
    "fold_model": "warpedit.rotation.transform",
    "forgetting_report": "warpedit.rotation.forgetting",
    "load_rotation": "warpedit.rotation.saving",
    "protect": "warpedit.rotation.transform",
    "protect_adapter": "warpedit.rotation.adapter",
    "rotate_model": "warpedit.rotation.transform",
    "rotation_summary": "warpedit.rotation.transform",
    "sample_inputs": "warpedit.rotation.sampling",
    "save_rotation": "warpedit.rotation.saving",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'warpedit' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
