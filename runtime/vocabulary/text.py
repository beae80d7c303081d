"""Text -> embeddings, averaged over templates and synonyms (SAEG), with a cache in memory and on disk."""

import sqlite3
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import cached_property

import numpy as np
from cachetools import LRUCache
from tokenizers import Tokenizer

from runtime.backends.contract import Lane, Plan, Step
from runtime.bundle import Bundle, Part, digest
from runtime.bundle.settings import TextSettings
from runtime.cache import cache_folder
from runtime.vocabulary.language import other_script
from runtime.vocabulary.packing import pack

_IN_MEMORY, _ON_DISK = 4096, 50_000  # phrases
_BATCH = 512
_END_TOKENS = 3  # the most that a tokenizer adds around a text


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def average_templates(encoded: np.ndarray, templates: int) -> np.ndarray:
    """Sentence embeddings (templates * P, D), template by template -> unit embeddings of the P phrases."""
    return unit(unit(encoded).reshape(templates, -1, encoded.shape[1]).mean(0))


class TextEncoder:
    """The text tower of one part. `templates` replaces the part's own."""

    def __init__(self, bundle: Bundle, part: str, templates: Sequence[str] = ()) -> None:
        self._bundle, self._part = bundle, bundle.part(part)
        self.tower = bundle.settings(part, TextSettings).text
        self._templates = list(templates or self.tower.templates)
        self._graph = self._part.graphs[self.tower.graph]
        self._key = digest(self.tower.model, self._templates, self._graph.precision)
        self._memory: LRUCache[str, np.ndarray] = LRUCache(_IN_MEMORY)
        self._lock = threading.Lock()

    def reads(self, phrase: str) -> bool:
        """Whether the phrase is in a script that the tower knows, and within its token limit in every template."""
        if self.tower.latin_only and other_script(phrase):
            return False
        texts = [template.format(phrase) for template in self._templates]
        # No tokenizer makes more than one token of a byte, so most phrases need not be tokenized.
        long = [text for text in texts if len(text.encode()) + _END_TOKENS > self.tower.limit]
        return all(len(self._tokenizer.encode(text)) <= self.tower.limit for text in long)

    def classes(self, lane: Lane, synonyms: Sequence[Sequence[str]]) -> np.ndarray:
        """Unit embeddings (C, D) of classes, each given as phrases that it reads. A class with none gets zeros."""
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
                self._memory.update({phrase: found[phrase].copy() for phrase in missing[-_IN_MEMORY:]})
        nothing = np.zeros(self._width, np.float32)
        return unit(np.stack([sum((found[phrase] for phrase in each), nothing) for each in synonyms]))

    def encode(self, lane: Lane, phrases: Sequence[str]) -> np.ndarray:
        """Unit embeddings (P, D) of phrases, without the cache."""
        texts = [template.format(phrase) for template in self._templates for phrase in phrases]
        sentences = [self._tokenizer.encode(text).ids for text in texts]
        plan = Plan((Step(self.tower.graph),), tuple(self._graph.inputs), tuple(self._graph.outputs))
        encoded = np.empty((len(sentences), self._width), np.float32)
        if self.tower.padding is None:
            for each in pack(sentences):
                encoded[each.sentences] = lane.run(plan, *each.inputs)[0][each.ends]
        else:
            for index, sentence in enumerate(sentences):
                tokens = np.full(self._graph.inputs["tokens"].shape, self.tower.padding, np.int32)
                tokens[0, : len(sentence)] = sentence
                encoded[index] = lane.run(plan, tokens)[0]
        return average_templates(encoded, len(self._templates))

    @property
    def _width(self) -> int:
        (output,) = self._graph.outputs.values()
        return output.shape[1]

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
