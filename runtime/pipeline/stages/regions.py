"""Candidates from a box source, labelled by CLIP's region head."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from box_kernels import shortlist
from runtime.backends.contract import Plan, Step
from runtime.bundle.shapes import REGIONS
from runtime.pipeline.frame import Candidates, Frame
from runtime.pipeline.scoring import fitted, logit, sigmoid
from runtime.vocabulary.lexicon import SAME_MEANING, KnownClasses

_KNOWN_FLOOR = 0.02  # a known class is considered from this probability
_KNOWN_PAIRS = 300  # of those, the best so many: the thousands below them change no AP, and would slow BCC
# CLIP names a person after the clothes, the scene or an animal. A source that sees a person takes this off those odds.
_PERSON_PENALTY = 3.0


class Evidence(NamedTuple):
    """What is known about N pairs of a box and a class."""

    boxes: np.ndarray  # (N, 4) in the picture's pixels
    rows: np.ndarray  # (N,) the vocabulary's rows
    features: np.ndarray  # (N, F): CLIP's log-probability, the objectness cues' logits, the known class's logit
    known: np.ndarray  # (N,) bool: the source was trained on the class
    open: np.ndarray  # (N,) bool: the class has a description that the source was not trained on


@dataclass(frozen=True)
class Regions:
    """Runs the `source` part and scores its boxes, in one round trip.

    "rpn" must come first in a preset, because its graph also makes the features that the region head reads.
    """

    source: str
    labels: int = 4  # open classes that one box may take

    @property
    def parts(self) -> tuple[str, ...]:
        return "text", "rpn", self.source

    def __call__(self, frame: Frame, found: Candidates) -> Candidates:
        evidence = self.evidence(frame)
        scores = score(evidence, fitted()["sources"][self.source])
        room = _KNOWN_PAIRS + np.count_nonzero(~evidence.known)
        kept = np.argsort(np.where(evidence.known, -scores, -np.inf))[:room]
        return found.with_source(evidence.boxes.take(kept, 0), scores[kept], evidence.rows[kept], evidence.known[kept])

    def evidence(self, frame: Frame) -> Evidence:
        graph, classes = frame.graph(self.source), len(frame.vocabulary.ids)
        canvas, chunks = frame.canvas(graph), frame.models.lexicon.chunks(frame.vocabulary)
        frame.lane.hold(chunks.tensors)
        plan = _plan(graph, frame.graph("regions"), chunks.runs)
        boxes, cues, trained, *matches = frame.lane.run(plan, canvas.pixels)
        logits, background = np.ascontiguousarray(np.concatenate(matches, 2)[..., :classes])

        known = known_classes(frame, self.source)
        probability, is_known = known.probabilities(trained), np.zeros(classes, bool)
        is_known[known.rows] = True
        regions, rows, odds = shortlist(
            logits, background, probability > _KNOWN_FLOOR, chunks.meanings, SAME_MEANING, self.labels
        )
        person = trained[:, known.person].max(1, initial=0)
        odds -= _PERSON_PENALTY * person[regions] * frame.models.lexicon.impersonal(frame.vocabulary)[rows]
        features = np.empty((len(rows), 2 + cues.shape[1]), np.float32)
        features[:, 0] = np.log(sigmoid(odds))
        features[:, 1:-1] = logit(cues).take(regions, 0)
        features[:, -1] = logit(probability[regions, rows])
        boxes = frame.clip(boxes * canvas.extent).take(regions, 0)
        return Evidence(boxes, rows, features, is_known[rows], known.also_open[rows])


def score(evidence: Evidence, weights: dict[str, list[float]]) -> np.ndarray:
    """Calibrated scores (N,). `weights` has one weight a feature and then a bias, for "known" and "open"."""
    both = np.array([weights["known"], weights["open"]], np.float32)
    known, opened = np.einsum("nf,pf->pn", evidence.features, both[:, :-1]) + both[:, -1:]
    return sigmoid(np.maximum(np.where(evidence.known, known, -np.inf), np.where(evidence.open, opened, -np.inf)))


def known_classes(frame: Frame, source: str) -> KnownClasses:
    part, lexicon = frame.models.bundle.part(source), frame.models.lexicon
    return frame.vocabulary.derived(
        (lexicon.key, part.recipe), lambda: lexicon.known(frame.vocabulary, part.info["classes"])
    )


def propose(frame: Frame) -> np.ndarray:
    """Run the backbone. Returns the RPN's first-stage proposals (300, 4) in the picture's pixels, best first."""
    graph = frame.graph("rpn")
    canvas = frame.canvas(graph)
    (proposals,) = frame.lane.run(Plan((Step(graph),), ("pixels",), ("proposals",)), canvas.pixels)
    return frame.clip(proposals * canvas.extent)


def embed(frame: Frame, boxes: np.ndarray) -> np.ndarray:
    """Unit embeddings (N, D) of any boxes in the picture's pixels. The backbone must have run."""
    frame.lane.hold(frame.models.lexicon.columns)
    plan = Plan((Step(frame.graph("regions")),), ("boxes",), ("embeddings",))
    padded = np.zeros((-(-len(boxes) // REGIONS) * REGIONS, 4), np.float32)
    padded[: len(boxes)] = boxes / frame.canvas(frame.graph("rpn")).extent
    blocks = [frame.lane.run(plan, block)[0] for block in padded.reshape(-1, REGIONS, 4)]
    return np.concatenate(blocks)[: len(boxes)]


@cache
def _plan(source: str, regions: str, chunks: int) -> Plan:
    matches = [
        Step("match", tuple((port, f"{port}/{chunk}") for port in ("words", "rivals", "match")))
        for chunk in range(chunks)
    ]
    outputs = ("boxes", "objectness", "known", *(step.tensor("match") for step in matches))
    return Plan((Step(source), Step(regions), *matches), ("pixels",), outputs)
