"""What every stage declares, and how a stage's evidence becomes a score."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from box_kernels import sigmoid
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.frame import Frame
from runtime.pipeline.models import Models
from runtime.vocabulary.vocabulary import Vocabulary


class Stage(Struct, frozen=True, kw_only=True, tag=True, tag_field="stage"):
    """One step of a preset. It is given the candidates that it `reads`, which it must not edit, and `writes` new ones.

    A stage is only its settings, so a bundle's manifest can hold it.
    """

    reads: tuple[str, ...] = ()
    writes: str

    @property
    def parts(self) -> tuple[str, ...]:
        """The parts of a bundle that it runs."""
        return ()

    @property
    def graphs(self) -> tuple[str, ...]:
        """The graphs that it needs among those that a part only builds on request."""
        return ()

    @property
    def score_weights(self) -> tuple[str, ...]:
        """The names of the bundle's score weights that it reads."""
        return ()

    def extended(self, models: Models, vocabulary: Vocabulary) -> Vocabulary:
        """The vocabulary with any further rows that it wants the other stages to search for."""
        return vocabulary

    def embeddings(self, models: Models, vocabulary: Vocabulary) -> tuple[str, ...]:
        """The parts whose text embeddings it needs the vocabulary to hold."""
        return ()

    def serves(self, models: Models, vocabulary: Vocabulary) -> np.ndarray | bool:
        """(C,) bool: the classes that it can find from all that was said about them. This may raise PromptError."""
        return False

    def __call__(self, frame: Frame, *inputs: Candidates) -> Candidates:
        raise NotImplementedError


class Evidence(NamedTuple):
    """What is known about N candidates."""

    found: Candidates
    features: dict[str, np.ndarray]  # each (N,)
    applies: dict[str, np.ndarray]  # the name of some score weights -> (N,) bool, the candidates that they score

    def scored(self, weights: Mapping[str, Mapping[str, float]]) -> Candidates:
        """A score is a logistic function of the features. Where several sets of weights apply, the highest counts.

        A candidate that none applies to keeps its score.
        """
        odds = np.full(len(self.found.rows), -np.inf, np.float32)
        for name, applies in self.applies.items():
            total = sum(
                weight * (1 if feature == "bias" else self.features[feature])
                for feature, weight in weights[name].items()
            )
            np.maximum(odds, total, out=odds, where=applies)
        return self.found._replace(scores=np.where(odds > -np.inf, sigmoid(odds), self.found.scores))


class Formula(NamedTuple):
    """One set of score weights, as `export/fit_scores.py` must know it."""

    unfitted: dict[str, float]  # a weight for each of its features, for models that nobody fitted it to
    parts: tuple[str, ...]  # the parts that the fitted weights depend on
    trained: bool  # whether it scores classes that a model was trained on
    alone: bool = False  # it lets one source that is sure overrule the others


class ScoredStage(Stage, frozen=True, kw_only=True):
    """A stage whose scores come from fitted weights."""

    @property
    def formulas(self) -> dict[str, Formula]:
        raise NotImplementedError

    @property
    def score_weights(self) -> tuple[str, ...]:
        return tuple(self.formulas)

    def evidence(self, frame: Frame, *inputs: Candidates) -> Evidence:
        raise NotImplementedError

    def __call__(self, frame: Frame, *inputs: Candidates) -> Candidates:
        evidence, bundle = self.evidence(frame, *inputs), frame.models.bundle
        return evidence.scored({name: bundle.score_weights(name).named for name in evidence.applies})
