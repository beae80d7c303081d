"""Masks, kept as SAM's small logit grids until a caller asks for one."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from box_kernels import despeckle


class Patch(NamedTuple):
    """The part of a logit grid that holds one mask."""

    logits: np.ndarray  # (h, w) float16; above 0 is inside
    window: np.ndarray  # (4,) the area that the grid covers, x1 y1 x2 y2 in the image's pixels

    def box(self) -> np.ndarray | None:
        """The box that spans the mask, to a fraction of a cell, or None if the mask is empty."""
        logits = self.logits.astype(np.float32)
        if not (logits > 0).any():
            return None
        spans = np.array([_span(logits.max(axis)) for axis in (0, 1)]).T
        return (self.window[:2] + spans * (self.window[2:] - self.window[:2])).ravel()


def _span(profile: np.ndarray) -> tuple[float, float]:
    """Where a row of cells first and last crosses zero, from 0 to 1."""
    first, last = np.flatnonzero(profile > 0)[[0, -1]]
    before = profile[first] / (profile[first] - profile[first - 1]) if first else 0.5
    after = profile[last] / (profile[last] - profile[last + 1]) if last + 1 < len(profile) else 0.5
    return (first + 0.5 - before) / len(profile), (last + 0.5 + after) / len(profile)


class Masks:
    """One mask for each detection. `masks[i]` is a new boolean array of the image's height and width."""

    def __init__(self, patches: Sequence[Patch], image_size: tuple[int, int]) -> None:
        self._patches, self._size = list(patches), image_size

    def __len__(self) -> int:
        return len(self._patches)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> np.ndarray:
        return self._paste(index, np.zeros(self._size[::-1], bool))

    def cropped(self, index: int) -> tuple[tuple[int, int], np.ndarray]:
        """The left and top of a window around the mask, and the mask within it."""
        logits, window = self._patches[index]
        low, high = window.round().astype(int).reshape(2, 2).clip(0, self._size)
        if (high <= low).any():
            return (0, 0), np.zeros((0, 0), bool)
        grid = Image.fromarray(logits.astype(np.float32))
        shown = ((np.array([low, high]) - window[:2]) / (window[2:] - window[:2])).clip(0, 1) * grid.size
        grown = grid.resize(tuple((high - low).tolist()), Image.Resampling.BILINEAR, tuple(shown.ravel().tolist()))
        return tuple(low.tolist()), despeckle(np.asarray(grown) > 0)

    def take(self, indices: Sequence[int]) -> "Masks":
        return Masks([self._patches[index] for index in indices], self._size)

    def rle(self, index: int) -> dict[str, Any]:
        """The mask in COCO's compressed run-length form."""
        from faster_coco_eval import mask as mask_tools  # slow to import, and few callers need it

        mask = np.zeros(self._size[::-1], np.uint8, order="F")
        encoded = mask_tools.encode(self._paste(index, mask))
        return {"size": list(mask.shape), "counts": encoded["counts"].decode()}

    def _paste(self, index: int, mask: np.ndarray) -> np.ndarray:
        (left, top), inside = self.cropped(index)
        mask[top : top + inside.shape[0], left : left + inside.shape[1]] = inside
        return mask
