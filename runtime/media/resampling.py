"""Pillow's antialiased bilinear filter, for arrays. It goes down the picture first, where whole rows are vectors."""

from functools import lru_cache, partial

import numpy as np

from box_kernels.jit import kernel


def resample(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """uint8 (H, W, 3) stretched to `size`. It rounds once, so a value may differ from Pillow's by 1."""
    height, width = pixels.shape[:2]
    if (width, height) == size:
        return pixels
    rows = np.ascontiguousarray(pixels).reshape(height, -1)
    rows.flags.writeable = False  # so that Numba compiles one version, whatever the caller's array allows
    return _filter(rows, *_taps(height, size[1]), *_taps(width, size[0])).reshape(size[1], size[0], 3)


@lru_cache(maxsize=64)
def _taps(length: int, wanted: int) -> tuple[np.ndarray, np.ndarray]:
    """For each of the `wanted` results along one axis, the first pixel that it reads and the weights from there on."""
    reach, centres = max(length / wanted, 1), (np.arange(wanted) + 0.5) * length / wanted
    count = min(int(np.ceil(2 * reach)), length)
    first = np.floor(centres - reach + 0.5).clip(0, length - count)
    weights = np.maximum(1 - np.abs(first[:, None] + np.arange(count) + 0.5 - centres[:, None]) / reach, 0)
    return first.astype(np.uint64), (weights / weights.sum(1, keepdims=True)).astype(np.float32)


@partial(kernel, fastmath=True)
def _filter(rows: np.ndarray, tops: np.ndarray, down: np.ndarray, lefts: np.ndarray, across: np.ndarray) -> np.ndarray:
    result, line = np.empty((len(tops), 3 * len(lefts)), np.uint8), np.empty(rows.shape[1], np.float32)
    one, two, three = np.uint64(1), np.uint64(2), np.uint64(3)  # unsigned indices need no check for a negative one
    for y in range(len(tops)):
        line[:] = 0.5  # the weights sum to 1, so this makes the conversion to bytes round
        for tap in range(down.shape[1]):
            weight, row = down[y, tap], rows[tops[y] + np.uint64(tap)]
            for index in range(len(line)):
                line[index] += weight * np.float32(row[index])
        for x in range(len(lefts)):
            red = green = blue = np.float32(0)
            at = three * lefts[x]
            for tap in range(across.shape[1]):
                weight = across[x, tap]
                red, green, blue = (
                    red + weight * line[at],
                    green + weight * line[at + one],
                    blue + weight * line[at + two],
                )
                at += three
            result[y, 3 * x], result[y, 3 * x + 1], result[y, 3 * x + 2] = (
                np.int32(red),
                np.int32(green),
                np.int32(blue),
            )
    return result
