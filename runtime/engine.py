"""The detector that callers hold."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, partial
from itertools import groupby
from numbers import Integral, Real
from operator import length_hint
from typing import Any, NoReturn

import numpy as np
from cachetools import LRUCache

from runtime.backends import open_backend
from runtime.backends.contract import Backend
from runtime.bundle import Bundle, digest
from runtime.bundle.leases import lease
from runtime.errors import InputError
from runtime.media.images import ImageLike, Picture, read_image
from runtime.media.streaming import overlapped, owned_frames
from runtime.pipeline.encoding import built_in_vocabulary, encode_classes, needs_open_detector, prepare
from runtime.pipeline.frame import Frame
from runtime.pipeline.models import Models
from runtime.pipeline.nesting import parent_rows
from runtime.pipeline.presets import Preset, choose_preset
from runtime.pipeline.search import Search
from runtime.pipeline.warm_up import warm_up
from runtime.pipeline.windows import SMALLEST_TILE
from runtime.results.detections import Detections
from runtime.results.tracking import Tracker
from runtime.vocabulary.prompts import Prompts, Wanted, parse_prompts
from runtime.vocabulary.vocabulary import Vocabulary

Threshold = float | Mapping[str, float] | None
_RECENT_VOCABULARIES = 8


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
        with ExitStack() as owned:
            owned.enter_context(lease(self.bundle.folder / part.folder for part in self.bundle.parts.values()))
            self._backend = open_backend(
                self.bundle, backend, device, threads, partial(warm_up, self._models, self.preset)
            )
            owned.callback(self._backend.close)
            self._close = weakref.finalize(self, owned.pop_all().close)
        self._recent: LRUCache[object, Vocabulary] = LRUCache(_RECENT_VOCABULARIES)
        self._lock = threading.Lock()
        self._identity = digest(self.preset, [part.recipe for part in self.bundle.parts.values()])

    @property
    def backend(self) -> str:
        """The name of the backend in use."""
        return self._backend.name

    @property
    def concurrency(self) -> int:
        """How many calls in progress keep the backend busy: one for each lane, and one that decodes meanwhile."""
        return self._backend.lanes + 1

    def vocabulary(self, prompts: Prompts | Vocabulary | None = None) -> Vocabulary:
        """Encode classes once, to pass to `detect` in place of the prompts.

        `prompts` is one name, a list of names, or a dict from each name to the phrases and Examples that
        describe it. A list may also hold vocabularies, which joins them. None gives the built-in vocabulary of
        common objects.
        """
        if prompts is None:
            vocabulary = self._built_in
        else:
            vocabulary = prompts if isinstance(prompts, Vocabulary) else self._encoded(prompts)
        self._searched(vocabulary)
        return vocabulary

    def fit(
        self,
        folder: str | os.PathLike[str],
        labels: str | os.PathLike[str] | None = None,
        *,
        seed: int = 0,
        quiet: bool = False,
    ) -> Vocabulary:
        """Learn the classes of a COCO, YOLO or Pascal VOC set from its photos, to pass to `detect`.

        `labels` is the set's label file or folder, if it has several. Unless `quiet`, the progress and a table of what
        each class is expected to gain go to standard error.
        """
        from runtime.datasets.reading import read_dataset  # their libraries are slow to import
        from runtime.fitting.fit import fit

        if not self.preset.head_graph:
            raise InputError(f"The preset {self.preset.name!r} cannot be fitted. {needs_open_detector(self._models)}")
        dataset = read_dataset(folder, labels, split="train")
        with self._backend.lane() as lane:
            plain = encode_classes(self._models, self.preset, lane, parse_prompts(dataset.classes), merge=False)
        detect = partial(self.detect, prompts=self.vocabulary(plain), threshold=0.0, max_detections=300, tile=0)
        return fit(self._models, self.preset, self._backend.lane, detect, dataset, plain, seed, quiet)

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
        exclusive: bool = False,
        inside: Mapping[str, str] | None = None,
    ) -> Detections:
        """Find the prompts' objects in a path, encoded bytes, a PIL image or an RGB uint8 array.

        `threshold` is the lowest score to keep: one number, or a dict from class name to number, with the
        preset's default for the other classes. `masks` adds a mask to each detection, `bgr` says that an
        array is in OpenCV's channel order, and `tile` also searches tiles of that many pixels, for small objects.
        Without `tile`, a long or crowded picture is tiled as it needs; 0 turns that off. `exclusive` gives each object
        only its best label. `inside` maps a class to another, and keeps its objects only within one of the other's.
        """
        vocabulary = self.vocabulary(prompts)
        floors = self.thresholds(vocabulary, threshold)[vocabulary.ids]
        if not isinstance(max_detections, Integral) or max_detections < 1:
            raise InputError(f"max_detections must be a whole number from 1, not {max_detections!r}.")
        if tile is not None and (not isinstance(tile, Integral) or (tile != 0 and tile < SMALLEST_TILE)):
            raise InputError(f"tile is a size in pixels, from {SMALLEST_TILE}, or 0 for no tiles, not {tile!r}.")
        if masks and "sam" not in self.bundle.parts:
            raise self.bundle.lacks("SAM, which masks need", "--masks")
        search = Search(
            self.preset, floors, parent_rows(vocabulary, inside or {}), max_detections, masks, exclusive, tile
        )
        picture = read_image(image, bgr=bgr, at_least=None if tile else self.preset.decode_size)
        with self.frame(picture, self._searched(vocabulary)) as frame:
            return search(frame, cache(lambda: picture if picture.held == picture.size else read_image(image, bgr=bgr)))

    def detect_batch(
        self, images: Iterable[ImageLike], prompts: Prompts | Vocabulary | None = None, **options: Any
    ) -> list[Detections]:
        """`detect` on each image, as a list. A GPU bundle that was built with `--batch` runs several in one launch."""
        results = self.stream(images, prompts, **options)
        self._backend.expect(length_hint(images))
        return list(results)

    def stream(
        self,
        frames: Iterable[ImageLike],
        prompts: Prompts | Vocabulary | None = None,
        *,
        track: bool = False,
        **options: Any,
    ) -> Iterator[Detections]:
        """`detect` on each frame, in order, with decoding and inference overlapped. Takes `detect`'s options.

        `track` adds `track_ids`, which stay with an object from frame to frame.
        """
        vocabulary = self.vocabulary(prompts)
        results = overlapped(
            lambda frame: self.detect(frame, vocabulary, **options), owned_frames(frames), self.concurrency
        )
        return Tracker().follow(results) if track else results

    @contextmanager
    def frame(self, picture: Picture, vocabulary: Vocabulary) -> Iterator[Frame]:
        """Borrow a lane for a picture, to run single stages on it."""
        with self._backend.lane() as lane:
            yield Frame(picture, vocabulary, self._models, lane)

    def thresholds(self, vocabulary: Vocabulary, threshold: Threshold = None) -> np.ndarray:
        """The lowest score that `detect` keeps for each of the vocabulary's names."""
        if not isinstance(threshold, Mapping):
            return np.full(len(vocabulary), _checked(self.preset.threshold if threshold is None else threshold))
        floors = np.full(len(vocabulary), self.preset.threshold)
        for name, value in threshold.items():
            floors[vocabulary.named(name, "There is a threshold for")] = _checked(value)
        return floors

    def trained_classes(self, prompts: Prompts | Vocabulary) -> set[str]:
        """The prompts that name a class which one of the preset's box sources was trained on."""
        vocabulary = self.vocabulary(prompts)
        masks = [self._models.trained(vocabulary, part).mask for part in self.preset.parts]
        return {vocabulary.names[index] for index in vocabulary.ids[np.any(masks, 0)]}

    def fingerprint(self, vocabulary: Vocabulary) -> str:
        """A short name for the models, preset and classes, which changes whenever the answers might."""
        files = [part.checksums for part in self.bundle.parts.values()]
        examples = [each.round(3).tolist() for each in vocabulary.example_embeddings.values()]
        if heads := vocabulary.heads:
            examples += [each.round(3).tolist() for each in (heads.rows, heads.weights, heads.shares, heads.shifts)]
        return digest(
            files, self.preset, self.bundle.manifest.score_weights, vocabulary.names, vocabulary.phrases, examples
        )

    def close(self) -> None:
        """Wait for the calls in progress, then free all models and buffers."""
        self._close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InputError("An Engine cannot be pickled or copied. Make one in each process, and send a Vocabulary.")

    @cached_property
    def _built_in(self) -> Vocabulary:
        return built_in_vocabulary(self._models)

    def _searched(self, vocabulary: Vocabulary) -> Vocabulary:
        """The form of a vocabulary that the stages take."""
        return vocabulary.derived(
            self._identity, lambda: prepare(self._models, self.preset, self._backend.lane, vocabulary)
        )

    def _encoded(self, prompts: Any) -> Vocabulary:
        """The prompts as a vocabulary, which is remembered unless it has examples."""
        if isinstance(prompts, list | tuple) and all(isinstance(each, str | Vocabulary) for each in prompts):
            return self._remembered(tuple(prompts), partial(self._joined, prompts))  # found without cleaning it again
        classes = parse_prompts(prompts)
        if any(each.examples for each in classes):
            return self._encode(classes)
        return self._remembered(tuple(classes), partial(self._encode, classes))

    def _joined(self, prompts: Any) -> Vocabulary:
        """One vocabulary from a list of names and vocabularies."""
        if all(isinstance(each, str) for each in prompts):
            return self._encode(parse_prompts(prompts))
        runs = groupby(prompts, lambda each: isinstance(each, str))
        return Vocabulary.joined([each for names, run in runs for each in ([self._encoded([*run])] if names else run)])

    def _encode(self, classes: list[Wanted]) -> Vocabulary:
        with self._backend.lane() as lane:
            return encode_classes(self._models, self.preset, lane, classes)

    def _remembered(self, key: object, make: Callable[[], Vocabulary]) -> Vocabulary:
        with self._lock:
            vocabulary = self._recent.get(key)
        if vocabulary is None:
            vocabulary = make()
            with self._lock:
                self._recent[key] = vocabulary
        return vocabulary


def _checked(threshold: object) -> float:
    if not isinstance(threshold, Real) or not 0 <= float(threshold) <= 1:
        raise InputError(f"A threshold is a number from 0 to 1, not {threshold!r}.")
    return float(threshold)
