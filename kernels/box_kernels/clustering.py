"""DBSCAN on a uniform grid."""

import numpy as np
from numpy.typing import ArrayLike

from box_kernels.jit import kernel


def dbscan(points: ArrayLike, eps: float, min_samples: int) -> np.ndarray:
    """Cluster `points` (N, D) by Euclidean distance. Returns labels (N,), with -1 for noise.

    A point counts as its own neighbour. The labels equal scikit-learn's, numbering included.
    """
    points = np.ascontiguousarray(points, np.float64)
    if not eps > 0 or min_samples < 1:
        raise ValueError(f"eps must be above 0 and min_samples at least 1, not {eps} and {min_samples}.")
    if len(points) == 0:
        return np.empty(0, np.int64)
    if points.ndim != 2 or points.shape[1] == 0 or not np.isfinite(points).all():
        raise ValueError(f"points must be finite and of shape (N, D); got shape {points.shape}.")
    if points.shape[1] == 1:
        points = np.pad(points, ((0, 0), (0, 1)))
    return _dbscan(points, float(eps), int(min_samples))


@kernel
def _grid(points: np.ndarray, eps: float) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Sort the points into cells at least `eps` wide over the first two axes, with an empty border.

    Returns each point's cell, the points in cell order, where each cell starts, and the row length.
    """
    count = len(points)
    most = int(2 * np.sqrt(count)) + 1
    cell = np.zeros(count, np.int64)
    row = 1
    for axis in range(2):
        low = points[:, axis].min()
        span = points[:, axis].max() - low
        scale = 1 / max(eps * 1.000001, span / most)
        row = int(span * scale) + 3
        for index in range(count):
            cell[index] = cell[index] * row + int((points[index, axis] - low) * scale) + 1
    starts = np.zeros(cell.max() + row + 4, np.int64)
    for index in range(count):
        starts[cell[index] + 2] += 1
    for index in range(1, len(starts)):
        starts[index] += starts[index - 1]
    order = np.empty(count, np.int64)
    for index in range(count):
        order[starts[cell[index] + 1]] = index
        starts[cell[index] + 1] += 1
    return cell, order, starts, row


@kernel
def _dbscan(points: np.ndarray, eps: float, min_samples: int) -> np.ndarray:
    count, axes = points.shape
    cell, order, starts, row = _grid(points, eps)
    limit = eps * eps

    def near(first: int, second: int) -> bool:
        total = (points[first, 0] - points[second, 0]) ** 2 + (points[first, 1] - points[second, 1]) ** 2
        for axis in range(2, axes):
            total += (points[first, axis] - points[second, axis]) ** 2
        return total <= limit

    core = np.zeros(count, np.bool_)
    for point in order:
        found = 0
        for offset in (0, -row, row):
            middle = cell[point] + offset
            for slot in range(starts[middle - 1], starts[middle + 2]):
                found += near(point, order[slot])
                if found >= min_samples:
                    break
        core[point] = found >= min_samples

    # A labelled point leaves its cell, so a dense cluster costs about as much as it has points.
    ends = starts[1:].copy()
    labels = np.full(count, -1, np.int64)
    stack = np.empty(count + 1, np.int64)
    cluster = 0
    for seed in range(count):
        if labels[seed] >= 0 or not core[seed]:
            continue
        stack[0], depth = seed, 1
        while depth:
            depth -= 1
            point = stack[depth]
            for offset in (0, -row, row):
                for around in range(cell[point] + offset - 1, cell[point] + offset + 2):
                    for slot in range(ends[around] - 1, starts[around] - 1, -1):
                        other = order[slot]
                        if near(point, other):
                            labels[other] = cluster
                            ends[around] -= 1
                            order[slot] = order[ends[around]]
                            stack[depth] = other
                            depth += core[other]
        cluster += 1
    return labels
