"""The whole flow on the handwritten digits that scikit-learn ships."""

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

_MODEL = "timm/resnet18.a1_in1k"
_BASE, _SESSIONS = "012345", ("67", "89")
_BASE_IMAGES, _SHOTS, _HELD_OUT = 50, 5, 60


def run_demo(out: Path | None, device: str | None = None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="warpedit-") as scratch:
        folder = out or Path(scratch)
        check_vacant(folder / "work")
        digits = _digits()
        editor = Editor.create(_MODEL, base={d: digits[d][:_BASE_IMAGES] for d in _BASE}, image_size=96, device=device)
        sessions = []
        for new in ("", *_SESSIONS):
            if new:
                editor.add({d: digits[d][:_SHOTS] for d in new})
            held_out = {one["name"]: digits[one["name"]][-_HELD_OUT:] for one in editor.classes()}
            sessions.append(editor.evaluate(held_out) | {"summary": editor.log()[-1]["summary"]})
        editor.save(folder / "work")
        editor.export(folder / "export")
        return {"sessions": sessions, **_reload(editor, folder / "export", held_out)}


def _digits() -> dict[str, list[Image.Image]]:
    bundle = load_digits()
    images = [Image.fromarray((255 - pixels * 255 / 16).astype(np.uint8)).convert("RGB") for pixels in bundle.images]
    return {str(d): [images[index] for index in np.flatnonzero(bundle.target == d)] for d in range(10)}


@torch.no_grad()
def _reload(editor: Editor, folder: Path, held_out: dict[str, list[Image.Image]]) -> dict[str, float]:
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    names, images = zip(*((name, image) for name, some in held_out.items() for image in some), strict=True)
    pixels = torch.stack([prepare(image) for image in images])
    scores, rows = torch.cat([model(batch) for batch in pixels.split(64)]).softmax(1).max(1)
    answers = [model.pretrained_cfg["label_names"][row] for row in rows]
    ours = torch.tensor([one["score"] for one in editor.predict(images)])
    return {
        "timm_accuracy": sum(a == b for a, b in zip(answers, names, strict=True)) / len(names),
        "largest_difference": float((scores - ours).abs().max()),
    }
