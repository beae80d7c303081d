"""Lays class names out as Grounding DINO's captions: [CLS] cat . red mug . [SEP]"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from runtime.errors import PromptError


class Caption(NamedTuple):
    """T tokens. A class's tokens and its full stop form a group, and the text encoder reads each group alone."""

    inputs: tuple[np.ndarray, np.ndarray, np.ndarray]  # tokens, positions in their groups, groups (padding < 0)
    spans: dict[int, slice]  # the vocabulary's row -> its group's tokens


def captions(tokenizer: Tokenizer, names: Mapping[int, str], limit: int) -> list[Caption]:
    """As many captions of `limit` tokens as the names need. `names` maps a vocabulary's rows to text."""
    start, stop, end = tokenizer.encode(".").ids
    groups = {row: [*tokenizer.encode(name).ids[1:-1], stop] for row, name in names.items()}
    for row, group in groups.items():
        if len(group) > limit - 2:
            raise PromptError(f"The prompt {names[row][:60]!r}... is past Grounding DINO's {limit} tokens.")
    return list(fill(groups, start, end, limit))


def fill(groups: Mapping[int, list[int]], start: int, end: int, limit: int) -> Iterator[Caption]:
    """Fill one caption after another with the groups of tokens, in their order."""
    waiting = list(groups)[::-1]
    while waiting:
        (tokens, positions), numbers = np.zeros((2, limit), np.int32), -1 - np.arange(limit, dtype=np.int32)
        caption = Caption((tokens, positions, numbers), {})
        used = 1
        while waiting and used + len(group := groups[waiting[-1]]) < limit:
            span = caption.spans[waiting.pop()] = slice(used, used + len(group))
            tokens[span], positions[span], numbers[span] = group, range(len(group)), used
            used = span.stop
        tokens[[0, used]], numbers[[0, used]] = (start, end), (0, used)
        yield caption
