import numpy as np
import pytest
from skimage import measure

from box_kernels import deficits, despeckle, gatherers

ROW = [[0, 0, 10, 10], [10, 0, 20, 10], [20, 0, 30, 10]]


@pytest.mark.parametrize(
    ("boxes", "scores", "classes", "expected"),
    [
        ([[0, 0, 30, 10], *ROW], [0.9, 0.5, 0.5, 0.5], [0] * 4, True),
        ([[0, 0, 20, 10], *ROW[:2]], [0.4, 0.5, 0.5], [0] * 3, True),
        ([[0, 0, 20, 10], *ROW[:2]], [0.9, 0.5, 0.5], [0] * 3, False),  # two halves of one object
        ([[0, 0, 30, 10], *ROW], [0.9, 0.1, 0.1, 0.1], [0] * 4, False),
        ([[0, 0, 30, 10], *ROW], [0.9, 0.5, 0.5, 0.5], [1, 0, 0, 0], False),
        ([[0, 0, 30, 90], *ROW], [0.9, 0.9, 0.9, 0.9], [0] * 4, False),  # a near person before a far row
    ],
)
def test_a_box_that_only_gathers_others(boxes, scores, classes, expected):
    assert gatherers(boxes, scores, classes).tolist() == [expected] + [False] * (len(boxes) - 1)


def test_deficits_are_within_a_class():
    boxes = [[0, 0, 10, 10], [50, 50, 90, 90], [55, 55, 60, 60], [55, 55, 60, 60]]
    assert deficits(boxes, [5, 3, 2, 1], [0, 0, 0, 1], 0.6).tolist() == [[0, 2, 3, 0], [0, 0, 1, 0]]


def test_specks_and_pinholes_go_and_real_pieces_and_holes_stay():
    clean = np.zeros((100, 100), bool)
    clean[10:70, 10:70], clean[30:45, 30:45], clean[80:95, 80:95] = True, False, True
    noisy = clean ^ (np.random.default_rng(0).random(clean.shape) < 0.01)
    counts = [
        [measure.label(side, connectivity=1).max() for side in (each, ~each)] for each in (noisy, despeckle(noisy))
    ]
    assert min(counts[0]) > 10 and counts[1] == [2, 2]
    assert (despeckle(noisy) != clean).sum() < 15
    assert despeckle(np.zeros((0, 0), bool)).shape == (0, 0)
