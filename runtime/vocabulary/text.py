"""Text -> embeddings, averaged over templates and synonyms (SAEG), with a cache in memory and on disk."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from runtime.backends.contract import Lane, Plan, Step
from runtime.bundle import Bundle, Part, digest
from runtime.bundle.shapes import PACK
from runtime.cache import cache_folder
from runtime.errors import PromptError

# The best of twelve, picked one at a time on held-out training images. A fourth added nothing.
TEMPLATES = ["this is a photo of a {}", "there is a {} in the scene.", "a close-up photo of a {}."]

_IN_MEMORY, _ON_DISK = 4096, 50_000  # phrases
_BATCH = 512


class Pack(NamedTuple):
    """One run of the text graph."""

    inputs: tuple[np.ndarray, np.ndarray, np.ndarray]  # tokens, positions, and which tokens each cannot see
    sentences: list[int]  # the sentences in it
    ends: list[int]  # the slot of each one's last token


def pack(sentences: Sequence[list[int]]) -> Iterator[Pack]:
    """Lay token sequences out as trees of PACK tokens, in which common beginnings stand once.

    CLIP's text model is causal, so a token's state depends only on the tokens before it. That makes both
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


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def average_templates(encoded: np.ndarray, templates: int) -> np.ndarray:
    """Sentence embeddings (templates * P, D), template by template -> unit embeddings of the P phrases."""
    return unit(unit(encoded).reshape(templates, -1, encoded.shape[1]).mean(0))


class TextEncoder:
    """The text side of one part: CLIP's `text`, or the crop labeller's."""

    def __init__(self, bundle: Bundle, part: str, templates: Sequence[str] | None = None) -> None:
        self._bundle, self._part = bundle, bundle.part(part)
        self._templates = list(templates or self._part.info["templates"])
        self._graph = next(name for name in self._part.graphs if name.endswith("text"))
        self._key = digest(self._part.info["model"], self._templates, self._part.graphs[self._graph].precision)
        self._memory: dict[str, np.ndarray] = {}
        self._lock = threading.Lock()

    def classes(self, lane: Lane, synonyms: Sequence[Sequence[str]]) -> np.ndarray:
        """Unit embeddings (C, D) of classes, each given as one or more phrases."""
        phrases = list(dict.fromkeys(phrase for each in synonyms for phrase in each))
        with self._lock:
            found = {phrase: self._memory[phrase] for phrase in phrases if phrase in self._memory}
        missing = [phrase for phrase in phrases if phrase not in found]
        if missing:
            found |= self._read(missing)
            new = sorted(phrase for phrase in missing if phrase not in found)
            for start in range(0, len(new), _BATCH):
                batch = new[start : start + _BATCH]
                encoded = dict(zip(batch, self.encode(lane, batch), strict=True))
                self._write(encoded)
                found |= encoded
            with self._lock:
                self._memory |= {phrase: found[phrase].copy() for phrase in missing[-_IN_MEMORY:]}
                for phrase in list(self._memory)[:-_IN_MEMORY]:
                    del self._memory[phrase]
        return unit(np.stack([sum(found[phrase] for phrase in each) for each in synonyms]))

    def encode(self, lane: Lane, phrases: Sequence[str]) -> np.ndarray:
        """Unit embeddings (P, D) of phrases, without the cache."""
        sentences, graph = self.tokenize(phrases), self._part.graphs[self._graph]
        plan = Plan((Step(self._graph),), tuple(graph.inputs), tuple(graph.outputs))
        encoded = np.empty((len(sentences), graph.outputs[plan.outputs[0]].shape[1]), np.float32)
        if "padding" in self._part.info:
            for index, sentence in enumerate(sentences):
                tokens = np.full(graph.inputs["tokens"].shape, self._part.info["padding"], np.int32)
                tokens[0, : len(sentence)] = sentence
                encoded[index] = lane.run(plan, tokens)[0]
        else:
            for each in pack(sentences):
                encoded[each.sentences] = lane.run(plan, *each.inputs)[0][each.ends]
        return average_templates(encoded, len(self._templates))

    def tokenize(self, phrases: Sequence[str]) -> list[list[int]]:
        """Every phrase in every template, template by template. Refuses a phrase that does not fit."""
        texts = [template.format(phrase) for template in self._templates for phrase in phrases]
        sentences = [self._tokenizer.encode(text).ids for text in texts]
        for index, sentence in enumerate(sentences):
            if len(sentence) > self._part.info["limit"]:
                raise PromptError(
                    f"The prompt {phrases[index % len(phrases)][:60]!r}... takes {len(sentence)} tokens with its "
                    f"template, and the limit is {self._part.info['limit']}. Shorten it."
                )
        return sentences

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._bundle, self._part)

    def _database(self) -> sqlite3.Connection:
        folder = cache_folder() / "text"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        database = sqlite3.connect(folder / f"{self._key}.sqlite")
        database.execute("CREATE TABLE IF NOT EXISTS phrases (key TEXT UNIQUE, embedding BLOB)")
        return database

    def _read(self, phrases: list[str]) -> dict[str, np.ndarray]:
        found = {}
        with suppress(OSError, sqlite3.Error), closing(self._database()) as database:
            for phrase in phrases:
                for (blob,) in database.execute("SELECT embedding FROM phrases WHERE key = ?", [digest(phrase)]):
                    found[phrase] = np.frombuffer(blob, np.float32)
        return found

    def _write(self, encoded: dict[str, np.ndarray]) -> None:
        """Prompts may be private, so only their digests are stored. A read-only disk just means no cache."""
        rows = [(digest(phrase), embedding.tobytes()) for phrase, embedding in encoded.items()]
        with suppress(OSError, sqlite3.Error), closing(self._database()) as database, database:
            database.executemany("INSERT OR IGNORE INTO phrases VALUES (?, ?)", rows)
            database.execute("DELETE FROM phrases WHERE rowid <= (SELECT max(rowid) FROM phrases) - ?", [_ON_DISK])


def load_tokenizer(bundle: Bundle, part: Part) -> Tokenizer:
    """A part's tokenizer, set never to truncate or pad, and to read a special token in a prompt as text."""
    tokenizer = Tokenizer.from_file(str(bundle.file(part, "tokenizer.json")))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    return tokenizer
