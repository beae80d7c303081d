"""The detector that callers hold."""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from PIL import Image

from runtime.backends import open_backend
from runtime.backends.contract import Backend
from runtime.bundle import Bundle, digest
from runtime.errors import InputError, PromptError
from runtime.media.images import ImageLike, Picture, read_image
from runtime.media.streaming import overlapped
from runtime.pipeline.frame import Candidates, Frame, Models
from runtime.pipeline.presets import Preset, choose_preset
from runtime.pipeline.stages.segment import refined_boxes
from runtime.pipeline.tiling import search_tiles, segment_tiles, tile_windows
from runtime.results.detections import Detections
from runtime.results.masks import Masks
from runtime.vocabulary.encoding import built_in_vocabulary, encode_classes
from runtime.vocabulary.prompts import Prompts, clean, parse_prompts
from runtime.vocabulary.vocabulary import Vocabulary

Threshold = float | Mapping[str, float] | None
_RECENT_VOCABULARIES = 8
_SMALLEST_TILE = 128


class Engine:
    """Finds objects described in words. Any number of threads may share one Engine.

    `bundle` is a folder that `ovdet build` wrote; None means the per-user cache. `preset` is "fast",
    "balanced" or "accurate"; None means "balanced", or "fast" for a bundle that has nothing more.
    `backend` is "auto", "tensorrt", "cuda", "openvino" or "cpu", and `device` is the GPU's number.
    `threads` limits a CPU backend's threads; 0 means one for each core.
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str] | None = None,
        preset: str | Preset | None = None,
        backend: str | type[Backend] = "auto",
        device: int = 0,
        threads: int = 0,
    ) -> None:
        self.bundle = Bundle.open(bundle)
        self.preset = choose_preset(self.bundle, preset)
        self._models = Models(self.bundle)
        self._backend = open_backend(self.bundle, backend, device, threads)
        self._close = weakref.finalize(self, self._backend.close)
        self._recent: dict[object, Vocabulary] = {}
        self._lock = threading.Lock()
        # Large JPEGs are decoded at a reduced size, which must still fill the canvas.
        self._detail = max(self.bundle.graph("rpn_landscape").inputs["pixels"].shape) * self.preset.detail
        if self._backend.preload:
            try:
                self._preload()
            except BaseException:
                self.close()
                raise

    @property
    def backend(self) -> str:
        """The name of the backend in use."""
        return self._backend.name

    def vocabulary(self, prompts: Prompts | Vocabulary | None = None) -> Vocabulary:
        """Encode classes once, to pass to `detect` in place of the prompts.

        `prompts` is one name, a list of names, or a dict from each name to the phrases and Examples that
        describe it. None gives the built-in vocabulary of common objects.
        """
        if prompts is None:
            return self._built_in
        if isinstance(prompts, Vocabulary):
            if prompts.model != self.bundle.part("text").info["model"]:
                raise PromptError("This vocabulary was made for another model. Make it again with this Engine.")
            return prompts
        key: object = None
        if isinstance(prompts, list | tuple) and all(isinstance(each, str) for each in prompts):
            key = tuple(prompts)  # the common case, found without cleaning every prompt again
        if (recent := self._recent.get(key)) is not None:
            return recent
        classes = parse_prompts(prompts)
        if key is None and not any(each.examples for each in classes):
            key = tuple(classes)
        if (recent := self._recent.get(key)) is not None:
            return recent
        if not self.preset.synonyms:
            classes = [each._replace(phrases=each.phrases[:1]) for each in classes]
        with self._backend.lane() as lane:
            vocabulary = encode_classes(self._models, lane, classes, self.preset.templates)
        if key is not None:
            with self._lock:
                self._recent = dict([*self._recent.items(), (key, vocabulary)][-_RECENT_VOCABULARIES:])
        return vocabulary

    def detect(
        self,
        image: ImageLike | Picture,
        prompts: Prompts | Vocabulary | None = None,
        threshold: Threshold = None,
        max_detections: int = 100,
        *,
        masks: bool = False,
        bgr: bool = False,
        tile: int | None = None,
    ) -> Detections:
        """Find the prompts' objects in a path, encoded bytes, a PIL image or an RGB uint8 array.

        `threshold` is the lowest score to keep: one number, or a dict from class name to number, with the
        preset's default for the other classes. `masks` adds a mask to each detection, `bgr` says that an
        array is in OpenCV's channel order, and `tile` also searches tiles of that many pixels, for small objects.
        """
        vocabulary = self.vocabulary(prompts)
        floors = self._thresholds(vocabulary, threshold)
        if not isinstance(max_detections, Integral) or max_detections < 1:
            raise InputError(f"max_detections must be a whole number from 1, not {max_detections!r}.")
        if tile is not None and (not isinstance(tile, Integral) or tile < _SMALLEST_TILE):
            raise InputError(f"tile is a size in pixels, from {_SMALLEST_TILE}, not {tile!r}.")
        if masks:
            self.bundle.part("sam")
        picture = read_image(image, bgr=bgr, at_least=None if tile else self._detail)
        windows = tile_windows(picture.size, tile) if tile else np.array([(0, 0, *picture.size)])
        with self._backend.lane() as lane:
            frame = Frame(picture, vocabulary, self._models, lane)
            found = search_tiles(frame, windows, self._search) if len(windows) > 1 else self._search(frame)
            found = found.take(found.scores >= floors[found.rows]).best(max_detections)
            boxes, found_masks = found.boxes, None
            if masks:
                patches = segment_tiles(frame, windows, boxes)
                boxes, found_masks = refined_boxes(frame, boxes, patches), Masks(patches, picture.size)
        class_ids = vocabulary.ids[found.rows]
        labels = [vocabulary.names[index] for index in class_ids.tolist()]
        return Detections(boxes, found.scores, class_ids, labels, picture.size, found_masks)

    def stream(
        self, frames: Iterable[ImageLike], prompts: Prompts | Vocabulary | None = None, **options: Any
    ) -> Iterator[Detections]:
        """`detect` on each frame, in order, with decoding and inference overlapped. Takes `detect`'s options."""
        if isinstance(frames, str | bytes | os.PathLike):
            raise InputError("stream takes an iterable of images. For one image, call detect.")
        vocabulary = self.vocabulary(prompts)
        # A source may refill or close its frame as soon as it is asked for the next one.
        owned = (each.copy() if isinstance(each, np.ndarray | Image.Image | bytearray) else each for each in frames)
        return overlapped(lambda frame: self.detect(frame, vocabulary, **options), owned)

    def trained_classes(self, prompts: Prompts | Vocabulary) -> set[str]:
        """The prompts that name a class which one of the preset's box sources was trained on."""
        vocabulary = self.vocabulary(prompts)
        sources = [self.bundle.part(name).info.get("classes", []) for name in self.preset.parts]
        rows = self._models.lexicon.known(vocabulary, [name for each in sources for name in each]).rows
        return {vocabulary.names[index] for index in vocabulary.ids[rows]}

    def fingerprint(self, vocabulary: Vocabulary) -> str:
        """A short name for the models, preset and classes, which changes whenever the answers might."""
        files = [part.checksums for part in self.bundle.parts.values()]
        return digest(files, self.preset, vocabulary.names, vocabulary.phrases, vocabulary.looks.round(3).tolist())

    def close(self) -> None:
        """Wait for the calls in progress, then free all models and buffers."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _built_in(self) -> Vocabulary:
        return built_in_vocabulary(self._models)

    def _search(self, frame: Frame) -> Candidates:
        found = Candidates.none()
        for stage in self.preset.stages:
            found = stage(frame, found)
        return found

    def _thresholds(self, vocabulary: Vocabulary, threshold: Threshold) -> np.ndarray:
        """The lowest score to keep for each of the vocabulary's rows."""
        if not isinstance(threshold, Mapping):
            return np.full(len(vocabulary.ids), _checked(self.preset.threshold if threshold is None else threshold))
        names = vocabulary.derived(
            "names", lambda: np.array([clean(vocabulary.names[each]) for each in vocabulary.ids])
        )
        floors = np.full(len(names), self.preset.threshold)
        for name, value in threshold.items():
            if not (chosen := names == clean(name)).any():
                raise PromptError(f"There is a threshold for {name!r}, which is not one of the prompts.")
            floors[chosen] = _checked(value)
        return floors

    def _preload(self) -> None:
        """Run both canvases on every lane, so that buffers exist and faults show before the first call."""
        words = self._built_in.words[:1]
        vocabulary = Vocabulary(("",), np.arange(1), ((),), words, words[:0], self._built_in.model)
        with ExitStack() as borrowed:
            for _ in range(self._backend.lanes):
                lane = borrowed.enter_context(self._backend.lane())
                for shape in ((3, 4, 3), (4, 3, 3)):
                    self._search(Frame(read_image(np.zeros(shape, np.uint8)), vocabulary, self._models, lane))


def _checked(threshold: object) -> float:
    if not isinstance(threshold, Real) or not 0 <= float(threshold) <= 1:
        raise InputError(f"A threshold is a number from 0 to 1, not {threshold!r}.")
    return float(threshold)
