"""The app export: one ONNX file from a photo's raw pixels to the answer."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from PIL import Image, ImageDraw, ImageFilter
from torch import Tensor, nn

from warpedit.errors import WarpeditError
from warpedit.export.pixels import preparation
from warpedit.export.shipment import Model, Shipment, discarded
from warpedit.export.tracing import open_session, trace, write_config
from warpedit.export.weights import quantise, to_float32

_OUTPUTS = ["probabilities", "known", "embedding"]
_TOLERANCE = 1e-3  # on probabilities; the gkeal head is in float32 here and in float64 in `predict`
_ON_THE_LINE = 0.01  # of familiarity, about the threshold, where rounding may turn `known`
_INT8_PICTURES = 32
_LEAST_AGREEMENT = 0.9
_MOST_DRIFT = 0.15


class _Answer(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        outputs = self.model(pixels)
        return outputs.logits.softmax(1)[0], outputs.known[0], outputs.features[0]


def write_app(shipment: Shipment, folder: Path, int8: bool) -> dict[str, Any]:
    """Write model.onnx and config.json. With `int8`, returns how it compares with the float32 model."""
    front, answer = preparation(shipment.backbone.prepare), _Answer(shipment.own_copy())
    body = trace(answer, {"pixels": shipment.backbone.probe(1)}, _OUTPUTS).model_proto
    delicate = to_float32(body.graph)
    model = _joined(front, body)
    exact = open_session(model.SerializeToString())
    _check(exact, open_session(front.SerializeToString()), answer)
    found: dict[str, Any] = {}
    if int8:
        full_size = model.ByteSize()
        quantise(body.graph, delicate)
        model = _joined(front, body)
        agreement = _check_int8(exact, open_session(model.SerializeToString()))
        found = {"agreement": agreement, "size_ratio": model.ByteSize() / full_size}
    notes = shipment.notes | {"format": "app", "int8": int8} | found
    metadata = write_config(folder, {"id2label": dict(enumerate(shipment.names)), "warpedit": notes})
    onnx.helper.set_model_props(model, metadata)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return found


def _joined(front: onnx.ModelProto, body: onnx.ModelProto) -> onnx.ModelProto:
    front = onnx.compose.add_prefix(front, "prepare.", rename_inputs=False)
    front.ir_version = body.ir_version
    return onnx.compose.merge_models(front, body, [("prepare.pixels", "pixels")], name="app", doc_string="")


@torch.no_grad()
def _check(whole: Any, front: Any, answer: _Answer) -> None:
    """Both sides start from the graph's own pixels, which `preparation` has compared already."""
    for picture in _pictures(3):
        probabilities, known, embedding = whole.run(None, {"image": picture})
        expected = answer.model(torch.from_numpy(front.run(None, {"image": picture})[0]))
        shares, features = expected.logits.softmax(1)[0].numpy(), expected.features[0].numpy()
        errors = np.abs(probabilities - shares).max(), _drift(embedding, features)
        misjudged = bool(known) != bool(expected.known) and abs(float(expected.familiarity) - 0.5) > _ON_THE_LINE
        if misjudged or not all(error <= _TOLERANCE for error in errors):
            raise discarded("onnxruntime")


def _check_int8(exact: Any, rounded: Any) -> float:
    """The share of the probability that stays with its class.

    Drawn pictures are of no class, so their labels are near ties that say little, or else all the same. The overlap
    and the embedding's drift on them are close to those on photos.
    """
    overlaps, drifts = [], []
    for picture in _pictures(_INT8_PICTURES):
        before, after = (session.run(None, {"image": picture}) for session in (exact, rounded))
        overlaps.append(np.minimum(before[0], after[0]).sum())
        drifts.append(_drift(after[2], before[2]))
    agreement, drift = float(np.mean(overlaps)), float(np.mean(drifts))
    if agreement >= _LEAST_AGREEMENT and drift <= _MOST_DRIFT:
        return agreement
    raise WarpeditError(
        f"This model does not survive int8, so the export was discarded. Its agreement with float32 is {agreement:.1%} "
        f"(at least {_LEAST_AGREEMENT:.0%} is needed), and its embedding moves by {drift:.1%} (at most "
        f"{_MOST_DRIFT:.0%}). Export without --int8."
    )


def _drift(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected).clip(min=1e-12))


def _pictures(count: int) -> Iterator[np.ndarray]:
    """Heaps of coloured shapes of all sizes, whose edges and scales are like those of photos."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        size, palette = rng.integers(200, 360, 2), rng.uniform(0, 255, (4, 3))
        picture = Image.new("RGB", tuple(size.tolist()), tuple(palette[0].astype(int).tolist()))
        draw = ImageDraw.Draw(picture)
        for radius in np.sort(rng.uniform(2, 8) / rng.uniform(0.03, 1, 200))[::-1]:
            centre, reach = rng.uniform(0, size), radius * rng.uniform(0.3, 1, 2)
            colour = (rng.choice(palette) * rng.uniform(0.5, 1.2)).clip(0, 255).astype(int)
            shape = draw.ellipse if rng.random() < 0.5 else draw.rectangle
            shape([*(centre - reach), *(centre + reach)], fill=tuple(colour.tolist()))
        yield np.asarray(picture.filter(ImageFilter.GaussianBlur(0.7)))
