import io
import struct
import zlib

import datasets
import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.builders import photo
from warpedit import WarpeditError
from warpedit.data.images import content_hash, open_image
from warpedit.data.sources import read_items

COLOUR = photo("mug", size=(96, 64))
GREY = COLOUR.convert("L")


def distance(a, b):
    assert (a.mode, a.size) == ("RGB", b.size)
    return np.abs(np.asarray(a, float) - np.asarray(b.convert("RGB"), float)).mean()


def half_transparent(mode):
    image, twin = COLOUR.convert(mode), COLOUR.convert(mode).convert("RGB")
    image.paste(0, (0, 0, 48, 64))
    twin.paste("white", (0, 0, 48, 64))
    return image, twin


FILES = {
    "a.heic": (COLOUR, COLOUR, {"quality": 90}),
    "a.avif": (COLOUR, COLOUR, {"quality": 90}),
    "a.webp": (COLOUR, COLOUR, {"quality": 95}),
    "a.JPG": (COLOUR, COLOUR, {"quality": 95}),
    "png-bytes.jpg": (COLOUR, COLOUR, {"format": "PNG"}),
    "no-extension": (COLOUR, COLOUR, {"format": "PNG"}),
    "two-lenses.jpg": (COLOUR, COLOUR, {"format": "MPO", "save_all": True, "append_images": [GREY], "quality": 95}),
    "grey.png": (GREY, GREY, {}),
    "palette.gif": (COLOUR.quantize(), COLOUR, {}),
    "cmyk.jpg": (COLOUR.convert("CMYK"), COLOUR, {"quality": 95}),
    "16-bit.png": (Image.fromarray(np.asarray(GREY, np.uint16) * 257), GREY, {}),
    "16-bit.tiff": (Image.fromarray(np.asarray(GREY, np.uint16) * 257), GREY, {}),
    "float.tiff": (Image.fromarray(np.asarray(GREY, np.float32) / 255), GREY, {}),
    "alpha.png": (*half_transparent("RGBA"), {}),
    "grey-alpha.png": (*half_transparent("LA"), {}),
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_is_close_to_its_rgb_twin(tmp_path, name):
    image, twin, options = FILES[name]
    (tmp_path / "mug").mkdir()
    image.save(tmp_path / "mug" / name, **options)
    (found,) = read_items(tmp_path).items
    assert distance(found.open(), twin) < 4


def test_palette_transparency_goes_onto_white(tmp_path):
    Image.new("P", (8, 8), 0).save(tmp_path / "a.png", transparency=0)
    assert open_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "heic", "avif", "tiff"])
def test_exif_orientation_is_applied_exactly_once(tmp_path, suffix):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[0x0112] = 6
    COLOUR.transpose(Image.Transpose.ROTATE_90).save(
        path, exif=exif.tobytes(), **({} if suffix == "tiff" else {"quality": 95})
    )
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["mug"])})
    table = datasets.Dataset.from_dict({"image": [str(path), {"bytes": path.read_bytes()}], "label": [0, 0]}, features)
    forms = [path, Image.open(path), ImageOps.exif_transpose(Image.open(path)), open_image(path), table[0]["image"]]
    pictures = [one.open() for one in read_items({"mug": forms}).items + read_items(table).items]
    assert distance(pictures[0], COLOUR) < 4
    assert len({content_hash(picture) for picture in pictures}) == 1


def png_header(width, height):
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


@pytest.mark.parametrize(
    ("size", "limit"),
    [((13_000, 13_000), "160 megapixels"), ((60_000, 60_000), "160 megapixels"), ((1, 9000), "100:1")],
)
def test_an_image_past_a_limit_is_refused_from_its_header(size, limit):
    with pytest.raises(WarpeditError, match=f"limit of {limit}"):
        open_image(png_header(*size))


def test_a_48_megapixel_photo_is_read():
    buffer = io.BytesIO()
    Image.new("RGB", (8064, 6048), "red").save(buffer, "JPEG")
    assert open_image(buffer.getvalue()).size == (8064, 6048)


def test_raw_files_are_not_read_as_their_thumbnail(tmp_path):
    COLOUR.save(tmp_path / "a.DNG", format="TIFF")
    with pytest.raises(WarpeditError, match="RAW"):
        open_image(tmp_path / "a.DNG")
