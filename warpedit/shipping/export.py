"""Exports. Each is loaded again by the library that will serve it, and compared, before it is kept."""

import copy
import json
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from warpedit.backbones.backbone import Backbone
from warpedit.backbones.loading import read_stock
from warpedit.classifier.classifier import Classifier
from warpedit.errors import WarpeditError

_TOLERANCE = 1e-4  # on probabilities


@dataclass(frozen=True)
class Shipment:
    """Everything that an export holds."""

    classifier: Classifier
    names: list[str]
    notes: dict[str, Any]

    @property
    def backbone(self) -> Backbone:
        return self.classifier.backbone

    @torch.no_grad()
    def compare(self, logits: Tensor, library: str) -> None:
        """Refuse `logits` unless they are this model's on as many probe pictures."""
        expected = self.on_cpu()(self.backbone.probe(len(logits)))
        if logits.shape == expected.shape and (
            len(self.names) == 1 or (logits.softmax(1) - expected.softmax(1)).abs().max() <= _TOLERANCE
        ):
            return
        raise WarpeditError(f"The export does not give this model's answers in {library}, so it was discarded.")

    def on_cpu(self) -> nn.Module:
        here = next(self.backbone.parameters()).device.type == "cpu"
        return nn.Sequential(self.backbone if here else copy.deepcopy(self.backbone).cpu(), self.classifier.head).eval()


def write_stock(shipment: Shipment, folder: Path) -> None:
    if not isinstance(shipment.classifier.head, nn.Linear):
        raise WarpeditError(
            "The gkeal head is a kernel machine, which no stock model can hold. Export with --format onnx, "
            "or start a workspace with --head whitened."
        )
    weight, bias = shipment.classifier.head.weight.detach(), shipment.classifier.head.bias.detach()
    if len(weight) == 1:  # the pipeline takes the sigmoid of a lone logit, and a lone class is certain
        weight, bias = torch.zeros_like(weight), torch.full_like(bias, 20)
    shipment.backbone.write_stock(folder, weight, bias, shipment.names, shipment.notes | {"format": "stock"})
    stock = read_stock(folder)
    with torch.no_grad():
        shipment.compare(stock.logits(stock.probe(3)), stock.library)
    if stock.labels != shipment.names:
        raise WarpeditError(f"The export's label names did not survive loading in {stock.library}.")


def write_onnx(shipment: Shipment, folder: Path) -> None:
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise WarpeditError('ONNX export needs an extra. In the checkout, run: pip install ".[onnx]"') from error
    config = {
        "label_names": shipment.names,
        "preprocessing": shipment.backbone.preprocessing(),
        "warpedit": shipment.notes | {"format": "onnx"},
    }
    with _quiet_exporter():
        program = torch.onnx.export(
            shipment.on_cpu(),
            (shipment.backbone.probe(2),),
            input_names=["pixel_values"],
            output_names=["logits"],
            dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props.update({key: json.dumps(value) for key, value in config.items()})
    program.save(folder / "model.onnx")
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {"pixel_values": shipment.backbone.probe(3).numpy()})
    shipment.compare(torch.from_numpy(logits), "onnxruntime")


WRITERS = {"stock": write_stock, "onnx": write_onnx}


def export(
    shipment: Shipment, out: str | os.PathLike[str], kind: str, write_card: Callable[[Path], None], int8: bool = False
) -> dict[str, Any]:
    """Write the export with its card, and say what was written."""
    if kind not in WRITERS:
        raise WarpeditError(f"There is no export format {kind!r}. Choose {' or '.join(WRITERS)}.")
    if int8:
        raise WarpeditError(f"--int8 does not apply to --format {kind}.")
    with staged(out, kind) as folder:
        WRITERS[kind](shipment, folder)
        write_card(folder)
    return {"path": os.fspath(out), "format": kind}


@contextmanager
def staged(out: str | os.PathLike[str], kind: str) -> Iterator[Path]:
    """A folder to write into, whose files move to `out` only if the block succeeds.

    `out` may be new, empty or an earlier export of this kind. An ONNX export may also be one `.onnx` file.
    """
    target = Path(out).expanduser().absolute()
    single = kind == "onnx" and target.suffix == ".onnx" and not target.is_dir()
    if not single and target.exists() and not (target.is_dir() and _replaceable(target, kind)):
        raise WarpeditError(f"{out} exists and is not an earlier {kind} export. Choose a new or empty folder.")
    home = target if target.is_dir() else target.parent  # on the same file system, so that moves are renames
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".warpedit-", dir=home) as scratch:
        folder = Path(scratch) / "export"
        folder.mkdir()
        yield folder
        for file in folder.iterdir():  # safetensors writes owner-only files, which a server could not read
            file.chmod(folder.stat().st_mode & 0o666)
        if single:
            (folder / "model.onnx").replace(target)
        elif target.is_dir():
            for file in sorted(folder.iterdir()):
                file.replace(target / file.name)
        else:
            folder.replace(target)


def _replaceable(folder: Path, kind: str) -> bool:
    try:
        return json.loads((folder / "config.json").read_bytes())["warpedit"]["format"] == kind
    except (OSError, ValueError, KeyError, TypeError):
        return all(entry.name.startswith(".") for entry in folder.iterdir())


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    exporter = logging.getLogger("torch.onnx")
    level = exporter.level
    exporter.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        exporter.setLevel(level)
