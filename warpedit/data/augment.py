"""Varied views of a photo. They depend on its content alone, so the same photo always counts the same."""

import math
import random
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

_ENHANCERS = ((ImageEnhance.Brightness, 0.4), (ImageEnhance.Contrast, 0.4), (ImageEnhance.Color, 0.2))
# Below this short side, a crop is mostly blur and unlike any photo that the model will see.
_THUMBNAIL = 64


def views_of(image: Image.Image, views: Sequence[int], key: str, size: int) -> Iterator[Image.Image]:
    """View 0 is the photo itself; odd views are close crops and even ones wide crops, both relit.

    A thumbnail is shifted instead of cropped. One view in four is mirrored: enough to help, and few enough that
    mirror-image classes stay apart. `size` is the model's input size, and `key` seeds the draws.
    """
    small = None
    for view in views:
        if view == 0:
            yield image
            continue
        if small is None:
            small = image.reduce(max(1, min(image.size) // (2 * size)))
        draw = random.Random(f"{key}/{view}")
        if min(image.size) < _THUMBNAIL:
            crop = _shifted(image, draw)
        else:
            crop = _cropped(small, draw.uniform(0.3, 0.7) if view % 2 else draw.uniform(0.7, 1), size, draw)
        for enhancer, reach in _ENHANCERS:
            crop = enhancer(crop).enhance(draw.uniform(1 - reach, 1 + reach))
        yield ImageOps.mirror(crop) if view % 4 == 2 else crop


def _cropped(image: Image.Image, area: float, size: int, draw: random.Random) -> Image.Image:
    side = min(image.size) * math.sqrt(area)
    left, top = (draw.uniform(0, length - side) for length in image.size)
    box = (left, top, min(left + side, image.width), min(top + side, image.height))
    return image.resize((size, size), Image.Resampling.BICUBIC, box)


def _shifted(image: Image.Image, draw: random.Random) -> Image.Image:
    """Moved by up to an eighth of its short side, with its edges reflected into the gap."""
    reach = min(image.size) // 8
    padded = np.pad(np.asarray(image), ((reach, reach), (reach, reach), (0, 0)), "reflect")
    left = draw.randint(0, 2 * reach)
    top = draw.randint(0, 2 * reach)
    return Image.fromarray(padded[top : top + image.height, left : left + image.width])
