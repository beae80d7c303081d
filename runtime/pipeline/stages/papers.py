"""The two papers' own recipes, as stages. They are for comparison: the presets score better and run faster."""

from dataclasses import dataclass

import numpy as np

from box_kernels import bcc_centres, nms, srm_minmax
from runtime.backends.contract import Plan, Step
from runtime.bundle.shapes import LOGIT_SCALE
from runtime.pipeline.frame import Candidates, Frame
from runtime.pipeline.scoring import sigmoid
from runtime.pipeline.stages.regions import embed, known_classes, propose
from runtime.pipeline.stages.relabel import crop_logits
from runtime.pipeline.stages.segment import refined_boxes, segment

DUCE_TEMPLATES = ("this is a photo of a {}",)


@dataclass(frozen=True)
class DuceRegions:
    """Each proposal takes its best class under a softmax over the prompts and "background". No objectness."""

    proposals: int = 250
    parts = ("text", "rpn")

    def __call__(self, frame: Frame, found: Candidates) -> Candidates:
        boxes = propose(frame)[: self.proposals]
        background = frame.models.text("text", DUCE_TEMPLATES).classes(frame.lane, [["background"]])
        logits = LOGIT_SCALE * embed(frame, boxes) @ np.concatenate([frame.vocabulary.words, background]).T
        scores, rows = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1), logits.argmax(1)
        kept = rows < len(frame.vocabulary.ids)
        return found.with_source(boxes[kept], scores[kept], rows[kept], np.zeros(kept.sum(), bool))


@dataclass(frozen=True)
class CentreClusters:
    """DUCE's BCC; see `box_kernels.bcc_centres`."""

    eps: float = 35.0
    min_samples: int = 5
    parts = ()

    def __call__(self, frame: Frame, found: Candidates) -> Candidates:
        clusters = bcc_centres(found.boxes, found.scores, found.rows, eps=self.eps, min_samples=self.min_samples)
        return found.take(clusters.best)._replace(boxes=clusters.boxes, scores=clusters.scores)


@dataclass(frozen=True)
class Suppress:
    """Plain NMS within each class."""

    iou: float = 0.5
    parts = ()

    def __call__(self, frame: Frame, found: Candidates) -> Candidates:
        return found.take(nms(found.boxes, found.scores, self.iou, found.rows))


@dataclass(frozen=True)
class KnownAndBackground:
    """The cooperative paper's first two steps.

    A box whose likeliest outcome is a known class keeps that class and score. With `label`, every other box
    is cropped and takes the labeller's best class and its sigmoid.
    """

    label: bool = True
    parts = ("text", "rpn", "detector", "crops")

    def __call__(self, frame: Frame, found: Candidates) -> Candidates:
        graph, known = frame.graph("detector"), known_classes(frame, "detector")
        outputs = tuple(frame.models.bundle.part("detector").info["paper_outputs"])
        canvas = frame.canvas(graph)
        results = frame.lane.run(Plan((Step(graph),), ("pixels",), outputs), canvas.pixels)
        boxes, objectness, trained = (each[results[0].any(1)] for each in results)  # without the empty rows
        boxes, scores = frame.clip(boxes * canvas.extent), trained.max(1)
        row_of = np.full(trained.shape[1], -1)
        row_of[known.columns] = np.repeat(known.rows, np.diff(known.starts, append=len(known.columns)))
        rows = np.where(scores > 1 - objectness[:, 0], row_of[trained.argmax(1)], -1)
        is_known = rows >= 0
        if self.label and not is_known.all():
            logits = crop_logits(frame, boxes[~is_known], np.arange(len(frame.vocabulary.ids)))
            rows[~is_known], scores[~is_known] = logits.argmax(1), sigmoid(logits.max(1))
        return found.with_source(*(each[rows >= 0] for each in (boxes, scores, rows, is_known)))


@dataclass(frozen=True)
class SegmentAll:
    """The cooperative paper's last step: every box spans its mask, and with `srm` is rescored by min-max SRM."""

    srm: bool = True
    parts = ("sam",)

    def __call__(self, frame: Frame, found: Candidates) -> Candidates:
        patches, quality = segment(frame, found.boxes)
        scores = srm_minmax(found.scores, quality) if self.srm else found.scores
        return found._replace(boxes=refined_boxes(frame, found.boxes, patches, weight=1.0), scores=scores)
