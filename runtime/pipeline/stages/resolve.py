"""Turns what was found for a vocabulary's further phrases into answers for the user's own classes."""

import numpy as np

from box_kernels import gatherers, logit, nms, pairwise_iou, partners, sigmoid
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.frame import Frame
from runtime.pipeline.models import Models
from runtime.pipeline.nesting import ONE_OBJECT
from runtime.pipeline.stage import Stage
from runtime.vocabulary.expansion import Contest, Expansion, expand
from runtime.vocabulary.vocabulary import Vocabulary

_SAME_OBJECT = 0.6
_SAME_REGION = 0.5
_SURE = 0.3  # the score from which a whole object counts as there
_DEMOTION = 4.0  # the logits that a box loses for being a group of its class, or the whole of which it names a limb


class Resolve(Stage, frozen=True, kw_only=True):
    """Reads the objects, and then the lists whose scores judge a colour or state against its alternatives.

    The contest's margin is the mean lead, in logits, of the user's phrase over its best rival. A score is multiplied
    by the logistic function of that margin plus `slack`, times `sharpness`.
    """

    slack: float = 0.0
    sharpness: float = 4.0
    writes: str = "resolved"

    def extended(self, models: Models, vocabulary: Vocabulary) -> Vocabulary:
        if vocabulary.built_in:
            return vocabulary
        trained = {name for part in models.bundle.parts.values() for name in getattr(part.settings, "classes", ())}
        expansion = expand(vocabulary, models.words, sorted(trained))
        if not (len(expansion.sources) or expansion.contests or expansion.wholes):
            return vocabulary
        extended = vocabulary.extended(expansion.phrases)
        extended.derived(Resolve, lambda: expansion)
        return extended

    def __call__(self, frame: Frame, *inputs: Candidates) -> Candidates:
        found, *judges = inputs
        expansion: Expansion | None = frame.vocabulary.derived(Resolve, lambda: None)
        if expansion:
            found = self._resolved(found, judges, expansion, len(frame.vocabulary.ids) - len(expansion.phrases))
        if frame.vocabulary.built_in:  # nobody asked for "cup" and "mug" and "coffee" on one object
            found = found.take(nms(found.boxes, found.scores, ONE_OBJECT))
        return _demoted(found, gatherers(found.boxes, found.scores, found.rows))

    def _resolved(self, found: Candidates, judges: list[Candidates], expansion: Expansion, own_rows: int) -> Candidates:
        for limb, whole in expansion.wholes:
            objects = found.boxes[(found.rows == whole) & (found.scores >= _SURE)]
            found = _demoted(found, (found.rows == limb) & (pairwise_iou(found.boxes, objects) > _SAME_OBJECT).any(1))
        index, links = np.nonzero(found.rows[:, None] == expansion.sources)
        scores = sigmoid(logit(found.scores[index]) - expansion.penalties[links])
        linked = found.take(index)._replace(rows=expansion.targets[links], scores=scores)
        found = Candidates.concatenate(found.take(found.rows < own_rows), linked)
        found = found.take(nms(found.boxes, found.scores, _SAME_OBJECT, found.rows))
        present = set(found.rows.tolist())
        for contest in (each for each in expansion.contests if each.row in present):
            chosen = np.flatnonzero(found.rows == contest.row)
            share = sigmoid(self.sharpness * (margins(found.boxes[chosen], contest, judges) + self.slack))
            found = found.updated(chosen, scores=found.scores[chosen] * share)
        return found


def margins(boxes: np.ndarray, contest: Contest, judges: list[Candidates]) -> np.ndarray:
    """For each box (N, 4), the lead of the contest's own phrase over its best rival, in the judges' mean logits."""
    rows = np.array([contest.row, *contest.rivals])
    total, votes = np.zeros((len(boxes), len(rows))), np.zeros(len(boxes))
    for judge in (each for each in judges if len(each.rows)):
        twins, _ = partners(boxes.repeat(len(rows), 0), np.tile(rows, len(boxes)), *judge[:3], _SAME_REGION)
        seen = (twins >= 0).reshape(total.shape)
        # A pair that is not on a judge's list scored less than all that are.
        odds = logit(np.where(seen, judge.scores[twins].reshape(total.shape), judge.scores.min()))
        total, votes = total + odds * seen.any(1, keepdims=True), votes + seen.any(1)
    return np.where(votes > 0, (total[:, 0] - total[:, 1:].max(1)) / np.maximum(votes, 1), -np.inf).astype(np.float32)


def _demoted(found: Candidates, chosen: np.ndarray) -> Candidates:
    return found.updated(chosen, scores=sigmoid(logit(found.scores[chosen]).clip(max=2) - _DEMOTION))
