"""Candidates from a box source, labelled by CLIP's region head. This is all of the `rpn` preset."""

import numpy as np

from box_kernels import logit, shortlist, sigmoid
from runtime.bundle.settings import SourceSettings
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.frame import Frame
from runtime.pipeline.models import Models
from runtime.pipeline.stage import Evidence, Formula, ScoredStage
from runtime.pipeline.stages.clip import QUERY_WEIGHTS, hold_queries, match_plan
from runtime.pipeline.stages.owl import reach
from runtime.vocabulary.queries import SYNONYM_COSINE
from runtime.vocabulary.vocabulary import Vocabulary

_TRAINED_FLOOR = 0.02  # a trained class is considered from this probability
_TRAINED_PAIRS = 300  # of those, the best so many: the thousands below them change no AP, and would slow BCC


class Regions(ScoredStage, frozen=True, kw_only=True):
    """Runs the `source` part and scores its boxes, in one round trip.

    The RPN's graph also makes the features that the region head reads, so any other source must read "rpn". With
    `besides`, it looks only for the classes that those parts leave out: the ones that the open detector cannot be
    trusted with, and the ones that only the RPN head was trained on.
    """

    source: str = "rpn"
    besides: tuple[str, ...] = ()
    labels: int = 4  # untrained classes that one box may take
    # CLIP names a person after the clothes or the scene. Where the source sees one, other classes lose these logits.
    person_penalty: float = 3.0
    writes: str = "rpn"

    @property
    def parts(self) -> tuple[str, ...]:
        return "text", "rpn", self.source, *self.besides

    @property
    def formulas(self) -> dict[str, Formula]:
        parts = "text", self.source
        return {
            f"{self.source}.trained": Formula({"clip": 0, "objectness": 0, "trained": 1}, parts, trained=True),
            f"{self.source}.untrained": Formula({"clip": 1, "objectness": 1}, parts, trained=False),
        }

    @property
    def score_weights(self) -> tuple[str, ...]:
        return *self.formulas, *QUERY_WEIGHTS

    def embeddings(self, models: Models, vocabulary: Vocabulary) -> tuple[str, ...]:
        return ("text",) if self._wanted(models, vocabulary).any() else ()

    def serves(self, models: Models, vocabulary: Vocabulary) -> np.ndarray:
        if not (wanted := self._wanted(models, vocabulary)).any():
            return wanted
        own_examples = models.text("text").tower.model in vocabulary.example_embeddings
        return wanted & models.reads_phrases(vocabulary, "text") & (own_examples | ~vocabulary.has_examples)

    def _wanted(self, models: Models, vocabulary: Vocabulary) -> np.ndarray:
        if not self.besides:
            return np.ones(len(vocabulary.ids), bool)
        elsewhere = np.any([models.trained(vocabulary, part).mask for part in self.besides], 0)
        described = vocabulary.derived(
            "described", lambda: vocabulary.has_examples | list(map(bool, vocabulary.phrases))
        )
        untrusted = described & ~reach(models, vocabulary).trusted
        return untrusted | (models.trained(vocabulary, self.source).mask & ~elsewhere)

    def evidence(self, frame: Frame, *_: Candidates) -> Evidence:
        wanted = self._wanted(frame.models, frame.vocabulary)
        if not wanted.any():
            return Evidence(Candidates.none(), {}, {})
        graph, queries = frame.graph(self.source), hold_queries(frame)
        canvas, outputs = frame.canvas(graph), ("boxes", "objectness", "known")
        plan = match_plan((graph, frame.graph("regions")), "match", len(queries.tensors) // 2, ("pixels",), outputs)
        boxes, cues, own, *matches = frame.lane.run(plan, canvas.pixels)
        logits, background = np.ascontiguousarray(np.concatenate(matches, 2)[..., : len(wanted)])

        trained = frame.models.trained(frame.vocabulary, self.source)
        probability = trained.probabilities(own)
        listed = shortlist(
            logits, background, probability > _TRAINED_FLOOR, queries.centred, SYNONYM_COSINE, self.labels
        )
        boxes = frame.placed(boxes, canvas.extent)
        usable = (boxes[listed[0], 2:] > boxes[listed[0], :2]).all(1) & wanted[listed[1]]
        regions, rows, odds = (each[usable] for each in listed)
        person = own[:, trained.person].max(1, initial=0)
        odds -= self.person_penalty * person[regions] * queries.impersonal[rows]
        names = frame.models.bundle.settings(self.source, SourceSettings).cues
        features = {"clip": np.log(sigmoid(odds)), "trained": logit(probability[regions, rows])}
        features.update(zip(names, logit(cues)[regions].T, strict=True))
        found = Candidates(boxes[regions], np.zeros_like(odds), rows, trained.mask[rows])
        return Evidence(
            found, features, dict(zip(self.formulas, (found.trained, trained.also_open[rows]), strict=True))
        )

    def __call__(self, frame: Frame, *inputs: Candidates) -> Candidates:
        found = super().__call__(frame, *inputs)
        room = _TRAINED_PAIRS + np.count_nonzero(~found.trained)
        return found.take(np.argsort(np.where(found.trained, -found.scores, -np.inf))[:room])
