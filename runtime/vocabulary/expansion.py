"""The further phrases that are searched on a user's behalf, and what each means for the user's classes.

A general word is found through its kinds, a colour or state competes with its alternatives, and the name of a limb
gives way to the whole object.
"""

import math
import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from runtime.vocabulary.lexicon import Lexicon
from runtime.vocabulary.vocabulary import Vocabulary
from runtime.vocabulary.wording import PREPOSITIONS

# Within a group, the alternatives exclude each other. Words joined by / are too close to compete, and the first of
# them stands for all.
_ATTRIBUTES = [
    [alternative.split("/") for alternative in group.split()]
    for group in (
        "red/maroon orange yellow/gold/golden green blue/navy/turquoise purple/violet "
        "pink brown/tan/beige black white gray/grey/silver",
        "open/opened closed/shut",
        "standing/walking sitting/seated lying/sleeping",
        "empty full",
        "ripe unripe",
        "lit unlit",
    )
]
_LIMBS = {
    *("face", "head", "eye", "nose", "mouth", "ear", "neck", "arm", "hand", "leg", "foot", "paw", "tail", "wing"),
    *("beak", "horn", "hoof", "whisker", "tongue", "trunk", "tusk", "mane", "wheel", "tire", "door", "window", "roof"),
    *("mirror", "headlight", "windshield", "bumper", "seat", "handle", "lid", "spout", "engine", "keyboard", "button"),
}
# In these names the colour is part of the kind, and says little about how the thing looks.
_COLOURED_NAME = re.compile(
    r"\b(?:(?:red|white) (?:blood|cell|wine|onion|meat)|green (?:bean|onion|tea)|red (?:panda|fox|deer|cabbage)"
    r"|blue (?:jay|whale|cheese|tit)|black (?:pepper|tea|widow)|white (?:shark|rhino)|golden (?:retriever|eagle)"
    r"|gr[ae]y (?:wolf|whale))\b"
)
_AFTER_THE_FRUIT = (*PREPOSITIONS, "juice", "slice", "peel", "tree")
_KIND_PENALTY = 0.4  # logits times the log of the number of untrained kinds, each of which may fire by mistake


class Contest(NamedTuple):
    """A class with a colour or state, and the rows of the same phrase with each alternative."""

    row: int
    rivals: list[int]
    of_colour: bool
    colours: list[str]  # the colour of the object itself in each of those rows; none for "man in a red shirt"


class Expansion(NamedTuple):
    phrases: list[str]  # one for each row after the user's own
    sources: np.ndarray  # (L,) a candidate of such a row ...
    targets: np.ndarray  # (L,) ... also counts for this row of the user's ...
    penalties: np.ndarray  # (L,) ... less so many logits
    contests: list[Contest]
    wholes: list[tuple[int, int]]  # a limb's row, and the row of the object that it belongs to


def expand(vocabulary: Vocabulary, lexicon: Lexicon, trained: Collection[str]) -> Expansion:
    """`trained` holds the names of the classes that a model was trained on."""
    shown = vocabulary.has_examples
    rows = {own[0]: row for row, own in enumerate(vocabulary.phrases) if len(own) == 1 and not shown[row]}
    phrases: list[str] = []

    def row_of(phrase: str) -> int:
        if phrase not in rows:
            rows[phrase] = len(vocabulary.ids) + len(phrases)
            phrases.append(phrase)
        return rows[phrase]

    links: list[tuple[int, int, float]] = []
    contests, wholes = [], []
    for row, own in enumerate(vocabulary.phrases):
        if not own or shown[row]:
            continue
        kinds = list(dict.fromkeys(kind for phrase in own for kind in _kinds(phrase, lexicon, trained)))
        penalty = _KIND_PENALTY * math.log(1 + sum(kind not in trained for kind in kinds))
        links += [(row_of(kind), row, penalty * (kind not in trained)) for kind in kinds]
        if own[0] in lexicon.first_name or _COLOURED_NAME.search(own[0]):
            continue
        if len(own) == 1 and (places := _attribute_places(words := own[0].split(" "))):
            for place in places:
                others, colour = _alternatives(words[place]), [n[0] for n in _ATTRIBUTES[0] if words[place] in n]
                rivals = [row_of(" ".join([*words[:place], each, *words[place + 1 :]])) for each in others]
                contests.append(Contest(row, rivals, bool(colour), [*colour, *others] if colour and not place else []))
            attribute, _, noun = own[0].partition(" ")
            if _alternatives(attribute) and lexicon.first_name.get(noun) in trained:
                links.append((row_of(noun), row, 0))  # a detector finds the object, and the contest then judges it
        if (whole := _whole(own[0])) in lexicon.covered:
            wholes.append((row, row_of(whole)))
    sources, targets, penalties = np.array(links, np.float32).reshape(-1, 3).T
    return Expansion(phrases, sources.astype(int), targets.astype(int), penalties, contests, wholes)


def _kinds(phrase: str, lexicon: Lexicon, trained: Collection[str]) -> list[str]:
    """The background's entries under a general word, and the trained classes that end in it: "baseball bat"."""
    if lexicon.first_name.get(phrase) in trained:  # a "hot dog" is no dog
        return []
    entries = [] if phrase in lexicon.first_name else lexicon.covered.get(phrase, [])
    listed = [lexicon.background.groups[index][0] for index in entries]
    # Several words have "person" as their one entry, and a person is not always a "woman".
    return listed * (len(listed) > 1) + [name for name in trained if name.endswith(f" {phrase}")]


def _alternatives(word: str) -> list[str]:
    for group in _ATTRIBUTES:
        if any(word in alternative for alternative in group):
            return [alternative[0] for alternative in group if word not in alternative]
    return []


def _attribute_places(words: list[str]) -> list[int]:
    """Where a phrase has a colour or state. Two of one group, as in "black and white", do not count."""
    # The last word is a noun ("sliced orange") unless it is a pose ("person sitting").
    places = [
        n
        for n, word in enumerate(words)
        if _alternatives(word) and (n + 1 < len(words) or (n and word.endswith("ing")))
    ]
    places = [n for n in places if words[n] != "orange" or words[n + 1] not in _AFTER_THE_FRUIT]
    groups = [
        next(n for n, group in enumerate(_ATTRIBUTES) if any(words[place] in each for each in group))
        for place in places
    ]
    return [place for place, group in zip(places, groups, strict=True) if groups.count(group) == 1]


def _whole(phrase: str) -> str:
    """ "cat" for "cat ear", "cat's ear" or "ear of a cat", and else an empty string."""
    found = re.fullmatch(r"(?P<limb>\w+) of (?:an? |the )?(?P<whole>.+)", phrase)
    found = found or re.fullmatch(r"(?P<whole>.+?)(?:'s)? (?P<limb>\w+)", phrase)
    return found["whole"] if found and found["limb"] in _LIMBS else ""
