"""Turns many overlapping boxes into one for each object."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from box_kernels.clustering import dbscan
from box_kernels.jit import kernel


class Clusters(NamedTuple):
    """K clusters of N boxes, best first."""

    boxes: np.ndarray  # (K, 4) float32
    scores: np.ndarray  # (K,) float32
    best: np.ndarray  # (K,) index of each cluster's best box
    labels: np.ndarray  # (N,) the cluster of each box


def pairwise_iou(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """IoU (N, M) of N boxes against M boxes."""
    return _pairwise_iou(_as_boxes(first), _as_boxes(second))


def leaders(boxes: ArrayLike, scores: ArrayLike, iou: float, class_ids: ArrayLike | None = None) -> np.ndarray:
    """For each box, the index of the box that suppresses it in greedy NMS, or its own if it survives."""
    boxes, _, order, class_ids = _ranked(boxes, scores, class_ids)
    return _leaders(boxes, order, class_ids, float(iou))


def nms(boxes: ArrayLike, scores: ArrayLike, iou: float, class_ids: ArrayLike | None = None) -> np.ndarray:
    """Indices of the boxes that survive greedy NMS, best first. Only boxes of one class compete."""
    boxes, _, order, class_ids = _ranked(boxes, scores, class_ids)
    return order[_leaders(boxes, order, class_ids, float(iou))[order] == order]


def partners(
    boxes: ArrayLike, class_ids: ArrayLike, others: ArrayLike, scores: ArrayLike, other_ids: ArrayLike, iou: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each box, the best of the `others` of its class that overlap it by more than `iou`, or -1, and that IoU.

    Best is by overlap times the other box's score.
    """
    boxes = _as_boxes(boxes)
    class_ids = _ranked(boxes, boxes[:, 0], class_ids)[3]
    others, scores, _, other_ids = _ranked(others, scores, other_ids)
    return _partners(boxes, class_ids, others, scores, other_ids, float(iou))


def bcc(
    boxes: ArrayLike, scores: ArrayLike, class_ids: ArrayLike | None = None, *, iou: float = 0.55, nested: float = 1.0
) -> Clusters:
    """Box clustering and consolidation by IoU, which suits small and large objects alike.

    A box joins the best box of its class that it overlaps by more than `iou`. Clusters do not chain, so
    neighbouring objects stay apart. A cluster's box is the mean of its members, weighted by score and by
    overlap with the best one, and its score is the best one's. That score is multiplied by `nested` when
    the cluster lies inside a better one of its class, as a head lies inside a cat.
    """
    boxes, scores, order, class_ids = _ranked(boxes, scores, class_ids)
    leader = _leaders(boxes, order, class_ids, float(iou))
    merged, kept, best, labels = _merge(boxes, scores, order, class_ids, leader, float(nested))
    rank = np.argsort(-kept, kind="stable")
    return Clusters(merged[rank], kept[rank], best[rank], np.argsort(rank)[labels])


def bcc_centres(
    boxes: ArrayLike, scores: ArrayLike, class_ids: ArrayLike | None = None, *, eps: float = 35.0, min_samples: int = 5
) -> Clusters:
    """BCC as DUCE has it: DBSCAN on each class's box centres, with `eps` in the boxes' own units.

    A cluster's box is the score-weighted mean and its score the highest. A noise point is a cluster of one.
    """
    boxes, scores, order, class_ids = _ranked(boxes, scores, class_ids)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    labels = dbscan(np.column_stack([centres, class_ids * (2.0 * eps)]), eps, min_samples)
    labels = np.where(labels < 0, len(labels) + np.arange(len(labels)), labels)
    _, first, labels[order] = np.unique(labels[order], return_index=True, return_inverse=True)
    labels, best = np.argsort(np.argsort(first))[labels], order[np.sort(first)]
    weights = scores.astype(np.float64) + 1e-30
    totals = np.stack([np.bincount(labels, weights * edge) for edge in boxes.T], 1)
    merged = totals / np.bincount(labels, weights)[:, None]
    return Clusters(merged.astype(np.float32), scores[best], best, labels)


def _as_boxes(boxes: ArrayLike) -> np.ndarray:
    boxes = np.ascontiguousarray(boxes, np.float32)
    if len(boxes) and boxes.shape[1:] != (4,):
        raise ValueError(f"boxes must have shape (N, 4), not {boxes.shape}.")
    return boxes.reshape(-1, 4)


