"""A second opinion from the crop labeller, on the few boxes where it can change the answer."""

from dataclasses import dataclass

import numpy as np

from box_kernels import leaders
from runtime.backends.contract import Plan, Step
from runtime.pipeline.frame import Candidates, Frame
from runtime.pipeline.scoring import fitted, logit, sigmoid

_ENCODE = Plan((Step("crop_image"),), ("pixels",), ("crop_embedding",))
_SAME_OBJECT = 0.7


def crop_logits(frame: Frame, boxes: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The labeller's logits (N, C) of each box's crop against the vocabulary's `rows`."""
    bundle = frame.models.bundle
    size, info = bundle.graph("crop_image").inputs["pixels"].shape[0], bundle.part("crops").info
    crops = np.concatenate([frame.lane.run(_ENCODE, frame.picture.resized((size, size), box))[0] for box in boxes])
    words = frame.models.text("crops").classes(frame.lane, [frame.vocabulary.phrases[row] for row in rows])
    return info["scale"] * np.einsum("nd,cd->nc", crops, words) + info["bias"]


@dataclass(frozen=True)
class Relabel:
    """Rescores the best `labels` open-class candidates of each of the best `crops` objects.

    Known classes already have a better judge, and an object under `floor` could not rise far enough to matter.
    """

    crops: int = 8
    labels: int = 8
    floor: float = 0.01
    parts = ("crops",)

    def __call__(self, frame: Frame, found: Candidates) -> Candidates:
        found = found.best()
        chosen, features = self.evidence(frame, found)
        weights = np.array(fitted()["crops"], np.float32)
        found.scores[chosen] = sigmoid((features * weights[:-1]).sum(1) + weights[-1])
        return found

    def evidence(self, frame: Frame, found: Candidates) -> tuple[np.ndarray, np.ndarray]:
        """The indices (N,) of the candidates to rescore, which must be sorted, and their features (N, 3).

        The features are the logit so far, the labeller's logit, and how far that is behind the crop's best label.
        """
        looks, written = frame.vocabulary.looks, ~found.known
        if len(looks):  # the labeller has not seen the examples
            written &= ~looks[found.rows].any(1)
        chosen = np.flatnonzero(written)
        objects, which = np.unique(
            leaders(found.boxes[chosen], found.scores[chosen], _SAME_OBJECT), return_inverse=True
        )
        best = found.take(chosen[objects[: self.crops]])
        boxes = best.boxes[best.scores >= self.floor]
        if len(boxes) == 0:
            return chosen[:0], np.empty((0, 3), np.float32)
        kept = np.concatenate([np.flatnonzero(which == crop)[: self.labels] for crop in range(len(boxes))])
        chosen, which = chosen[kept], which[kept]
        rows, columns = np.unique(found.rows[chosen], return_inverse=True)
        logits = crop_logits(frame, boxes, rows)[which, columns]
        top = np.array([logits[which == crop].max() for crop in range(len(boxes))])
        return chosen, np.stack([logit(found.scores[chosen]), logits, logits - top[which]], 1)
