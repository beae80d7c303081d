"""Draws boxes, captions and masks."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from runtime.results.fonts import typeset
from runtime.results.masks import Masks


def draw(
    image: Image.Image, boxes: np.ndarray, captions: Sequence[str], colour_ids: np.ndarray, masks: Masks | None
) -> Image.Image:
    """A copy of `image` with the best detection on top. Detections with the same colour id look alike."""
    image = image.copy()
    pen = ImageDraw.Draw(image)
    line = max(round(max(image.size) / 320), 1)
    for index in reversed(range(len(masks or ()))):
        assert masks is not None
        corner, inside = masks.cropped(index)
        if inside.size:
            pen.bitmap(corner, Image.fromarray(inside * np.uint8(110)), _colour(colour_ids[index]))
    for box, caption, colour_id in reversed(list(zip(boxes.tolist(), captions, colour_ids, strict=True))):
        pen.rectangle(box, outline=_colour(colour_id), width=line)
        caption, font = typeset(caption, max(7 * line, 11))
        _, _, width, height = pen.textbbox((line, line), caption, font)
        left, top = max(min(box[0], image.width - width - line), 0), max(box[1] - height - line, 0)
        pen.rectangle((left, top, left + width + line, top + height + line), _colour(colour_id))
        pen.text((left + line, top), caption, "black", font)
    return image


def _colour(colour_id: int) -> tuple[int, ...]:
    """Bright colours, with neighbouring ids far apart in hue."""
    return tuple(round(255 * each) for each in colorsys.hsv_to_rgb((0.15 + colour_id * 0.618) % 1, 0.65, 1))
