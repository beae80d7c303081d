"""Chooses the closer views of a picture that are worth a search of their own. A window is x1 y1 x2 y2 in pixels."""

import math

import numpy as np

from runtime.errors import InputError
from runtime.media.images import Picture
from runtime.pipeline.candidates import Candidates

MAX_TILES = 1000
SMALLEST_TILE = 128
_OVERLAP = 0.2
_MOST_VIEWS = 16  # that a picture gets unless the caller names a tile size
_LONG = 2.5  # a picture with this ratio of sides leaves most of a model's input unused
_CROWD = 40  # objects of one class, from which the models run out of boxes or patches
_SAMPLE_CROWD = 6  # the same, in the middle ninth of a picture that looks like a pattern
_CROWD_SCORE = 0.15  # a crowd's scores sink, so it is counted below the threshold
_SURE = 0.5
_ACROSS = 7  # a crowd's tile is so many of its objects wide
_LEAST_ZOOM = 1.5  # a view that is not this much closer finds little more
_PATTERN_CONTRAST = 15  # grey levels
_PATTERN_LAYOUT = 0.1  # the share of a picture's variance that lies between its sixteenths
_CONTEXT = 1.2  # a close-up's size, in sizes of its object


def tile_windows(size: tuple[int, int], tile: int) -> np.ndarray:
    """Integer windows (T, 4): the whole picture, then 4:3 tiles whose long side is `tile`."""
    sides = (tile, tile * 3 // 4) if size[0] >= size[1] else (tile * 3 // 4, tile)
    spans = []
    for length, side in zip(size, map(min, size, sides), strict=True):
        starts = np.linspace(0, length - side, math.ceil((length - side) / (side * (1 - _OVERLAP))) + 1)
        spans.append([(round(start), round(start) + side) for start in starts])
    if len(spans[0]) * len(spans[1]) > MAX_TILES:
        raise InputError(f"tile={tile} cuts this image into more than {MAX_TILES} tiles. Use larger tiles.")
    tiles = [(x1, y1, x2, y2) for y1, y2 in spans[1] for x1, x2 in spans[0]]
    return np.array(list(dict.fromkeys([(0, 0, *size), *tiles])))


def strip_tiles(size: tuple[int, int]) -> np.ndarray:
    """`tile_windows` for a long picture: one row of tiles. For any other, the whole picture alone."""
    return _bounded(size, 4 * min(size) / 3 + 2 if max(size) >= _LONG * min(size) else max(size))


def crowd_tiles(size: tuple[int, int], found: Candidates, sample: bool = False) -> np.ndarray:
    """`tile_windows` for a picture in which a crowd was found. For any other, the whole picture alone.

    `sample` says that only `pattern_sample` was searched.
    """
    counts = np.bincount(found.rows[likely := found.scores >= _CROWD_SCORE], minlength=1)
    if counts.max() < (_SAMPLE_CROWD if sample else _CROWD):
        return _bounded(size, max(size))
    boxes = found.boxes[likely & (found.rows == counts.argmax())]
    return _bounded(size, _ACROSS * float(np.median((boxes[:, 2:] - boxes[:, :2]).max(1))))


def pattern_sample(picture: Picture, found: Candidates) -> np.ndarray | None:
    """The middle window of a picture that is evenly busy all over and has no large object, or None for any other.

    The models take a dense crowd for a texture, and may find nothing at all in it.
    """
    size, boxes = np.array(picture.size), found.boxes[found.scores >= _SURE]
    shares = ((boxes[:, 2:] - boxes[:, :2]) / size).prod(1)  # a box of the whole picture may be the crowd itself
    if size.max() < 3 * SMALLEST_TILE or ((shares > 1 / 16) & (shares < 3 / 4)).any():
        return None
    blocks = picture.thumbnail(64).reshape(4, 16, 4, 16, 3).astype(np.float32)
    variance, layout = blocks.var((0, 1, 2, 3)).mean(), blocks.mean((1, 3)).var((0, 1)).mean()
    patterned = variance > _PATTERN_CONTRAST**2 and layout < _PATTERN_LAYOUT * variance
    return np.concatenate([size // 3, size - size // 3]) if patterned else None


def _bounded(size: tuple[int, int], tile: float) -> np.ndarray:
    """Tiles of about that size, but larger if there would be too many, and none that would be nearly the picture."""
    tile = max(tile, SMALLEST_TILE, max(size) / _MOST_VIEWS)
    while tile * _LEAST_ZOOM <= max(size):
        if len(windows := tile_windows(size, round(tile))) <= _MOST_VIEWS + 1:
            return windows
        tile *= 1.05
    return np.array([(0, 0, *size)])


def close_ups(size: tuple[int, int], boxes: np.ndarray) -> np.ndarray:
    """Integer windows (W, 4) around the first of the `boxes` that are small. Neighbours of a size share one."""
    windows: list[np.ndarray] = []
    for box in boxes:
        sides = (box[2:] - box[:2]) * _CONTEXT
        sides = np.minimum(np.maximum(sides, max(0.75 * sides.max(), SMALLEST_TILE / 2)), size)
        shared = any(
            (box[:2] >= each[:2]).all() and (box[2:] <= each[2:]).all() and max(each[2:] - each[:2]) < 2 * sides.max()
            for each in windows
        )
        if not shared and sides.max() * _LEAST_ZOOM <= max(size) and len(windows) < _MOST_VIEWS:
            corner = ((box[:2] + box[2:] - sides) / 2).clip(0, size - sides)
            windows.append(np.concatenate([np.floor(corner), np.ceil(corner + sides).clip(max=size)]))
    return np.array(windows, int).reshape(-1, 4)
