"""Relations between the final detections: one label for each object, and parts within their parents."""

from collections.abc import Mapping

import numpy as np

from box_kernels import nms
from runtime.errors import PromptError
from runtime.pipeline.candidates import Candidates
from runtime.vocabulary.vocabulary import Vocabulary

ONE_OBJECT = 0.7  # the IoU from which boxes of different classes show the same object
_MARGIN = 0.05  # a parent's box grows by this share of its size, since a hat may stick out
_INSIDE = 0.7  # the share of a part that must lie in that box
_LARGEST = 0.75  # of its parent's area


def parent_rows(vocabulary: Vocabulary, inside: Mapping[str, str]) -> np.ndarray:
    """(C,) the row of each class's parent, or -1."""
    if not isinstance(inside, Mapping):
        raise PromptError(
            f'inside is a dict from a part to its parent, such as {{"hard hat": "person"}}, not {inside!r}.'
        )
    parents = np.full(len(vocabulary.ids), -1)
    for names in inside.items():
        part, parent = (int(vocabulary.named(name, "inside names")[vocabulary.ids].argmax()) for name in names)
        parents[part] = parent
        while parent >= 0:
            if parent == part:
                raise PromptError(f"inside puts {names[0]!r} within itself.")
            parent = parents[parent]
    return parents


def one_label_each(found: Candidates, parents: np.ndarray) -> Candidates:
    """Only the best label of each object. A part does not compete with its parent."""
    return found.take(nms(found.boxes, found.scores, ONE_OBJECT, parents[found.rows]))


def find_parents(found: Candidates, parents: np.ndarray) -> np.ndarray:
    """(N,) the index of the candidate that each one lies in, or -1. `parents` is from `parent_rows`."""
    chosen, parts = np.full(len(found.rows), -1), np.flatnonzero(parents[found.rows] >= 0)
    if len(parts):
        own, sizes = found.boxes[parts, None], found.boxes[:, 2:] - found.boxes[:, :2]
        low, high = found.boxes[:, :2] - _MARGIN * sizes, found.boxes[:, 2:] + _MARGIN * sizes
        areas = sizes.prod(1)[parts, None]
        shares = (np.minimum(own[..., 2:], high) - np.maximum(own[..., :2], low)).clip(0).prod(2) / areas
        fits = (
            (shares >= _INSIDE) & (areas <= _LARGEST * sizes.prod(1)) & (parents[found.rows[parts], None] == found.rows)
        )
        # Where parents overlap, a part goes to the one whose middle it is nearest to, side to side, and the surer.
        aside = np.abs(own[..., 0] + own[..., 2] - low[:, 0] - high[:, 0]) / (2 * sizes[:, 0])
        merit = shares - aside + 0.25 * found.scores
        chosen[parts] = np.where(fits.any(1), np.where(fits, merit, -np.inf).argmax(1), -1)
    return chosen


def without_orphans(found: Candidates, parents: np.ndarray) -> Candidates:
    """Drop the parts that lie in no parent, and then their own parts."""
    while (orphans := (parents[found.rows] >= 0) & (find_parents(found, parents) < 0)).any():
        found = found.take(~orphans)
    return found
