"""A backbone's `prepare` as an ONNX graph: resize, crop or pad about the centre, and normalise.

Libraries spell these steps in many ways, and some processors apply sizes that their settings never state. So the
steps are measured from what `prepare` does to test pictures, and the graph is kept only if it then does the same.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import onnx
from PIL import Image
from torch import Tensor

from warpedit.errors import WarpeditError
from warpedit.export.tracing import OPSET, open_session

Prepare = Callable[[Image.Image], Tensor]
Size = tuple[int, int]  # height, width

_TOLERANCE = 1.0  # in grey levels, on average, over pictures of noise
_WIDE = (512, 1024)
_TALL = (1024, 512)
_FILTERS = (  # Pillow's bicubic, bilinear and nearest
    'mode = "cubic", antialias = 1, cubic_coeff_a = -0.5, exclude_outside = 1',
    'mode = "linear", antialias = 1, exclude_outside = 1',
    'mode = "nearest", nearest_mode = "round_prefer_ceil"',
)


@dataclass(frozen=True)
class _Colours:
    """A pixel becomes `rgb @ matrix + offset`, and padding becomes `fill`."""

    matrix: np.ndarray
    offset: np.ndarray
    fill: np.ndarray


@dataclass(frozen=True)
class _Framing:
    """The photo is stretched to `box`, or scaled until it covers it or just fits in it."""

    mode: str  # "stretch", "cover" or "fit"
    box: Size
    resampling: str
    size_rounding: str  # the ONNX operator
    crop_rounding: str


def preparation(prepare: Prepare) -> onnx.ModelProto:
    """The graph from `image`, uint8 (height, width, 3), to `pixels`, float32 (1, 3, height, width)."""
    crop = _prepared(prepare, _noise(_WIDE)).shape[:2]
    colours = _colours(prepare)
    expected = cache(lambda size: _prepared(prepare, _noise(size)))

    def matches(session: Any, size: Size) -> bool:
        found = session.run(None, {"image": _noise(size)})[0][0].transpose(1, 2, 0)
        allowed = _TOLERANCE * np.abs(colours.matrix).max()
        return found.shape == expected(size).shape and np.abs(found - expected(size)).mean() <= allowed

    for framing in _framings(prepare, crop):
        graph = _graph(framing, crop, colours)
        session = open_session(graph.SerializeToString())
        height, width = framing.box
        # Between them, these four tell the ways of rounding a size and a margin apart.
        awkward = [(2 * height, 2 * width + extra) for extra in (1, 3, 5, 7)]
        if all(matches(session, size) for size in ((23, 31), (467, 290), *awkward)):
            return graph
    raise WarpeditError(
        "The app export can resize (bicubic, bilinear or nearest), crop about the centre and normalise, and this "
        "model's preprocessing does something else. Use `format='onnx'`, and prepare the photos yourself."
    )


def _noise(size: Size) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (*size, 3), dtype=np.uint8)


def _prepared(prepare: Prepare, picture: np.ndarray) -> np.ndarray:
    return prepare(Image.fromarray(picture)).permute(1, 2, 0).numpy()


def _colours(prepare: Prepare) -> _Colours:
    flat = [_prepared(prepare, np.full((8, 32, 3), rgb, np.uint8)) for rgb in ((0, 0, 0), *255 * np.eye(3))]
    black, *primaries = (one[one.shape[0] // 2, one.shape[1] // 2] for one in flat)
    return _Colours((np.stack(primaries) - black) / 255, black, fill=flat[0][0, 0])


def _resized(prepare: Prepare, size: Size, axis: int) -> int:
    """The length along `axis` of a picture of `size` after its resize, from the width of a band across its middle."""
    plain = np.full((*size, 3), 64, np.uint8)  # greys, so that no overshoot is clipped
    length = size[axis]
    banded = plain.copy()
    banded.swapaxes(0, axis)[length * 7 // 16 : length * 9 // 16] = 192
    bright, dark, band = (_prepared(prepare, one).sum(2).swapaxes(0, axis) for one in (plain + 128, plain, banded))
    middle = (len(band) // 2, band.shape[1] // 2)
    return max(1, round(8 * float((band - dark)[:, middle[1]].sum() / (bright - dark)[middle])))


def _framings(prepare: Prepare, crop: Size) -> list[_Framing]:
    """Every framing that could give the measured sizes, the most usual first."""
    short = (_resized(prepare, _WIDE, 0), _resized(prepare, _TALL, 1))
    long = (_resized(prepare, _TALL, 0), _resized(prepare, _WIDE, 1))
    # Nearest-neighbour resizing moves the band's edges to whole pixels, so the crop's own size is tried as well.
    boxes = (("cover", short), ("stretch", short), ("fit", long), ("cover", crop), ("stretch", crop))
    roundings = ("Floor", "Round")
    choices = product(dict.fromkeys(boxes), _FILTERS, roundings, roundings)
    return [_Framing(mode, box, resampling, size, margin) for (mode, box), resampling, size, margin in choices]


def _graph(framing: _Framing, crop: Size, colours: _Colours) -> onnx.ModelProto:
    scaled = f"""
        ratios = Div(sides, box)
        leading = {"ArgMin" if framing.mode == "cover" else "ArgMax"}(ratios)
        wanted = Gather(box, leading)
        actual = Gather(sides, leading)
        enlarged = Mul(sides, wanted)
        exact = Div(enlarged, actual)
        rounded = {framing.size_rounding}(exact)
        size = Max(rounded, one)"""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": {OPSET}]>
        prepare (uint8[height, width, 3] image) => (float[1, 3, {crop[0]}, {crop[1]}] pixels) {{
            shape = Shape<end = 2>(image)
            sides = Cast<to = 1>(shape)
            {"size = Identity(box)" if framing.mode == "stretch" else scaled}
            whole_size = Cast<to = 7>(size)
            sizes = Concat<axis = 0>(outer, whole_size, channels)
            batch = Unsqueeze(image, first)
            resized = Resize<{framing.resampling}>(batch, , , sizes)

            excess = Sub(size, crop)
            half = Div(excess, two)
            margin = {framing.crop_rounding}(half)
            corner = Relu(margin)
            starts = Cast<to = 7>(corner)
            ends = Add(starts, whole_crop)
            cropped = Slice(resized, starts, ends, plane)

            values = Cast<to = 1>(cropped)
            mixed = MatMul(values, matrix)
            unfilled = Add(mixed, offset_less_fill)
            shortfall = Sub(crop, size)
            lacking = Relu(shortfall)
            half_lacking = Div(lacking, two)
            before = Floor(half_lacking)
            after = Ceil(half_lacking)
            borders = Concat<axis = 0>(before, after)
            whole_borders = Cast<to = 7>(borders)
            padded = Pad(unfilled, whole_borders, , plane)
            filled = Add(padded, fill)
            planar = Transpose<perm = [0, 3, 1, 2]>(filled)
            pixels = Reshape(planar, pixels_shape)
        }}""")
    floats = {"box": framing.box, "crop": crop, "one": 1, "two": 2, "matrix": colours.matrix, "fill": colours.fill}
    floats["offset_less_fill"] = colours.offset - colours.fill
    whole = {"first": [0], "outer": [1], "channels": [3], "plane": [1, 2], "whole_crop": crop}
    whole["pixels_shape"] = [1, 3, *crop]
    used = {name for node in model.graph.node for name in node.input}
    for constants, dtype in ((floats, np.float32), (whole, np.int64)):
        for name in sorted(constants.keys() & used):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(constants[name], dtype), name))
    return model
