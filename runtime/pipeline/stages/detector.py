"""Candidates from the closed-set detector, for the classes that it was trained on."""

import numpy as np

from runtime.backends.contract import Plan, Step
from runtime.media.picture import mirror
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.frame import Frame, unmirrored
from runtime.pipeline.stage import Stage


class Detector(Stage, frozen=True, kw_only=True):
    """The best `count` pairs of a box and a class, with the network's own scores."""

    graph: str = "detector"  # which sets the size of the canvas
    mirrored: bool = False
    count: int = 300
    floor: float = 0.02  # the thousands of pairs below this change no AP
    writes: str = "detector"

    @property
    def parts(self) -> tuple[str, ...]:
        return ("detector",)

    @property
    def graphs(self) -> tuple[str, ...]:
        return f"{self.graph}_landscape", f"{self.graph}_portrait"

    def __call__(self, frame: Frame, *_: Candidates) -> Candidates:
        rows = np.flatnonzero(frame.models.trained(frame.vocabulary, "detector").mask)
        if len(rows) == 0:
            return Candidates.none()
        boxes, probabilities = detect(frame, self.graph, self.mirrored)
        found = Candidates.best_pairs(boxes, probabilities[:, rows], rows, self.count)
        return found._replace(trained=np.ones_like(found.trained)).take(found.scores > self.floor)


def detect(frame: Frame, family: str, mirrored: bool) -> tuple[np.ndarray, np.ndarray]:
    """The detector's boxes (R, 4) in the picture's pixels, and their probabilities (R, C) for the vocabulary."""
    graph = frame.graph(family)
    canvas, plan = frame.canvas(graph), Plan((Step(graph),), ("pixels",), ("boxes", "objectness", "known"))
    boxes, _, own = frame.lane.run(plan, mirror(canvas.pixels) if mirrored else canvas.pixels)
    boxes = frame.placed(unmirrored(boxes, 1) if mirrored else boxes, canvas.extent)
    return boxes, frame.models.trained(frame.vocabulary, "detector").probabilities(own)
