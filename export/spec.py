"""What a model hands to the build: modules to export, and settings for the manifest."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from PIL import Image
from skimage import data
from torch import Tensor, nn

from runtime.bundle.probe import Arrays
from runtime.bundle.settings import Settings
from runtime.media.images import Picture

# What a source of boxes returns: `boxes` (REGIONS, 4) from 0 to 1, one or more `objectness` cues
# (REGIONS, cues), and `known` (REGIONS, classes), the probabilities of the classes that it was trained on.
SOURCE_OUTPUTS = ("boxes", "objectness", "known")


@dataclass(frozen=True)
class GraphSpec:
    """One graph. The module takes `feed`'s tensors in order and returns `outputs` in order."""

    name: str
    module: nn.Module
    feed: Callable[[Image.Image], dict[str, Tensor]]  # real inputs from a photo, to check and calibrate with
    outputs: tuple[str, ...]
    cpu: tuple[str, ...] = ()  # the precisions to try on a CPU before fp32, fastest first
    family: str = ""  # the name under which graphs of one network share their INT8 ranges and weights
    gpu: str = "fp16"
    ranked: tuple[tuple[str, ...], ...] = ()  # as in runtime.bundle.manifest.Graph
    unquantized: str = "(?!)"  # INT8 leaves out the modules whose path matches this pattern
    smoothed: bool = False  # INT8 first evens out each matrix product's input channels, as a ViT needs
    drift: float = 1.0  # the most probe error to accept, where a precision's own limit is too loose

    @torch.no_grad()
    def answer(self, inputs: dict[str, Tensor]) -> Arrays:
        """PyTorch's outputs."""
        results = self.module(*inputs.values())
        results = [results] if isinstance(results, Tensor) else results
        return {name: np.ascontiguousarray(each) for name, each in zip(self.outputs, results, strict=True)}


@dataclass(frozen=True)
class PartSpec:
    graphs: list[GraphSpec]
    settings: Settings
    files: dict[str, bytes] = field(default_factory=dict)


def sample_photos() -> list[Image.Image]:
    """Public-domain and CC0 photos that scikit-image ships. Graphs are checked on the first."""
    return [Image.fromarray(each()) for each in (data.astronaut, data.coffee, data.chelsea, data.rocket)]


def stretched(photo: Image.Image, size: tuple[int, int]) -> Tensor:
    """`photo` as uint8 (height, width, 3), resized as the runtime does it."""
    return torch.tensor(Picture(photo, photo.size).resized(size))


def feed_pixels(size: tuple[int, int], photo: Image.Image) -> dict[str, Tensor]:
    return {"pixels": stretched(photo, size)}


def canvases(size: int) -> dict[str, tuple[int, int]]:
    """Width and height of both canvases, for a long side of `size` pixels."""
    short = round(size * 0.75 / 32) * 32
    return {"landscape": (size, short), "portrait": (short, size)}
