"""Runs a vocabulary's fitted heads as further columns of the open detector's match graph."""

from typing import NamedTuple

import numpy as np

from box_kernels import bcc, logit, partners, sigmoid
from runtime.pipeline.candidates import Candidates
from runtime.vocabulary.heads import Heads

_MOST_CORRECTION = 0.7  # in box sizes for the centre, and in logs for the size
_PAIRS, _FLOOR = 400, -3.0  # the best pairs of a patch and a class are kept, and all from this logit
_DUPLICATE, _NESTED, _SAME_OBJECT = 0.55, 0.7, 0.5


class HeadColumns(NamedTuple):
    """The J distinct outputs of some heads. Classes that were fitted together correct their boxes alike."""

    rows: np.ndarray  # (K,)
    weights: np.ndarray  # (J, D + 2): K logits, four corrections for each group, and zeros, which give the bias
    groups: np.ndarray  # (K,)

    @classmethod
    def of(cls, heads: Heads) -> "HeadColumns":
        used = heads.take(heads.shares > 0)
        numbers: dict[bytes, int] = {}
        groups = np.array([numbers.setdefault(each[1:].tobytes(), len(numbers)) for each in used.weights], int)
        width = heads.weights.shape[2]
        corrections = used.weights[np.unique(groups, return_index=True)[1], 1:].reshape(-1, width)
        return cls(
            used.rows, np.concatenate([used.weights[:, 0], corrections, np.zeros((1, width), np.float32)]), groups
        )

    def candidates(self, matches: np.ndarray, boxes: np.ndarray, size: tuple[int, int]) -> Candidates:
        """`matches` (N, J) is what the match graph, which adds each patch's bias, made of the weights' first D."""
        outputs = matches[:, :-1] + matches[:, -1:] * (self.weights[:-1, -2] - 1) + self.weights[:-1, -1]
        logits, corrections = np.split(outputs, [len(self.rows)], 1)
        found = [
            best_objects(corrected(boxes, own, size), logits[:, self.groups == group], self.rows[self.groups == group])
            for group, own in enumerate(corrections.reshape(len(boxes), -1, 4).swapaxes(0, 1))
        ]
        return Candidates.concatenate(Candidates.none(), *found)


def correction(boxes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """What `corrected` needs to turn the boxes (N, 4) into the wanted ones: moves of the centre, and log zooms."""
    sides, others = (np.maximum(each[:, 2:] - each[:, :2], 1e-3) for each in (boxes, wanted))
    moves = ((wanted - boxes)[:, :2] + (others - sides) / 2) / sides
    return np.concatenate([moves, np.log(others / sides)], 1).clip(-_MOST_CORRECTION, _MOST_CORRECTION)


def corrected(boxes: np.ndarray, corrections: np.ndarray, size: tuple[int, int] | np.ndarray) -> np.ndarray:
    """The boxes (N, 4), moved and zoomed within a picture of that width and height."""
    corrections, sides = corrections.clip(-_MOST_CORRECTION, _MOST_CORRECTION), boxes[:, 2:] - boxes[:, :2]
    centres, halves = boxes[:, :2] + sides * (0.5 + corrections[:, :2]), sides * np.exp(corrections[:, 2:]) / 2
    return np.concatenate([centres - halves, centres + halves], 1).clip(0, np.tile(size, 2)).astype(np.float32)


def best_objects(boxes: np.ndarray, logits: np.ndarray, rows: np.ndarray) -> Candidates:
    """One candidate for each object and class, from the patches' boxes (N, 4) and logits (N, K)."""
    found = Candidates.best_pairs(boxes, logits, rows, _PAIRS, _FLOOR)
    return found.merged(bcc(found.boxes, sigmoid(found.scores), found.rows, iou=_DUPLICATE, nested=_NESTED))


def blended(plain: Candidates, fitted: Candidates, shares: np.ndarray, shifts: np.ndarray) -> Candidates:
    """Mixes what the words and the heads found, by each row's share (C,). Neither can veto the other."""
    plain = plain._replace(scores=plain.scores * (1 - shares[plain.rows])).take(shares[plain.rows] < 1)
    fitted = fitted._replace(scores=fitted.scores * shares[fitted.rows]).take(shares[fitted.rows] > 0).best()
    if len(plain.rows) and len(fitted.rows):
        twins, _ = partners(fitted.boxes, fitted.rows, plain.boxes, plain.scores, plain.rows, _SAME_OBJECT)
        twins, own = np.unique(twins, return_index=True)  # each goes to the best candidate that wants it
        twins, own = twins[twins >= 0], own[twins >= 0]
        scores = fitted.scores[own] + plain.scores[twins]
        boxes = fitted.boxes[own] + (plain.scores[twins] / scores)[:, None] * (plain.boxes[twins] - fitted.boxes[own])
        fitted, plain = (
            fitted.updated(own, boxes=boxes, scores=scores),
            plain.take(np.delete(np.arange(len(plain.rows)), twins)),
        )
    found = Candidates.concatenate(plain, fitted)
    moved = shifts[found.rows] != 0
    return found.updated(moved, scores=sigmoid(logit(found.scores[moved]) + shifts[found.rows[moved]]))
