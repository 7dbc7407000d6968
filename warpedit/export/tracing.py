"""From a torch module to an ONNX graph, and the export that is that graph alone."""

import json
import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnxruntime
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from warpedit.encoders.text import TextBackbone
from warpedit.encoders.tokens import probe_sentences
from warpedit.errors import WarpeditError
from warpedit.export.shipment import Model, Shipment
from warpedit.runtime import EXACT_FLAGS

OPSET = 18  # the first whose Resize can antialias
_ONE_AT_A_TIME = threading.Lock()  # the exporter keeps its state in globals


def trace(module: nn.Module, inputs: dict[str, Tensor], outputs: list[str], free: tuple[int, ...] = ()) -> Any:
    """`module` as a `torch.onnx.ONNXProgram`, in which the axes `free` of every input may have any size."""
    with _ONE_AT_A_TIME, EXACT_FLAGS, _quiet_exporter():
        try:
            program = torch.onnx.export(
                module.eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=[dict.fromkeys(free, torch.export.Dim.DYNAMIC) for _ in inputs] if free else None,
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise WarpeditError(f"torch cannot write this model as ONNX: {cause}\nUse --format stock.") from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program


def open_session(model: Path | bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def write_config(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """Write config.json, and return it as a model's metadata, so that the .onnx file is of use alone."""
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    return {key: json.dumps(value) for key, value in config.items()}


class _Logits(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.backbone, self.head = model.backbone, model.head

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.backbone(pixels))


class _TextLogits(_Logits):
    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(cast(TextBackbone, self.backbone).from_onnx_inputs(input_ids, attention_mask))


def write_onnx(shipment: Shipment, folder: Path) -> None:
    config = {
        "label_names": shipment.names,
        "preprocessing": shipment.backbone.preprocessing(),
        "warpedit": shipment.notes | {"format": "onnx"},
    }
    backbone = shipment.backbone
    if isinstance(backbone, TextBackbone):
        program = trace(_TextLogits(shipment.own_copy()), backbone.onnx_inputs(backbone.probe(2)), ["logits"], (0, 1))
        backbone.write_tokenizer(folder)
        encoded = Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(probe_sentences(3))
        ids, mask = np.array([[one.ids for one in encoded], [one.attention_mask for one in encoded]], np.int64)
        probe = {"input_ids": ids, "attention_mask": mask}
    else:
        program = trace(_Logits(shipment.own_copy()), {"pixel_values": backbone.probe(2)}, ["logits"], (0,))
        probe = {"pixel_values": backbone.probe(3).numpy()}
    program.model.metadata_props.update(write_config(folder, config))
    program.save(folder / "model.onnx")
    (logits,) = open_session(folder / "model.onnx").run(None, probe)
    shipment.compare(torch.from_numpy(logits), "onnxruntime")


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
