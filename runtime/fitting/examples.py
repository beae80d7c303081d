"""Learns a class's head from examples: photos in which one box is labelled, and other objects are not."""

from collections.abc import Iterable, Sequence

import numpy as np

from box_kernels import pairwise_iou
from runtime.backends.contract import Lane
from runtime.fitting.learning import OWN_LOGIT, starting_weights
from runtime.fitting.samples import IOU_WORTH, NEAR, PHOTO_WEIGHT, see, word_weights
from runtime.fitting.solvers import Basis, logistic
from runtime.fitting.views import View, views
from runtime.pipeline.heads import correction
from runtime.pipeline.models import Models
from runtime.vocabulary.text import unit

_SMALLEST, _LARGEST = 1 / 16, 0.6  # the shares of a view's side at which an example is shown
_PENALTY = 0.1
_SHARPNESS = 4  # of the softmax that picks the background words which describe an example
_ALIKE = 0.75  # a patch this far from the photo's mean patch towards the example may be another of its kind
_WELL_BOXED = 0.55  # below this IoU, the network does not box what was meant, and the head corrects its boxes
_MOST_OTHERS = 4000


def learn_examples(
    models: Models, lane: Lane, graph: str, examples: Iterable[View], count: int, phrases: Sequence[str]
) -> np.ndarray:
    """A head's weights (5, D + 2) from `count` examples. It starts from the `phrases`, and the words that fit them."""
    background, random = word_weights(models.lexicon("owl").embeddings), np.random.default_rng(0)
    shown, others, moves = [], [], []
    for view in (view for each in examples for view in views(each, _zooms(each), random) if len(view.boxes)):
        features, boxes, _ = see(models, lane, graph, view.picture)
        overlap = pairwise_iou(boxes, view.boxes)[:, 0]
        best = (IOU_WORTH * overlap + (features @ background.T).max(1).clip(-9)).argmax()
        rest = features[(overlap < NEAR) & (np.arange(len(overlap)) != best)]
        mean = rest.sum(0) / max(len(rest), 1)
        rest = rest[(rest - mean) @ (features[best] - mean) < _ALIKE * np.square(features[best] - mean).sum()]
        shown.append(features[best])
        others.append(random.permutation(rest)[: _MOST_OTHERS // count // 2 + 1])
        moves.append(correction(boxes[[best]], view.boxes)[0] * (overlap[best] < _WELL_BOXED))
    centre, features = np.mean(shown, 0), np.concatenate([shown, *others])
    logits = background @ centre
    words = unit(np.exp(_SHARPNESS * (logits - logits.max())) @ background[:, :-2])
    start = starting_weights(word_weights(unit(words + 2 * models.text("owl").classes(lane, [phrases]))))
    targets = (np.arange(len(features)) < len(shown)).astype(np.float32)
    weights = np.full((1, len(features)), PHOTO_WEIGHT / 2, np.float32)
    basis = Basis(features, np.maximum(targets, 0.02))
    head = np.zeros((5, len(centre)), np.float32)
    head[0] = start + logistic(basis, start @ features.T, targets[None], weights, np.array([_PENALTY]))
    head[:, -1] += (OWN_LOGIT - head[0] @ centre, *np.median(moves, 0))
    return head


def _zooms(example: View) -> tuple[float, float]:
    """The photo as it is unless the example is tiny, and once more from farther off if the example fills it."""
    sides, size = example.boxes[0, 2:] - example.boxes[0, :2], np.array(example.picture.size)
    closer = max(_SMALLEST * size.max() / max(sides.max(), 4), 1)
    return closer, min(closer, _LARGEST / (sides / size).max())
