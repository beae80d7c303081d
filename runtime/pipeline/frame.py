"""What the stages share: the loaded bundle, one picture's context, and the boxes found so far."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from runtime.backends.contract import Lane
from runtime.bundle import Bundle
from runtime.media.images import Picture
from runtime.vocabulary.lexicon import Lexicon
from runtime.vocabulary.text import TextEncoder
from runtime.vocabulary.vocabulary import Vocabulary

_PADDING = (124, 116, 104)  # the networks' mean colour


class Models:
    """The host-side objects of a bundle, each made when it is first needed."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self._encoders: dict[tuple[str, ...], TextEncoder] = {}

    @cached_property
    def lexicon(self) -> Lexicon:
        return Lexicon(self.bundle)

    def text(self, part: str = "text", templates: Sequence[str] = ()) -> TextEncoder:
        key = (part, *templates)
        if key not in self._encoders:
            self._encoders[key] = TextEncoder(self.bundle, part, templates)
        return self._encoders[key]


class Canvas(NamedTuple):
    """A picture fitted to a graph's input."""

    pixels: np.ndarray  # uint8 (H, W, 3)
    extent: np.ndarray  # (4,) width, height, width, height of the whole canvas, in the picture's pixels


@dataclass
class Frame:
    """One picture on its way through the stages, with the lane that holds its tensors."""

    picture: Picture
    vocabulary: Vocabulary
    models: Models
    lane: Lane
    segmenting: bool = False  # whether the lane holds SAM's features of this picture
    _canvases: dict[tuple[int, int, float], Canvas] = field(default_factory=dict)

    def graph(self, family: str) -> str:
        """The name of the graph that suits this picture's shape."""
        width, height = self.picture.size
        return f"{family}_landscape" if width >= height else f"{family}_portrait"

    def canvas(self, graph: str, stretch: float = 1.5) -> Canvas:
        """The picture over all of `graph`'s input. Past a distortion of `stretch`, the rest is padded."""
        height, width = self.models.bundle.graph(graph).inputs["pixels"].shape[:2]
        key = width, height, stretch
        if key not in self._canvases:
            own_width, own_height = self.picture.size
            wider = (own_width / own_height) / (width / height)
            used = (max(round(width * min(wider * stretch, 1)), 1), max(round(height * min(stretch / wider, 1)), 1))
            pixels = self.picture.resized(used)
            if used != (width, height):
                shown, pixels = pixels, np.full((height, width, 3), _PADDING, np.uint8)
                pixels[: used[1], : used[0]] = shown
            extent = [own_width * width / used[0], own_height * height / used[1]]
            self._canvases[key] = Canvas(pixels, np.array(extent * 2, np.float32))
        return self._canvases[key]

    def clip(self, boxes: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(boxes, 0), np.array(self.picture.size * 2, np.float32))


class Candidates(NamedTuple):
    """N labelled boxes."""

    boxes: np.ndarray  # (N, 4) float32, x1 y1 x2 y2 in the picture's pixels
    scores: np.ndarray  # (N,) float32, 0 to 1
    rows: np.ndarray  # (N,) int64, the vocabulary's rows
    known: np.ndarray  # (N,) bool: scored by a model that was trained on the class
    source: np.ndarray  # (N,) int64, counting the sources in the order that they ran

    @classmethod
    def none(cls) -> "Candidates":
        dtypes = np.float32, np.int64, np.bool_, np.int64
        return cls(np.empty((0, 4), np.float32), *(np.empty(0, each) for each in dtypes))

    def take(self, index: np.ndarray | slice) -> "Candidates":
        return Candidates(*(each[index] for each in self))

    def best(self, count: int | None = None) -> "Candidates":
        return self.take(np.argsort(-self.scores, kind="stable")[:count])

    def joined(self, other: "Candidates") -> "Candidates":
        return Candidates(*map(np.concatenate, zip(self, other, strict=True)))

    def with_source(self, boxes: np.ndarray, scores: np.ndarray, rows: np.ndarray, known: np.ndarray) -> "Candidates":
        """These candidates and those of one more source, less its boxes that have no area."""
        source = np.full(len(rows), self.source.max(initial=-1) + 1)
        added = Candidates(boxes, scores.astype(np.float32, copy=False), rows, known, source)
        return self.joined(added.take((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])))


class Stage(Protocol):
    """One step of a preset: it adds candidates, or changes them."""

    @property
    def parts(self) -> tuple[str, ...]:
        """The bundle parts that it cannot do without."""

    def __call__(self, frame: Frame, found: Candidates) -> Candidates: ...
