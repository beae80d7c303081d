"""SAM: masks for boxes, and the boxes and scores that the masks suggest."""

from typing import Literal

import numpy as np

from box_kernels import leaders, srm, srm_minmax
from runtime.backends.contract import Plan, Step
from runtime.bundle.settings import SamSettings
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.frame import Frame
from runtime.pipeline.stage import Stage
from runtime.results.masks import Patch

_ENCODE = Plan((Step("sam_encoder"),), ("pixels",), ())
_DECODE = Plan((Step("sam_decoder"),), ("corners",), ("mask_logits", "mask_quality"))
_MARGIN = 0.1  # how far a mask may reach past its box, in box sizes
_SAME_BOX = 0.9  # the labels of one object share one mask
_MASK_WEIGHT = 0.5


def segment(frame: Frame, boxes: np.ndarray) -> tuple[list[Patch], np.ndarray]:
    """The mask of each box (N, 4), and SAM's estimate (N,) of its IoU. The picture is encoded once."""
    if len(boxes) == 0:
        return [], np.empty(0, np.float32)
    bundle, settings = frame.models.bundle, frame.models.bundle.settings("sam", SamSettings)
    canvas = frame.canvas("sam_encoder", settings.stretch)
    if not frame.segmenting:
        frame.lane.run(_ENCODE, canvas.pixels)
        frame.segmenting = True
    distinct, which = np.unique(leaders(boxes, -np.arange(len(boxes)), _SAME_BOX), return_inverse=True)
    batch = bundle.graph("sam_decoder").inputs["corners"].shape[0]
    patches, quality = [], []
    for start in range(0, len(distinct), batch):
        prompts = boxes[distinct[start : start + batch]]
        logits, estimates = frame.lane.run(_DECODE, np.resize(prompts / canvas.extent, (batch, 4)))
        for index, box in enumerate(prompts):
            chosen = choose_mask(logits[:, index], estimates[:, index], settings.stability)
            patches.append(_near(logits[chosen, index], box, canvas.extent))
            quality.append(estimates[chosen, index])
    return [patches[index] for index in which], np.array(quality, np.float32)[which]


def choose_mask(logits: np.ndarray, estimates: np.ndarray, stability: float) -> int:
    """SAM's single answer, 0, unless too much of its area hangs on logits near zero: then its best alternative."""
    sure, possible = np.count_nonzero(logits[0] > 0.05), np.count_nonzero(logits[0] > -0.05)
    return 0 if sure >= stability * possible else 1 + int(estimates[1:].argmax())


def _near(grid: np.ndarray, box: np.ndarray, extent: np.ndarray) -> Patch:
    """The cells around a box. Specks of mask far from it would otherwise stretch the refined box."""
    cell = extent[:2] / grid.shape[::-1]
    reach = _MARGIN * (box[2:] - box[:2]) + cell
    corners = np.array([np.floor((box[:2] - reach) / cell), np.ceil((box[2:] + reach) / cell)])
    corners = corners.clip(0, grid.shape[::-1]).astype(int)
    (left, top), (right, bottom) = corners
    return Patch(grid[top:bottom, left:right].astype(np.float16), (corners * cell).ravel())


def refined_boxes(frame: Frame, boxes: np.ndarray, patches: list[Patch], weight: float = _MASK_WEIGHT) -> np.ndarray:
    """Move each box `weight` of the way to the box that spans its mask. An empty mask leaves its box alone."""
    spans = [box if (span := patch.box()) is None else span for box, patch in zip(boxes, patches, strict=True)]
    return boxes + weight * (frame.clamp(np.array(spans, np.float32).reshape(-1, 4)) - boxes)


Srm = Literal["none", "ratio", "min-max"]


def rescored(scores: np.ndarray, quality: np.ndarray, rule: Srm) -> np.ndarray:
    """Scores weighed by their masks' quality: by `box_kernels.srm`, by the published `srm_minmax`, or not at all."""
    return scores if rule == "none" else {"ratio": srm, "min-max": srm_minmax}[rule](scores, quality)


class Refine(Stage, frozen=True, kw_only=True):
    """Refines the boxes and scores (SRM) of the best `count` candidates that score at least `floor`."""

    count: int = 16
    floor: float = 0.1
    srm: Srm = "ratio"
    mask_weight: float = _MASK_WEIGHT
    writes: str = "refined"

    @property
    def parts(self) -> tuple[str, ...]:
        return ("sam",)

    def __call__(self, frame: Frame, *inputs: Candidates) -> Candidates:
        found = Candidates.concatenate(*inputs).best()
        best = slice(min(self.count, int((found.scores >= self.floor).sum())))
        patches, quality = segment(frame, found.boxes[best])
        boxes = refined_boxes(frame, found.boxes[best], patches, self.mask_weight)
        return found.updated(best, boxes=boxes, scores=rescored(found.scores[best], quality, self.srm))
