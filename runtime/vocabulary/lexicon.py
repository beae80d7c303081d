"""A part's background words: their embeddings, their synonyms, and which prompts name a trained class."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from runtime.bundle import Bundle
from runtime.bundle.settings import LexiconSettings
from runtime.vocabulary.prompts import clean
from runtime.vocabulary.text import unit
from runtime.vocabulary.vocabulary import Vocabulary


class TrainedClasses(NamedTuple):
    """The K classes of a vocabulary that a model was trained on."""

    mask: np.ndarray  # (C,) bool
    columns: np.ndarray  # the model's class indices for those K rows, one run after another
    starts: np.ndarray  # (K,) where each row's run starts
    also_open: np.ndarray  # (C,) bool: the class has a description that the model was not trained on
    person: list[int]  # the model's class indices that mean "person"

    def probabilities(self, trained: np.ndarray) -> np.ndarray:
        """The model's probabilities (N, its classes) -> (N, C), with 0 for the classes that it does not know."""
        result = np.zeros((len(trained), len(self.mask)), np.float32)
        if len(self.starts):
            result[:, self.mask] = np.maximum.reduceat(trained[:, self.columns], self.starts, 1)
        return result


class Lexicon:
    def __init__(self, bundle: Bundle, part: str) -> None:
        self.background = bundle.settings(part, LexiconSettings).background
        self.embeddings = np.load(bundle.file(bundle.part(part), "background.npy")).astype(np.float32)
        self.columns = np.ascontiguousarray(self.embeddings.T)
        self.mean = self.embeddings.mean(0)
        self.first_name = {name: group[0] for group in self.background.groups for name in group}
        self.covered: dict[str, list[int]] = defaultdict(list)  # a word -> the entries that it names or covers
        for index, (group, kinds) in enumerate(zip(self.background.groups, self.background.kinds, strict=True)):
            for name in group + kinds:
                self.covered[name].append(index)

    def centred(self, embeddings: np.ndarray) -> np.ndarray:
        """Text embeddings (N, D) less the mean word, at unit length. Their cosines tell synonyms from other words."""
        return unit(embeddings - self.mean)

    def trained(self, vocabulary: Vocabulary, classes: Sequence[str]) -> TrainedClasses:
        """Match by name or exact synonym only: "sofa" is "couch", but "red car" is not every car."""
        index = defaultdict(list)
        for column, name in enumerate(map(clean, classes)):
            index[self.first_name.get(name, name)].append(column)
        columns: list[int] = []
        starts, mask, also_open = [], np.zeros(len(vocabulary.ids), bool), vocabulary.has_examples
        for row, phrases in enumerate(vocabulary.phrases):
            found = [index.get(self.first_name.get(phrase, phrase), []) for phrase in phrases]
            also_open[row] |= not all(found)
            if any(found):
                mask[row] = True
                starts.append(len(columns))
                columns += {column for each in found for column in each}
        return TrainedClasses(mask, np.array(columns, int), np.array(starts, int), also_open, index["person"])
