"""Makes more of a labelled photo, by mirroring it and by moving closer and farther."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from runtime.bundle.shapes import PADDING_COLOUR
from runtime.media.images import Picture
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.frame import unmirrored
from runtime.pipeline.windows import crowd_tiles, strip_tiles

_ZOOMS = (1.0, 1.0, 1.3, 0.85, 1.15, 1.5, 0.7, 1.1, 0.9, 1.2, 1.7, 0.8)
_STRETCH = 0.1  # in logs, the most by which a view's shape differs from the photo's
_WHOLE = 0.6  # an object that a view shows less of is neither asked for nor held against the model


class View(NamedTuple):
    """A picture and its N labelled boxes."""

    picture: Picture
    boxes: np.ndarray  # (N, 4) in the picture's pixels
    rows: np.ndarray  # (N,) each one's class
    vague: np.ndarray  # (N,) bool: the box holds a crowd or a piece of an object


def usual_zooms(photo: View, count: int) -> np.ndarray:
    """Up to 12 zooms, of which the first is 1. Where a search would cut the photo into tiles, some are as close."""
    size, zooms = photo.picture.size, np.array(_ZOOMS[:count])
    labelled = Candidates.of(photo.boxes, np.ones(len(photo.rows)), photo.rows, False)
    tile = max(strip_tiles(size), crowd_tiles(size, labelled), key=len)[-1]
    zooms[1::3] *= max(size) / max(tile[2:] - tile[:2])
    return zooms


def views(photo: View, zooms: Iterable[float], random: np.random.Generator) -> Iterator[View]:
    """The photo at each zoom. Every second view is mirrored."""
    for number, zoom in enumerate(zooms):
        view = photo if zoom == 1 else _cut(photo, _window(photo, zoom, random))
        if number % 2:
            mirrored = Picture(ImageOps.mirror(view.picture.image), view.picture.size)
            view = view._replace(picture=mirrored, boxes=unmirrored(view.boxes, view.picture.size[0]))
        yield view


def _window(photo: View, zoom: float, random: np.random.Generator) -> np.ndarray:
    """A window that holds one of the boxes if it can. Under a zoom of 1, it reaches beyond the photo."""
    size = np.array(photo.picture.size)
    sides = np.minimum(size.max() / zoom, size / min(zoom, 1.5)) * np.exp(
        random.uniform(-_STRETCH, _STRETCH) * np.array([0.5, -0.5])
    )
    low, high = np.minimum(size - sides, 0), np.maximum(size - sides, 0)
    if len(photo.boxes):
        box = random.choice(photo.boxes)
        low, high = np.sort([box[2:] - sides, box[:2]], 0).clip(low, high)
    corner = low + random.random(2) * (high - low)
    return np.concatenate([corner, corner + sides])


def _cut(photo: View, window: np.ndarray) -> View:
    image = photo.picture.image
    scale = np.tile(np.divide(image.size, photo.picture.size), 2)
    left, top, right, bottom = (window * scale).round().astype(int).tolist()
    shown = Image.new("RGB", (max(right - left, 1), max(bottom - top, 1)), PADDING_COLOUR)
    shown.paste(image, (-left, -top))
    whole = (photo.boxes * scale - (left, top, left, top)).astype(np.float32)
    boxes = whole.clip(0, np.array(shown.size * 2, np.float32))
    share = areas(boxes) / np.maximum(areas(whole), 1e-9)
    return View(
        Picture(shown, shown.size), *(each[share > 0] for each in (boxes, photo.rows, photo.vague | (share < _WHOLE)))
    )


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(-1)
