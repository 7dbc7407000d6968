import numpy as np
import pytest
from PIL import Image

from warpedit.data.augment import views_of


def stripes(side):
    """Sixteen bands, dark and light in turn."""
    bands = np.tile(np.repeat(np.array([60, 160], np.uint8), side // 16), 8)
    return Image.fromarray(np.tile(bands[:, None, None], (1, side, 3)))


def band_height(image):
    column = np.asarray(image)[:, 0, 0]
    return np.median(np.diff(np.flatnonzero(np.diff(column > column.mean())))) / image.height


@pytest.mark.parametrize(("side", "zoomed"), [(32, False), (48, False), (128, True)])
def test_only_photos_with_detail_to_spare_are_zoomed_into(side, zoomed):
    views = list(views_of(stripes(side), [1, 3, 5], "key", 128))
    assert all((band_height(view) > 1.1 / 16) == zoomed for view in views)


@pytest.mark.parametrize("size", [(1, 1), (7, 300), (32, 32)])
def test_a_thumbnails_views_keep_its_size_and_depend_on_the_key_alone(size):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8))
    first, again = (list(views_of(image, range(6), "key", 32)) for _ in range(2))
    assert {view.size for view in first} == {size}
    assert first == again
    assert len({view.tobytes() for view in first}) == 6
