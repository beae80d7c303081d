import numpy as np
import pytest
import torch
from torchvision import ops

from box_kernels import bcc, bcc_centres, nms, pairwise_iou, partners


def crowd(seed):
    random = np.random.default_rng(seed)
    count = random.integers(1, 300)
    corners = random.uniform(0, 150, (count, 2))
    boxes = np.hstack([corners, corners + random.uniform(5, 120, (count, 2))]).astype(np.float32)
    return boxes, (random.permutation(count) / count).astype(np.float32), random.integers(3, size=count)


@pytest.mark.parametrize("seed", range(30))
def test_nms_and_iou_equal_torchvisions(seed):
    boxes, scores, ids = crowd(seed)
    tensors, iou = [torch.from_numpy(each) for each in (boxes, scores, ids)], [0.1, 0.5, 0.7][seed % 3]
    np.testing.assert_array_equal(nms(boxes, scores, iou), ops.nms(*tensors[:2], iou))
    np.testing.assert_array_equal(nms(boxes, scores, iou, ids), ops.batched_nms(*tensors, iou))
    np.testing.assert_allclose(pairwise_iou(boxes, boxes), ops.box_iou(tensors[0], tensors[0]), atol=1e-6)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("method", [bcc, bcc_centres])
def test_clusters_are_sorted_pure_and_inside_their_members(method, seed):
    boxes, scores, ids = crowd(seed)
    clusters = method(boxes, scores, ids)
    assert (np.diff(clusters.scores) <= 0).all()
    for label, (box, best) in enumerate(zip(clusters.boxes, clusters.best, strict=True)):
        members = clusters.labels == label
        assert members[best] and scores[best] == scores[members].max() and (ids[members] == ids[best]).all()
        assert (boxes[members].min(0) - 1e-3 <= box).all() and (box <= boxes[members].max(0) + 1e-3).all()


def test_bcc_keeps_neighbours_apart_where_centre_clustering_chains_them():
    row = np.array([[x + shift, 0, x + shift + 20, 20] for x in range(0, 100, 22) for shift in range(3)])
    scores = np.linspace(0.9, 0.5, len(row))
    assert len(bcc(row, scores).boxes) == 5
    assert len(bcc_centres(row, scores).boxes) == 1


def test_centre_clustering_averages_by_score_and_keeps_noise_points():
    boxes = [[0, 0, 10, 10], [4, 0, 14, 10], [200, 0, 210, 10], [400, 0, 410, 10]]
    clusters = bcc_centres(boxes, [0.75, 0.25, 0.5, 0.4], min_samples=2)
    np.testing.assert_allclose(clusters.boxes, [[1, 0, 11, 10], *boxes[2:]])


def test_a_partner_has_the_class_and_the_best_mix_of_overlap_and_score():
    others = [[0, 0, 10, 10], [0, 0, 10, 9], [0, 0, 10, 10], [0, 0, 10, 4]]
    chosen, overlaps = partners([[0, 0, 10, 10]] * 2, [0, 2], others, [0.1, 0.5, 0.9, 1], [0, 0, 1, 0], 0.5)
    assert chosen.tolist() == [1, -1]
    assert overlaps.tolist() == [pairwise_iou([[0, 0, 10, 10]], others)[0, 1], 0]


def test_empty_and_mismatched_input():
    assert len(nms([], [], 0.5)) == len(bcc([], []).boxes) == len(bcc_centres([], []).boxes) == 0
    with pytest.raises(ValueError, match="as many scores"):
        nms([[0, 0, 1, 1]], [1, 2], 0.5)