def _ranked(
    boxes: ArrayLike, scores: ArrayLike, class_ids: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    boxes, scores = _as_boxes(boxes), np.ascontiguousarray(scores, np.float32)
    ids = np.zeros(len(boxes), np.int64) if class_ids is None else np.ascontiguousarray(class_ids, np.int64)
    if not scores.shape == ids.shape == (len(boxes),):
        raise ValueError(f"{len(boxes)} boxes need as many scores and class ids: {scores.shape}, {ids.shape}.")
    return boxes, scores, np.argsort(-scores, kind="stable"), ids


@kernel
def _area(boxes: np.ndarray, index: int) -> float:
    return (boxes[index, 2] - boxes[index, 0]) * (boxes[index, 3] - boxes[index, 1])


@kernel
def _shared(first: np.ndarray, a: int, second: np.ndarray, b: int) -> np.floating:
    width = min(first[a, 2], second[b, 2]) - max(first[a, 0], second[b, 0])
    height = min(first[a, 3], second[b, 3]) - max(first[a, 1], second[b, 1])
    return max(width, np.float32(0)) * max(height, np.float32(0))


@kernel
def _iou(first: np.ndarray, a: int, second: np.ndarray, b: int) -> float:
    shared = _shared(first, a, second, b)
    return shared / (_area(first, a) + _area(second, b) - shared) if shared > 0 else shared


@kernel
def _pairwise_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    result = np.empty((len(first), len(second)), np.float32)
    for a in range(len(first)):
        for b in range(len(second)):
            result[a, b] = _iou(first, a, second, b)
    return result


@kernel
def _earlier_of_class(order: np.ndarray, class_ids: np.ndarray) -> np.ndarray:
    """For each index in `order`, the previous one that has its class, or -1."""
    earlier = np.full(len(class_ids), -1, np.int64)
    last = {np.int64(-1): np.int64(-1)}
    for index in order:
        earlier[index] = last.get(class_ids[index], -1)
        last[class_ids[index]] = index
    return earlier


@kernel
def _leaders(boxes: np.ndarray, order: np.ndarray, class_ids: np.ndarray, iou: float) -> np.ndarray:
    leader = np.arange(len(boxes))
    earlier = _earlier_of_class(order, class_ids)
    for index in order:
        other = earlier[index]
        if other >= 0 and leader[other] != other:  # keep only survivors in the chain
            other = earlier[index] = earlier[other]
        while other >= 0:
            if _iou(boxes, index, boxes, other) > iou:
                leader[index] = other
            other = earlier[other]
    return leader


@kernel
def _merge(
    boxes: np.ndarray, scores: np.ndarray, order: np.ndarray, class_ids: np.ndarray, leader: np.ndarray, nested: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    best, labels = np.empty_like(order), np.empty_like(order)
    sums = np.zeros((len(order), 5))
    count = 0
    for index in order:
        if leader[index] == index:
            best[count], labels[index] = index, count
            count += 1
        label = labels[index] = labels[leader[index]]
        weight = (np.float64(scores[index]) * _iou(boxes, index, boxes, leader[index])) ** 2 + 1e-30
        sums[label, 4] += weight
        for edge in range(4):
            sums[label, edge] += weight * boxes[index, edge]
    merged, kept = np.empty((count, 4), np.float32), np.empty(count, np.float32)
    earlier = _earlier_of_class(best[:count], class_ids)
    for label in range(count):
        index = best[label]
        for edge in range(4):
            merged[label, edge] = sums[label, edge] / sums[label, 4]
        other = earlier[index]
        while other >= 0 and _shared(boxes, index, boxes, other) <= 0.9 * _area(boxes, index):
            other = earlier[other]
        kept[label] = scores[index] * (nested if other >= 0 else 1.0)
    return merged, kept, best[:count], labels


@kernel
def _partners(
    boxes: np.ndarray, ids: np.ndarray, others: np.ndarray, scores: np.ndarray, other_ids: np.ndarray, iou: float
) -> tuple[np.ndarray, np.ndarray]:
    chosen, overlaps = np.full(len(boxes), -1, np.int64), np.zeros(len(boxes), np.float32)
    order = np.argsort(other_ids, kind="mergesort")
    sorted_ids = other_ids[order]
    for index in range(len(boxes)):
        best = -1.0
        for other in order[np.searchsorted(sorted_ids, ids[index]) : np.searchsorted(sorted_ids, ids[index] + 1)]:
            overlap = _iou(boxes, index, others, other)
            if overlap > iou and overlap * scores[other] > best:
                best, chosen[index], overlaps[index] = overlap * scores[other], other, overlap
    return chosen, overlaps
