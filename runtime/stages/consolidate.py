"""Many candidates -> one for each object and class."""

from dataclasses import dataclass

from box_kernels import bcc
from runtime.frame import Candidates, Frame


@dataclass(frozen=True)
class Consolidate:
    """BCC over all sources' candidates; see `box_kernels.bcc`."""

    iou: float = 0.55
    part: float = 1.0
    parts = ()

    def __call__(self, frame: Frame, found: Candidates) -> Candidates:
        clusters = bcc(found.boxes, found.scores, found.rows, iou=self.iou, part=self.part)
        return found.take(clusters.best)._replace(boxes=clusters.boxes, scores=clusters.scores)
