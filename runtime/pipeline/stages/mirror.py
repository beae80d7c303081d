"""A second look by the closed-set detector, at the mirror image."""

from dataclasses import dataclass

import numpy as np

from box_kernels import pairwise_iou
from runtime.backends.contract import Plan, Step
from runtime.pipeline.frame import Candidates, Frame
from runtime.pipeline.stages.regions import known_classes

_SAME_OBJECT = 0.5
_NO_SUPPORT = 0.02


@dataclass(frozen=True)
class Mirror:
    """Checks the candidates of the `part`'s own classes against the mirror image, whose errors are partly new.

    A box is averaged with its twin there, and the twin's overlap times its probability gets `weight` in the score.
    Untrained classes measured worse this way. Only everyday objects are checked: a "left arrow" has no twin.
    """

    part: str
    weight: float = 0.3

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.part,)

    def __call__(self, frame: Frame, found: Candidates) -> Candidates:
        graph, known = frame.graph(self.part), known_classes(frame, self.part)
        suited = ~known.also_open & frame.models.lexicon.everyday(frame.vocabulary)
        chosen = np.flatnonzero(found.known & suited[found.rows])
        if len(chosen) == 0:
            return found
        canvas, plan = frame.canvas(graph), Plan((Step(graph),), ("pixels",), ("boxes", "objectness", "known"))
        boxes, _, trained = frame.lane.run(plan, canvas.pixels[:, ::-1])
        boxes[:, ::2] = 1 - boxes[:, 2::-2]
        boxes = frame.clip(boxes * canvas.extent)

        overlap = pairwise_iou(found.boxes[chosen], boxes)
        support = (overlap > _SAME_OBJECT) * overlap * known.probabilities(trained)[:, found.rows[chosen]].T
        twins, support = boxes[support.argmax(1)], support.max(1).clip(_NO_SUPPORT)
        found.boxes[chosen] += (support > _NO_SUPPORT)[:, None] * (twins - found.boxes[chosen]) / 2
        found.scores[chosen] = found.scores[chosen] ** (1 - self.weight) * support**self.weight
        return found
