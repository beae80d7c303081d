"""Tells which phrases are not English. The open detector was tuned on English alone, and CLIP reads more."""

import re
import unicodedata
from collections.abc import Container, Sequence

_LANGUAGES = ("es", "fr", "de", "pt", "it")  # the Latin-script languages whose common words CLIP knows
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
    words = {phrase: re.findall(r"[^\W\d]{3,}", phrase) for phrase in phrases if phrase not in english}
    if len(words) <= _LOANWORDS * len(phrases):
        return set()
    from simplemma import is_known  # its dictionaries take a moment to load, and everyday words need none

    strange = {phrase: [word for word in own if not is_known(word, "en")] for phrase, own in words.items()}
    strange = {phrase: own for phrase, own in strange.items() if own and 2 * len(own) >= len(words[phrase])}
    if len(strange) <= _LOANWORDS * len(phrases):
        return set()
    return {phrase for phrase, own in strange.items() if any(is_known(word, _LANGUAGES, True) for word in own)}
