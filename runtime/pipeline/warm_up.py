"""Prepares a GPU backend before an Engine's first call."""

from contextlib import ExitStack

import numpy as np

from runtime.backends.contract import Backend
from runtime.bundle.shapes import CHUNK
from runtime.media.images import read_image
from runtime.pipeline.encoding import built_in_vocabulary, prepare
from runtime.pipeline.frame import Frame
from runtime.pipeline.models import Models
from runtime.pipeline.presets import Preset


def warm_up(models: Models, preset: Preset, backend: Backend) -> None:
    """Run both canvases on every lane, so that buffers exist and faults show before the first call."""
    vocabulary = built_in_vocabulary(models, CHUNK)
    prepare(models, preset, backend.lane, vocabulary)
    with ExitStack() as borrowed:
        for _ in range(backend.lanes):
            lane = borrowed.enter_context(backend.lane())
            for shape in ((3, 4, 3), (4, 3, 3)):
                preset.search(Frame(read_image(np.zeros(shape, np.uint8)), vocabulary, models, lane))
