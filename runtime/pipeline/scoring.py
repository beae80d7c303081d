"""The numbers that `export/fit_scores.py` fits on held-out training images."""

import json
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

THRESHOLD = 0.3


@cache
def fitted() -> dict[str, Any]:
    return json.loads((files("runtime") / "data" / "calibration.json").read_bytes())


def sigmoid(odds: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-odds.clip(-60, 60)))


def logit(probability: np.ndarray) -> np.ndarray:
    probability = probability.clip(1e-7, 1 - 1e-6)
    return np.log(probability / (1 - probability))
