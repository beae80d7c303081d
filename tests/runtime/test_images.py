import io
import struct
import sys
import tracemalloc
import zlib
from functools import partial

import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image

from runtime import ImageError
from runtime.media.images import find_images, image_size, read_image
from tests.support.checks import CAT, assert_finds, assert_same


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def pixels(image, **options):
    return np.asarray(read_image(image, **options).image)


def test_every_kind_of_input_gives_the_same_result(tiny_engine, cat, tmp_path):
    detect = partial(tiny_engine.detect, prompts="cat", threshold=0)
    photo, path = Image.fromarray(cat), tmp_path / "кот 猫 é.png"
    photo.save(path)
    frozen = cat.copy()
    frozen.flags.writeable = False
    expected = detect(cat)
    for twin in (path, str(path), path.read_bytes(), photo, frozen, np.asfortranarray(cat), cat.repeat(2, 1)[:, ::2]):
        assert_same(detect(twin), expected)
    assert_same(detect(cat[..., ::-1], bgr=True), expected)
    assert detect(cat[..., ::-1]).scores[0] != expected.scores[0]


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF", "BMP"])
def test_lossless_formats(cat, kind):
    np.testing.assert_array_equal(pixels(encoded(Image.fromarray(cat), kind, lossless=True)), cat)


@pytest.mark.parametrize(
    ("mode", "kind"), [("L", "PNG"), ("P", "PNG"), ("1", "PNG"), ("RGBA", "PNG"), ("CMYK", "TIFF")]
)
def test_modes_equal_their_rgb_twin(cat, mode, kind):
    image = Image.fromarray(cat).convert(mode)
    np.testing.assert_array_equal(pixels(encoded(image, kind)), image.convert("RGB"))


def test_cmyk_jpeg_sixteen_bits_and_transparency(cat):
    assert (
        np.abs(pixels(encoded(Image.fromarray(cat).convert("CMYK"), "JPEG", quality=98)) - cat.astype(int)).mean() < 2
    )
    grey = cat[..., 1]
    for deep in (encoded(Image.fromarray(grey * np.uint16(257)), kind) for kind in ("PNG", "TIFF")):
        np.testing.assert_array_equal(pixels(deep), pixels(grey))
    np.testing.assert_array_equal(pixels(cat * np.uint16(257)), cat)
    assert (pixels(np.dstack([cat, np.zeros_like(grey)])) == 255).all()


def deep_png(samples):
    """Pillow cannot write 16-bit colour."""
    height, width, channels = np.atleast_3d(samples).shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples), 1)
    chunks = [b"IHDR" + header, b"IDAT" + rows, b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )


def deep_tiff(samples, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, samples, **options)
    return file.getvalue()


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("channels", [np.s_[..., 1], np.s_[:]], ids=["grey", "colour"])
def test_fewer_bits_in_sixteen_bit_samples(cat, bits, channels):
    deep = cat[channels].astype(np.uint16) << (bits - 8)
    opaque = np.dstack([deep, np.full(cat.shape[:2], 65535, np.uint16)])
    tiffs = [deep_tiff(deep, **each) for each in ({}, {"byteorder": ">"}, {"compression": "zlib"}, {"tile": (64, 64)})]
    for twin in (deep, deep_png(deep), deep_png(opaque), *tiffs):
        np.testing.assert_array_equal(pixels(twin), pixels(cat[channels]))


def test_sixteen_bit_planes(cat):
    planes, options = cat.transpose(2, 0, 1).astype(np.uint16), {"planarconfig": "separate", "photometric": "rgb"}
    for order in "<>":
        np.testing.assert_array_equal(pixels(deep_tiff(planes << 2, byteorder=order, **options)), cat)
    np.testing.assert_array_equal(pixels(deep_tiff(planes << 8, compression="zlib", **options)), cat)
    with pytest.raises(ImageError, match="interleaved"):
        read_image(deep_tiff(planes << 2, compression="zlib", **options))


