"""NumPy arrays and tensors as images. Tensors are known by their methods, so torch is never imported."""

from typing import Any

import numpy as np
from PIL import Image

from warpedit.errors import WarpeditError

_CHANNELS = (1, 3, 4)
_ROUNDING = 1e-3


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "__array__") and not isinstance(value, (str, bytes))


def holds_many(array: Any) -> bool:
    """Whether it is a batch of images, or a column of paths or other objects."""
    return len(array.shape) == 4 or (len(array.shape) == 1 and getattr(array.dtype, "kind", "") in ("O", "U", "T"))


def array_image(array: Any) -> Image.Image:
    """From (height, width), (height, width, channels) or (channels, height, width), in RGB order."""
    is_tensor = hasattr(array, "detach")
    if is_tensor:
        array = array.detach().cpu()
        array = (array.float() if array.is_floating_point() else array).numpy()
    values = np.asarray(array)
    if values.ndim == 3 and values.shape[0] in _CHANNELS and (is_tensor or values.shape[2] not in _CHANNELS):
        values = values.transpose(1, 2, 0)
    if not values.size or not (values.ndim == 2 or (values.ndim == 3 and values.shape[2] in _CHANNELS)):
        raise WarpeditError(
            f"an array of shape {values.shape} is not an image; give (height, width), or put 1, 3 or 4 channels "
            "first or last, after the batch's axis if there is one"
        )
    if values.ndim == 3 and values.shape[2] == 1:
        values = values[:, :, 0]
    return Image.fromarray(np.ascontiguousarray(_eight_bit(values)))


def white_level(values: np.ndarray) -> int:
    """The value of white among 16-bit samples. Cameras and scanners store 8, 10 or 12 bits in them, unscaled."""
    brightest = values.max()
    if brightest > 4095 or not (values % 257).any():  # multiples of 257 are 8 bits that were scaled up
        return 65535
    return next(white for white in (255, 1023, 4095) if brightest <= white)


def _eight_bit(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind not in "biuf":
        raise WarpeditError(f"an array of {values.dtype} is not an image; give uint8")
    low, high = float(values.min()), float(values.max())
    if values.dtype == np.uint16:
        white = white_level(values)
    elif values.dtype.kind in "bf" and low >= -_ROUNDING and high <= 1 + _ROUNDING:
        white = 1
    elif low >= 0 and high <= 255 and not (values % 1).any():
        white = 255
    else:
        raise WarpeditError(
            f"its values run from {low:g} to {high:g}; give uint8 pixels or floats from 0 to 1, not normalised ones"
        )
    return (values.astype(np.float32) * (255 / white)).round().astype(np.uint8)
