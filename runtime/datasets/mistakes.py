"""Picks the worst misses and false boxes of an evaluation, and draws them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from box_kernels import pairwise_iou
from runtime.datasets.per_class import IOU, Judged
from runtime.media.images import read_image

TRUE_COLOUR, FOUND_COLOUR = "#00e0ff", "#ff9100"
SIDE = 360  # of a drawing, in pixels
_NEAR = 0.1  # the IoU from which a box may have been meant for an object


@dataclass(frozen=True)
class Mistake:
    photo: Path
    name: str  # of its class
    cause: str
    weight: tuple[float, ...]  # the worst has the highest
    true_box: np.ndarray | None
    found_box: np.ndarray | None

    def drawn(self) -> Image.Image:
        """The boxes with some of the photo around them."""
        picture = read_image(self.photo)
        colours = ((self.true_box, TRUE_COLOUR), (self.found_box, FOUND_COLOUR))
        boxes = [(box.reshape(2, 2), colour) for box, colour in colours if box is not None]
        corners = np.concatenate([box for box, _ in boxes])
        size = np.minimum(max(2 * np.ptp(corners, axis=0).max(), SIDE / 3), picture.size)
        low = ((corners.min(0) + corners.max(0) - size) / 2).clip(0, picture.size - size)
        scale = SIDE / size.max()
        width, height = np.maximum(size * scale, 1).round().astype(int).tolist()
        image = Image.fromarray(picture.resized((width, height), np.concatenate([low, low + size])))
        for box, colour in boxes:
            edges = ((box - low) * scale).clip(0, (width - 1, height - 1)).ravel().tolist()
            ImageDraw.Draw(image).rectangle(edges, outline=colour, width=3)
        return image


def worst(mistakes: Sequence[Mistake], count: int) -> list[Mistake]:
    """Classes take turns, and so do photos, so that one of them cannot fill the page."""
    ranked = sorted(mistakes, key=lambda each: each.weight, reverse=True)
    for group in (lambda each: (each.name, each.photo), lambda each: each.name):
        seen: Counter[object] = Counter()
        turns = []
        for each in ranked:
            turns.append(seen[group(each)])
            seen[group(each)] += 1
        ranked = [ranked[index] for index in np.argsort(turns, kind="stable")]
    return ranked[:count]


def misses(judged: Judged, names: Sequence[str], thresholds: np.ndarray) -> Iterator[Mistake]:
    """The objects that no detection above its threshold found. The worst scored lowest, and then are largest."""
    image, found = judged.image, judged.found
    kept, overlap = found.scores >= thresholds[found.class_ids], pairwise_iou(image.boxes, found.boxes)
    for index in np.setdiff1d(np.flatnonzero(~image.crowd), judged.claimed[kept]):
        box, same = image.boxes[index], found.class_ids == image.class_ids[index]
        score, cause, shown = 0.0, "not found", None
        if len(rows := np.flatnonzero(judged.claimed == index)):
            score, shown = float(found.scores[rows[0]]), rows[0]
            cause = f"scored only {score:.3f}"
        if len(rows := np.flatnonzero(kept & ~same & (overlap[index] >= IOU))):
            cause, shown = f"{cause}, taken for {names[found.class_ids[rows[0]]]}", rows[0]
        elif len(rows := np.flatnonzero(kept & same & judged.false & (overlap[index] >= _NEAR))):
            cause, shown = f"the box found has an IoU of {overlap[index, rows[0]]:.2f}", rows[0]
        weight = -score, float(np.prod((box[2:] - box[:2]) / found.image_size))
        name = names[image.class_ids[index]]
        yield Mistake(image.path, name, cause, weight, box, None if shown is None else found.boxes[shown])


def false_boxes(judged: Judged, names: Sequence[str], thresholds: np.ndarray) -> Iterator[Mistake]:
    """The false detections that pass their threshold. The worst scored highest."""
    image, found = judged.image, judged.found
    for row in np.flatnonzero(judged.false & (found.scores >= thresholds[found.class_ids])):
        overlap, score = pairwise_iou(found.boxes[[row]], image.boxes)[0], float(found.scores[row])
        cause, true_box = "nothing is labelled here", None
        if overlap.max(initial=0) >= _NEAR:
            nearest = overlap.argmax()
            true_box, name = image.boxes[nearest], names[image.class_ids[nearest]]
            if overlap[nearest] < IOU:
                cause = f"an IoU of {overlap[nearest]:.2f} with {name}"
            else:
                cause = "a second box" if image.class_ids[nearest] == found.class_ids[row] else f"labelled {name}"
        name = names[found.class_ids[row]]
        yield Mistake(image.path, name, f"scored {score:.2f}, {cause}", (score,), true_box, found.boxes[row])
