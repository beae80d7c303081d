"""Many candidates -> one for each object and class."""

from dataclasses import dataclass

import numpy as np

from box_kernels import bcc, partners
from runtime.pipeline.frame import Candidates, Frame
from runtime.pipeline.stages.regions import known_classes

_SAME_OBJECT = 0.5


@dataclass(frozen=True)
class Prefer:
    """Lets the source that ran last, the `part`, take over from the earlier ones, whose boxes are worse.

    It alone answers for the classes that it was trained on. For the others, see `give_way`.
    """

    part: str

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.part,)

    def __call__(self, frame: Frame, found: Candidates) -> Candidates:
        trained = np.zeros(len(frame.vocabulary.ids), bool)
        trained[known_classes(frame, self.part).rows] = True
        return give_way(found.take((found.source == found.source.max(initial=0)) | ~trained[found.rows]))


def give_way(found: Candidates) -> Candidates:
    """An earlier source's candidate hands its score to the last source's box of that object, if there is one.

    A closed-set detector often has a good box for an object that it does not know, but little faith in it.
    """
    is_last = found.source == found.source.max(initial=0)
    earlier, last = found.take(~is_last), found.take(is_last)
    partner = partners(earlier.boxes, earlier.rows, last.boxes, last.scores, last.rows, _SAME_OBJECT)
    support = np.zeros_like(last.scores)
    np.maximum.at(support, partner[partner >= 0], earlier.scores[partner >= 0])
    return earlier.take(partner < 0).joined(last._replace(scores=last.scores + support * (1 - last.scores)))


@dataclass(frozen=True)
class Consolidate:
    """BCC over all sources' candidates; see `box_kernels.bcc`."""

    iou: float = 0.6
    part: float = 0.7
    parts = ()

    def __call__(self, frame: Frame, found: Candidates) -> Candidates:
        clusters = bcc(found.boxes, found.scores, found.rows, iou=self.iou, part=self.part)
        return found.take(clusters.best)._replace(boxes=clusters.boxes, scores=clusters.scores)
