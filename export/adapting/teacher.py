"""What `accurate`'s models see in each training photo. These labels are a model's, and are kept in the cache."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.optimize import linear_sum_assignment
from tqdm import tqdm

from box_kernels import logit, pairwise_iou, sigmoid
from export.adapting.photos import Photo
from export.training.scenes import LONGEST_SIDE
from export.training.teacher import with_detections
from runtime import Engine
from runtime.bundle import checksum, digest
from runtime.bundle.settings import OwlSettings, SourceSettings
from runtime.cache import cache_folder
from runtime.fitting.samples import see
from runtime.media.images import read_image
from runtime.media.streaming import overlapped
from runtime.media.writing import replacing
from runtime.pipeline.frame import Frame
from runtime.pipeline.stages import Detector
from runtime.vocabulary.prompts import clean

_OBJECTS = 112  # the best that are kept from a photo
_CONSIDERED = 256  # from each view
_SAME_OBJECT = 0.5
_POSSIBLE = 0.5  # the lowest score of the closed-set detector's that counts


class Objects(NamedTuple):
    """K things that the open detector sees."""

    boxes: np.ndarray  # (K, 4) in the photo's pixels
    embeddings: np.ndarray  # (K, D + 1): a logit is the first D times a word's embedding, plus the last

    def logits(self, words: np.ndarray) -> np.ndarray:
        return self.embeddings[:, :-1] @ words.T + self.embeddings[:, -1:]

    def take(self, index: np.ndarray) -> "Objects":
        return Objects(self.boxes[index], self.embeddings[index])


class Lesson(NamedTuple):
    photo: Photo  # with the closed-set detector's boxes, for the classes that its labels leave out
    objects: Objects


class Teacher:
    """The open and the closed-set detector of an `accurate` Engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self.settings = engine, engine.bundle.settings("owl", OwlSettings)
        self.trained = engine.bundle.settings("detector", SourceSettings).classes
        self._vocabulary = engine.vocabulary(self.trained)

    def words(self, classes: Sequence[Sequence[str]]) -> np.ndarray:
        """The open detector's embeddings (C, D) of classes, each given as its phrases."""
        with self._engine.frame(read_image(Image.new("RGB", (1, 1))), self._vocabulary) as frame:
            text = frame.models.text("owl")
            return text.classes(frame.lane, [list(filter(text.reads, map(clean, own))) for own in classes])

    def lessons(self, photos: Sequence[Photo], classes: list[str], words: np.ndarray) -> list[Lesson]:
        """`classes` must include the closed-set detector's."""
        ids = np.array([classes.index(name) for name in self.trained])
        folder = cache_folder() / "lessons" / digest(self._engine.fingerprint(self._vocabulary), words.tobytes())
        folder.mkdir(parents=True, exist_ok=True)

        def teach(photo: Photo) -> Lesson:
            unboxed = ~np.isin(ids, list(photo.complete))
            file = folder / f"{checksum(photo.image.path)}-{int(unboxed.any())}.npz"
            if not file.exists():
                arrays = self._look(photo.image.path, words, bool(unboxed.any()))
                with replacing(file) as written:
                    np.savez(written, *arrays)
            with np.load(file) as stored:
                boxes, embeddings, *detected = stored.values()
            if detected:
                found, scores, trained = (each[unboxed[detected[2]]] for each in detected)
                image = with_detections(photo.image, found, scores, ids[trained], explained=_SAME_OBJECT)
                photo = Photo(image, photo.complete | set(ids.tolist()))
            return Lesson(photo, Objects(boxes, embeddings))

        return list(tqdm(overlapped(teach, photos, self._engine.concurrency), "teacher", len(photos), mininterval=10))

    def _look(self, path: Path, words: np.ndarray, with_detector: bool) -> list[np.ndarray]:
        """The objects' boxes and embeddings, and then the closed-set detector's boxes, scores and classes."""
        with self._engine.frame(read_image(path, at_least=LONGEST_SIDE), self._vocabulary) as frame:
            objects = _both_ways(frame, words)
            arrays = [objects.boxes, objects.embeddings.astype(np.float16)]
            if with_detector:
                found = Detector(floor=_POSSIBLE)(frame)
                arrays += [found.boxes, found.scores, self._vocabulary.ids[found.rows]]
        return arrays


def pair_up(gain: np.ndarray) -> np.ndarray:
    """The rows and columns (2, P) of the one-to-one pairs with the most gain in all, less those that gain nothing."""
    pairs = np.array(linear_sum_assignment(gain, maximize=True))
    return pairs[:, gain[pairs[0], pairs[1]] > 0]


def _both_ways(frame: Frame, words: np.ndarray) -> Objects:
    """The mean of what the largest grid sees in the photo and in its mirror image."""
    views, scores = [], []
    for mirrored in (False, True):
        seen = see(frame.models, frame.lane, "owl_large", frame.picture, mirrored)
        objects = Objects(seen.boxes, seen.features[:, :-1])
        best = sigmoid(objects.logits(words).max(1))
        kept = np.argsort(-best)[:_CONSIDERED]
        views.append(objects.take(kept))
        scores.append(best[kept])
    overlap = pairwise_iou(views[0].boxes, views[1].boxes)
    pairs = pair_up((overlap > _SAME_OBJECT) * overlap**2 * np.sqrt(np.outer(*scores)))
    say = np.stack([own[index] for own, index in zip(scores, pairs, strict=True)])
    paired = [view.take(index) for view, index in zip(views, pairs, strict=True)]
    parts = [Objects(*(np.einsum("vk,vkd->kd", say / say.sum(0), np.stack(n)) for n in zip(*paired, strict=True)))]
    wanted = [say.mean(0)]
    for view, own, index in zip(views, scores, pairs, strict=True):  # what one view alone sees has half its score
        alone = np.delete(np.arange(len(own)), index)
        parts.append(view.take(alone))
        wanted.append(own[alone] / 2)
    score = np.concatenate(wanted)
    best = np.argsort(-score)[:_OBJECTS]
    objects = Objects(*map(np.concatenate, zip(*parts, strict=True))).take(best)
    objects.embeddings[:, -1] += logit(score[best]) - objects.logits(words).max(1)
    return objects
