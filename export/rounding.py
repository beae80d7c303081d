"""Rounds weights to integers so that a layer's output changes least (the GPTQ rule).

CLIP's last block amplifies any error made in its first layers: with plain rounding, layer4's map is off by half.
"""

import numpy as np
import torch

_DAMPING = 0.01


def round_weights(weights: np.ndarray, moments: np.ndarray | None, limit: int) -> np.ndarray:
    """Weights (outputs, inputs), in steps -> int8 within `limit`.

    `moments` (inputs, inputs) is the sum of the outer products of some real inputs. The inputs are rounded
    one at a time, strongest first, and each one's error is passed to those that correlate with it.
    """
    if moments is None:
        return weights.round().astype(np.int8)
    energy = moments.diagonal()
    order = np.argsort(-energy)
    damped = torch.from_numpy((moments + np.diag(_DAMPING * energy + 1e-6 * energy.mean() + 1e-12))[order][:, order])
    spread = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped))).float()
    wanted = torch.from_numpy(weights.T[order])
    rounded, errors = torch.zeros_like(wanted), torch.zeros_like(wanted)
    for index in range(len(wanted)):
        corrected = wanted[index] - spread[index, :index] @ errors[:index]
        rounded[index] = corrected.round().clamp(-limit, limit)
        errors[index] = (corrected - rounded[index]) / spread[index, index]
    return rounded.numpy()[np.argsort(order)].T.astype(np.int8)
