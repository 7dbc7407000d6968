"""Varied views of a photo. They depend on its content alone, so the same photo always counts the same."""

import math
import random
from collections.abc import Iterator, Sequence

from PIL import Image, ImageEnhance, ImageOps

_ENHANCERS = ((ImageEnhance.Brightness, 0.4), (ImageEnhance.Contrast, 0.4), (ImageEnhance.Color, 0.2))


def views_of(image: Image.Image, views: Sequence[int], key: str, size: int) -> Iterator[Image.Image]:
    """View 0 is the photo itself; odd views are close crops and even ones wide crops, both relit.

    One view in four is mirrored: enough to help, and few enough that mirror-image classes stay apart.
    `size` is the model's input size, and `key` seeds the draws.
    """
    small = None
    for view in views:
        if view == 0:
            yield image
            continue
        if small is None:
            small = image.reduce(max(1, min(image.size) // (2 * size)))
        draw = random.Random(f"{key}/{view}")
        side = min(small.size) * math.sqrt(draw.uniform(0.3, 0.7) if view % 2 else draw.uniform(0.7, 1))
        left, top = (draw.uniform(0, length - side) for length in small.size)
        box = (left, top, min(left + side, small.width), min(top + side, small.height))
        crop = small.resize((size, size), Image.Resampling.BICUBIC, box)
        for enhancer, reach in _ENHANCERS:
            crop = enhancer(crop).enhance(draw.uniform(1 - reach, 1 + reach))
        yield ImageOps.mirror(crop) if view % 4 == 2 else crop
