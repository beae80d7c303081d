"""Turns what was found for a vocabulary's further phrases into answers for the user's own classes."""

import numpy as np
from msgspec import Struct

from box_kernels import gatherers, logit, nms, pairwise_iou, partners, sigmoid
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.colours import COLOURS, colour_shares
from runtime.pipeline.frame import Frame
from runtime.pipeline.models import Models
from runtime.pipeline.nesting import ONE_OBJECT
from runtime.pipeline.stage import Stage
from runtime.vocabulary.expansion import Contest, Expansion, expand
from runtime.vocabulary.vocabulary import Vocabulary

_SAME_OBJECT = 0.6
_SAME_REGION = 0.5
_PIXEL_FLOOR = 0.02
_SHARPNESS = 2.5  # logits of the share that a box keeps, for each `slack` of its margin
_SURE = 0.3  # the score from which a whole object counts as there
_DEMOTION = 4.0  # the logits that a box loses for being a group of its class, or the whole of which it names a limb


class Judges(Struct, frozen=True):
    """How a kind of contest is decided. A box keeps its score while its phrase is within `slack` of the best rival."""

    weights: tuple[float, ...]  # of each list's logits in a phrase's merit
    slack: float
    pixels: float = 0.0  # the weight of the log of the share of the pixels that have the phrase's colour


class Resolve(Stage, frozen=True, kw_only=True):
    """Reads the objects, and then the lists whose scores judge a colour or state against its alternatives."""

    colours: Judges = Judges((1.0,), slack=0.2, pixels=0.15)
    states: Judges | None = None  # the open detector alone tells them apart no better than chance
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
        found, *lists = inputs
        expansion: Expansion | None = frame.vocabulary.derived(Resolve, lambda: None)
        if expansion:
            found = self._resolved(frame, found, lists, expansion)
        if frame.vocabulary.built_in:  # nobody asked for "cup" and "mug" and "coffee" on one object
            found = found.take(nms(found.boxes, found.scores, ONE_OBJECT))
        return _demoted(found, gatherers(found.boxes, found.scores, found.rows))

    def _resolved(self, frame: Frame, found: Candidates, lists: list[Candidates], expansion: Expansion) -> Candidates:
        own_rows = len(frame.vocabulary.ids) - len(expansion.phrases)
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
            if (judges := self.colours if contest.of_colour else self.states) is None:
                continue
            chosen = np.flatnonzero(found.rows == contest.row)
            merits = _merits(frame, found.take(chosen), contest, judges, lists)
            share = sigmoid(_SHARPNESS * (1 + (merits[:, 0] - merits[:, 1:].max(1)) / judges.slack))
            found = found.updated(chosen, scores=found.scores[chosen] * share)
        return found


def _merits(frame: Frame, found: Candidates, contest: Contest, judges: Judges, lists: list[Candidates]) -> np.ndarray:
    """(N, 1 + rivals) for each box: the merit of the contest's own phrase, and then of each rival."""
    rows = np.array([contest.row, *contest.rivals])
    merits = np.zeros((len(found.rows), len(rows)), np.float32)
    boxes, asked = found.boxes.repeat(len(rows), 0), np.tile(rows, len(merits))
    for weight, judge in zip(judges.weights, lists, strict=True):
        if len(judge.rows):  # a pair that is not on its list scored less than all that are
            twins, _ = partners(boxes, asked, judge.boxes, judge.scores, judge.rows, _SAME_REGION)
            merits += weight * logit(np.where(twins >= 0, judge.scores[twins], judge.scores.min())).reshape(
                merits.shape
            )
    if contest.colours and (likely := found.scores >= _SURE / 10).any():
        shares = colour_shares(frame.picture, found.boxes[likely])[:, list(map(COLOURS.index, contest.colours))]
        merits[likely] += judges.pixels * np.log(shares + _PIXEL_FLOOR)
    return merits


def _demoted(found: Candidates, chosen: np.ndarray) -> Candidates:
    return found.updated(chosen, scores=sigmoid(logit(found.scores[chosen]).clip(max=2) - _DEMOTION))
