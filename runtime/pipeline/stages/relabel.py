"""A second opinion from the crop labeller, on the few boxes where it can change the answer."""

import numpy as np

from box_kernels import leaders, logit
from runtime.backends.contract import Plan, Step
from runtime.bundle.settings import CropSettings
from runtime.media.picture import Layout
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.frame import Frame
from runtime.pipeline.stage import Evidence, Formula, ScoredStage
from runtime.pipeline.stages.join import BEHIND, behind

_ENCODE = Plan((Step("crop_image"),), ("pixels",), ("crop_embedding",))
_SAME_OBJECT = 0.7
LEAD = "crop lead"  # the one feature that depends on the other prompts; it is 0 for a class that is asked alone


def crop_logits(frame: Frame, boxes: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The labeller's logits (N, C) of each box's crop against the vocabulary's `rows`."""
    models = frame.models
    size, settings = (
        models.bundle.graph("crop_image").inputs["pixels"].shape[0],
        models.bundle.settings("crops", CropSettings),
    )
    layout = Layout((size, size), (size, size, 3))
    crops = np.concatenate([frame.lane.run(_ENCODE, frame.picture.laid_out(layout, box))[0] for box in boxes])
    phrases = models.readable(frame.vocabulary, "crops")
    words = models.text("crops").classes(frame.lane, [phrases[row] for row in rows])
    return settings.scale * np.einsum("nd,cd->nc", crops, words) + settings.bias


class Relabel(ScoredStage, frozen=True, kw_only=True):
    """Rescores the best `labels` untrained candidates of each of the best `crops` objects.

    Trained classes already have a better judge, and an object under `floor` could not rise far enough to matter. The
    features are the logit so far, the labeller's logit, how far that is behind the crop's best label, and how far the
    box trails others of its class, since a part of an object looks like the object in a crop.
    """

    crops: int = 8
    labels: int = 8
    floor: float = 0.01
    veto: bool = False  # whether it may pull down a candidate that the earlier stages were sure of
    writes: str = "relabelled"

    @property
    def parts(self) -> tuple[str, ...]:
        return ("crops",)

    @property
    def formulas(self) -> dict[str, Formula]:
        formulas = {
            "crops": Formula(
                {"before": 1, "crop": 0, LEAD: 0.3} | dict.fromkeys(BEHIND, 0.0), ("crops",), trained=False
            )
        }
        return formulas if self.veto else formulas | {"crops.before": Formula({"before": 1}, ("crops",), False, True)}

    def evidence(self, frame: Frame, *inputs: Candidates) -> Evidence:
        found = inputs[0].best()
        judged = frame.models.reads(frame.vocabulary, "crops")
        chosen = np.flatnonzero(~found.trained & judged[found.rows])
        objects, which = np.unique(
            leaders(found.boxes[chosen], found.scores[chosen], _SAME_OBJECT), return_inverse=True
        )
        best = found.take(chosen[objects[: self.crops]])
        boxes = best.boxes[best.scores >= self.floor]
        if len(boxes) == 0:
            return Evidence(found, {}, {})
        kept = np.concatenate([np.flatnonzero(which == crop)[: self.labels] for crop in range(len(boxes))])
        chosen, which = chosen[kept], which[kept]
        rows, columns = np.unique(found.rows[chosen], return_inverse=True)
        logits = crop_logits(frame, boxes, rows)[which, columns]
        top = np.array([logits[which == crop].max() for crop in range(len(boxes))])
        crop, lead = np.zeros((2, len(found.rows)), np.float32)
        crop[chosen], lead[chosen] = logits, logits - top[which]
        applies = np.isin(np.arange(len(crop)), chosen)
        before = logit(found.scores)
        features = {"before": before, "crop": crop, LEAD: lead} | behind(found, before)
        return Evidence(found, features, dict.fromkeys(self.formulas, applies))
