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

from warpedit.encoders.backbone import Backbone
from warpedit.encoders.text import TextBackbone
from warpedit.encoders.tokens import probe_sentences
from warpedit.errors import WarpeditError
from warpedit.export.shipment import Shipment, discarded, own_copy, relative_error
from warpedit.runtime import EXACT_FLAGS

OPSET = 18  # the first whose Resize can antialias
_EMBEDDING_TOLERANCE = 1e-3  # of its length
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
            raise WarpeditError(f'torch cannot write this model as ONNX: {cause}\nUse `format="stock"`.') from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
        for value in node.outputs:
            if value.name in outputs and not value.is_graph_output():  # an nn.Embedding's is "embedding" too
                value.name = f"inner.{value.name}"
    return program


def open_session(model: Path | bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def write_config(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """Write config.json, and return it as a model's metadata, so that the .onnx file is of use alone."""
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    return {key: json.dumps(value) for key, value in config.items()}


class _FromPixels(nn.Module):
    def __init__(self, backbone: Backbone, head: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.backbone(pixels))


class _FromTokens(_FromPixels):
    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(cast(TextBackbone, self.backbone).from_onnx_inputs(input_ids, attention_mask))


def write_onnx(shipment: Shipment, folder: Path) -> None:
    """Write model.onnx, config.json and any tokenizer. It gives `logits`, or `embedding` if there are no classes."""
    backbone = shipment.backbone
    head = shipment.model.head if shipment.names else nn.Identity()
    outputs = ["logits" if shipment.names else "embedding"]
    if isinstance(backbone, TextBackbone):
        module: _FromPixels = own_copy(_FromTokens(backbone, head))
        program = trace(module, backbone.onnx_inputs(backbone.probe(2)), outputs, (0, 1))
        backbone.write_tokenizer(folder)
        encoded = Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(probe_sentences(3))
        probe = {
            "input_ids": np.array([one.ids for one in encoded], np.int64),
            "attention_mask": np.array([one.attention_mask for one in encoded], np.int64),
        }
    else:
        module = own_copy(_FromPixels(backbone, head))
        program = trace(module, {"pixel_values": backbone.probe(2)}, outputs, (0,))
        probe = {"pixel_values": backbone.probe(3).numpy()}
    config = {
        "label_names": shipment.names,
        "preprocessing": backbone.preprocessing(),
        "warpedit": shipment.notes | {"format": "onnx"},
    }
    program.model.metadata_props.update(write_config(folder, config))
    program.save(folder / "model.onnx")

    (found,) = open_session(folder / "model.onnx").run(None, probe)
    if shipment.names:
        shipment.compare(torch.from_numpy(found), "onnxruntime")
    elif not relative_error(found, module.backbone(backbone.probe(3)).detach().numpy()) <= _EMBEDDING_TOLERANCE:
        raise discarded("onnxruntime")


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
