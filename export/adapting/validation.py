"""The open detector's own AP on photos that are held out from training."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from box_kernels import bcc, sigmoid
from export.adapting.student import stacked
from runtime.bundle.settings import OwlSettings
from runtime.datasets.coco import CocoSet
from runtime.datasets.evaluation import average_precision, most
from runtime.media.images import read_image
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.patches import cut_patches
from runtime.pipeline.stages import Consolidate
from runtime.results.detections import Detections

Network = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]  # as OwlImage, with a batch in front
_BATCH, _PAIRS = 4, 600
_MERGING = Consolidate()  # as in `fast`


@torch.no_grad()
def held_out_ap(network: Network, labelled: CocoSet, words: np.ndarray, settings: OwlSettings, count: int) -> float:
    """`words` (C, D) are the set's classes, and `count` is the number of patches."""
    results, rows, names = [], np.arange(len(words)), list(labelled.classes)
    for start in range(0, len(labelled.images), _BATCH):
        pictures = [read_image(image.path) for image in labelled.images[start : start + _BATCH]]
        cut = [cut_patches(picture, settings, count) for picture in pictures]
        outputs = network(*stacked(cut))
        for picture, patches, *own in zip(pictures, cut, *outputs, strict=True):
            boxes, embeddings, biases = (each[: patches.used].cpu().numpy() for each in own)
            boxes = (boxes * patches.extent).clip(0, np.array(picture.size * 2, np.float32))
            found = Candidates.best_pairs(boxes, embeddings @ words.T + biases, rows, _PAIRS)
            clusters = bcc(found.boxes, sigmoid(found.scores), found.rows, iou=_MERGING.iou, nested=_MERGING.nested)
            found = found.merged(clusters).best(most(labelled))
            labels = [names[row] for row in found.rows]
            results.append(Detections(found.boxes, found.scores, found.rows, labels, picture.size))
    return average_precision(labelled, results)["AP"]
