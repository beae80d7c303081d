"""The resizing kernel: NVRTC compiles it, and its source, compiled for the CPU, draws what Pillow does."""

from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from runtime.backends.drawing import Feeder, Kernel, compile_kernel
from runtime.gpu import Gpu
from runtime.media.images import read_image
from runtime.media.picture import GpuPicture, Layout, mirror
from tests.support import gpu_doubles
from tests.support.device_arrays import WithInterface

pytest.importorskip("tensorrt_rtx")


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    return gpu_doubles.install(monkeypatch, tmp_path)


@pytest.fixture
def error(gpu):
    """The differences between what `fit` makes of an image on the GPU, and of its twin on the host."""
    device = Gpu()
    with device.current(), closing(Feeder(device, stream := device.call("cuStreamCreate", 1))) as feeder:
        kernel = Kernel(device)

        def compare(image, twin, fit, bgr=False):
            picture, expected = read_image(image, bgr=bgr), fit(read_image(twin, bgr=bgr))
            feeder.feed(kernel, [fit(GpuPicture(picture, kernel.render))], [target := gpu.allocate(expected.size)])
            device.call("cuStreamSynchronize", stream)
            return np.abs(gpu.array(target, expected.shape, np.uint8) - expected.astype(int))

        yield compare


@pytest.mark.parametrize("capability", [75, 87, 90, 120])
def test_nvrtc_compiles_it(capability):
    assert b".text.draw" in compile_kernel(capability)


@pytest.mark.parametrize(
    "layout",
    [
        Layout((600, 400), (400, 600, 3)),
        Layout((640, 480), (480, 640, 3)),
        Layout((256, 141), (192, 256, 3), (124, 116, 104)),
        Layout((210, 256), (256, 256, 3), (124, 116, 104), mirrored=True),
        Layout((576, 448), (252, 3072), (128,) * 3, 32),
        Layout((320, 192), (70, 3072), (128,) * 3, 32, mirrored=True),
    ],
)
def test_canvases_and_patches_are_pillows(error, coffee, layout):
    found = error(coffee, coffee, lambda picture: picture.laid_out(layout))
    assert found.max() <= 1 and found.mean() < (0.25 if layout.patch else 0.05)  # the host rounds patches only once


@pytest.mark.parametrize("box", [(100.3, 20.8, 411.5, 300), (-20, -20, 90, 900), (599.9, 10, 599.95, 10.1)])
def test_crops_are_pillows(error, coffee, box):
    assert (
        error(
            coffee, coffee, lambda picture: mirror(picture.laid_out(Layout((224, 224), (224, 224, 3)), np.array(box)))
        ).max()
        <= 1
    )


def test_a_large_frame_is_close_to_pillows_two_steps(error, coffee):
    frame = np.array(Image.fromarray(coffee).resize((1920, 1080), Image.Resampling.NEAREST))
    assert error(frame, frame, lambda picture: picture.laid_out(Layout((576, 320), (320, 576, 3)))).mean() < 0.6


@pytest.mark.parametrize("bgr", [False, True])
@pytest.mark.parametrize(
    ("stored", "view"),
    [
        (lambda rgb: rgb, lambda array: array[30:350, 100:]),
        (lambda rgb: rgb, lambda array: array[::-1, :, ::-1]),
        (lambda rgb: rgb.transpose(2, 0, 1).copy(), lambda array: array.transpose(1, 2, 0)),
        (lambda rgb: rgb[..., 0].copy(), lambda array: array),
        (lambda rgb: np.dstack([rgb, rgb[::-1, :, 0]]), lambda array: array),
    ],
    ids=["crop", "reversed", "planar", "grey", "transparent"],
)
def test_every_memory_layout(gpu, error, coffee, stored, view, bgr):
    on_gpu, on_host = WithInterface(gpu, stored(coffee), view), view(stored(coffee))
    found = error(on_gpu, on_host, lambda picture: picture.laid_out(Layout((320, 240), (240, 320, 3))), bgr=bgr)
    assert found.max() <= 2 and found.mean() < 0.2
    np.testing.assert_array_equal(read_image(on_gpu, bgr=bgr).image, read_image(on_host, bgr=bgr).image)


def test_a_stage_may_read_a_thumbnail_of_a_frame_on_the_gpu(gpu, coffee):
    with (device := Gpu()).current():
        picture = GpuPicture(read_image(WithInterface(gpu, coffee)), Kernel(device).render)
    box = np.array([100, 50, 250, 150])
    expected = read_image(coffee).resized((64, 48), box)
    np.testing.assert_allclose(picture.resized((64, 48), box), expected.astype(int), atol=1)
    assert not gpu.calls["download a frame"]
