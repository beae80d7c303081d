"""CLIP on regions: its backbone runs once, and any box is then embedded from that feature map."""

from functools import cache

import numpy as np

from box_kernels import sigmoid
from runtime.backends.contract import Plan, Step
from runtime.bundle.probe import Arrays
from runtime.bundle.shapes import REGIONS
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.frame import Frame
from runtime.pipeline.models import Models
from runtime.pipeline.stage import Stage
from runtime.vocabulary.queries import ClipQueries
from runtime.vocabulary.vocabulary import Vocabulary

QUERY_WEIGHTS = ("clip.people", "clip.typical_region")


class ClipOpinion(Stage, frozen=True, kw_only=True):
    """CLIP's probability, against the background words, for the candidates that no detector was trained on.

    It judges the boxes that score at least `floor`, and as many of the next best as fill its last block of regions.
    """

    floor: float = 0.03
    writes: str = "clip"

    @property
    def parts(self) -> tuple[str, ...]:
        return "text", "clip", "detector"

    @property
    def score_weights(self) -> tuple[str, ...]:
        return QUERY_WEIGHTS

    def embeddings(self, models: Models, vocabulary: Vocabulary) -> tuple[str, ...]:
        return () if models.trained(vocabulary, "detector").mask.all() else ("text",)

    def __call__(self, frame: Frame, *inputs: Candidates) -> Candidates:
        (given,) = inputs
        found = given.take(~frame.models.trained(frame.vocabulary, "detector").mask[given.rows]).best()
        if len(found.rows) == 0:
            return found
        _, first, which = np.unique(found.boxes.view("V16"), return_index=True, return_inverse=True)
        regions, first = np.argsort(np.argsort(first))[which.ravel()], np.sort(first)  # numbered best first
        blocks = max(-(-int((found.scores[first] >= self.floor).sum()) // REGIONS), 1)
        backbone, queries = frame.graph("clip"), hold_queries(frame)
        canvas = frame.canvas(backbone)
        frame.lane.run(Plan((Step(backbone),), ("pixels",), ()), canvas.pixels)
        plan = match_plan((frame.graph("clip_regions"),), "clip_match", len(queries.tensors) // 2, ("boxes",), ())
        odds = []
        for block in _blocks(found.boxes[first[: blocks * REGIONS]] / canvas.extent):
            logits, background = np.concatenate(frame.lane.run(plan, block), 2)
            odds.append(logits - background)
        found, regions = found.take(judged := regions < blocks * REGIONS), regions[judged]
        return found._replace(scores=sigmoid(np.concatenate(odds)[regions, found.rows]))


def hold_queries(frame: Frame) -> ClipQueries:
    """Put the vocabulary and the background words in the lane, for CLIP's region head and match graph."""
    models, vocabulary = frame.models, frame.vocabulary
    queries = vocabulary.derived(
        models.key("queries", "text"), lambda: ClipQueries.of(vocabulary, models.bundle, models.lexicon("text"))
    )
    frame.lane.hold(_background(frame) | queries.tensors)
    return queries


def _background(frame: Frame) -> Arrays:
    return {"background_words": frame.models.lexicon("text").columns}


@cache
def match_plan(
    graphs: tuple[str, ...], match: str, chunks: int, inputs: tuple[str, ...], outputs: tuple[str, ...]
) -> Plan:
    """Runs `graphs` and then the `match` graph on each chunk of classes, whose results follow the `outputs`."""
    matches = [Step(match).for_chunk(chunk, "words", "rivals", "match") for chunk in range(chunks)]
    return Plan((*map(Step, graphs), *matches), inputs, (*outputs, *(step.tensor("match") for step in matches)))


def run_backbone(frame: Frame) -> np.ndarray:
    """Run the backbone with the RPN head. Returns its first-stage proposals (300, 4) in pixels, best first."""
    graph = frame.graph("rpn")
    canvas = frame.canvas(graph)
    (proposals,) = frame.lane.run(Plan((Step(graph),), ("pixels",), ("proposals",)), canvas.pixels)
    return frame.placed(proposals, canvas.extent)


def embed(frame: Frame, boxes: np.ndarray) -> np.ndarray:
    """Unit embeddings (N, D) of any boxes in the picture's pixels, after `run_backbone`."""
    frame.lane.hold(_background(frame))
    plan = Plan((Step(frame.graph("regions")),), ("boxes",), ("embeddings",))
    blocks = _blocks(boxes / frame.canvas(frame.graph("rpn")).extent)
    return np.concatenate([frame.lane.run(plan, block)[0] for block in blocks])[: len(boxes)]


def _blocks(boxes: np.ndarray) -> np.ndarray:
    """Boxes (N, 4) as (B, REGIONS, 4), filled up with empty ones."""
    return np.pad(boxes.astype(np.float32), ((0, -len(boxes) % REGIONS), (0, 0))).reshape(-1, REGIONS, 4)
