"""Brings the ways in which people ask for a thing to the one that the models know best: its bare, singular name."""

import re
from collections.abc import Container

from runtime.errors import PromptError
from runtime.vocabulary.language import is_word

PREPOSITIONS = ("of", "in", "on", "with", "without", "at", "near", "under", "behind", "for", "from", "that", "who")
_PICTURE = r"(?:photo(?:graph)?|picture|image|pic|frame|scene)"
_BEFORE = re.compile(
    r"(?:(?:please|can you|could you) )*"
    r"(?:(?:find|detect|locate|identify|look for|search for|show me|count|where (?:is|are)"
    r"|(?:is|are) there|th(?:is|ere) is) "
    r"|(?:show|mark|spot|segment|highlight) (?=all |every |the |an? ))?"
    r"(?:(?:me|all(?: of)?|every|each|any|some|several|many|both|the|an?) )*"
    r"(?:(?:close-?up )?(?:photo(?:graph)?|picture|image|pic)s? of (?:(?:the|an?|some) )?)?"
)
_AFTER = re.compile(rf"(?: in (?:the|this) {_PICTURE})?(?:,? please)?[\s.,;:!?]*$")
# Plurals whose singular is another thing, or is never said.
_ONLY_PLURAL = {
    *("glasses", "sunglasses", "eyeglasses", "spectacles", "shades", "goggles", "binoculars", "braces", "dentures"),
    *("shorts", "pants", "jeans", "trousers", "leggings", "tights", "briefs", "boxers", "trunks", "overalls", "slacks"),
    *("pajamas", "pyjamas", "sweatpants", "underpants", "suspenders", "scrubs", "clothes", "headphones", "earphones"),
    *("scissors", "shears", "pliers", "tongs", "tweezers", "clippers", "handcuffs", "bellows", "scales", "blinds"),
    *("stairs", "bleachers", "fries", "chips", "greens", "oats", "groceries", "electronics", "sweets", "checkers"),
}
_NUMBERS = ("two", "three", "four", "five", "six")
_IRREGULAR = re.compile(r"(?:men|children|mice|geese|feet|teeth|oxen|cacti|fungi)$")
# A full stop after one or two letters, or after "mrs", ends an abbreviation: "St. Bernard".
_SEPARATOR = re.compile(r"[;|\n]|\s\.(?!\d)|(?<=\w{3})(?<![Mm]rs)\.\s")
_LINK = "|".join(PREPOSITIONS)
_CLAUSE = re.compile(rf"(?:{_LINK}|wearing|holding|carrying|riding|\w+(?:ing|ed) (?:{_LINK}|an?|the)) ")


def bare(phrase: str, known: Container[str]) -> str:
    """A cleaned phrase without the words around its subject, and with that subject in the singular.

    `known` holds everyday names, which stay as they are.
    """
    if phrase in known:
        return phrase
    start = _BEFORE.match(phrase := phrase.strip("\"'") or phrase)
    phrase = _AFTER.sub("", phrase[start.end() if start else 0 :], count=1) or phrase
    if phrase in known:
        return phrase
    words = phrase.split(" ")
    # The subject is the last word before a preposition, or a plural before a participle: "men wearing hats".
    ends = (
        index
        for index, after in enumerate(words[1:])
        if after in PREPOSITIONS
        or (after.endswith("ing") and (words[index] == "people" or _looks_plural(words[index])))
    )
    head = next(ends, len(words) - 1)
    if head and words[0] in _NUMBERS and _looks_plural(words[head]):
        words, head = words[1:], head - 1
    singular = " ".join([*words[:head], _singular(words[head]), *words[head + 1 :]])
    return phrase if words[head] in _ONLY_PLURAL and not (head and singular in known) else singular


def _looks_plural(word: str) -> bool:
    return bool(re.search(r"\w[^su]s$", word) or _IRREGULAR.search(word))


def _singular(word: str) -> str:
    if word == "people":
        return "person"
    if not _looks_plural(word):
        return word
    from simplemma import lemmatize  # slow to import

    if not is_word(word):  # "suvs", but not a brand or a word of another language
        return word[:-1] if word.endswith("s") and (len(word) <= 4 or is_word(word[:-1])) else word
    if word.endswith("ves") and is_word(noun := f"{word[:-3]}f") and word not in ("caves", "waves", "serves"):
        return noun  # the dictionary takes "leaves" and "shelves" for verbs
    return lemmatize(word, "en").lower()


def refuse_lists(prompt: str) -> None:
    """Refuse several classes in one string, as Grounding DINO takes them. "A small, brown dog" is one class."""
    pieces = [each.strip(" .") for each in _SEPARATOR.split(prompt)]
    pieces = [each.strip() for piece in pieces for each in _split_at_commas(piece) if each]
    if len(pieces) > 1:
        raise PromptError(
            f"The prompt {prompt[:200]!r} names several classes. Give them one by one, as in {pieces[:20]}. "
            "If it is one class, pass a dict from a name to this phrase."
        )


def _split_at_commas(text: str) -> list[str]:
    first, *others = re.split(r"(?<!\d),\s*|,(?!\d)\s*", text)
    pieces = [first]
    for number, piece in enumerate(others, 1):
        before = pieces[-1].lower().rpartition(" ")[2]
        last_word = number == len(others) and " " not in piece  # "orange, apple": adjectives end on "brown dog"
        if _CLAUSE.match(piece.lower()) or (_is_adjective(before) and not last_word):
            pieces[-1] += f", {piece}"
        else:
            pieces.append(re.sub(r"^(and|or) ", "", piece))
    return pieces


def _is_adjective(word: str) -> bool:
    """A word is taken for an adjective if it is a participle, or if English makes a noun of it with "-ness"."""
    nouns = f"{word}ness", f"{word[:-1]}iness" if word.endswith("y") else f"{word}est"
    return (len(word) > 4 and word.endswith("ed")) or (word.isalpha() and any(map(is_word, nouns)))
