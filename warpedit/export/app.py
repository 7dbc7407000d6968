"""The app export: one ONNX file from a photo's raw pixels to its embedding and the answer."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from PIL import Image, ImageDraw, ImageFilter
from torch import Tensor, nn

from warpedit.catalogue.examples import unit
from warpedit.errors import WarpeditError
from warpedit.export.pixels import preparation
from warpedit.export.shipment import Model, Shipment, discarded, own_copy, relative_error
from warpedit.export.tracing import open_session, trace, write_config
from warpedit.export.weights import quantise, to_float32

_TOLERANCE = 1e-3  # the gkeal head is in float32 here, and in float64 in `predict`
_ON_THE_LINE = 0.01  # of familiarity, within which rounding may move it, and so turn `known`
_INT8_PICTURES = 32
_LEAST_AGREEMENT = 0.9
_MOST_DRIFT = 0.15


class _Answer(nn.Module):
    outputs = ("probabilities", "known", "embedding", "familiarity")

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        found = self.model(pixels)
        return found.logits.softmax(1)[0], found.known[0], found.features[0], found.familiarity[0]


class _Embedding(nn.Module):
    outputs = ("embedding",)

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return (self.backbone(pixels)[0],)


def write_app(shipment: Shipment, folder: Path, int8: bool) -> dict[str, Any]:
    """Write model.onnx and config.json. With `int8`, returns how it compares with the float32 model."""
    module: _Answer | _Embedding = _Answer(shipment.model) if shipment.names else _Embedding(shipment.backbone)
    module = own_copy(module)
    front = preparation(shipment.backbone.prepare)
    body = trace(module, {"pixels": shipment.backbone.probe(1)}, list(module.outputs)).model_proto
    delicate = to_float32(body.graph)
    model = _joined(front, body)
    exact = open_session(model.SerializeToString())
    _check(exact, open_session(front.SerializeToString()), module)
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
def _check(whole: Any, front: Any, module: _Answer | _Embedding) -> None:
    """Both sides start from the graph's own pixels, which `preparation` has compared already."""
    for picture in _pictures(3):
        (pixels,) = front.run(None, {"image": picture})
        tensors = module(torch.from_numpy(pixels))
        expected = {name: tensor.numpy() for name, tensor in zip(module.outputs, tensors, strict=True)}
        if not _agree(_run(whole, picture), expected):
            raise discarded("onnxruntime")


def _agree(found: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> bool:
    if not relative_error(found["embedding"], expected["embedding"]) <= _TOLERANCE:
        return False
    if "probabilities" not in expected:
        return True
    return bool(
        np.abs(found["probabilities"] - expected["probabilities"]).max() <= _TOLERANCE
        and abs(found["familiarity"] - expected["familiarity"]) <= _ON_THE_LINE
        and (found["known"] == expected["known"] or abs(expected["familiarity"] - 0.5) <= _ON_THE_LINE)
    )


def _check_int8(exact: Any, rounded: Any) -> float:
    """The share of the probability that stays with its class or, with no classes, the cosine of the embeddings.

    Drawn pictures are of no class, so their labels are near ties that say little, or else all the same. The overlap
    and the embedding's drift on them are close to those on photos.
    """
    overlaps = []
    drifts = []
    for picture in _pictures(_INT8_PICTURES):
        before = _run(exact, picture)
        after = _run(rounded, picture)
        drifts.append(relative_error(after["embedding"], before["embedding"]))
        if "probabilities" in before:
            overlaps.append(np.minimum(before["probabilities"], after["probabilities"]).sum())
        else:
            overlaps.append(unit(before["embedding"]) @ unit(after["embedding"]))
    agreement = float(np.mean(overlaps))
    drift = float(np.mean(drifts))
    if agreement >= _LEAST_AGREEMENT and drift <= _MOST_DRIFT:
        return agreement
    raise WarpeditError(
        f"This model does not survive int8, so the export was discarded. Its agreement with float32 is {agreement:.1%} "
        f"(at least {_LEAST_AGREEMENT:.0%} is needed), and its embedding moves by {drift:.1%} (at most "
        f"{_MOST_DRIFT:.0%}). Export without `int8`."
    )


def _run(session: Any, picture: np.ndarray) -> dict[str, np.ndarray]:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, {"image": picture}), strict=True))


def _pictures(count: int) -> Iterator[np.ndarray]:
    """Heaps of coloured shapes of all sizes, whose edges and scales are like those of photos."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        size = rng.integers(200, 360, 2)
        palette = rng.uniform(0, 255, (4, 3))
        picture = Image.new("RGB", tuple(size.tolist()), tuple(palette[0].astype(int).tolist()))
        draw = ImageDraw.Draw(picture)
        for radius in np.sort(rng.uniform(2, 8) / rng.uniform(0.03, 1, 200))[::-1]:
            centre = rng.uniform(0, size)
            reach = radius * rng.uniform(0.3, 1, 2)
            colour = (rng.choice(palette) * rng.uniform(0.5, 1.2)).clip(0, 255).astype(int)
            shape = draw.ellipse if rng.random() < 0.5 else draw.rectangle
            shape([*(centre - reach), *(centre + reach)], fill=tuple(colour.tolist()))
        yield np.asarray(picture.filter(ImageFilter.GaussianBlur(0.7)))
