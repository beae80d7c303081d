"""Random views of the lessons, as the patches that the open detector takes and the targets that it should find."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageEnhance

from box_kernels import pairwise_iou, sigmoid
from export.adapting.teacher import Lesson, pair_up
from export.training.scenes import Framing, Scenes
from runtime.bundle.settings import OwlSettings
from runtime.media.images import Picture
from runtime.pipeline.patches import Patches, choose_grid, cut_patches

UNLABELLED = -1
# A window that is much smaller than its photo would show things that were too small for the teacher.
_WHOLE, _MOSAIC = Framing((-0.45, 0.3), 0.12, padded=False), Framing((-0.9, -0.2), 0.35, padded=False)
_MOSAICS, _TURNED = 0.2, 0.08
# Hues stay as they are, since prompts name colours.
_JITTER = (
    (ImageEnhance.Brightness, (0.75, 1.25)),
    (ImageEnhance.Color, (0.75, 1.25)),
    (ImageEnhance.Sharpness, (0.5, 2.5)),
)
_MOST_TAUGHT = 112
_TRUE_LOGIT, _MOST_LIFT = -0.8, 2.5  # the teacher's logits for a labelled object are raised towards the former


class Targets(NamedTuple):
    """T objects, from the labels, from the teacher or from both."""

    boxes: np.ndarray  # (T, 4)
    embeddings: np.ndarray  # (T, D + 1) the teacher's, or zeros
    scores: np.ndarray  # (T,) the teacher's best score, or 0
    class_ids: np.ndarray  # (T,) the label, or UNLABELLED
    crowd: np.ndarray  # (T,) bool: an area where the labelled class is neither right nor wrong

    def take(self, index: np.ndarray) -> "Targets":
        return Targets(*(each[index] for each in self))


class View(NamedTuple):
    patches: Patches
    size: tuple[int, int]
    targets: Targets
    complete: list[int]  # the classes whose objects are all among the labelled targets


class Views:
    """A view depends on the seed and its number alone, so a run can resume."""

    def __init__(self, lessons: Sequence[Lesson], words: np.ndarray, settings: OwlSettings, seed: int) -> None:
        self._scenes = Scenes([each.photo.image for each in lessons], most_repeats=2)
        self._targets = [_targets(each, words) for each in lessons]
        self._complete = [each.photo.complete for each in lessons]
        self._settings, self._seed = settings, seed

    def view(self, number: int, count: int) -> View:
        """A scene of `count` patches."""
        random = np.random.default_rng([self._seed, number])
        mosaic = random.random() < _MOSAICS
        photos = [self._scenes.pick(random) for _ in range(4 if mosaic else 1)]
        columns, rows = choose_grid(photos[0][1].size, self._settings.side, count)
        size = columns * self._settings.patch, rows * self._settings.patch
        canvas, panes = self._scenes.compose(size, photos, _MOSAIC if mosaic else _WHOLE, random)
        parts = []
        for pane in panes:
            own = self._targets[pane.photo]
            boxes, share = pane.place(own.boxes)
            labelled, inside = own.class_ids != UNLABELLED, (boxes[:, 2:] - boxes[:, :2]).min(1) > 1
            embeddings = own.embeddings.astype(np.float32)
            embeddings[:, -1] += np.log(np.where(labelled, 1, np.maximum(share, 1e-3)))  # a cut object is less sure
            shown = Targets(boxes, embeddings, own.scores, own.class_ids, own.crowd | (share == 0))
            parts.append(shown.take(inside & (labelled | (share > 0))))
        targets = Targets(*map(np.concatenate, zip(*parts, strict=True)))
        rank = np.argsort(np.argsort(-targets.scores))
        targets = targets.take((targets.class_ids != UNLABELLED) | (rank < _MOST_TAUGHT))
        boxes = targets.boxes
        for _ in range(random.choice([1, 1, 2, 3, 3]) if random.random() < _TURNED else 0):
            boxes = np.column_stack([boxes[:, 1], canvas.width - boxes[:, 2], boxes[:, 3], canvas.width - boxes[:, 0]])
            canvas = canvas.transpose(Image.Transpose.ROTATE_90)
        for change, factors in _JITTER:
            if random.random() < 0.5:
                canvas = change(canvas).enhance(random.uniform(*factors))
        complete = frozenset.intersection(*(self._complete[pane.photo] for pane in panes))
        patches = cut_patches(Picture(canvas, canvas.size), self._settings, count)
        return View(patches, canvas.size, targets._replace(boxes=boxes.astype(np.float32)), sorted(complete))


def _targets(lesson: Lesson, words: np.ndarray) -> Targets:
    """The labelled boxes, each with the teacher's embedding of the same object, and then its other objects."""
    image, objects = (
        lesson.photo.image,
        lesson.objects._replace(embeddings=lesson.objects.embeddings.astype(np.float32)),
    )
    logits = objects.logits(words)
    overlap = pairwise_iou(image.boxes, objects.boxes)
    gain = (overlap > 0.5) * overlap * np.sqrt(sigmoid(logits[:, image.class_ids].T)) * ~image.crowd[:, None]
    labelled, twins = pair_up(gain)
    best = logits.max(1)
    lift = (_TRUE_LOGIT - best[twins]).clip(0, _MOST_LIFT)
    objects.embeddings[twins, -1] += lift
    best[twins] += lift
    embeddings, scores = np.zeros((len(image.boxes), words.shape[1] + 1), np.float32), np.zeros(len(image.boxes))
    embeddings[labelled], scores[labelled] = objects.embeddings[twins], sigmoid(best[twins])
    others = np.delete(np.arange(len(best)), twins)
    return Targets(
        np.concatenate([image.boxes, objects.boxes[others]]),
        np.concatenate([embeddings, objects.embeddings[others]]).astype(np.float16),
        np.concatenate([scores, sigmoid(best[others])]).astype(np.float32),
        np.concatenate([image.class_ids, np.full(len(others), UNLABELLED)]),
        np.concatenate([image.crowd, np.zeros(len(others), bool)]),
    )
