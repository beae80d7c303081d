"""Samples of more than 8 bits -> 8 bits. Pillow alone would clip grey ones, and keep only the high byte of colour."""

import re
import sys
from collections.abc import Callable
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile

_FEWEST_LEVELS = 32  # that still make a usable picture
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def eight_bits(samples: np.ndarray) -> np.ndarray:
    """Cameras put 8 to 14 bits in 16-bit samples, so the depth is the least even one that holds every value."""
    if samples.ndim == 3 and samples.shape[2] == 4:  # alpha may fill all 16 bits when the colours do not
        return np.dstack([eight_bits(samples[..., :3]), eight_bits(samples[..., 3])])
    bits = max(int(samples.max()).bit_length(), 8)
    return (samples.clip(0, None) >> (bits + bits % 2 - 8)).astype(np.uint8)


def has_deep_colour(image: ImageFile.ImageFile) -> bool:
    """Whether a file that is not loaded yet has several 16-bit channels."""
    if image.mode not in ("RGB", "RGBA"):
        return False
    return _has_deep_planes(image) or any(re.search(";16[BLN]", str(tile.args)) for tile in image.tile)


def load_deep_colour(image: ImageFile.ImageFile, file: IO[bytes]) -> None:
    """Load `image` from both bytes of its samples. Decoding in the other byte order gives the low ones."""
    planes = _has_deep_planes(image)
    if planes and image.tile[0].codec_name == "raw":  # Pillow before 13 would read these as 8-bit planes
        order = ";16B" if image.tag_v2.prefix == b"MM" else ";16L"  # type: ignore[attr-defined]
        image.tile = [tile._replace(args=_edited(tile.args, lambda name: name[0] + order)) for tile in image.tile]
    tiles, high = image.tile, np.asarray(image).astype(np.uint16)
    if planes and tiles[0].codec_name != "raw":  # Pillow gives only the high bytes of these
        if high[..., :3].max() < _FEWEST_LEVELS:
            raise ValueError("its low bits are in compressed 16-bit planes. Save it with interleaved channels.")
        return image.frombytes(eight_bits(high << 8).tobytes())
    twin = Image.open(file, formats=[str(image.format)])
    if twin.tile[0].args == "LA;16B":  # Pillow has this layout in one byte order only, so take its four bytes
        twin.tile = [twin.tile[0]._replace(args="RGBA")]
        low = np.asarray(twin)[..., [1, 1, 1, 3]]
    else:
        twin.tile = [tile._replace(args=_edited(tile.args, _swapped)) for tile in tiles]
        low = np.asarray(twin)
    image.frombytes(eight_bits(high << 8 | low).tobytes())


def _has_deep_planes(image: ImageFile.ImageFile) -> bool:
    """Whether it is a TIFF that stores its 16-bit channels one after the other."""
    tags = getattr(image, "tag_v2", {})
    return tags.get(ExifTags.Base.PlanarConfiguration) == 2 and 16 in tags.get(ExifTags.Base.BitsPerSample, ())


def _edited(arguments: tuple | str | None, edit: Callable[[str], str]) -> tuple | str:
    """A decoder's arguments with their raw mode changed."""
    return (edit(arguments[0]), *arguments[1:]) if isinstance(arguments, tuple) else edit(str(arguments))


def _swapped(raw_mode: str) -> str:
    return raw_mode[:-1] + _OTHER_BYTE_ORDER[raw_mode[-1]]
