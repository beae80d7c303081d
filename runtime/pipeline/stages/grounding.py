"""Candidates from Grounding DINO."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from runtime.backends.contract import Plan, Step
from runtime.bundle.settings import GroundingSettings
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.frame import Frame
from runtime.pipeline.models import Models
from runtime.pipeline.stage import Stage
from runtime.vocabulary.captions import Caption, captions, fill
from runtime.vocabulary.text import load_tokenizer
from runtime.vocabulary.vocabulary import Vocabulary

_PART = "grounding"
_ENCODE = Plan((Step("grounding_text"),), ("tokens", "positions", "groups"), ("words",))


def _captions(models: Models, vocabulary: Vocabulary) -> list[Caption]:
    """Every class's first phrase, in captions. A phrase that is too long for one is refused."""

    def lay_out() -> list[Caption]:
        bundle, names = models.bundle, {row: phrases[0] for row, phrases in enumerate(vocabulary.phrases) if phrases}
        return captions(
            load_tokenizer(bundle, bundle.part(_PART)), names, bundle.settings(_PART, GroundingSettings).limit
        )

    return vocabulary.derived(models.key("captions", _PART), lay_out)


class _Words:
    """A vocabulary's text features. A class's do not depend on its neighbours, so any caption can reuse them."""

    def __init__(self, frame: Frame) -> None:
        self._limit = frame.models.bundle.settings(_PART, GroundingSettings).limit
        self._tokens: dict[int, list[int]] = {}
        self._features: dict[int, np.ndarray] = {}
        self.whole: list[tuple[Caption, np.ndarray]] = []
        for caption in _captions(frame.models, frame.vocabulary):
            (words,) = frame.lane.run(_ENCODE, *caption.inputs)
            self.whole.append((caption, words))
            for row, span in caption.spans.items():
                self._tokens[row], self._features[row] = caption.inputs[0][span].tolist(), words[span]

    def only(self, rows: list[int]) -> Iterator[tuple[Caption, np.ndarray]]:
        """Captions of these rows, in this order, with their features."""
        first, first_words = self.whole[0]
        ends = [0, _last(first)]
        groups = {row: self._tokens[row] for row in rows if row in self._tokens}
        start, end = first.inputs[0][ends]
        for caption in fill(groups, start, end, self._limit):
            words = np.zeros_like(first_words)
            words[[0, _last(caption)]] = first_words[ends]
            for row, span in caption.spans.items():
                words[span] = self._features[row]
            yield caption, words


def _last(caption: Caption) -> int:
    return int(caption.inputs[2].max())


class Grounding(Stage, frozen=True, kw_only=True):
    """Grounding DINO's best `count` pairs of a box and a class.

    For a vocabulary that needs more than `captions` captions, those are filled with the likeliest classes
    among the candidates that it reads. None asks about every class.
    """

    captions: int | None = 3
    count: int = 300
    writes: str = "grounding"

    @property
    def parts(self) -> tuple[str, ...]:
        return (_PART,)

    def serves(self, models: Models, vocabulary: Vocabulary) -> np.ndarray:
        asked = [row for caption in _captions(models, vocabulary) for row in caption.spans]
        return np.isin(np.arange(len(vocabulary.ids)), asked) & ~vocabulary.has_examples

    def __call__(self, frame: Frame, *inputs: Candidates) -> Candidates:
        words = frame.vocabulary.derived(frame.models.key("words", _PART), lambda: _Words(frame))
        asked = words.whole
        if self.captions is not None and len(asked) > self.captions:
            asked = list(islice(words.only(Candidates.concatenate(*inputs).best().rows.tolist()), self.captions))
        if not asked:
            return Candidates.none()
        backbone = frame.graph("grounding_image")
        canvas = frame.canvas(backbone)
        frame.lane.run(Plan((Step(backbone),), ("pixels",), ()), canvas.pixels)
        outputs = ("grounding_boxes", "token_scores")
        fuse = Plan((Step(frame.graph("grounding")),), ("words", "positions", "groups"), outputs)
        pairs = []
        for caption, features in asked:
            boxes, by_token = frame.lane.run(fuse, features, *caption.inputs[1:])
            # A class's score is the mean over its tokens, without the full stop.
            scores = np.stack([by_token[:, each.start : each.stop - 1].mean(1) for each in caption.spans.values()])
            classes, queries = np.unravel_index(np.argsort(-scores, None)[: self.count], scores.shape)
            pairs.append((boxes[queries], scores[classes, queries], np.array(list(caption.spans))[classes]))
        boxes, scores, rows = map(np.concatenate, zip(*pairs, strict=True))
        best = np.argsort(-scores)[: self.count]
        return Candidates.of(frame.placed(boxes[best], canvas.extent), scores[best], rows[best], False)
