import io
import struct
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from tests.builders import photo, photos
from warpedit import Editor, WarpeditError
from warpedit.data.images import content_hash, open_image
from warpedit.data.items import checked
from warpedit.data.sources import read_items, stream_items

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
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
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


@pytest.mark.parametrize("bits", [8, 10, 12])
@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_fewer_bits_in_a_16_bit_file_are_not_black(tmp_path, bits, suffix):
    Image.fromarray(np.asarray(GREY, np.uint16) << (bits - 8)).save(tmp_path / f"a.{suffix}")
    assert distance(open_image(tmp_path / f"a.{suffix}"), GREY) < 1


def test_a_dark_16_bit_photo_stays_dark():
    dark = GREY.point(lambda value: value // 20)
    assert distance(open_image(Image.fromarray(np.asarray(dark, np.uint16) * 257)), dark) == 0


def saved(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, quality=95, **options)
    return buffer.getvalue()


SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
GARBLED = b"Exif\0\0" + b"not a TIFF header at all"


@pytest.mark.parametrize(
    ("data", "warning"),
    [
        *((saved(COLOUR, format, exif=GARBLED), "EXIF") for format in ("JPEG", "PNG", "WEBP")),
        *((saved(COLOUR.convert("CMYK"), "JPEG", icc_profile=one), "colour profile") for one in (SRGB, b"junk")),
    ],
    ids=["jpeg", "png", "webp", "rgb profile", "junk profile"],
)
def test_broken_metadata_is_ignored_with_one_warning(caplog, data, warning):
    (item,) = checked(read_items({"mug": [data]})).items
    assert distance(item.open(), COLOUR) < 4
    (message,) = caplog.messages
    assert message.startswith(f"'mug' image 0: its {warning}")


def test_an_orientation_beside_a_garbled_tag_is_still_applied():
    tags = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert distance(open_image(saved(COLOUR.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif)), COLOUR) < 4


@pytest.mark.parametrize("image", [Image.new("RGB", (0, 0)), Image.new("L", (0, 5)), png_header(0, 0)])
def test_an_image_without_pixels_is_refused(image):
    with pytest.raises(WarpeditError, match=r"no pixels|empty"):
        open_image(image)


def test_threads_may_share_an_image_that_is_not_loaded_yet():
    data, filters = saved(photo("mug", size=(400, 300)), "PNG"), list(warnings.filters)
    with ThreadPoolExecutor(8) as threads:
        for _ in range(5):
            pictures = threads.map(open_image, [Image.open(io.BytesIO(data)), data] * 4)
            assert len(set(map(content_hash, pictures))) == 1
    assert warnings.filters == filters


@pytest.mark.parametrize("white", [4095, 65535])
def test_a_dark_frame_among_brighter_ones_stays_dark(tmp_path, white):
    ramp = np.linspace(0, 1, 64 * 64).reshape(64, 64)
    frames = {"dark": ramp * 200, "lit": ramp * white, "off": ramp * 0}
    frames = {name: frame.astype(np.uint16) for name, frame in frames.items()}
    for name, frame in frames.items():
        for folder in (tmp_path / "classes" / name, tmp_path / "loose"):
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(frame).save(folder / f"{name}.png")
    readings = [
        read_items(tmp_path / "classes").items,
        read_items({name: [frame] for name, frame in frames.items()}).items,
        stream_items(tmp_path / "classes"),
        stream_items(list(frames.values())),
        [next(stream_items(tmp_path / "loose" / f"{name}.png")) for name in frames],
    ]
    for items in readings:
        pictures = [one.open() for one in items]
        assert [np.max(picture) for picture in pictures] == [round(200 * 255 / white), 255, 0]
        assert content_hash(pictures[0]) == content_hash(open_image(frames["dark"]))


@pytest.mark.parametrize("taught_by", ["base", "add"])
def test_a_workspace_keeps_the_scale_of_its_frames(model_folder, tmp_path, taught_by):
    ramp = np.linspace(0, 1, 32 * 32).reshape(32, 32)
    lit = {"lit": [(ramp * 4095).astype(np.uint16)]}
    dark = (ramp * 200).astype(np.uint16)
    if taught_by == "base":
        editor = Editor.create(model_folder, base=lit | photos(["mug"], 1), tune="none")
    else:
        editor = Editor.create(model_folder, empty=True)
        editor.add(lit)
    editor.rename("lit", "bright")
    editor.save(tmp_path)
    editor = Editor.load(tmp_path)
    as_8_bits = (dark * (255 / 4095)).round().astype(np.uint8)
    np.testing.assert_allclose(editor.embed([dark]), editor.embed([as_8_bits]), atol=1e-5)
    editor.add({"dark": [dark]})
    (answer,) = editor.predict([as_8_bits], explain=1)
    assert answer["nearest"][0]["label"] == "dark"
    assert answer["nearest"][0]["similarity"] == pytest.approx(1, abs=1e-3)
