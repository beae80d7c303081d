"""What stages hand to each other."""

from typing import NamedTuple

import numpy as np

from box_kernels.consolidation import Clusters


class Candidates(NamedTuple):
    """N pairs of a box and a class."""

    boxes: np.ndarray  # (N, 4) float32, x1 y1 x2 y2 in the picture's pixels
    scores: np.ndarray  # (N,) float32, 0 to 1
    rows: np.ndarray  # (N,) int64, the vocabulary's rows
    trained: np.ndarray  # (N,) bool: scored by a model that was trained on the class

    @classmethod
    def none(cls) -> "Candidates":
        return cls(np.empty((0, 4), np.float32), *(np.empty(0, each) for each in (np.float32, np.int64, np.bool_)))

    @classmethod
    def of(cls, boxes: np.ndarray, scores: np.ndarray, rows: np.ndarray, trained: np.ndarray | bool) -> "Candidates":
        """A source's candidates, less the boxes that have no area."""
        found = cls(boxes, scores.astype(np.float32, copy=False), rows, np.broadcast_to(trained, len(rows)))
        return found.take((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1]))

    @classmethod
    def best_pairs(
        cls, boxes: np.ndarray, scores: np.ndarray, rows: np.ndarray, count: int, floor: float = np.inf
    ) -> "Candidates":
        """The `count` highest of `scores` (R, K), which pair the `boxes` (R, 4) with the vocabulary's `rows` (K,).

        Every pair that reaches `floor` is kept, however many they are.
        """
        flat = scores.ravel()
        count = max(count, int(np.count_nonzero(flat >= floor)))
        lowest = np.partition(flat, -count)[-count] if flat.size > count else -np.inf
        chosen = np.flatnonzero(flat >= lowest)
        regions, columns = np.divmod(chosen[np.argsort(-flat[chosen], kind="stable")[:count]], scores.shape[1])
        return cls.of(boxes[regions], scores[regions, columns], rows[columns], False)

    @classmethod
    def concatenate(cls, *parts: "Candidates") -> "Candidates":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, index: np.ndarray | slice) -> "Candidates":
        return Candidates(*(each[index] for each in self))

    def best(self, count: int | None = None) -> "Candidates":
        return self.take(np.argsort(-self.scores, kind="stable")[:count])

    def merged(self, clusters: Clusters) -> "Candidates":
        """One candidate for each cluster, with the cluster's box and score and its best member's class."""
        return self.take(clusters.best)._replace(boxes=clusters.boxes, scores=clusters.scores)

    def updated(self, index: np.ndarray | slice, **fields: np.ndarray) -> "Candidates":
        """A copy in which some candidates have new values."""
        copies = {name: getattr(self, name).copy() for name in fields}
        for name, values in fields.items():
            copies[name][index] = values
        return self._replace(**copies)
