"""A vocabulary in the form that the match graphs take: columns of CHUNK classes, and for CLIP their negatives."""

from typing import NamedTuple

import numpy as np

from box_kernels import sigmoid
from runtime.bundle import Bundle
from runtime.bundle.probe import Arrays
from runtime.bundle.settings import ClipSettings
from runtime.bundle.shapes import CHUNK
from runtime.vocabulary.lexicon import Lexicon
from runtime.vocabulary.text import unit
from runtime.vocabulary.vocabulary import Vocabulary

SYNONYM_COSINE = 0.7  # two centred embeddings this close do not compete
_EXAMPLE_GAIN = 0.11  # how far an example leads away from the mean word; it then fires as seldom as text does
_EXAMPLE_SLACK = 2.0  # background words within this many logits of an example's best one describe it
_PERSONAL = 0.4  # the probability from which a class is taken to describe people


def chunked(name: str, rows: np.ndarray) -> Arrays:
    """(C, D) -> the tensors "<name>/0", "<name>/1" and so on, each (D, CHUNK). The last is filled with zeros."""
    padded = np.pad(rows.astype(np.float32), ((0, -len(rows) % CHUNK), (0, 0)))
    return {f"{name}/{number}": each.T.copy() for number, each in enumerate(padded.reshape(-1, CHUNK, rows.shape[1]))}


class ClipQueries(NamedTuple):
    """What CLIP's match graph scores a region against."""

    tensors: Arrays  # chunks of the classes' embeddings, and of which background words compete with each
    centred: np.ndarray  # (C, D) the classes' embeddings, as `Lexicon.centred` gives them
    impersonal: np.ndarray  # (C,) from 0 to 1: how surely a class is no kind of person

    @classmethod
    def of(cls, vocabulary: Vocabulary, bundle: Bundle, lexicon: Lexicon) -> "ClipQueries":
        settings = bundle.settings("text", ClipSettings)
        queries, shown = vocabulary.text_embeddings[settings.text.model].copy(), vocabulary.has_examples
        centred = lexicon.centred(queries)
        same = centred @ lexicon.centred(lexicon.embeddings).T >= SYNONYM_COSINE
        for row, phrases in enumerate(vocabulary.phrases):
            same[row, [index for phrase in phrases for index in lexicon.covered.get(phrase, [])]] = True
        people = bundle.score_weights("clip.people")
        personal = sigmoid(centred @ _vector(people.vector, centred) + people.named["bias"])
        if shown.any():
            examples = unit(vocabulary.example_embeddings[settings.text.model][shown])
            # Region embeddings are moved to where text embeddings lie, so that their logits compare with a word's.
            typical = unit(_vector(bundle.score_weights("clip.typical_region").vector, centred))
            moved = lexicon.mean + _EXAMPLE_GAIN * unit(examples - np.outer(examples @ typical, typical))
            queries[shown], personal[shown] = unit(queries[shown] + moved), 1
            logits = settings.logit_scale * examples @ lexicon.embeddings.T
            same[shown] |= logits >= logits.max(1, keepdims=True) - _EXAMPLE_SLACK
        tensors = chunked("words", queries) | chunked("rivals", ~same)
        return cls(tensors, lexicon.centred(queries), np.maximum(1 - personal / _PERSONAL, 0))


def _vector(weights: list[float], embeddings: np.ndarray) -> np.ndarray:
    """Score weights that were never fitted have no vector, which stands for zeros."""
    return np.array(weights or np.zeros(embeddings.shape[1]), np.float32)
