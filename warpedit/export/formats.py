"""Exports. Each is loaded again by the library that will serve it, and compared, before it is kept."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from warpedit.encoders.loading import read_stock
from warpedit.errors import WarpeditError
from warpedit.export.shipment import Shipment
from warpedit.export.staging import is_single_file, staged

FORMATS = ("stock", "onnx", "app")
MAX_ONNX_FILE_BYTES = 3 * 2**29  # of weights; past it, torch's exporter moves them to a second file


def export(
    shipment: Shipment, out: str | os.PathLike[str], kind: str, write_card: Callable[[Path], None], int8: bool = False
) -> dict[str, Any]:
    """Write the export with its card, and say what was written."""
    single = is_single_file(out, kind)
    _refuse_early(shipment, kind, int8, single)
    if (single or kind == "app") and shipment.size > MAX_ONNX_FILE_BYTES:
        raise _too_large(shipment.size)
    found = {}
    with staged(out, kind) as folder:
        if kind == "stock":
            write_stock(shipment, folder)
        elif kind == "onnx":
            from warpedit.export.tracing import write_onnx

            write_onnx(shipment, folder)
            if single and (spilled := folder / "model.onnx.data").exists():  # folded constants can add to the weights
                raise _too_large(spilled.stat().st_size)
        else:
            from warpedit.export.app import write_app

            found = write_app(shipment, folder, int8)
        write_card(folder)
    return {"path": os.fspath(out), "format": kind} | found


def write_stock(shipment: Shipment, folder: Path) -> None:
    if not isinstance(shipment.model.head, nn.Linear):
        raise WarpeditError(
            'The gkeal head is a kernel machine, which no stock model can hold. Export with `format="onnx"`, '
            'or start a workspace with `head="whitened"`.'
        )
    weight = shipment.model.head.weight.detach()
    bias = shipment.model.head.bias.detach()
    if len(weight) == 1:  # the pipeline takes the sigmoid of a lone logit, and a lone class is certain
        weight = torch.zeros_like(weight)
        bias = torch.full_like(bias, 20)
    shipment.backbone.write_stock(folder, weight, bias, shipment.names, shipment.notes | {"format": "stock"})
    stock = read_stock(folder)
    with torch.no_grad():
        shipment.compare(stock.logits(stock.probe(3)), stock.library)
    if stock.labels != shipment.names:
        raise WarpeditError(f"The export's label names did not survive loading in {stock.library}.")


def _refuse_early(shipment: Shipment, kind: str, int8: bool, single: bool) -> None:
    if kind not in FORMATS:
        raise WarpeditError(f"There is no export format {kind!r}. Choose {' or '.join(FORMATS)}.")
    if int8 and kind != "app":
        raise WarpeditError(f'`int8` does not apply to `format="{kind}"`. Use it with `format="app"`.')
    if kind == "stock" and not shipment.names:
        raise WarpeditError('There are no classes yet. Add some first, or export the encoder with `format="onnx"`.')
    if kind == "app" and shipment.backbone.kind != "image":
        raise WarpeditError(
            '`format="app"` takes the pixels of a photo, and this model reads text. Use `format="onnx"`, which comes '
            "with its tokenizer."
        )
    if single and shipment.backbone.kind != "image":
        raise WarpeditError("A model of text needs its tokenizer beside it. Export to a folder, not to one .onnx file.")
    if kind != "stock" and not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise WarpeditError('ONNX export needs an extra. In the checkout, run: pip install ".[onnx]"')


def _too_large(size: int) -> WarpeditError:
    return WarpeditError(
        f"This model's weights take {size / 2**30:.2f} GiB, and one .onnx file may hold "
        f"{MAX_ONNX_FILE_BYTES / 2**30:g} GiB. "
        'Export to a folder with `format="onnx"`, which puts them in a second file.'
    )
