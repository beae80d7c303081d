"""The RPN head's training batches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from export.training.scenes import Framing, Pane, Scenes
from runtime.datasets.coco import LabelledImage

PADDING, IGNORED = -1, -2  # class ids of an empty slot, and of an area that is neither object nor background
_MOST_BOXES = 96
SMALL, FULL = (448, 320), (640, 480)  # canvases; a step on the small one costs half as much
_SMALL_STEPS = 0.75
_FRAMING = Framing(zoom=(-0.55, 0.3), close_ups=0.3, padded=True)


class Batch(NamedTuple):
    pixels: Tensor  # (B, H, W, 3) uint8
    boxes: Tensor  # (B, G, 4) x1 y1 x2 y2 in pixels
    class_ids: Tensor  # (B, G)


class Views(torch.utils.data.Dataset[Batch]):
    """Item `step` is that step's batch. It depends on the seed and the step alone, so a run can resume."""

    def __init__(self, images: Sequence[LabelledImage], steps: int, batch: int, seed: int) -> None:
        self.scenes, self.steps, self.batch, self.seed = Scenes(images, most_repeats=3), steps, batch, seed

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> Batch:
        random = np.random.default_rng([self.seed, step])
        canvas_size, mosaics = (SMALL, 0.15) if step < _SMALL_STEPS * self.steps else (FULL, 0.3)
        width, height = canvas_size[::-1] if step % 4 == 3 else canvas_size
        pixels = np.empty((self.batch, height, width, 3), np.uint8)
        labels = np.full((self.batch, _MOST_BOXES, 5), PADDING, np.float32)
        for index in range(self.batch):
            mosaic = random.random() < mosaics and step < 0.92 * self.steps  # training ends on whole scenes
            photos = [self.scenes.pick(random) for _ in range(4 if mosaic else 1)]
            canvas, panes = self.scenes.compose((width, height), photos, _FRAMING, random)
            rows = np.concatenate([self._labels(pane) for pane in panes])[:_MOST_BOXES]
            pixels[index], labels[index, : len(rows)] = np.asarray(canvas), rows
        joined = torch.from_numpy(labels[:, : max((labels[..., 4] != PADDING).sum(1).max(), 1)])
        return Batch(torch.from_numpy(pixels), joined[..., :4], joined[..., 4].long())

    def _labels(self, pane: Pane) -> np.ndarray:
        """Rows of x1 y1 x2 y2 class."""
        image = self.scenes.images[pane.photo]
        boxes, share = pane.place(image.boxes)
        class_ids = np.where(image.crowd | (share == 0), IGNORED, image.class_ids)
        return np.column_stack([boxes, class_ids])[(boxes[:, 2:] - boxes[:, :2]).min(1) > 1]


def jitter_colours(pixels: Tensor) -> Tensor:
    """Random brightness, tint, contrast and saturation for each image of (B, H, W, 3), 0 to 255."""

    def factor(spread: float, channels: int = 1) -> Tensor:
        return 1 + spread * (2 * torch.rand(len(pixels), 1, 1, channels, device=pixels.device) - 1)

    colours = pixels.float()
    colours = torch.lerp(colours.mean(3, keepdim=True), colours, factor(0.5))
    return ((colours - 115) * factor(0.3) + 115).mul_(factor(0.3) * factor(0.06, 3)).clamp_(0, 255)
