"""Random scenes from labelled photos: rescaled, close up, or four to a canvas."""

import math
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache, cached
from PIL import Image

from runtime.bundle.shapes import PADDING_COLOUR
from runtime.datasets.coco import LabelledImage
from runtime.media.images import Picture, read_image

LONGEST_SIDE = 1024
_IN_MEMORY = 3e9  # bytes of decoded photos
_SLIVER = 0.3, 4  # the least share of an object's area, and the least side in pixels, that still shows the object


class Framing(NamedTuple):
    zoom: tuple[float, float]  # the range of a window's side against its photo's, in logs
    close_ups: float  # the share of windows that lie around one object
    padded: bool  # whether a window may reach past its photo


class Pane(NamedTuple):
    """Where a window of one photo went on the canvas."""

    photo: int
    low: np.ndarray  # the window's corner in the photo
    scale: np.ndarray
    shown: np.ndarray  # the window's size on the canvas
    mirrored: bool
    corner: np.ndarray

    def place(self, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A photo's boxes on the canvas, and the share of each that shows. A sliver's share is 0."""
        boxes = (boxes - np.tile(self.low, 2)) * np.tile(self.scale, 2)
        if self.mirrored:
            boxes[:, [0, 2]] = self.shown[0] - boxes[:, [2, 0]]
        visible = boxes.clip(0, np.tile(self.shown, 2))
        sides = visible[:, 2:] - visible[:, :2]
        share = sides.prod(1) / np.maximum((boxes[:, 2:] - boxes[:, :2]).prod(1), 1e-6)
        return visible + np.tile(self.corner, 2), share * (share >= _SLIVER[0]) * (sides.min(1) >= _SLIVER[1])


@cached(LRUCache(_IN_MEMORY, lambda photo: 4 * math.prod(photo.held)), lock=threading.Lock())
def open_photo(path: Path) -> Picture:
    """The photo, with no more pixels than a view can show."""
    photo = read_image(path, at_least=LONGEST_SIDE)
    photo.image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return photo


class Scenes:
    """Photos with a class that under 3% of them show come up more often, by up to `most_repeats` times."""

    def __init__(self, images: Sequence[LabelledImage], most_repeats: float) -> None:
        self.images = images
        present = [np.unique(image.class_ids) for image in images]
        share = np.bincount(np.concatenate(present)) / len(images)
        weights = np.array([np.sqrt(0.03 / share[ids].min(initial=0.03)) for ids in present]).clip(max=most_repeats)
        self._cumulative = np.cumsum(weights / weights.sum())

    def pick(self, random: np.random.Generator) -> tuple[int, Picture]:
        index = min(int(self._cumulative.searchsorted(random.random())), len(self.images) - 1)
        return index, open_photo(self.images[index].path)

    def compose(
        self,
        size: tuple[int, int],
        photos: Sequence[tuple[int, Picture]],
        framing: Framing,
        random: np.random.Generator,
    ) -> tuple[Image.Image, list[Pane]]:
        """A canvas that shows one or four `photos` from `pick`."""
        canvas, (width, height) = Image.new("RGB", size, PADDING_COLOUR), size
        areas = [(0, 0, width, height)]
        if len(photos) > 1:
            x, y = (random.uniform(0.3, 0.7, 2) * size).astype(int).tolist()
            areas = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
        panes = []
        for area, (index, photo) in zip(areas, photos, strict=True):
            room = np.array(area[2:]) - area[:2]
            start, extent = _window(self.images[index], np.array(photo.size), room, framing, random)
            scale = room / extent
            low, high = np.maximum(start, 0), np.minimum(start + extent, photo.size)
            shown = np.maximum(((high - low) * scale).round().astype(int), 1)
            corner = np.clip(((low - start) * scale).astype(int), 0, np.maximum(room - shown, 0)) + area[:2]
            panes.append(Pane(index, low, scale, shown, random.random() < 0.5, corner))
            patch = photo.resized(tuple(shown.tolist()), np.concatenate([low, high]))
            canvas.paste(Image.fromarray(patch[:, ::-1] if panes[-1].mirrored else patch), tuple(corner.tolist()))
        return canvas, panes


def _window(
    image: LabelledImage, photo: np.ndarray, room: np.ndarray, framing: Framing, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The corner and size of the part of a photo to show."""
    shape = room * np.exp(random.uniform(-0.17, 0.17) * np.array([1, -1]))
    sides = image.boxes[:, 2:] - image.boxes[:, :2]
    large = np.flatnonzero((sides.prod(1) > 56**2) & ~image.crowd)
    if len(large) and random.random() < framing.close_ups:
        # Users' photos often show one object and COCO's seldom do. Classes take turns.
        chosen = random.choice(large[image.class_ids[large] == random.choice(np.unique(image.class_ids[large]))])
        extent = np.minimum(shape * (sides[chosen] / shape).max() * random.uniform(1.0, 1.9), photo)
        start = image.boxes[chosen, :2] - random.random(2) * (extent - sides[chosen])
        return start.clip(0, photo - extent), extent
    extent = shape * np.sqrt((photo / shape).prod()) * np.exp(random.uniform(*framing.zoom))
    extent = extent if framing.padded else np.minimum(extent, photo)
    return random.random(2) * (photo - extent), extent
