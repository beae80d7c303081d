"""The records in a bundle's `manifest.json`."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
from msgspec import Struct

from runtime.bundle.settings import Settings

BUNDLE_FORMAT = 2


class Port(NamedTuple):
    """An input or output of a graph."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class Graph(Struct, frozen=True):
    """A network with fixed shapes. Its files are `<name>.onnx`, `.probe.npz` and `.engine`, and its `weights`.

    The precision is "fp32", "fp16", "int8" or "compact", which is fp32 arithmetic on weights stored in 16 bits or
    fewer. One that ends in "bf16" lets a CPU that has bf16 use it in place of fp32.
    """

    precision: str
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    ranked: tuple[tuple[str, ...], ...]  # groups of outputs with a row per box, in an order that rounding can change
    tolerance: float  # the largest probe error that counts as right
    weights: tuple[str, ...] = ()  # the files that hold its weights, which other graphs of the part may share
    frames: int = 1  # how many a batch's graph takes at once


class Part(Struct, frozen=True):
    """What was exported from one checkpoint."""

    folder: str
    recipe: str  # a digest of everything that went into the part
    checkpoint: str
    revision: str
    weights: str  # a digest of the checkpoint's weights, or "" if it is not known
    settings: Settings
    graphs: dict[str, Graph]
    checksums: dict[str, str]  # file name -> SHA-256
    versions: dict[str, str]  # of the libraries, and for engines the GPU, that it was built with


class ScoreWeights(Struct, frozen=True, omit_defaults=True):
    """Numbers that turn the models' outputs into a score."""

    fitted_for: dict[str, str]  # each part that they depend on -> the digest of its weights
    named: dict[str, float]  # a weight for each feature, and "bias"
    vector: list[float] = []  # weights over the axes of an embedding
    origin: Literal["shipped", "user", "unfitted"] = "shipped"


class Manifest(Struct, frozen=True):
    target: str
    parts: dict[str, Part] = {}
    presets: dict[str, dict[str, Any]] = {}  # those that the bundle serves, which `pipeline.presets` reads
    unbuilt: list[str] = []  # the presets that a rebuild could add
    score_weights: dict[str, ScoreWeights] = {}
    options: dict[str, Any] = {}  # the build options that were given, which a rebuild keeps
    format: int = BUNDLE_FORMAT
