"""The one image reader: training, evaluation and prediction all see a photo through `open_image`."""

import hashlib
import io
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from warpedit.errors import WarpeditError
from warpedit.limits import MAX_ASPECT_RATIO, MAX_PIXELS

pillow_heif.register_heif_opener()

# Only raster formats: Pillow hands some others, such as EPS, to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
# Pillow opens several of these as TIFF and returns the embedded thumbnail.
RAW_SUFFIXES = frozenset({".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"})
_TOO_LARGE = f"past the limit of {MAX_PIXELS // 10**6} megapixels; scale it down"


class UnreadableImage(WarpeditError):
    """Its message is the reason alone; the caller adds which photo it is."""


def open_image(source: Any, origin: str = "An image") -> Image.Image:
    """A path, bytes, PIL image or dataset cell as an upright 8-bit RGB image on white."""
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path")
    if isinstance(source, (str, os.PathLike)) and Path(source).suffix.lower() in RAW_SUFFIXES:
        raise UnreadableImage("camera RAW files are not supported; export it as JPEG")
    if not isinstance(source, (str, os.PathLike, bytes, Image.Image)):
        raise UnreadableImage(f"expected a path, bytes or a PIL image, not {type(source).__name__}")
    try:
        if isinstance(source, Image.Image):
            return _decoded(source)
        with _opened(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            return _decoded(image)
    except UnreadableImage:
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImage(_TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise UnreadableImage("it is empty, damaged or not in a supported image format") from error
    except Exception as error:  # each decoder reports damage with its own exception type
        raise UnreadableImage(getattr(error, "strerror", None) or str(error).strip()) from error


def looks_like_image(path: Path) -> bool:
    """Whether a file with an unfamiliar name starts like an image."""
    try:
        _opened(path).close()
    except UnidentifiedImageError:
        return False
    except Exception:  # it has an image's signature, or cannot be opened: `open_image` will say why
        return True
    return True


def content_hash(image: Image.Image) -> str:
    """Identifies the picture, whatever its file name, container or metadata."""
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update(image.tobytes())
    return digest.hexdigest()[:24]


def _opened(file: Any) -> Image.Image:
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return Image.open(file, formats=_FORMATS)


def _decoded(image: Image.Image) -> Image.Image:
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise UnreadableImage(f"{width} × {height} is {_TOO_LARGE}")
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise UnreadableImage(f"{width} × {height} is past the limit of {MAX_ASPECT_RATIO}:1; crop it")
    image = ImageOps.exif_transpose(image)  # a copy, without the tag, so it is never turned twice
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        srgb = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale a deep grey image; `convert` would clip it to white."""
    values = np.asarray(image, dtype=np.float32)
    white = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise UnreadableImage(f"its values lie outside 0 to {white}; save it with 8 or 16 bits a channel")
    grey = (values * (255 / white)).round().astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
