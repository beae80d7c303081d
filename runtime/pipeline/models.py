"""The host-side objects of a bundle, each made when it is first needed."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from runtime.bundle import Bundle
from runtime.bundle.settings import LexiconSettings
from runtime.vocabulary.lexicon import Lexicon, TrainedClasses
from runtime.vocabulary.text import TextEncoder
from runtime.vocabulary.vocabulary import Vocabulary


class Models:
    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self.lexicon = cache(lambda part: Lexicon(bundle, part))
        self.text = cache(lambda part, templates=(): TextEncoder(bundle, part, templates))
        self.lexicon_parts = [name for name, part in bundle.parts.items() if isinstance(part.settings, LexiconSettings)]

    @property
    def words(self) -> Lexicon:
        """A lexicon for questions about names, where the model does not matter."""
        return self.lexicon(self.lexicon_parts[0])

    def key(self, what: str, part: str) -> tuple[str, str]:
        """The name under which a vocabulary keeps something that it derives for a part."""
        return what, self.bundle.part(part).recipe

    def trained(self, vocabulary: Vocabulary, part: str) -> TrainedClasses:
        """The classes of the vocabulary that a part was trained on."""
        classes = getattr(self.bundle.part(part).settings, "classes", [])
        return vocabulary.derived(self.key("trained", part), lambda: self.words.trained(vocabulary, classes))

    def readable(self, vocabulary: Vocabulary, part: str, templates: tuple[str, ...] = ()) -> Sequence[Sequence[str]]:
        """Each class's phrases, less those that a part's text tower cannot read."""
        reads = self.text(part, templates).reads
        return vocabulary.derived(
            self.key("readable", part), lambda: [list(filter(reads, each)) for each in vocabulary.phrases]
        )

    def reads_phrases(self, vocabulary: Vocabulary, part: str) -> np.ndarray:
        """(C,) bool: a part's text tower reads all of the class's phrases."""

        def judge() -> np.ndarray:
            pairs = zip(self.readable(vocabulary, part), vocabulary.phrases, strict=True)
            return np.array([len(read) == len(given) for read, given in pairs])

        return vocabulary.derived(self.key("reads", part), judge)

    def reads(self, vocabulary: Vocabulary, part: str) -> np.ndarray:
        """(C,) bool: the same, and the class has no examples."""
        return self.reads_phrases(vocabulary, part) & ~vocabulary.has_examples
