"""Asks many questions about each image through real Engines, without running a network twice on one input."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from runtime import Engine
from runtime.backends import BACKENDS
from runtime.backends.cpu import Call, HostBackend
from runtime.bundle.probe import Arrays
from runtime.datasets.coco import CocoSet, LabelledImage
from runtime.media.images import Picture, read_image
from runtime.pipeline.presets import Preset


class _Picture(Picture):
    def __init__(self, picture: Picture) -> None:
        super().__init__(picture.image, picture.size)
        self._whole = cache(picture.resized)

    def resized(self, size: tuple[int, int], box: np.ndarray | None = None) -> np.ndarray:
        return self._whole(size) if box is None else super().resized(size, box)


def _is_large(tensor: np.ndarray) -> bool:
    """Large float tensors pass between graphs unchanged, so their identity can stand for their content."""
    return tensor.nbytes > 400_000 and tensor.dtype.kind == "f"


class Sweep:
    """Its Engines share their models, and on a CPU also their results for the current image."""

    def __init__(self, bundle: Path, backend: str = "auto") -> None:
        self._bundle, self._answers, models = bundle, (answers := {}), {}
        with Engine(bundle, "fast", backend) as engine:
            self._backend: Any = BACKENDS[engine.backend]

        class Remembering(self._backend):
            def model(self, graph: str) -> Any:
                return models[graph] if graph in models else models.setdefault(graph, super().model(graph))

            def caller(self, graph: str) -> Call:
                run = super().caller(graph)

                def call(inputs: Arrays) -> Any:
                    key = graph, *(id(each) if _is_large(each) else each.tobytes() for each in inputs.values())
                    if key not in answers:
                        answers[key] = run(inputs), inputs
                    return answers[key][0]

                return run if graph.endswith("match") else call

        if issubclass(self._backend, HostBackend):
            self._backend = Remembering

    def engine(self, preset: str | Preset) -> Engine:
        return Engine(self._bundle, preset, self._backend)

    def pictures(self, dataset: CocoSet) -> Iterator[tuple[LabelledImage, Picture]]:
        for image in tqdm(dataset.images, leave=False, disable=None):
            self._answers.clear()
            yield image, _Picture(read_image(image.path))
