import numpy as np
import pytest
from sklearn.cluster import DBSCAN

from box_kernels import clustering, dbscan


@pytest.mark.parametrize("seed", range(40))
def test_labels_equal_scikit_learns(seed):
    random = np.random.default_rng(seed)
    count, axes = random.integers(1, 400), random.integers(1, 5)
    centres = random.uniform(-300, 300, (random.integers(1, 8), axes))
    points = centres[random.integers(len(centres), size=count)] + random.normal(0, 20, (count, axes))
    if seed % 2:  # repeated points, and distances of exactly eps
        points = (points / 5).round() * 5
    eps, least = random.choice([0.5, 5, 10, 35, 2000]), random.integers(1, 9)
    expected = DBSCAN(eps=eps, min_samples=least, algorithm="kd_tree").fit_predict(points)
    np.testing.assert_array_equal(dbscan(points, eps, least), expected)


def test_no_points_and_far_points():
    assert dbscan([], 1, 1).shape == (0,)
    assert dbscan([[0, 0], [1e15, 1e15], [0, 1e-4]], 1e-3, 2).tolist() == [0, -1, 0]


@pytest.mark.parametrize("arguments", [([[0, np.nan]], 1, 1), ([[0, 0]], 0, 1), ([[0, 0]], 1, 0), ([1, 2], 1, 1)])
def test_bad_input_is_refused(arguments):
    with pytest.raises(ValueError, match="must be"):
        dbscan(*arguments)


def test_kernels_release_the_gil_and_are_cached_on_disk():
    assert clustering._dbscan.targetoptions["nogil"]
    assert clustering._dbscan.stats.cache_path
