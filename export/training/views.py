"""Random training views of labelled images: rescaled, close up, or four to a canvas."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from runtime.bundle.shapes import PADDING_COLOUR
from runtime.datasets.coco import LabelledImage

PADDING, IGNORED = -1, -2  # class ids of an empty slot, and of an area that is neither object nor background
_MOST_BOXES = 96
_KEPT_IN_MEMORY = 5000
SMALL, FULL = (448, 320), (640, 480)  # canvases; a step on the small one costs half as much
_SMALL_STEPS = 0.75


class Batch(NamedTuple):
    pixels: Tensor  # (B, H, W, 3) uint8
    boxes: Tensor  # (B, G, 4) x1 y1 x2 y2 in pixels
    class_ids: Tensor  # (B, G)


def open_photo(image: LabelledImage) -> Image.Image:
    with Image.open(image.path) as photo:
        return ImageOps.exif_transpose(photo).convert("RGB")


class Views(torch.utils.data.Dataset[Batch]):
    """Item `step` is that step's batch. It depends on the seed and the step alone, so a run can resume."""

    def __init__(self, images: Sequence[LabelledImage], steps: int, batch: int, seed: int) -> None:
        self.images, self.steps, self.batch, self.seed = images, steps, batch, seed
        with ThreadPoolExecutor() as pool:
            self.photos = list(pool.map(open_photo, images[:_KEPT_IN_MEMORY]))
        # Images with a class that under 3% of images show come up more often.
        present = [np.unique(image.class_ids) for image in images]
        share = np.bincount(np.concatenate(present)) / len(images)
        weights = np.array([np.sqrt(0.03 / share[ids].min(initial=0.03)) for ids in present]).clip(max=3)
        self.cumulative = np.cumsum(weights / weights.sum())

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> Batch:
        random = np.random.default_rng([self.seed, step])
        canvas_size, mosaics = (SMALL, 0.15) if step < _SMALL_STEPS * self.steps else (FULL, 0.3)
        width, height = canvas_size[::-1] if step % 4 == 3 else canvas_size
        pixels = np.empty((self.batch, height, width, 3), np.uint8)
        labels = np.full((self.batch, _MOST_BOXES, 5), PADDING, np.float32)
        for index in range(self.batch):
            canvas = Image.new("RGB", (width, height), PADDING_COLOUR)
            panes = [(0, 0, width, height)]
            if random.random() < mosaics and step < 0.92 * self.steps:  # training ends on whole scenes
                x, y = (random.uniform(0.3, 0.7, 2) * (width, height)).astype(int).tolist()
                panes = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
            rows = np.concatenate([self._paint(canvas, pane, random) for pane in panes])[:_MOST_BOXES]
            pixels[index], labels[index, : len(rows)] = np.asarray(canvas), rows
        joined = torch.from_numpy(labels[:, : max((labels[..., 4] != PADDING).sum(1).max(), 1)])
        return Batch(torch.from_numpy(pixels), joined[..., :4], joined[..., 4].long())

    def _paint(self, canvas: Image.Image, pane: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
        """Fill `pane` from a random image. Returns its rows of x1 y1 x2 y2 class."""
        index = min(int(self.cumulative.searchsorted(random.random())), len(self.images) - 1)
        image = self.images[index]
        photo = self.photos[index] if index < len(self.photos) else open_photo(image)
        size = np.array(pane[2:]) - pane[:2]
        start, extent = _window(image, np.array(photo.size), size, random)
        scale = size / extent
        low, high = np.maximum(start, 0), np.minimum(start + extent, photo.size)
        shown = np.maximum(((high - low) * scale).round().astype(int), 1).tolist()
        patch = photo.resize(tuple(shown), Image.Resampling.BILINEAR, (*low, *high))
        boxes = (image.boxes - np.tile(low, 2)) * np.tile(scale, 2)
        if random.random() < 0.5:
            patch = ImageOps.mirror(patch)
            boxes[:, [0, 2]] = shown[0] - boxes[:, [2, 0]]
        corner = np.clip(((low - start) * scale).astype(int), 0, np.maximum(size - shown, 0)) + pane[:2]
        canvas.paste(patch, tuple(corner.tolist()))
        visible = boxes.clip(0, np.tile(shown, 2))
        sides = visible[:, 2:] - visible[:, :2]
        sliver = (sides.prod(1) < 0.3 * (boxes[:, 2:] - boxes[:, :2]).prod(1)) | (sides.min(1) < 4)
        class_ids = np.where(image.crowd | sliver, IGNORED, image.class_ids)
        return np.column_stack([visible + np.tile(corner, 2), class_ids])[sides.min(1) > 1]


def _window(
    image: LabelledImage, photo: np.ndarray, pane: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The corner and size of the part of a photo to show. It may reach past the photo."""
    shape = pane * np.exp(random.uniform(-0.17, 0.17) * np.array([1, -1]))
    sides = image.boxes[:, 2:] - image.boxes[:, :2]
    large = np.flatnonzero((sides.prod(1) > 56**2) & ~image.crowd)
    if len(large) and random.random() < 0.3:
        # A close-up, since users' photos often show one object and COCO's seldom do. Classes take turns.
        chosen = random.choice(large[image.class_ids[large] == random.choice(np.unique(image.class_ids[large]))])
        extent = np.minimum(shape * (sides[chosen] / shape).max() * random.uniform(1.0, 1.9), photo)
        start = image.boxes[chosen, :2] - random.random(2) * (extent - sides[chosen])
        return start.clip(0, photo - extent), extent
    extent = shape * np.sqrt((photo / shape).prod()) * np.exp(random.uniform(-0.55, 0.3))
    return random.random(2) * (photo - extent), extent


def jitter_colours(pixels: Tensor) -> Tensor:
    """Random brightness, tint, contrast and saturation for each image of (B, H, W, 3), 0 to 255."""

    def factor(spread: float, channels: int = 1) -> Tensor:
        return 1 + spread * (2 * torch.rand(len(pixels), 1, 1, channels, device=pixels.device) - 1)

    colours = pixels.float()
    colours = torch.lerp(colours.mean(3, keepdim=True), colours, factor(0.5))
    return ((colours - 115) * factor(0.3) + 115).mul_(factor(0.3) * factor(0.06, 3)).clamp_(0, 255)
