"""Prompts as people write them -> classes with clean phrases."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from runtime.errors import PromptError
from runtime.media.images import ImageLike
from runtime.vocabulary.wording import refuse_lists

MAX_CLASSES = 50_000
_MAX_CHARACTERS = 1000  # far past the token limit; spares the tokenizer a huge text


class Example(NamedTuple):
    """An object to find more of: its `box` (x1 y1 x2 y2, in pixels) in `image`, or the whole image."""

    image: ImageLike
    box: Sequence[float] | None = None


Description = str | Example
Prompts = str | Iterable[str] | Mapping[str, Description | Iterable[Description]]


class Wanted(NamedTuple):
    """One class."""

    name: str  # as the caller wrote it
    phrases: tuple[str, ...]
    examples: tuple[Example, ...] = ()


def clean(text: str) -> str:
    """The form in which phrases are encoded and compared. A leading article goes: the templates have one."""
    if not isinstance(text, str):
        raise PromptError(f"A prompt must be text, not {type(text).__name__}. For synonyms, pass a dict.")
    if len(text) > _MAX_CHARACTERS:
        raise PromptError(f"The prompt {text[:60]!r}... is far over the token limit. Shorten it.")
    plain = re.sub("[\u200b\u200e\u200f\ufeff\u00ad]", "", unicodedata.normalize("NFKC", text))
    phrase = " ".join(plain.lower().replace("_", " ").replace("\u2019", "'").split())
    if not phrase:
        raise PromptError(f"The prompt {text!r} is empty. Name the object to find.")
    if re.search("[\x00-\x1f\ud800-\udfff]", phrase):
        raise PromptError(f"The prompt {text!r} has characters that are not text. Pass it as UTF-8.")
    return re.sub("^(an?|the) ", "", phrase)


def parse_prompts(prompts: Prompts) -> list[Wanted]:
    if isinstance(prompts, bytes) or not isinstance(prompts, Iterable):
        raise PromptError(f"Prompts are a string, a list of strings or a dict, not {type(prompts).__name__}.")
    if isinstance(prompts, Mapping):
        classes = [_described(name, descriptions) for name, descriptions in prompts.items()]
    else:
        classes = [_described(name, ()) for name in ([prompts] if isinstance(prompts, str) else prompts)]
    if not classes:
        raise PromptError("The prompt list is empty. Give at least one prompt, or none at all to label everything.")
    if len(classes) > MAX_CLASSES:
        raise PromptError(f"{len(classes):,} classes are past the limit of {MAX_CLASSES:,}. Split the vocabulary.")
    return classes


def _described(name: str, descriptions: Description | Iterable[Description]) -> Wanted:
    own = clean(name)
    single = isinstance(descriptions, str | Example) or not isinstance(descriptions, Iterable)
    listed: list = [descriptions] if single else list(descriptions)
    if not listed:
        refuse_lists(name)
    phrases = dict.fromkeys(clean(each) for each in listed if not isinstance(each, Example))
    examples = tuple(each for each in listed if isinstance(each, Example))
    return Wanted(name, tuple(phrases) if listed else (own,), examples)
