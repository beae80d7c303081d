"""Regressions for the heads. Each solves many problems over the same features (S, D + 2), whose last is 1."""

from collections import deque
from collections.abc import Callable

import numpy as np

_STEPS, _MEMORY = 24, 6
_FREE = 0.02  # the intercept's penalty, as a share of the other weights'


class Basis:
    """Features that are centred, of unit mean length and uncorrelated under `emphasis` (S,), which speeds a descent."""

    def __init__(self, features: np.ndarray, emphasis: np.ndarray) -> None:
        scale = 1 / np.sqrt(np.einsum("sd,sd->", features, features) / len(features))
        self._map = np.diag(np.append(np.full(features.shape[1] - 1, scale), _FREE**-0.5)).astype(np.float32)
        self._map[-1, :-1] = -scale * features[:, :-1].mean(0)
        weighted = features @ self._map * np.sqrt(emphasis, dtype=np.float32)[:, None]
        curvatures, axes = np.linalg.eigh((weighted.T @ weighted).astype(float))
        self._map = self._map @ axes.astype(np.float32)
        self.features, self.curvatures = features @ self._map, curvatures.clip(0).astype(np.float32)

    def original(self, weights: np.ndarray) -> np.ndarray:
        """Weights (P, D + 2) over this basis -> the same functions of the features as they were given."""
        return weights @ self._map.T


def ridge(features: np.ndarray, targets: np.ndarray, weights: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Least squares for targets (S, T), with the samples' `weights` (S,). Returns (penalties, T, D + 2)."""
    weighted = features.T * weights
    gram, moments, eye = (weighted @ features).astype(float), weighted @ targets, np.eye(features.shape[1])
    return np.array([np.linalg.solve(gram + each * eye, moments).T for each in penalties], np.float32)


def logistic(
    basis: Basis, offsets: np.ndarray, targets: np.ndarray, weights: np.ndarray, penalties: np.ndarray
) -> np.ndarray:
    """P logistic regressions, with logits that start from `offsets`, and soft targets. The arrays are (P, S).

    Returns the weights (P, D + 2) over the original features.
    """
    scales = 1 / np.sqrt(basis.curvatures + penalties[:, None]).astype(np.float32)
    penalties, wanted = penalties.astype(np.float32)[:, None], weights * targets

    def loss(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        own = point * scales
        logits = (own @ basis.features.T + offsets).clip(-30, 30)
        total = 1 + np.exp(logits)
        value = _dot(weights, np.log(total)) - _dot(wanted, logits) + penalties * _dot(own, own) / 2
        return value, ((weights - wanted - weights / total) @ basis.features + penalties * own) * scales

    return basis.original(_lbfgs(loss, np.zeros_like(scales)) * scales)


def _lbfgs(loss: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]], point: np.ndarray) -> np.ndarray:
    """Minimizes P convex functions side by side. One whose step fails stays, and takes a shorter one next."""
    value, gradient = loss(point)
    history: deque[tuple[np.ndarray, np.ndarray, np.ndarray]] = deque(maxlen=_MEMORY)
    length, scale = np.ones_like(value), np.ones_like(value)
    for _ in range(_STEPS):
        direction, parts = gradient, []
        for step, change, inverse in reversed(history):
            parts.append(inverse * _dot(step, direction))
            direction = direction - parts[-1] * change
        direction = direction * scale
        for step, change, inverse in history:
            direction = direction + step * (parts.pop() - inverse * _dot(change, direction))
        step = -length * direction
        new_value, new_gradient = loss(point + step)
        change, better = new_gradient - gradient, new_value <= value
        curved = (bend := _dot(step, change)) > 1e-8
        history.append((step, change, curved / np.maximum(bend, 1e-8)))
        scale = np.where(curved, bend / np.maximum(_dot(change, change), 1e-20), scale)
        point, value = point + better * step, np.where(better, new_value, value)
        gradient, length = np.where(better, new_gradient, gradient), np.where(better, np.float32(1), length / 2)
    return point


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("pd,pd->p", first, second)[:, None]
