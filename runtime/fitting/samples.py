"""Turns labelled views into the patches that heads learn from, in bounded memory."""

from typing import NamedTuple

import numpy as np

from box_kernels import pairwise_iou
from runtime.backends.contract import Lane, Plan, Step
from runtime.bundle.settings import OwlSettings
from runtime.fitting.views import View, areas
from runtime.media.images import Picture
from runtime.pipeline.frame import unmirrored
from runtime.pipeline.models import Models
from runtime.pipeline.patches import cut_patches

PHOTO_WEIGHT = 8  # that of all the views of a photo together, against the penalties
_MOST_SAMPLES = 30_000
IOU_WORTH = 8  # in logits of the words, when an object is given to one patch
_LEAST_IOU = 0.1
NEAR = 0.4  # a patch whose box overlaps an object by this much learns to correct it
_DUPLICATE = 0.6  # from this overlap, a patch that was not given the object may score as it likes
_HARD = 30  # the patches of a view that the words like best
_IMPORTANCE = {"chosen": 16.0, "hard": 1.0, "other": 1 / 6}


class Seen(NamedTuple):
    """The open detector's N patches of a picture."""

    features: np.ndarray  # (N, D + 2): the embedding, the bias and 1
    boxes: np.ndarray  # (N, 4) in the picture's pixels
    size: tuple[int, int]


def see(models: Models, lane: Lane, graph: str, picture: Picture, mirrored: bool = False) -> Seen:
    count = models.bundle.graph(graph).inputs["places"].shape[0]
    patches = cut_patches(picture, models.bundle.settings("owl", OwlSettings), count, mirrored)
    plan = Plan((Step(graph),), ("patches", "places"), ("owl_boxes", "owl_embeddings", "owl_biases"))
    boxes, embeddings, biases = (each[: patches.used] for each in lane.run(plan, patches.pixels, patches.places))
    boxes = (boxes * patches.extent).clip(0, np.array(picture.size * 2, np.float32))
    boxes = unmirrored(boxes, picture.size[0]) if mirrored else boxes
    return Seen(np.concatenate([embeddings, biases, np.ones_like(biases)], 1), boxes, picture.size)


def word_weights(embeddings: np.ndarray) -> np.ndarray:
    """Unit text embeddings (C, D) -> the weights (C, D + 2) that give the open detector's own logits."""
    return np.concatenate([embeddings, np.tile(np.array([1, 0], np.float32), (len(embeddings), 1))], 1)


class Samples(NamedTuple):
    """S patches, each with the labelled box that it is nearest to."""

    features: np.ndarray  # (S, D + 2)
    boxes: np.ndarray  # (S, 4)
    sizes: np.ndarray  # (S, 2) the width and height of its view
    truths: np.ndarray  # (S, 4)
    rows: np.ndarray  # (S,) the class of that box
    chosen: np.ndarray  # (S,) bool: it is the one patch that must find the object
    ignored: np.ndarray  # (S,) bool: its score for that class does not count
    pull: np.ndarray  # (S,) its weight in the correction of boxes
    importance: np.ndarray  # (S,) how much it is worth keeping
    photos: np.ndarray  # (S,) the number of its photo

    def take(self, index: np.ndarray) -> "Samples":
        return Samples(*(each[index] for each in self))

    @classmethod
    def concatenate(cls, parts: list["Samples"]) -> "Samples":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @classmethod
    def of(cls, seen: Seen, view: View, words: np.ndarray, photo: int) -> "Samples":
        """Gives each object to the patch that best fits its box and its `words` (C, D + 2)."""
        # One box that overlaps nothing stands for the background.
        truths = np.concatenate([np.zeros((1, 4), np.float32), view.boxes])
        rows, vague = np.append(0, view.rows), np.append(False, view.vague)
        overlap, logits = pairwise_iou(seen.boxes, truths), np.einsum("nd,cd->nc", seen.features, words)
        corners = (
            np.maximum(seen.boxes[:, None, :2], truths[vague, :2]),
            np.minimum(seen.boxes[:, None, 2:], truths[vague, 2:]),
        )
        within = areas(np.concatenate(corners, 2)) > _DUPLICATE * areas(seen.boxes)[:, None]
        overlap[:, vague] = np.maximum(overlap[:, vague], NEAR * within)
        nearest, chosen = overlap.argmax(1), np.zeros(len(overlap), bool)
        merit = np.where(overlap > _LEAST_IOU, IOU_WORTH * overlap + logits[:, rows].clip(-9), -np.inf)
        for box in np.flatnonzero(~vague)[np.argsort(-merit.max(0)[~vague], kind="stable")]:
            if merit[best := merit[:, box].argmax(), box] > -np.inf:
                nearest[best], chosen[best], merit[best] = box, True, -np.inf
        own = overlap[np.arange(len(overlap)), nearest]
        pull = np.maximum(own, NEAR) ** 2 * (chosen | (own > NEAR)) * ~vague[nearest]
        pull /= np.sqrt(np.bincount(nearest, pull)[nearest] + 1e-9)
        hard = (own >= NEAR) | (np.argsort(np.argsort(-logits.max(1))) < _HARD)
        return cls(
            seen.features,
            seen.boxes,
            np.tile(seen.size, (len(own), 1)),
            truths[nearest],
            rows[nearest],
            chosen,
            ~chosen & (own >= np.where(vague[nearest], NEAR, _DUPLICATE)),
            pull.astype(np.float32),
            np.select([chosen, hard], [_IMPORTANCE["chosen"], _IMPORTANCE["hard"]], _IMPORTANCE["other"]),
            np.full(len(own), photo),
        )


class Reservoir:
    """A priority sample (Duffield, Lund and Thorup) of any number of patches, whose weights make sums unbiased."""

    def __init__(self, random: np.random.Generator) -> None:
        self._random, self._bar = random, 1.0
        self._parts: list[Samples] = []
        self._priorities = np.empty(0)

    def add(self, samples: Samples) -> None:
        priorities = samples.importance / (1 - self._random.random(len(samples.rows)))
        self._parts.append(samples.take(priorities > self._bar))
        self._priorities = np.append(self._priorities, priorities[priorities > self._bar])
        if len(self._priorities) > 1.25 * _MOST_SAMPLES:
            self._bar = np.sort(self._priorities)[-_MOST_SAMPLES]
            kept = self._priorities > self._bar
            self._parts, self._priorities = [Samples.concatenate(self._parts).take(kept)], self._priorities[kept]

    def drain(self) -> tuple[Samples, np.ndarray]:
        """The samples, and how many patches (S,) each stands for."""
        samples, self._parts = Samples.concatenate(self._parts), []
        return samples, np.maximum(self._bar / samples.importance, 1).astype(np.float32)
