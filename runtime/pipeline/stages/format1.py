"""How bundles of format 1, which have no open detector, join their sources. Only their presets name these stages."""

import numpy as np

from box_kernels import pairwise_iou, partners, srm_minmax
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.frame import Frame
from runtime.pipeline.stage import Stage
from runtime.pipeline.stages.detector import detect
from runtime.pipeline.stages.segment import refined_boxes, segment

_SAME_OBJECT = 0.5
_NO_SUPPORT = 0.02


class Prefer(Stage, frozen=True, kw_only=True):
    """Reads the RPN's candidates and the detector's. The detector alone answers for the classes it was trained on.

    For the others, an RPN candidate hands its score to the detector's box of that object, if there is one.
    """

    def __call__(self, frame: Frame, *inputs: Candidates) -> Candidates:
        rpn, own = inputs
        rpn = rpn.take(~frame.models.trained(frame.vocabulary, "detector").mask[rpn.rows])
        twins, _ = partners(rpn.boxes, rpn.rows, own.boxes, own.scores, own.rows, _SAME_OBJECT)
        support = np.zeros_like(own.scores)
        np.maximum.at(support, twins[twins >= 0], rpn.scores[twins >= 0])
        return Candidates.concatenate(rpn.take(twins < 0), own._replace(scores=own.scores + support * (1 - own.scores)))


class Mirror(Stage, frozen=True, kw_only=True):
    """Averages the boxes of the detector's own everyday classes with their twins in the mirror image.

    The twin's overlap times its probability gets `weight` in the score.
    """

    weight: float = 0.3

    def __call__(self, frame: Frame, *inputs: Candidates) -> Candidates:
        (found,), names = inputs, frame.models.words.first_name.keys()
        suited = ~frame.models.trained(frame.vocabulary, "detector").also_open
        everyday = [not names.isdisjoint(frame.vocabulary.phrases[row]) for row in found.rows]
        chosen = np.flatnonzero(found.trained & suited[found.rows] & np.array(everyday, bool))
        if len(chosen) == 0:
            return found
        own, (boxes, probabilities) = found.take(chosen), detect(frame, "detector", mirrored=True)
        overlap = pairwise_iou(own.boxes, boxes)
        support = (overlap > _SAME_OBJECT) * overlap * probabilities[:, own.rows].T
        twins, support = boxes[support.argmax(1)], support.max(1).clip(_NO_SUPPORT)
        return found.updated(
            chosen,
            boxes=own.boxes + (support > _NO_SUPPORT)[:, None] * (twins - own.boxes) / 2,
            scores=own.scores ** (1 - self.weight) * support**self.weight,
        )


class SegmentAll(Stage, frozen=True, kw_only=True):
    """The cooperative paper's last step. Near-equal boxes share the first one's mask, where Refine takes the best's."""

    @property
    def parts(self) -> tuple[str, ...]:
        return ("sam",)

    def __call__(self, frame: Frame, *inputs: Candidates) -> Candidates:
        found = Candidates.concatenate(*inputs)
        patches, quality = segment(frame, found.boxes)
        boxes = refined_boxes(frame, found.boxes, patches, weight=1)
        return found._replace(boxes=boxes, scores=srm_minmax(found.scores, quality))
