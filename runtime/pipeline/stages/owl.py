"""Candidates from the open detector, OWL-ViT or OWLv2."""

import logging
from functools import cache
from typing import NamedTuple

import numpy as np

from box_kernels import sigmoid
from runtime.backends.contract import Plan, Step
from runtime.bundle.probe import Arrays
from runtime.bundle.settings import OwlSettings
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.frame import Frame, unmirrored
from runtime.pipeline.heads import HeadColumns
from runtime.pipeline.models import Models
from runtime.pipeline.patches import cut_patches
from runtime.pipeline.stage import Stage
from runtime.vocabulary.language import other_language
from runtime.vocabulary.queries import chunked
from runtime.vocabulary.vocabulary import Vocabulary

_MOST_WORDS = 6  # it was tuned on names and short descriptions, and scores a sentence near zero


class Reach(NamedTuple):
    """How far the open detector understands each of a vocabulary's C classes."""

    searched: np.ndarray  # (C,) bool: it has a phrase to look for
    trusted: (
        np.ndarray
    )  # (C,) bool: it can use all that was said about the class, which is short and looks like English


def reach(models: Models, vocabulary: Vocabulary) -> Reach:
    def judge() -> Reach:
        phrases = models.readable(vocabulary, "owl")
        foreign = other_language([each for own in phrases for each in own], models.words.covered)
        if foreign and "rpn" not in models.bundle.parts:
            logging.getLogger("ovdet").warning(
                "%r may not be English, which is all that this bundle reads well. Add CLIP with: %s",
                min(foreign),
                models.bundle.build_command("--preset balanced"),
            )
        plain = [any(each not in foreign and each.count(" ") < _MOST_WORDS for each in own) for own in phrases]
        return Reach(np.array(list(map(bool, phrases))), models.reads(vocabulary, "owl") & plain)

    return vocabulary.derived(models.key("reach", "owl"), judge)


class Owl(Stage, frozen=True, kw_only=True):
    """The best `count` pairs of a patch's box and a class, with the network's own scores, in one round trip.

    The vocabulary's fitted heads run in the same trip, and what they find is left in the frame for `Fitted`.
    """

    graph: str  # which sets the number of patches
    mirrored: bool = False
    count: int = 600
    floor: float = -3.0  # pairs from this logit are kept beyond `count`, since they might pass the threshold
    writes: str = "owl"

    @property
    def parts(self) -> tuple[str, ...]:
        return ("owl",)

    @property
    def graphs(self) -> tuple[str, ...]:
        return (self.graph,)

    def embeddings(self, models: Models, vocabulary: Vocabulary) -> tuple[str, ...]:
        return ("owl",) if reach(models, vocabulary).searched.any() else ()

    def serves(self, models: Models, vocabulary: Vocabulary) -> np.ndarray:
        return models.reads(vocabulary, "owl")

    def __call__(self, frame: Frame, *_: Candidates) -> Candidates:
        bundle, rows = frame.models.bundle, np.flatnonzero(reach(frame.models, frame.vocabulary).searched)
        heads = frame.vocabulary.derived(HeadColumns, lambda: (own := frame.vocabulary.heads) and HeadColumns.of(own))
        if len(rows) == 0 and (heads is None or self.mirrored):
            return Candidates.none()
        settings = bundle.settings("owl", OwlSettings)

        def words() -> Arrays:
            columns = [frame.vocabulary.text_embeddings[settings.text.model][rows]] if len(rows) else []
            return chunked("owl_words", np.concatenate(columns + ([heads.weights[:, :-2]] if heads else [])))

        chunks = frame.vocabulary.derived(frame.models.key("words", "owl"), words)
        frame.lane.hold(chunks)
        patches = cut_patches(
            frame.picture, settings, bundle.graph(self.graph).inputs["places"].shape[0], self.mirrored
        )
        boxes, *matches = frame.lane.run(_plan(self.graph, len(chunks)), patches.pixels, patches.places)
        logits = np.concatenate(matches, 1)[: patches.used]
        boxes = frame.placed(boxes, patches.extent)
        if heads and not self.mirrored:
            own = logits[:, len(rows) : len(rows) + len(heads.weights)]
            frame.by_heads = heads.candidates(own, boxes[: patches.used], frame.picture.size)
        if len(rows) == 0:
            return Candidates.none()
        boxes = unmirrored(boxes, frame.picture.size[0]) if self.mirrored else boxes
        found = Candidates.best_pairs(boxes, logits[:, : len(rows)], rows, self.count, self.floor)
        return found._replace(scores=sigmoid(found.scores))


@cache
def _plan(graph: str, chunks: int) -> Plan:
    matches = [Step(f"{graph}_match").for_chunk(chunk, "owl_words", "owl_logits") for chunk in range(chunks)]
    outputs = ("owl_boxes", *(step.tensor("owl_logits") for step in matches))
    return Plan((Step(graph), *matches), ("patches", "places"), outputs)
