"""The one image reader: training, evaluation and prediction all see a photo through `open_image`."""

import hashlib
import io
import logging
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from warpedit.data.files import File, contents_of, is_open_file, suffix_of
from warpedit.errors import WarpeditError
from warpedit.limits import MAX_ASPECT_RATIO, MAX_PIXELS

logger = logging.getLogger(__name__)

pillow_heif.register_heif_opener()
Image.init()  # left to the first photo, threads would race to fill the table of formats

# Only raster formats: Pillow hands some others, such as EPS, to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
# Pillow opens several of these as TIFF and returns the embedded thumbnail.
RAW_SUFFIXES = frozenset({".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"})
# A file with one of these endings is meant to be a photo, so failing to read it is an error, not a skip.
IMAGE_SUFFIXES = RAW_SUFFIXES | {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".heic", ".heif", ".hif"),
    *(".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".jp2", ".jxl"),
}
BYTES = (bytes, bytearray, memoryview)
# By EXIF orientation. `ImageOps.exif_transpose` also writes the tags back, which fails if any of them is garbled.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
FULL_WHITE = 65535
_UNDIMMED = "warpedit.undimmed"
_CHANNELS = (1, 3, 4)
_ROUNDING = 1e-3
_EMPTY_EXIF_BYTES = 20
_CALLERS_IMAGE = threading.Lock()  # a PIL image loads itself on first use, and threads may share one
_TOO_LARGE = f"past the limit of {MAX_PIXELS // 10**6} megapixels; scale it down"


class UnreadableImage(WarpeditError):
    """Its message is the reason alone; the caller adds which photo it is."""


def open_image(source: Any, origin: str = "An image", *, quiet: bool = False) -> Image.Image:
    """A path, bytes, open file, array, PIL image or dataset cell as an upright 8-bit RGB image on white.

    Metadata that has to be ignored is logged under `origin`, unless `quiet`. If the samples had 16 bits,
    `info["white"]` is the value that was taken for white.
    """
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path")
    is_path = isinstance(source, (str, os.PathLike))
    if suffix_of(os.fspath(source) if is_path else origin) in RAW_SUFFIXES and not isinstance(source, Image.Image):
        raise UnreadableImage("camera RAW files are not supported; export it as JPEG")
    if is_array(source):
        source = _array_image(source)
    elif is_open_file(source):
        source = contents_of(source)
    if not (is_path or isinstance(source, (*BYTES, Image.Image))):
        raise UnreadableImage(
            f"expected a path, bytes, an open file, an array or a PIL image, not {type(source).__name__}"
        )

    def warn(problem: str) -> None:
        if not quiet:
            logger.warning("%s: %s.", origin, problem)

    try:
        if isinstance(source, Image.Image):
            with _CALLERS_IMAGE:
                image = _upright(source, warn)
        else:
            with Image.open(source if is_path else io.BytesIO(source), formats=_FORMATS) as opened:
                image = _upright(opened, warn)
        return _rgb(image, warn)
    except UnreadableImage:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise UnreadableImage(_TOO_LARGE) from error
    except UnidentifiedImageError as error:
        raise UnreadableImage("it is empty, damaged or not in a supported image format") from error
    except Exception as error:  # each decoder reports damage with its own exception type
        raise UnreadableImage(getattr(error, "strerror", None) or str(error).strip()) from error


def looks_like_image(file: File) -> bool:
    """Whether a file with an unfamiliar name starts like an image."""
    try:
        with file.open() as stream:
            Image.open(stream, formats=_FORMATS)
    except UnidentifiedImageError:
        return False
    except Exception:  # it has an image's signature, or cannot be opened: `open_image` will say why
        return True
    return True


def content_hash(image: Image.Image) -> str:
    """Identifies the picture, whatever its file name, container or metadata, and whatever it was read with."""
    image = image.info.get(_UNDIMMED, image)
    digest = hashlib.sha256(repr(image.size).encode())
    digest.update(image.tobytes())
    return digest.hexdigest()[:24]


