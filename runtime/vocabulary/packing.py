"""Lays many sentences out for one run of a causal text tower."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from runtime.bundle.shapes import PACK


class Pack(NamedTuple):
    """One run of the text graph."""

    inputs: tuple[np.ndarray, np.ndarray, np.ndarray]  # tokens, positions, and which tokens each cannot see
    sentences: list[int]  # the sentences in it
    ends: list[int]  # the slot of each one's last token


def pack(sentences: Sequence[list[int]]) -> Iterator[Pack]:
    """Lay token sequences out as trees of PACK tokens, in which common beginnings stand once.

    In a causal tower, a token's state depends only on the tokens before it. That makes both
    the padding and every repeat of a template's words unnecessary.
    """
    order = sorted(range(len(sentences)), key=sentences.__getitem__, reverse=True)
    while order:
        tokens, positions = np.zeros((2, PACK), np.int32)
        hidden = 1 - np.eye(PACK, dtype=np.float32)
        packed = Pack((tokens, positions, hidden), [], [])
        path: list[int] = []  # the slots of the previous sentence
        used = 0
        while order:
            sentence = sentences[order[-1]]
            shared = 0
            while shared < min(len(path), len(sentence)) and tokens[path[shared]] == sentence[shared]:
                shared += 1
            if used and used + len(sentence) - shared > PACK:
                break
            del path[shared:]
            for position in range(shared, len(sentence)):
                tokens[used], positions[used], hidden[used, path] = sentence[position], position, 0
                path.append(used)
                used += 1
            packed.sentences.append(order.pop())
            packed.ends.append(path[-1])
        yield packed
