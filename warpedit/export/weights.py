"""The number formats of an app export's weights: float32 throughout, or integers in the file."""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_SMALLEST = 256  # values; the scales and nodes of a smaller tensor would take more room than they save
_LARGEST = 1e6  # a tensor that passes it is an attention mask, not a weight
_SIZE_RATIO = 0.285


def to_float32(graph: onnx.GraphProto) -> set[str]:
    """Replace float64, which browsers and accelerators lack. Returns the names of the weights that had it."""
    doubles = {tensor.name for tensor in graph.initializer if tensor.data_type == TensorProto.DOUBLE}
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        if tensor.data_type == TensorProto.DOUBLE:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.DOUBLE:
            attribute.i = TensorProto.FLOAT
    for value in (*graph.value_info, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.DOUBLE:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    return doubles


def quantise(graph: onnx.GraphProto, delicate: Collection[str]) -> None:
    """Store each weight as integers with a scale a channel, which the runtime multiplies out once, on loading.

    Activations stay in float32: their ranges could only be set from photos, and a workspace keeps none. Rounding
    hurts most in small tensors (the stem, depthwise filters, the head), so the `delicate` get 16 bits, and then
    the smallest do for as long as the file stays within `_SIZE_RATIO` of its size.
    """
    limit = _SIZE_RATIO * graph.ByteSize()
    weights = []
    for tensor in [tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT]:
        name = tensor.name
        weight = numpy_helper.to_array(tensor)
        if weight.size >= _SMALLEST and weight.squeeze().ndim > 1 and np.abs(weight).max() < _LARGEST:
            tensor.name = f"{name}.whole"
            scale = graph.initializer.add(name=f"{name}.scale")
            # Not DequantizeLinear, which onnxruntime would run again for every photo.
            graph.node.insert(0, helper.make_node("Mul", [f"{name}.float", scale.name], [name]))
            graph.node.insert(0, helper.make_node("Cast", [tensor.name], [f"{name}.float"], to=TensorProto.FLOAT))
            _store(weight, np.int8, tensor, scale)
            weights.append((name in delicate, weight, tensor, scale))
    room = limit - graph.ByteSize()
    for is_delicate, weight, tensor, scale in sorted(weights, key=lambda one: (not one[0], one[1].size)):
        room -= weight.size
        if room >= 0 or is_delicate:
            _store(weight, np.int16, tensor, scale)


def _store(weight: np.ndarray, dtype: type[np.signedinteger], whole: TensorProto, scale: TensorProto) -> None:
    """Scales go by row or by column, whichever gives the finer steps, because MatMul's weights are transposed."""
    axes = [axis for axis, length in enumerate(weight.shape) if length > 1][:2]
    others = [tuple(set(range(weight.ndim)) - {axis}) for axis in axes]
    peaks = [np.abs(weight).max(one, keepdims=True).clip(min=1e-12) for one in others]
    step = min(peaks, key=lambda peak: np.log(peak).mean()) / np.float32(np.iinfo(dtype).max)
    whole.CopyFrom(numpy_helper.from_array(np.round(weight / step).astype(dtype), whole.name))
    scale.CopyFrom(numpy_helper.from_array(step, scale.name))
