"""Any image that a caller may have -> RGB pixels, as the picture is displayed."""

import io
import logging
import os
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from runtime.errors import BackendError, ImageError
from runtime.media.depth import eight_bits, has_deep_colour, load_deep_colour
from runtime.media.device_arrays import DeviceArray, device_array, on_device, on_host
from runtime.media.folders import find_files
from runtime.media.picture import Picture, array_image, opaque_rgb
from runtime.optional import require


class DlpackArray(Protocol):
    def __dlpack_device__(self) -> Any: ...


class CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


_Array = np.ndarray | DeviceArray | DlpackArray | CudaArray
ImageLike = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | _Array

MAX_PIXELS = 80_000_000
HEIC_SUFFIXES = {".heic", ".heif", ".hif"}
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"} | HEIC_SUFFIXES
_HEIC_BRANDS = {b"ftypheic", b"ftypheix", b"ftypheim", b"ftypheis", b"ftyphevc", b"ftypmif1", b"ftypmsf1"}
_QUARTER_TURNS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_FORMATS = ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF"]


def read_image(
    image: ImageLike | Picture, *, bgr: bool = False, at_least: int | None = None, name: str = "the image"
) -> Picture:
    """Read a path, encoded bytes, a PIL image or a uint8 array, on the host or on a GPU.

    Messages call it by its path, or else `name`. A large JPEG is decoded at a reduced size whose long side is still
    `at_least` pixels.
    """
    if isinstance(image, Picture):
        return image
    if on_host(image):
        return _from_array(np.asarray(image), bgr)
    if on_device(image):
        return _from_array(device_array(image), bgr)
    if bgr:
        raise ImageError("bgr=True is for arrays only: files and PIL images know their own channel order.")
    if not isinstance(image, str | os.PathLike | bytes | bytearray | memoryview | Image.Image):
        raise ImageError(f"An image is a path, bytes, a PIL image or a uint8 array, not a {type(image).__name__}.")
    name = os.fsdecode(image) if isinstance(image, str | os.PathLike) else name
    try:
        if isinstance(image, Image.Image):
            return _from_pil(image, None)
        with Path(image).open("rb") if isinstance(image, str | os.PathLike) else io.BytesIO(image) as file:
            opened = _open(file)
            check_size(*opened.size)
            if opened.format != "MPO" and getattr(opened, "is_animated", False):  # an MPO is a JPEG with previews
                _report_later_pages(name)
            if has_deep_colour(opened):
                load_deep_colour(opened, file)
            return _from_pil(opened, at_least)
    except Image.UnidentifiedImageError as error:
        raise ImageError(f"Cannot read {name}: it is not a whole {', '.join(_FORMATS)} or HEIC file.") from error
    except Image.DecompressionBombError as error:
        raise ImageError(f"Cannot read {name}: it is past the limit of {MAX_PIXELS:,} pixels. Shrink it.") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, BackendError) as error:
        raise ImageError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


def find_images(folder: Path, suffixes: set[str] = IMAGE_SUFFIXES) -> list[Path]:
    """The files with those suffixes below `folder`, sorted, without hidden ones."""
    return [path for path in find_files(folder) if path.suffix.lower() in suffixes]


def image_size(path: Path) -> tuple[int, int]:
    """The width and height that `read_image` would give, from the file's header."""
    with path.open("rb") as file:
        image = _open(file)
        # Pillow turns a TIFF itself, and would decode a whole PNG to look for EXIF after its pixels.
        turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
        return (image.height, image.width) if turned else image.size


def _open(file: IO[bytes]) -> ImageFile.ImageFile:
    try:
        return Image.open(file, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        file.seek(0)
        if file.read(12)[4:] not in _HEIC_BRANDS:
            raise
    file.seek(0)
    return require("pillow_heif", "heic").HeifImageFile(file)


@lru_cache(maxsize=64)  # so that a file which is searched and then drawn is named once
def _report_later_pages(name: str) -> None:
    logging.getLogger("ovdet").warning("Skipping all but the first page or frame of %r.", name)


def check_size(width: int, height: int) -> None:
    if width * height == 0:
        raise ImageError(f"The image is empty: {width}x{height} pixels.")
    if width * height > MAX_PIXELS:
        raise ImageError(f"{width}x{height} is past the limit of {MAX_PIXELS:,} pixels. Shrink the image.")


def _from_array(array: np.ndarray | DeviceArray, bgr: bool) -> Picture:
    if isinstance(array, np.ndarray) and (array.dtype.kind != "u" or array.itemsize > 2):
        raise ImageError(f"An image array must be uint8, not {array.dtype}. Scale it to 0-255 and convert it.")
    shape = array.shape
    if len(shape) not in (2, 3) or (len(shape) == 3 and shape[2] not in (1, 3, 4)):
        first = len(shape) == 3 and shape[0] in (1, 3, 4)
        hint = " It looks channel-first: pass array.transpose(1, 2, 0), or a tensor's permute(1, 2, 0)." * first
        raise ImageError(f"An image array must have shape (height, width, 3), not {shape}.{hint}")
    size = shape[1], shape[0]
    check_size(*size)
    if isinstance(array, DeviceArray):
        return Picture(replace(array, bgr=bgr), size)
    if array.itemsize == 2:
        array = eight_bits(array)
    return Picture(array if shape[2:] == (3,) and not bgr else array_image(array, bgr), size)


def _from_pil(image: Image.Image, at_least: int | None) -> Picture:
    width, height = image.size
    check_size(width, height)
    if at_least:
        shrink = at_least / max(width, height)
        image.draft("RGB", (max(int(width * shrink), 1), max(int(height * shrink), 1)))
    image.load()
    turn = image.getexif().get(ExifTags.Base.Orientation, 1)
    if turn != 1:
        image = ImageOps.exif_transpose(image)
    return Picture(_to_rgb(image), (height, width) if turn in _QUARTER_TURNS else (width, height))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ImageError("its pixels are floating point. Scale them to 0-255 and save with 8 or 16 bits.")
    if image.mode.startswith("I"):
        image = Image.fromarray(eight_bits(np.asarray(image)))
    return opaque_rgb(image)
