"""Prepares a vocabulary for scoring: what competes with each class, and which classes a detector knows."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from runtime.bundle import Bundle
from runtime.bundle.probe import Arrays
from runtime.bundle.shapes import CHUNK, LOGIT_SCALE
from runtime.pipeline.scoring import fitted, sigmoid
from runtime.vocabulary.background import Background
from runtime.vocabulary.prompts import clean
from runtime.vocabulary.text import unit
from runtime.vocabulary.vocabulary import Vocabulary

SAME_MEANING = 0.7  # the cosine of two `meanings` from which they do not compete
_EXAMPLE_GAIN = 0.11  # how far an example leads away from the mean word; it then fires as seldom as text does
_EXAMPLE_SLACK = 2.0  # background words within this many logits of an example's best one describe it
_PERSONAL = 0.4  # the probability from which a class is taken to describe people


class Chunks(NamedTuple):
    """A vocabulary in the form that the `match` graph takes."""

    runs: int  # of the graph, one for each chunk
    tensors: Arrays  # "words/<chunk>" (D, CHUNK), "rivals/<chunk>" (B, CHUNK), "background_words" (D, B)
    meanings: np.ndarray  # (C, D) unit embeddings less the mean word, whose cosines tell synonyms apart


class KnownClasses(NamedTuple):
    """The classes of a vocabulary that a closed-set model was trained on."""

    rows: np.ndarray  # (K,) the vocabulary's rows
    columns: np.ndarray  # the model's class indices for those rows, one run after another
    starts: np.ndarray  # (K,) where each row's run starts
    also_open: np.ndarray  # (C,) bool: the class has a description that the model does not know
    person: list[int]  # the model's class indices that mean "person"

    def probabilities(self, trained: np.ndarray) -> np.ndarray:
        """The model's probabilities (N, its classes) -> (N, C), with 0 for the classes that it does not know."""
        result = np.zeros((len(trained), len(self.also_open)), np.float32)
        if len(self.rows):
            result[:, self.rows] = np.maximum.reduceat(trained[:, self.columns], self.starts, 1)
        return result


class Lexicon:
    """A bundle's background vocabulary, with its embeddings and synonyms."""

    def __init__(self, bundle: Bundle) -> None:
        part = bundle.part("text")
        self.key = part.recipe
        self.background = Background(**part.info["background"])
        self.embeddings = np.load(bundle.file(part, "background.npy"))
        self.columns = {"background_words": np.ascontiguousarray(self.embeddings.T)}
        self._mean = self.embeddings.mean(0)
        self._meanings = self.meanings(self.embeddings)
        self._first_name = {name: group[0] for group in self.background.groups for name in group}
        self._covered = defaultdict(list)
        for index, (group, kinds) in enumerate(zip(*self.background[:2], strict=True)):
            for name in group + kinds:
                self._covered[name].append(index)

    def meanings(self, words: np.ndarray) -> np.ndarray:
        """Text embeddings (N, D) less the mean word, at unit length."""
        return unit(words - self._mean)

    def chunks(self, vocabulary: Vocabulary) -> Chunks:
        return vocabulary.derived(self.key, lambda: self._chunks(vocabulary))

    def _chunks(self, vocabulary: Vocabulary) -> Chunks:
        words = vocabulary.words
        same = self.meanings(words) @ self._meanings.T >= SAME_MEANING
        for row, phrases in enumerate(vocabulary.phrases):
            same[row, [index for phrase in phrases for index in self._covered.get(phrase, [])]] = True
        if len(vocabulary.looks):
            shown = vocabulary.looks.any(1)
            looks, words = unit(vocabulary.looks[shown]), words.copy()
            words[shown] = unit(words[shown] + self._as_words(looks))
            logits = LOGIT_SCALE * looks @ self.embeddings.T
            same[shown] |= logits >= logits.max(1, keepdims=True) - _EXAMPLE_SLACK
        count = -(-len(words) // CHUNK)
        tensors = dict(self.columns)
        for name, rows in (("words", words), ("rivals", ~same)):
            for chunk in range(count):
                part = rows[chunk * CHUNK : (chunk + 1) * CHUNK]
                tensors[f"{name}/{chunk}"] = np.zeros((rows.shape[1], CHUNK), np.float32)
                tensors[f"{name}/{chunk}"][:, : len(part)] = part.T
        return Chunks(count, tensors, self.meanings(words))

    def _as_words(self, looks: np.ndarray) -> np.ndarray:
        """Move region embeddings to where text embeddings lie, so that their logits compare with a word's."""
        typical = unit(np.array(fitted()["mean_region"], np.float32))
        return self._mean + _EXAMPLE_GAIN * unit(looks - np.outer(looks @ typical, typical))

    def everyday(self, vocabulary: Vocabulary) -> np.ndarray:
        """(C,) bool: the class is one of the background's words."""
        names = self._first_name.keys()
        return vocabulary.derived(
            (self.key, "everyday"), lambda: np.array([not names.isdisjoint(each) for each in vocabulary.phrases])
        )

    def impersonal(self, vocabulary: Vocabulary) -> np.ndarray:
        """(C,) from 0 to 1: how surely a class is no kind of person. It is 0 for a class with examples."""

        def judge() -> np.ndarray:
            weights = np.array(fitted()["people"], np.float32)
            personal = sigmoid(self.meanings(vocabulary.words) @ weights[:-1] + weights[-1])
            personal[np.flatnonzero(vocabulary.looks.any(1))] = 1
            return np.maximum(1 - personal / _PERSONAL, 0)

        return vocabulary.derived((self.key, "impersonal"), judge)

    def known(self, vocabulary: Vocabulary, classes: Sequence[str]) -> KnownClasses:
        """Match by name or exact synonym only: "sofa" is "couch", but "red car" is not every car."""
        index = defaultdict(list)
        for column, name in enumerate(map(clean, classes)):
            index[self._first_name.get(name, name)].append(column)
        rows: list[int] = []
        columns: list[int] = []
        starts = []
        also_open = np.zeros(len(vocabulary.ids), bool)
        also_open[: len(vocabulary.looks)] = vocabulary.looks.any(1)
        for row, phrases in enumerate(vocabulary.phrases):
            found = [index.get(self._first_name.get(phrase, phrase), []) for phrase in phrases]
            also_open[row] |= not all(found)
            if any(found):
                rows.append(row)
                starts.append(len(columns))
                columns += {column for each in found for column in each}
        return KnownClasses(
            np.array(rows, int), np.array(columns, int), np.array(starts, int), also_open, index["person"]
        )
