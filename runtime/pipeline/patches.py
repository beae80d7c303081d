"""Cuts a picture into the patches that the open detector's image tower takes."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from runtime.bundle.settings import OwlSettings
from runtime.bundle.shapes import MOST_STRETCH
from runtime.media.picture import Layout, Picture, Pixels

_SHAPE_KEPT = 0.8  # in logs: the checkpoints were trained on squares, so the best grid is squarer than the picture
_STRETCH_COST = 0.5  # a grid that is 10% off that shape must have 5% more patches to be chosen
_GREY = (128, 128, 128)  # what the checkpoints were trained to see beyond a picture's edge


class Patches(NamedTuple):
    """N patches. The first `used` show the picture row by row, and the rest are grey."""

    pixels: Pixels  # (N, P * P * 3) uint8
    places: np.ndarray  # (N,) int32, each one's index on the checkpoint's square
    used: int
    extent: np.ndarray  # (4,) width, height, width, height of that square, in the picture's pixels


@lru_cache(maxsize=256)
def choose_grid(size: tuple[int, int], side: int, count: int) -> tuple[int, int]:
    """The columns and rows, of `side` at most and `count` patches in all, that best suit a picture's shape."""
    columns, rows = np.mgrid[1 : side + 1, 1 : side + 1].reshape(2, -1)
    stretch = np.abs(np.log(columns / rows * size[1] / size[0]))
    unusual = np.abs(np.log(columns / rows) - _SHAPE_KEPT * math.log(size[0] / size[1]))
    merit = np.log(columns * rows) - _STRETCH_COST * unusual - 10 * np.maximum(stretch - math.log(MOST_STRETCH), 0)
    best = np.where(columns * rows <= count, merit, -np.inf).argmax()
    return int(columns[best]), int(rows[best])


def cut_patches(picture: Picture, settings: OwlSettings, count: int, mirrored: bool = False) -> Patches:
    patch, side = settings.patch, settings.side
    columns, rows = choose_grid(picture.size, side, count)
    pixels = picture.laid_out(
        Layout((columns * patch, rows * patch), (count, patch * patch * 3), _GREY, patch, mirrored)
    )
    down, across = np.divmod(np.arange(side * side), side)
    places = np.argsort((down >= rows) | (across >= columns), kind="stable")[:count].astype(np.int32)
    extent = np.array([picture.size[0] * side / columns, picture.size[1] * side / rows] * 2, np.float32)
    return Patches(pixels, places, rows * columns, extent)
