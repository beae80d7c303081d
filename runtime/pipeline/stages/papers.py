"""The two papers' own recipes, as stages. They are for comparison: the presets score better and run faster."""

import numpy as np

from box_kernels import bcc_centres, nms, sigmoid
from runtime.backends.contract import Plan, Step
from runtime.bundle.settings import ClipSettings, SourceSettings
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.frame import Frame
from runtime.pipeline.models import Models
from runtime.pipeline.stage import Stage
from runtime.pipeline.stages.clip import embed, run_backbone
from runtime.pipeline.stages.relabel import crop_logits
from runtime.vocabulary.vocabulary import Vocabulary


class DuceRegions(Stage, frozen=True, kw_only=True):
    """Each proposal takes its best class under a softmax over the prompts and "background". No objectness."""

    templates: tuple[str, ...]  # the preset's, for the word "background"
    proposals: int = 250
    writes: str = "regions"

    @property
    def parts(self) -> tuple[str, ...]:
        return "text", "rpn"

    def embeddings(self, models: Models, vocabulary: Vocabulary) -> tuple[str, ...]:
        return ("text",)

    def serves(self, models: Models, vocabulary: Vocabulary) -> np.ndarray:
        return models.reads(vocabulary, "text")

    def __call__(self, frame: Frame, *_: Candidates) -> Candidates:
        boxes, settings = run_backbone(frame)[: self.proposals], frame.models.bundle.settings("text", ClipSettings)
        background = frame.models.text("text", self.templates).classes(frame.lane, [["background"]])
        words = np.concatenate([frame.vocabulary.text_embeddings[settings.text.model], background])
        logits = settings.logit_scale * embed(frame, boxes) @ words.T
        scores, rows = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1), logits.argmax(1)
        kept = rows < len(frame.vocabulary.ids)
        return Candidates.of(boxes[kept], scores[kept], rows[kept], False)


class CentreClusters(Stage, frozen=True, kw_only=True):
    """DUCE's BCC; see `box_kernels.bcc_centres`."""

    eps: float = 35.0
    min_samples: int = 5
    writes: str = "clusters"

    def __call__(self, frame: Frame, *inputs: Candidates) -> Candidates:
        (found,) = inputs
        return found.merged(bcc_centres(*found[:3], eps=self.eps, min_samples=self.min_samples))


class Suppress(Stage, frozen=True, kw_only=True):
    """Plain NMS within each class."""

    iou: float = 0.5
    writes: str = "objects"

    def __call__(self, frame: Frame, *inputs: Candidates) -> Candidates:
        found = Candidates.concatenate(*inputs)
        return found.take(nms(found.boxes, found.scores, self.iou, found.rows))


class KnownAndBackground(Stage, frozen=True, kw_only=True):
    """The cooperative paper's first two steps.

    A box whose likeliest outcome is a known class keeps that class and score. With `label`, every other box
    is cropped and takes the labeller's best class and its sigmoid.
    """

    label: bool = True
    writes: str = "labelled"

    @property
    def parts(self) -> tuple[str, ...]:
        return "detector", "crops"

    def serves(self, models: Models, vocabulary: Vocabulary) -> np.ndarray:
        return models.reads(vocabulary, "crops")

    def __call__(self, frame: Frame, *_: Candidates) -> Candidates:
        graph, trained = frame.graph("detector"), frame.models.trained(frame.vocabulary, "detector")
        outputs, canvas = frame.models.bundle.settings("detector", SourceSettings).paper_outputs, frame.canvas(graph)
        results = frame.lane.run(Plan((Step(graph),), ("pixels",), outputs), canvas.pixels)
        boxes, objectness, own = (each[results[0].any(1)] for each in results)  # without the empty rows
        boxes, scores = frame.placed(boxes, canvas.extent), own.max(1)
        row_of, runs = np.full(own.shape[1], -1), np.diff(trained.starts, append=len(trained.columns))
        row_of[trained.columns] = np.repeat(np.flatnonzero(trained.mask), runs)
        rows = np.where(scores > 1 - objectness[:, 0], row_of[own.argmax(1)], -1)
        is_known = rows >= 0
        if self.label and not is_known.all():
            readable = np.flatnonzero(self.serves(frame.models, frame.vocabulary))
            if len(readable):
                logits = crop_logits(frame, boxes[~is_known], readable)
                rows[~is_known], scores[~is_known] = readable[logits.argmax(1)], sigmoid(logits.max(1))
        return Candidates.of(*(each[rows >= 0] for each in (boxes, scores, rows, is_known)))
