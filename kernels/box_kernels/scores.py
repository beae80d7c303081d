"""Score kernels: which labels a region may take, and score refinement (SRM)."""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from box_kernels.jit import kernel


def sigmoid(odds: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-odds.clip(-60, 60)))


def logit(probability: np.ndarray) -> np.ndarray:
    probability = probability.clip(1e-7, 1 - 1e-6)
    return np.log(probability / (1 - probability))


def srm(scores: ArrayLike, quality: ArrayLike, *, typical: float = 0.85, weight: float = 2.0) -> np.ndarray:
    """Refine `scores` (0 to 1) by mask `quality` (0 to 1), each box on its own.

    The odds are multiplied by (quality / typical) ** weight. A typical mask leaves its score unchanged,
    so scores compare across images, and with boxes that have no mask.
    """
    scores = np.asarray(scores, np.float32)
    raised = scores * (np.clip(np.asarray(quality, np.float32), 0.01, 1) / typical) ** weight
    return raised / (raised + (1 - scores))


def srm_minmax(scores: ArrayLike, quality: ArrayLike) -> np.ndarray:
    """SRM as published: both lists scaled to 0..1 within the image, then multiplied. A lone box gets 0."""
    both = np.array([scores, quality], np.float32)
    both -= both.min(1, keepdims=True, initial=np.inf)
    span = both.max(1, keepdims=True, initial=0)
    return (both / np.where(span > 0, span, 1)).prod(0)


@partial(kernel, fastmath=True)
def _dot(vectors: np.ndarray, first: int, second: int) -> np.float32:
    total = np.float32(0)
    for axis in range(vectors.shape[1]):
        total += vectors[first, axis] * vectors[second, axis]
    return total


@kernel
def shortlist(
    logits: np.ndarray, background: np.ndarray, wanted: np.ndarray, centred: np.ndarray, same: float, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each region's `count` likeliest classes and its `wanted` ones, with their log-odds.

    `logits`, `background` (the log-sum of the background words' logits that compete with each class) and
    `wanted` (bool) are (R, C). A class is weighed against its background or against the region's best
    class, whichever is stronger; the best class is no rival when the two rows of `centred` (C, D, unit
    length) have a cosine of `same` or more. So another prompt changes a score only if it beats the
    whole background. Returns the regions, classes and log-odds of the chosen pairs.
    """
    rows, classes = logits.shape
    count = min(count, classes)
    most = rows * count + wanted.sum()
    regions, class_ids, odds = np.empty(most, np.int64), np.empty(most, np.int64), np.empty(most, np.float32)
    top = np.empty(count, np.float32)
    found = 0
    for row in range(rows):
        top[:] = -np.inf
        best = 0
        for index in range(classes):
            if logits[row, index] > logits[row, best]:
                best = index
            margin, slot = logits[row, index] - background[row, index], count - 1
            if margin > top[slot]:
                while slot and margin > top[slot - 1]:
                    top[slot] = top[slot - 1]
                    slot -= 1
                top[slot] = margin
        ties = np.count_nonzero(top == top[-1])  # the places that classes level with the last one may take
        for index in range(classes):
            rival = background[row, index]
            margin = logits[row, index] - rival
            ties -= margin == top[-1]
            if margin > top[-1] or (margin == top[-1] and ties >= 0) or wanted[row, index]:
                if index != best and logits[row, best] > rival and _dot(centred, index, best) < same:
                    rival = logits[row, best]
                regions[found], class_ids[found], odds[found] = row, index, logits[row, index] - rival
                found += 1
    return regions[:found], class_ids[:found], odds[:found]