def test_heic(cat, tmp_path, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6
    pillow_heif.from_pillow(Image.fromarray(np.rot90(cat))).save(tmp_path / "IMG.HEIC", quality=90, exif=exif.tobytes())
    assert find_images(tmp_path) == [tmp_path / "IMG.HEIC"] and image_size(tmp_path / "IMG.HEIC") == (451, 300)
    assert np.abs(pixels(tmp_path / "IMG.HEIC") - cat.astype(int)).mean() < 4
    with pytest.raises(ImageError, match="Cannot read"):
        read_image((tmp_path / "IMG.HEIC").read_bytes()[:2000])
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match=r"ovdet\[heic\]"):
        read_image(tmp_path / "IMG.HEIC")


def test_later_pages_are_named(cat, coffee, tmp_path, caplog):
    Image.fromarray(cat).save(tmp_path / "scan.tif", save_all=True, append_images=[Image.fromarray(coffee)])
    np.testing.assert_array_equal(pixels(tmp_path / "scan.tif"), cat)
    assert "first page" in caplog.text and "scan.tif" in caplog.text


def test_linked_folders_are_followed_once(tmp_path):
    for name in ("photos/own/1.jpg", "photos/.hidden/2.jpg", "elsewhere/3.jpg", "4.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    links = {"photos/alias": "photos/own", "photos/far": "elsewhere", "photos/up": ".", "elsewhere/loop": "elsewhere"}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert find_images(tmp_path / "photos") == [tmp_path / "photos/far/3.jpg", tmp_path / "photos/own/1.jpg"]


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "JPEG"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation(cat, kind, orientation, turns, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(cat, turns)).save(tmp_path / "turned", kind, exif=exif, lossless=True)
    picture = read_image(tmp_path / "turned")
    assert picture.size == image_size(tmp_path / "turned") == (451, 300)
    assert np.abs(np.asarray(picture.image) - cat.astype(int)).mean() < 4


def test_a_large_jpeg_is_decoded_small_and_reported_in_its_own_pixels(engine, cat):
    content = encoded(Image.fromarray(cat).resize((451 * 19, 300 * 19), Image.Resampling.BILINEAR), "JPEG")
    assert read_image(content, at_least=640).image.width < 1280
    assert_finds(engine.detect(content, "cat"), "cat", np.array(CAT) * 19)


@pytest.mark.parametrize("shape", [(1, 1), (1, 5000), (5000, 2), (300, 9000)])
def test_odd_shapes(engine, shape):
    noise = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    found = engine.detect(noise, "cat", 0, 3, masks=True)
    assert len(found.masks) == len(found) > 0
    assert (found.boxes >= 0).all() and (found.boxes <= shape[::-1] * 2).all()
    assert all(mask.shape == shape for mask in found.masks) and found.draw(noise).size == shape[::-1]


def test_a_panorama(engine, cat):
    wide = np.full((300, 1400, 3), 220, np.uint8)
    wide[:, 900:1351] = cat
    assert_finds(engine.detect(wide, "cat"), "cat", np.add(CAT, [900, 0, 900, 0]))


def test_bad_images_name_the_cause(cat, tmp_path):
    jpeg = encoded(Image.fromarray(cat), "JPEG")
    for bad, cause in [
        (cat / 255, "uint8"),
        (cat.transpose(2, 0, 1), "channel-first"),
        (cat[:0], "empty"),
        (jpeg[: len(jpeg) // 2], "truncated"),
        (b"<html>", "not a whole"),
        (tmp_path / "missing.jpg", "No such file"),
        (None, "NoneType"),
    ]:
        with pytest.raises(ImageError, match=cause):
            read_image(bad)


@pytest.mark.parametrize("side", [9000, 12_000, 60_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_huge_image_is_refused_before_it_is_decoded(side):
    png = bytearray(encoded(Image.new("RGB", (1, 1)), "PNG"))
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    with pytest.raises(ImageError, match="limit of 80,000,000"):
        read_image(png)
    tracemalloc.start()
    with pytest.raises(ImageError, match="limit of 80,000,000"):
        read_image(np.broadcast_to(np.uint8(0), (side, side, 3)), bgr=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6
