"""The app export's own preprocessing, against each library's."""

import numpy as np
import pytest
import transformers
from PIL import Image, ImageOps
from timm.data import create_transform

from warpedit import WarpeditError

pytest.importorskip("onnxruntime")

from warpedit.export.pixels import preparation
from warpedit.export.tracing import open_session


def timm_transform(input_size=32, **options):
    return lambda: create_transform(input_size, **{"interpolation": "bicubic", "crop_pct": 0.95} | options)


def processor(name, **options):
    def build():
        process = getattr(transformers, f"{name}ImageProcessor")(**options)
        return lambda image: process(images=image, return_tensors="pt")["pixel_values"][0]

    return build


SQUARE = {"height": 40, "width": 40}
PREPARATIONS = {
    "centre crop": timm_transform(),
    "bilinear": timm_transform(56, interpolation="bilinear", crop_pct=0.875),
    "squash": timm_transform(crop_mode="squash"),
    "border": timm_transform(48, crop_mode="border", crop_pct=0.9),
    "crop past the edge": timm_transform(crop_pct=1.15),
    "oblong": timm_transform((3, 64, 40)),
    "stretch": processor("ViT", size=SQUARE),
    "shortest edge": processor("Bit", size={"shortest_edge": 47}, crop_size=SQUARE),
    "an unstated size": processor("Levit", size={"shortest_edge": 40}, crop_size=SQUARE),
    "blue first": processor("MobileViT", size={"shortest_edge": 44}, crop_size=SQUARE),
    "nearest": processor("EfficientNet", size={"height": 64, "width": 64}, resample=0),  # ties are exact at 64
}


def grey_levels_apart(prepare, pictures):
    session = open_session(preparation(prepare).SerializeToString())
    level = (prepare(Image.new("RGB", (9, 9), "white")) - prepare(Image.new("RGB", (9, 9)))).max().item() / 255
    pairs = [(session.run(None, {"image": one})[0][0], prepare(Image.fromarray(one)).numpy()) for one in pictures]
    return [np.abs(found - expected).mean() / level for found, expected in pairs]


@pytest.mark.parametrize("name", PREPARATIONS)
def test_the_graph_prepares_any_size_as_the_library_does(name):
    rng = np.random.default_rng(1)
    sizes = [(1, 1), (2, 3), (32, 32), (300, 13), *rng.integers(20, 200, (20, 2))]
    pictures = [rng.integers(0, 256, (*size, 3), dtype=np.uint8) for size in sizes]
    assert max(grey_levels_apart(PREPARATIONS[name](), pictures)) < 0.5


def test_fine_stripes_in_a_large_photo_are_antialiased():
    stripes = np.zeros((2000, 3000, 3), np.uint8)
    stripes[:, ::2] = 255
    assert grey_levels_apart(timm_transform(224)(), [stripes])[0] < 0.5


@pytest.mark.parametrize("change", [ImageOps.mirror, ImageOps.equalize])
def test_preprocessing_that_the_graph_cannot_do_is_refused(change):
    prepare = timm_transform()()
    with pytest.raises(WarpeditError, match=r"does something else.*format=.onnx"):
        preparation(lambda image: prepare(change(image.point(lambda value: value // 2))))
