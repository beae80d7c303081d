"""Learns heads from samples: once from all photos, and once without each fold of them."""

import numpy as np

from runtime.fitting.samples import Samples
from runtime.fitting.solvers import Basis, logistic, ridge
from runtime.fitting.views import areas
from runtime.pipeline.heads import corrected, correction

PENALTIES = np.array([0.2, 0.05, 0.012, 0.8])  # the first is taken where nothing tells them apart
# What an untested head gives its own boxes. One example then seldom fires in a photo without its object.
OWN_LOGIT = 2.3
_BOX_PENALTIES = np.array([8, 2, 0.5, 40, 1e4])
_POOR, _GOOD = 0.4, 0.9  # a chosen patch's target rises from 0 to 1 between these overlaps of its corrected box
_WORDS, _PIVOT = 0.75, -3.0  # a head starts from the words' logit, flattened by this factor around that logit
_CLASSES_AT_ONCE = 4


def learn_corrections(samples: Samples, weights: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """The box corrections (F, 4, D + 2) of all classes. `folds` (F, S) says which samples each may learn from.

    The penalty is the one that best corrects the boxes that were left out.
    """
    used = samples.pull > 0
    if not used.any():
        return np.zeros((len(folds), 4, samples.features.shape[1]), np.float32)
    samples, weights, folds = samples.take(used), (weights * samples.pull)[used], folds[:, used]
    basis, targets = Basis(samples.features, weights), correction(samples.boxes, samples.truths)
    solved = np.array([ridge(basis.features[own], targets[own], weights[own], _BOX_PENALTIES) for own in folds])
    solved, merits = basis.original(solved), np.zeros(len(_BOX_PENALTIES))
    for own, choices in zip(folds, solved, strict=True):
        left_out = samples.take(~own & samples.chosen)
        merits += [_overlaps(left_out, each).sum() for each in choices]
    return solved[:, merits.argmax()]


def learn_scores(
    samples: Samples,
    weights: np.ndarray,
    folds: np.ndarray,
    corrections: np.ndarray,
    words: np.ndarray,
    rows: np.ndarray,
) -> np.ndarray:
    """The logit weights (K, F, penalties, D + 2) of the classes in `rows` (K,), which are held to their `words`.

    Where a fold has no box of a class, the class keeps its words.
    """
    quality = samples.chosen * ((_overlaps(samples, corrections) - _POOR) / (_GOOD - _POOR)).clip(0, 1)
    basis = Basis(samples.features, np.maximum(quality, 0.02) / 4 / np.sqrt(len(rows)) * weights.min())
    start, learned = starting_weights(words[rows]), []
    for first in range(0, len(rows), _CLASSES_AT_ONCE):
        own = samples.rows == rows[first : first + _CLASSES_AT_ONCE, None]
        counted = (weights * ~(own & samples.ignored))[:, None] * folds
        counted *= ((own & samples.chosen)[:, None] & folds).any(2, keepdims=True)
        shape = (len(own), len(folds), len(PENALTIES), len(weights))
        offsets = start[first : first + _CLASSES_AT_ONCE] @ samples.features.T
        arrays = offsets[:, None, None], (own * quality)[:, None, None], counted[:, :, None]
        offsets, targets, counted = (
            np.broadcast_to(each, shape).reshape(-1, shape[3]).astype(np.float32) for each in arrays
        )
        solved = logistic(basis, offsets, targets, counted, np.resize(PENALTIES, len(offsets)))
        learned.append(solved.reshape(*shape[:3], -1))
    return np.concatenate(learned) + start[:, None, None]


def starting_weights(words: np.ndarray) -> np.ndarray:
    """What heads are held to, given their words' weights (K, D + 2)."""
    start = _WORDS * words
    start[:, -1] += (1 - _WORDS) * _PIVOT
    return start


def _overlaps(samples: Samples, corrections: np.ndarray) -> np.ndarray:
    """The IoU (S,) of each corrected box with its labelled one."""
    boxes, truths = corrected(samples.boxes, samples.features @ corrections.T, samples.sizes), samples.truths
    shared = areas(np.concatenate([np.maximum(boxes, truths)[:, :2], np.minimum(boxes, truths)[:, 2:]], 1))
    return shared / np.maximum(areas(boxes) + areas(truths) - shared, 1e-9)
