"""Kernels that clean up a result: boxes that only gather or repeat others, and the specks and pinholes of a mask."""

import numpy as np
from numpy.typing import ArrayLike

from box_kernels.consolidation import _area, _earlier_of_class, _ranked, _shared
from box_kernels.jit import kernel

_INSIDE = 0.85  # a member has this share of its area in the gathering box ...
_SMALLER = 0.6  # ... at most this share of that box's area ...
_RIVAL = 0.4  # ... and at least this share of its score
_SPANNED = 0.75  # the members' hull fills this share of the box
_FILLED = 0.3  # and their own areas this share


def gatherers(boxes: ArrayLike, scores: ArrayLike, class_ids: ArrayLike | None = None) -> np.ndarray:
    """(N,) bool: the box is no more than the outline of three or more others of its class, or of two better ones."""
    boxes, scores, order, class_ids = _ranked(boxes, scores, class_ids)
    return _gatherers(
        boxes, scores, _earlier_of_class(order, class_ids), _earlier_of_class(order[::-1].copy(), class_ids)
    )


@kernel
def _gatherers(boxes: np.ndarray, scores: np.ndarray, better: np.ndarray, worse: np.ndarray) -> np.ndarray:
    found = np.zeros(len(boxes), np.bool_)
    for index in range(len(boxes)):
        area, filled, votes = _area(boxes, index), 0.0, 0
        left, top, right, bottom = np.inf, np.inf, -np.inf, -np.inf
        for chain, vote in ((better, 3), (worse, 2)):
            other = chain[index]
            while other >= 0 and scores[other] >= _RIVAL * scores[index]:
                shared, own = _shared(boxes, index, boxes, other), _area(boxes, other)
                if shared >= _INSIDE * own and own <= _SMALLER * area:
                    filled, votes = filled + shared, votes + vote
                    left, top = min(left, boxes[other, 0]), min(top, boxes[other, 1])
                    right, bottom = max(right, boxes[other, 2]), max(bottom, boxes[other, 3])
                other = chain[other]
        found[index] = votes >= 6 and filled >= _FILLED * area and (right - left) * (bottom - top) >= _SPANNED * area
    return found


def deficits(boxes: ArrayLike, scores: ArrayLike, class_ids: ArrayLike | None, overlap: float) -> np.ndarray:
    """(2, N): how far each score is behind the best of its class, and behind the best of those that overlap its box.

    Boxes overlap if they share at least `overlap` of the smaller one's area.
    """
    boxes, scores, order, class_ids = _ranked(boxes, scores, class_ids)
    return _deficits(boxes, scores, _earlier_of_class(order, class_ids), float(overlap))


@kernel
def _deficits(boxes: np.ndarray, scores: np.ndarray, better: np.ndarray, overlap: float) -> np.ndarray:
    behind = np.zeros((2, len(boxes)), np.float32)
    for index in range(len(boxes)):
        other = better[index]
        while other >= 0:
            behind[0, index] = scores[other] - scores[index]
            if _shared(boxes, index, boxes, other) >= overlap * min(_area(boxes, index), _area(boxes, other)):
                behind[1, index] = behind[0, index]
            other = better[other]
    return behind


def despeckle(mask: ArrayLike, share: float = 0.01) -> np.ndarray:
    """A copy of a mask (H, W) without the islands and enclosed holes that are under `share` of its area."""
    mask = np.array(mask, np.bool_, order="C")
    for value in (True, False):
        _flip_small(mask, value, int(share * np.count_nonzero(mask)))
    return mask


@kernel
def _flip_small(mask: np.ndarray, value: bool, smallest: int) -> None:
    """Invert the 4-connected regions of `value` that have fewer than `smallest` pixels, but no hole at the border."""
    height, width = mask.shape
    pixels, seen, queue = mask.ravel(), np.zeros(mask.size, np.bool_), np.empty(mask.size, np.int64)
    for seed in range(mask.size):
        if seen[seed] or pixels[seed] != value:
            continue
        queue[0], seen[seed], done, count, at_border = seed, True, 0, 1, False
        while done < count:
            y, x = queue[done] // width, queue[done] % width
            done += 1
            for row, column in ((y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)):
                place = row * width + column
                if not (0 <= row < height and 0 <= column < width):
                    at_border = True
                elif not seen[place] and pixels[place] == value:
                    queue[count], seen[place] = place, True
                    count += 1
        if count < smallest and (value or not at_border):
            pixels[queue[:count]] = not value
