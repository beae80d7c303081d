"""RGB pixels, and how they are fitted to a graph's input."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image

from runtime.media.device_arrays import DeviceArray
from runtime.media.resampling import resample


class Layout(NamedTuple):
    """The picture is stretched to `size`, and `fill` takes the rest of a uint8 array of `shape`.

    That array is a canvas (H, W, 3) with the picture at its top left or, with `patch`, a list (N, patch * patch * 3)
    of the picture's square patches, row by row. `mirrored` turns over the whole canvas, or the picture that is cut.
    """

    size: tuple[int, int]
    shape: tuple[int, ...]
    fill: tuple[int, int, int] = (0, 0, 0)
    patch: int = 0
    mirrored: bool = False


class Drawing(NamedTuple):
    """A graph's input that a GPU is yet to draw. A lane takes it in place of an array."""

    picture: "Picture"
    layout: Layout
    window: tuple[float, float, float, float]  # the part to show, in the pixels that the picture holds

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> str:
        return "uint8"


Pixels = np.ndarray | Drawing


class Picture:
    """RGB pixels, perhaps fewer than the image has. `size` is always the image's own width and height."""

    def __init__(self, pixels: Image.Image | np.ndarray | DeviceArray, size: tuple[int, int]) -> None:
        self.pixels, self.size = pixels, size

    @cached_property
    def image(self) -> Image.Image:
        if isinstance(self.pixels, DeviceArray):
            return array_image(self.pixels.download(), self.pixels.bgr)
        return self.pixels if isinstance(self.pixels, Image.Image) else Image.fromarray(self.pixels)

    @cached_property
    def array(self) -> np.ndarray:
        return self.pixels if isinstance(self.pixels, np.ndarray) else np.asarray(self.image)

    @property
    def held(self) -> tuple[int, int]:
        """The width and height of `pixels`."""
        return (
            self.pixels.size if isinstance(self.pixels, Image.Image) else (self.pixels.shape[1], self.pixels.shape[0])
        )

    def cropped(self, left: int, top: int, right: int, bottom: int) -> "Picture":
        """A part of a picture that holds all of its pixels."""
        box, own = (left, top, right, bottom), self.pixels
        shown = own.cropped(*box) if isinstance(own, DeviceArray) else self.image.crop(box)
        return Picture(shown, (right - left, bottom - top))

    def resized(self, size: tuple[int, int], box: np.ndarray | None = None) -> np.ndarray:
        """The picture, or the `box` of it (in its own pixels), stretched to `size`: uint8 (height, width, 3)."""
        if box is None and isinstance(self.pixels, np.ndarray) and self.held == size:
            return self.pixels
        return np.asarray(self.image.resize(size, Image.Resampling.BILINEAR, self._window(box), reducing_gap=1.5))

    def thumbnail(self, side: int) -> np.ndarray:
        """The picture stretched to a small square. Of a large array, only a lattice of pixels is read."""
        if not isinstance(self.pixels, np.ndarray):
            return self.resized((side, side))
        down, across = (max(length // (4 * side), 1) for length in self.pixels.shape[:2])
        return resample(self.pixels[::down, ::across], (side, side))

    def laid_out(self, layout: Layout, box: np.ndarray | None = None) -> Pixels:
        """The picture, or the `box` of it, as a graph's input."""
        (width, height), patch = layout.size, layout.patch
        if patch:
            shown = resample(self.array, layout.size) if box is None else self.resized(layout.size, box)
            shown = np.ascontiguousarray(shown[:, ::-1]) if layout.mirrored else shown
            by_patch = shown.reshape(height // patch, patch, width // patch, patch * 3).swapaxes(1, 2)
            pixels, used = np.empty(layout.shape, np.uint8), width * height // patch**2
            pixels[:used].reshape(by_patch.shape)[:] = by_patch
            pixels[used:] = np.tile(np.array(layout.fill, np.uint8), patch**2)
            return pixels
        # Canvases keep Pillow's own rounding, which is slower, because the answers of stored bundles depend on it.
        pixels = shown = self.resized(layout.size, box)
        if shown.shape != layout.shape:
            pixels = np.full(layout.shape, layout.fill, np.uint8)
            pixels[:height, :width] = shown
        return pixels[:, ::-1] if layout.mirrored else pixels

    def _window(self, box: np.ndarray | None) -> tuple[float, float, float, float]:
        if box is None:
            return 0, 0, *self.held
        held = np.array(self.held)
        corners = box.reshape(2, 2) * held / self.size
        low = corners[0].clip(0, held - 1)
        return *low.tolist(), *corners[1].clip(low + 1, held).tolist()


class GpuPicture(Picture):
    """A picture that the lane's GPU lays out. `render` draws there and downloads the result."""

    def __init__(self, picture: Picture, render: Callable[[Drawing], np.ndarray]) -> None:
        super().__init__(picture.pixels, picture.size)
        self._render = render

    def resized(self, size: tuple[int, int], box: np.ndarray | None = None) -> np.ndarray:
        if not isinstance(self.pixels, DeviceArray):
            return super().resized(size, box)
        return self._render(self.laid_out(Layout(size, (size[1], size[0], 3)), box))

    def laid_out(self, layout: Layout, box: np.ndarray | None = None) -> Drawing:
        return Drawing(self, layout, self._window(box))


def mirror(canvas: Pixels) -> Pixels:
    if isinstance(canvas, Drawing):
        return canvas._replace(layout=canvas.layout._replace(mirrored=not canvas.layout.mirrored))
    return canvas[:, ::-1]


def array_image(array: np.ndarray, bgr: bool) -> Image.Image:
    """A uint8 array of one, three or four channels as an RGB image."""
    channels, size = array.shape[2] if array.ndim == 3 else 1, (array.shape[1], array.shape[0])
    mode = {1: "L", 3: "RGB", 4: "RGBA"}[channels]
    order = mode.replace("RGB", "BGR") if bgr else mode
    return opaque_rgb(Image.frombytes(mode, size, np.ascontiguousarray(array).data, "raw", order))


def opaque_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:  # what lies under transparent pixels is not part of the picture
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
