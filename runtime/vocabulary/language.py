"""Tells which phrases are not English. The open detector was tuned on English alone, and CLIP reads more."""

import re
import unicodedata
from collections.abc import Container, Sequence

_LANGUAGES = ("es", "fr", "de", "pt", "it")  # the Latin-script languages whose common words CLIP knows
_WORD = re.compile(r"[^\W\d]{3,}")
_LOANWORDS = 0.05  # a list with a smaller share of strange phrases is English with a "quesadilla" in it


def other_script(phrase: str) -> bool:
    """Whether the phrase has an emoji, or a letter that is not Latin."""
    return not phrase.isascii() and any(
        unicodedata.category(each) == "So" or (each.isalpha() and "LATIN" not in unicodedata.name(each, ""))
        for each in phrase
    )


def other_language(phrases: Sequence[str], english: Container[str]) -> set[str]:
    """The phrases in which half the words or more belong to another language and not to English.

    This is a guess from dictionaries: a word that is English too, such as "chat", counts as English. Phrases in
    `english` are not looked up.
    """
    suspects = list(phrases)
    for test in (lambda phrase: phrase not in english, _mostly_strange, _known_elsewhere):  # the cheapest first
        if len(suspects := list(filter(test, suspects))) <= _LOANWORDS * len(phrases):
            return set()
    return set(suspects)


def _mostly_strange(phrase: str) -> bool:
    words = _WORD.findall(phrase)
    return 2 * sum(not is_word(each) for each in words) >= len(words) > 0


def _known_elsewhere(phrase: str) -> bool:
    return any(not is_word(each) and is_word(each, _LANGUAGES) for each in _WORD.findall(phrase))


def is_word(word: str, languages: tuple[str, ...] = ("en",)) -> bool:
    from simplemma import is_known  # this and its dictionaries take a moment to load, and everyday words need neither

    return is_known(word, languages, low_memory=len(languages) > 1)
