"""The whole flow on the handwritten digits that scikit-learn ships: start, teach twice, export and reload."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.datasets import load_digits

from warpedit.editor import Editor
from warpedit.store.workspace import check_vacant

Classes = dict[str, list[Image.Image]]

_MODEL = "timm/resnet18.a1_in1k"
_BASE_DIGITS = "012345"
_LATER_DIGITS = ("67", "89")
_BASE_IMAGES = 50
_SHOTS = 5
_HELD_OUT = 60


def run_demo(out: Path | None, device: str | None = None) -> dict[str, Any]:
    """Teach a pretrained ResNet-18 six digits, and then two more at a time from five images each.

    Args:
        out: A folder to keep the workspace and the export in. Without one, they are thrown away.
        device: Where the model runs.

    Returns:
        The evaluation after each session, and how the export does when stock timm loads it.
    """
    with tempfile.TemporaryDirectory(prefix="warpedit-") as scratch:
        folder = out or Path(scratch)
        check_vacant(folder / "work")
        digits = _digits()
        base = {digit: digits[digit][:_BASE_IMAGES] for digit in _BASE_DIGITS}
        editor = Editor.create(_MODEL, base=base, image_size=96, device=device)
        sessions = [_evaluate(editor, digits)]
        for new in _LATER_DIGITS:
            editor.add({digit: digits[digit][:_SHOTS] for digit in new})
            sessions.append(_evaluate(editor, digits))
        editor.save(folder / "work")
        editor.export(folder / "export")
        return {"sessions": sessions, **_compare_with_timm(editor, folder / "export", _held_out(editor, digits))}


def _digits() -> Classes:
    bundle = load_digits()
    images = [Image.fromarray((255 - pixels * 255 / 16).astype(np.uint8)).convert("RGB") for pixels in bundle.images]
    return {str(digit): [images[index] for index in np.flatnonzero(bundle.target == digit)] for digit in range(10)}


def _held_out(editor: Editor, digits: Classes) -> Classes:
    return {known["name"]: digits[known["name"]][-_HELD_OUT:] for known in editor.classes()}


def _evaluate(editor: Editor, digits: Classes) -> dict[str, Any]:
    return {**editor.evaluate(_held_out(editor, digits)), "summary": editor.log()[-1]["summary"]}


@torch.no_grad()
def _compare_with_timm(editor: Editor, export: Path, held_out: Classes) -> dict[str, float]:
    model = timm.create_model(f"local-dir:{export}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = [image for group in held_out.values() for image in group]
    labels = [name for name, group in held_out.items() for _ in group]

    pixels = torch.stack([prepare(image) for image in images])
    logits = torch.cat([model(batch) for batch in pixels.split(64)])
    scores, rows = logits.softmax(1).max(1)
    answers = [model.pretrained_cfg["label_names"][row] for row in rows]
    our_scores = torch.tensor([answer["score"] for answer in editor.predict(images)])
    return {
        "timm_accuracy": float(np.mean(np.array(answers) == np.array(labels))),
        "largest_difference": float((scores - our_scores).abs().max()),
    }
