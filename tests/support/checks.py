"""Comparisons of detections, and boxes of objects in the sample photos (model-labelled)."""

import numpy as np
import pytest

from box_kernels import pairwise_iou
from runtime.backends.contract import Lane

CAT = [0, 0, 440, 300]
CUP = [170, 15, 412, 310]
SPOON = [322, 65, 425, 328]
PERSON = [20, 15, 365, 512]
FACE = [175, 65, 275, 180]


def assert_same(found, expected, pixels=0.0, score=0.0):
    assert len(expected) > 0
    assert found.labels == expected.labels
    assert found.image_size == expected.image_size
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=pixels)
    np.testing.assert_allclose(found.scores, expected.scores, atol=score)


def assert_finds(found, label, box, iou=0.5):
    own = found[[each == label for each in found.labels]]
    assert len(own), f"no {label} in {found}"
    assert pairwise_iou(own.boxes[:1], [box])[0, 0] >= iou, f"{own} is not at {box}"


def assert_rows_match(boxes, scores, labels, expected_boxes, expected_scores, expected_labels, pixels, score):
    """Every expected detection has a twin, in any order: near-equal scores may swap places."""
    assert len(expected_boxes) > 0
    twins = (
        (np.abs(np.asarray(expected_boxes)[:, None] - boxes).max(2) <= pixels)
        & (np.abs(np.asarray(expected_scores)[:, None] - scores) <= score)
        & (np.asarray(expected_labels)[:, None] == np.asarray(labels))
    )
    assert twins.any(1).all(), f"{(~twins.any(1)).sum()} of {len(twins)} detections have no twin"


def graphs_run(call):
    """The names of the graphs that run during `call()`, in order."""
    names, run = [], Lane.run

    def noted(lane, plan, *inputs):
        names.extend(step.graph for step in plan.steps)
        return run(lane, plan, *inputs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Lane, "run", noted)
        call()
    return names
