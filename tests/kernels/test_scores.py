import numpy as np
import pytest
from sklearn.preprocessing import minmax_scale

from box_kernels import shortlist, srm, srm_minmax


@pytest.mark.parametrize("count", [1, 2, 50])
def test_published_srm_equals_scikit_learns_scaler(count):
    scores, quality = np.random.default_rng(count).random((2, count))
    np.testing.assert_allclose(srm_minmax(scores, quality), minmax_scale(scores) * minmax_scale(quality), atol=1e-5)


def test_srm_judges_each_box_alone():
    together = srm([0.6, 0.6, 0.1], [0.95, 0.4, 0.9])
    assert together[0] > 0.6 > together[1]
    assert srm([0.6], [0.95])[0] == together[0]


def test_classes_that_tie_do_not_push_out_a_better_one():
    logits, unwanted = np.float32([[5, 5, 5, 5, 9]]), np.zeros((1, 5), bool)
    assert shortlist(logits, 0 * logits, unwanted, np.eye(5, dtype=np.float32), 0.7, 3)[1].tolist() == [0, 1, 4]


def test_a_class_competes_with_a_stronger_class_unless_they_mean_the_same():
    logits, background = np.float32([[25, 28, 10]]), np.float32([[20, 20, 20]])
    unwanted, different = np.zeros((1, 3), bool), np.eye(3, dtype=np.float32)
    _, classes, odds = shortlist(logits, background, unwanted, different, 0.7, 2)
    assert (classes.tolist(), odds.tolist()) == ([0, 1], [-3, 8])
    assert shortlist(logits, background, unwanted, different[[0, 0, 2]], 0.7, 2)[2].tolist() == [5, 8]
    assert shortlist(logits, background, ~unwanted, different, 0.7, 1)[1].tolist() == [0, 1, 2]
