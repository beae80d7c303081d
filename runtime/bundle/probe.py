"""A graph's stored input and fp32 answer, and how far another answer is from it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from box_kernels import pairwise_iou

Arrays = dict[str, np.ndarray]
_BEST_BOXES = 3


def save_probe(path: Path, inputs: Arrays, outputs: Arrays) -> None:
    arrays = {f"in.{name}": each for name, each in inputs.items()}
    arrays |= {f"out.{name}": each for name, each in outputs.items()}
    np.savez_compressed(path, allow_pickle=False, **arrays)


def load_probe(path: Path) -> tuple[Arrays, Arrays]:
    with np.load(path) as stored:
        inputs, outputs = (
            {name.removeprefix(side): stored[name] for name in stored if name.startswith(side)}
            for side in ("in.", "out.")
        )
    return inputs, outputs


def probe_error(
    expected: Mapping[str, np.ndarray], actual: Mapping[str, np.ndarray], ranked: Sequence[Sequence[str]]
) -> tuple[float, str]:
    """The largest relative error over the outputs, and the output that has it. NaN gives infinity.

    Each `ranked` group names outputs with a row per box: the boxes, then their scores, unless the boxes are
    sorted. The best expected boxes are paired with their closest actual rows, and their error is 1 - IoU.
    """
    for name, values in actual.items():
        if not np.isfinite(values).all():
            return np.inf, name
    pairs = {name: (expected[name], actual[name]) for name in expected}
    errors = {}
    for boxes, *others in ranked:
        best = np.argsort(-expected[others[0]].max(1))[:_BEST_BOXES] if others else np.arange(_BEST_BOXES)
        iou = pairwise_iou(expected[boxes][best], actual[boxes])
        gap = np.abs(expected[others[0]][best, None] - actual[others[0]]).max(2) if others else 0
        closest = (iou - gap).argmax(1)
        pairs |= {name: (expected[name][best], actual[name][closest]) for name in (boxes, *others)}
        errors[boxes] = 1 - float(iou[np.arange(len(best)), closest].mean())
    for name, (wanted, got) in pairs.items():
        wanted = wanted.astype(np.float64)
        errors.setdefault(name, float(np.sqrt(np.square(got - wanted).sum() / (np.square(wanted).sum() + 1e-12))))
    worst = max(errors, key=errors.__getitem__)
    return errors[worst], worst
