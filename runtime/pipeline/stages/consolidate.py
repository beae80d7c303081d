"""Many candidates -> one for each object and class."""

from box_kernels import bcc
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.frame import Frame
from runtime.pipeline.stage import Stage


class Consolidate(Stage, frozen=True, kw_only=True):
    """BCC over all that it reads; see `box_kernels.bcc`."""

    iou: float = 0.6
    nested: float = 0.7
    writes: str = "objects"

    def __call__(self, frame: Frame, *inputs: Candidates) -> Candidates:
        found = Candidates.concatenate(*inputs)
        return found.merged(bcc(found.boxes, found.scores, found.rows, iou=self.iou, nested=self.nested))
