import numpy as np
import pytest
from PIL import Image

from runtime.media.images import read_image
from runtime.media.resampling import resample


@pytest.mark.parametrize("seed", range(20))
def test_any_stretch_is_within_one_level_of_pillows(seed):
    random = np.random.default_rng(seed)
    height, width, *size = np.exp(random.uniform(0, 6, 4)).astype(int).tolist()
    pixels = random.integers(256, size=(height, width, 3), dtype=np.uint8)
    expected = np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR))
    assert np.abs(resample(pixels, tuple(size)).astype(int) - expected).max() <= 1


@pytest.mark.parametrize("level", [0, 255])
def test_black_and_white_do_not_overflow(level):
    assert (resample(np.full((1000, 701, 3), level, np.uint8), (33, 70)) == level).all()


def test_a_view_gives_what_its_copy_gives_and_stays_writable(coffee):
    own = coffee.copy()
    view = own[5::2, ::-1, ::-1]
    np.testing.assert_array_equal(resample(view, (96, 64)), resample(view.copy(), (96, 64)))
    assert resample(own, (96, 64)).shape == (64, 96, 3) and own.flags.writeable


def test_a_large_arrays_thumbnail_is_nearly_that_of_all_its_pixels(coffee):
    large = Image.fromarray(coffee).resize((3000, 2000))
    thumbnails = [read_image(each).thumbnail(64).astype(int) for each in (np.asarray(large), large)]
    assert np.abs(thumbnails[0] - thumbnails[1]).mean() < 2
