"""One picture on its way through the stages."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from runtime.backends.contract import Lane
from runtime.bundle.shapes import MOST_STRETCH, PADDING_COLOUR
from runtime.media.picture import Layout, Picture, Pixels
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.models import Models
from runtime.vocabulary.vocabulary import Vocabulary


class Canvas(NamedTuple):
    """A picture fitted to a graph's input."""

    pixels: Pixels  # uint8 (H, W, 3)
    extent: np.ndarray  # (4,) width, height, width, height of the whole canvas, in the picture's pixels


@dataclass
class Frame:
    """A picture, the classes to find in it, and the lane that holds its tensors."""

    picture: Picture
    vocabulary: Vocabulary
    models: Models
    lane: Lane
    segmenting: bool = False  # whether the lane holds SAM's features of this picture
    by_heads: Candidates = field(default_factory=Candidates.none, init=False)  # from `Owl`, for `Fitted`
    _canvases: dict[tuple[int, int, float], Canvas] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.picture = self.lane.backend.placed(self.picture)

    def showing(self, picture: Picture) -> "Frame":
        """The same search on the same lane, in another picture."""
        return Frame(picture, self.vocabulary, self.models, self.lane)

    def graph(self, family: str) -> str:
        """The name of the graph that suits this picture's shape."""
        width, height = self.picture.size
        return f"{family}_landscape" if width >= height else f"{family}_portrait"

    def canvas(self, graph: str, stretch: float = MOST_STRETCH) -> Canvas:
        """The picture over all of `graph`'s input. Past a distortion of `stretch`, the rest is padded."""
        height, width = self.models.bundle.graph(graph).inputs["pixels"].shape[:2]
        key = width, height, stretch
        if key not in self._canvases:
            own_width, own_height = self.picture.size
            wider = (own_width / own_height) / (width / height)
            used = (max(round(width * min(wider * stretch, 1)), 1), max(round(height * min(stretch / wider, 1)), 1))
            pixels = self.picture.laid_out(Layout(used, (height, width, 3), PADDING_COLOUR))
            extent = [own_width * width / used[0], own_height * height / used[1]]
            self._canvases[key] = Canvas(pixels, np.array(extent * 2, np.float32))
        return self._canvases[key]

    def placed(self, boxes: np.ndarray, extent: np.ndarray) -> np.ndarray:
        """A graph's boxes (N, 4; 0 to 1) in the picture's pixels. `extent` is what 0 to 1 spans there."""
        return self.clamp(boxes * extent)

    def clamp(self, boxes: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(boxes, 0), np.array(self.picture.size * 2, np.float32))


def unmirrored(boxes: np.ndarray, width: float) -> np.ndarray:
    """Boxes (N, 4) that were found in the mirror image of something `width` wide, where they lie in the original."""
    return np.stack([width - boxes[:, 2], boxes[:, 1], width - boxes[:, 0], boxes[:, 3]], 1)