def dimmed(image: Image.Image, white: int) -> Image.Image:
    """A picture from 16-bit samples, on the scale of a set whose white is higher than its own."""
    darker = image.point([round(level * image.info["white"] / white) for level in range(256)] * 3)
    darker.info = {_UNDIMMED: image}
    return darker


def is_array(value: Any) -> bool:
    """Tensors are known by their methods, so torch is never imported."""
    return hasattr(value, "shape") and hasattr(value, "__array__") and not isinstance(value, (str, bytes))


def holds_many(array: Any) -> bool:
    """Whether it is a batch of images, or a column of paths or other objects."""
    return len(array.shape) == 4 or (len(array.shape) == 1 and getattr(array.dtype, "kind", "") in ("O", "U", "T"))


def _upright(image: Image.Image, warn: Callable[[str], None]) -> Image.Image:
    """A copy without the orientation, so that it is never turned twice."""
    width, height = image.size
    if not width * height:
        raise UnreadableImage(f"{width} × {height} has no pixels")
    if width * height > MAX_PIXELS:
        raise UnreadableImage(f"{width} × {height} is {_TOO_LARGE}")
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise UnreadableImage(f"{width} × {height} is past the limit of {MAX_ASPECT_RATIO}:1; crop it")
    image.load()
    try:
        tags = image.getexif()
        turn = _TURNS.get(tags.get(ExifTags.Base.Orientation, 1))
        garbled = not tags and len(image.info.get("exif") or b"") > _EMPTY_EXIF_BYTES
    except Exception:  # the parser has no exception of its own
        turn = None
        garbled = True
    if garbled:
        warn("its EXIF data is garbled, so it is read as it is stored; check that it is upright")
    upright = image.copy() if turn is None else image.transpose(turn)
    upright.info = {key: image.info[key] for key in ("transparency", "icc_profile", "white") if key in image.info}
    return upright


def _rgb(image: Image.Image, warn: Callable[[str], None]) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _deep_grey(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        try:
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
        except ImageCms.PyCMSError:
            warn("its colour profile is damaged or not one for CMYK, so it is converted without it")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _deep_grey(image: Image.Image) -> Image.Image:
    """Scale it to 8 bits; `convert` would clip it to white."""
    values = np.asarray(image, dtype=np.float32)
    most = 1 if image.mode == "F" else FULL_WHITE
    if not (values.min() >= 0 and values.max() <= most):
        raise UnreadableImage(f"its values lie outside 0 to {most}; save it with 8 or 16 bits a channel")
    grey = _scaled(values, 1) if image.mode == "F" else _from_16_bits(values)
    if "transparency" in image.info:
        grey.paste(255, mask=Image.fromarray(values == image.info["transparency"]))
    return grey


def _array_image(array: Any) -> Image.Image:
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
    if values.dtype == np.uint8:
        return Image.fromarray(np.ascontiguousarray(values))
    if values.dtype == np.uint16:
        return _from_16_bits(values)
    if values.dtype.kind not in "biuf":
        raise WarpeditError(f"an array of {values.dtype} is not an image; give uint8")
    low = float(values.min())
    high = float(values.max())
    if values.dtype.kind in "bf" and low >= -_ROUNDING and high <= 1 + _ROUNDING:
        return _scaled(values, 1)
    if low >= 0 and high <= 255 and not (values % 1).any():
        return _scaled(values, 255)
    raise WarpeditError(
        f"its values run from {low:g} to {high:g}; give uint8 pixels or floats from 0 to 1, not normalised ones"
    )


def _from_16_bits(values: np.ndarray) -> Image.Image:
    """Cameras and scanners store 8, 10 or 12 bits in 16, unscaled. Multiples of 257 are 8 bits that were scaled up."""
    brightest = values.max()
    is_scaled_up = brightest and not (values % 257).any()
    white = FULL_WHITE if is_scaled_up else next(one for one in (255, 1023, 4095, FULL_WHITE) if brightest <= one)
    image = _scaled(values, white)
    image.info["white"] = white
    return image


def _scaled(values: np.ndarray, white: int) -> Image.Image:
    return Image.fromarray((values.astype(np.float32) * (255 / white)).round().astype(np.uint8, order="C"))
