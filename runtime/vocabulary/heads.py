"""What fitting adds to a vocabulary: linear heads on the open detector's patches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Heads(NamedTuple):
    """The heads of K classes. Each output weighs a patch's embedding (D), its bias, and the constant 1."""

    rows: np.ndarray  # (K,) the vocabulary's rows
    models: np.ndarray  # (K,) str, the digest of the open detector that each was fitted for
    weights: np.ndarray  # (K, 5, D + 2): the class's logit, and then the correction of the patch's box
    shares: np.ndarray  # (K,) from 0 to 1: the head's part of a score, of which the class's words give the rest
    shifts: np.ndarray  # (K,) logits that are added to that score, so that the default threshold suits the class

    def take(self, index: np.ndarray) -> "Heads":
        return Heads(*(each[index] for each in self))

    @classmethod
    def concatenate(cls, parts: Sequence["Heads"]) -> "Heads | None":
        return cls(*map(np.concatenate, zip(*parts, strict=True))) if parts else None

    def by_row(self, count: int) -> np.ndarray:
        """The shares and shifts (2, C) of a vocabulary's `count` rows, with zeros for those that have no head."""
        table = np.zeros((2, count), np.float32)
        table[:, self.rows] = self.shares, self.shifts
        return table
