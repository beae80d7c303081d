"""Prepares a GPU backend before an Engine's first call."""

from contextlib import ExitStack

import numpy as np

from runtime.backends.contract import Backend
from runtime.bundle.settings import TextSettings
from runtime.bundle.shapes import CHUNK
from runtime.media.images import read_image
from runtime.pipeline.encoding import built_in_vocabulary, prepare
from runtime.pipeline.frame import Frame
from runtime.pipeline.models import Models
from runtime.pipeline.presets import Preset
from runtime.pipeline.stages.relabel import crop_logits
from runtime.pipeline.stages.segment import segment

_BOX = np.array([[0, 0, 2, 2]], np.float32)


def warm_up(models: Models, preset: Preset, backend: Backend) -> None:
    """Run on every lane what calls will run, then capture it. Faults show now, and no call has to capture."""
    vocabulary, parts = built_in_vocabulary(models, CHUNK), models.bundle.parts
    prepare(models, preset, backend.lane, vocabulary)
    with ExitStack() as borrowed:
        lanes = [borrowed.enter_context(backend.lane()) for _ in range(backend.lanes)]
        for lane in lanes:
            for shape in ((3, 4, 3), (4, 3, 3)):
                preset.search(frame := Frame(read_image(np.zeros(shape, np.uint8)), vocabulary, models, lane))
            # An empty picture and built-in words do not reach these.
            for part in preset.parts:
                if isinstance(parts[part].settings, TextSettings):
                    models.text(part).encode(lane, ["thing"])
            if "crops" in preset.parts:
                crop_logits(frame, _BOX, np.arange(1))
            if "sam" in parts:
                segment(frame, _BOX)
        backend.finish_loading(lanes)
