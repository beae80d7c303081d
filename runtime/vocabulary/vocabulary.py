"""Encoded classes, ready to be looked for, and their file format."""

import json
import os
import zipfile
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from runtime.errors import PromptError
from runtime.vocabulary.heads import Heads
from runtime.vocabulary.prompts import clean

VOCABULARY_FORMAT = 2
_T = TypeVar("_T")
_EMBEDDINGS = ("text_embeddings", "example_embeddings")


@dataclass(frozen=True, eq=False, repr=False)
class Vocabulary:
    """Made by `Engine.vocabulary` or `Engine.fit`. Any Engine can use it, from any thread.

    `names` is the caller's list, which class ids index. The other fields have a row for each of the C distinct
    classes: a repeated class is reported under its first name. Embeddings (C, D) are kept under the digest of the
    model that made them, with a row of zeros where that model had nothing to encode. An Engine adds the text
    embeddings that its own models lack. A class that was fitted to photos or examples has a head, and may have no
    phrases. Only a preset without the open detector makes example embeddings.
    """

    names: tuple[str, ...]
    ids: np.ndarray  # (C,) each row's position in `names`
    phrases: tuple[tuple[str, ...], ...]
    text_embeddings: dict[str, np.ndarray] = field(default_factory=dict)
    example_embeddings: dict[str, np.ndarray] = field(default_factory=dict)
    heads: Heads | None = None
    built_in: bool = False  # it stands for a call without prompts, where each object gets one label
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        shown = ", ".join(map(repr, self.names[:5])) + (", ..." if len(self) > 5 else "")
        return f"Vocabulary({len(self)} classes: {shown})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_derived": {}}

    @property
    def has_examples(self) -> np.ndarray:
        """(C,) bool: the class has an example embedding."""
        shown = [each.any(1) for each in self.example_embeddings.values()]
        return np.any([np.zeros(len(self.ids), bool), *shown], 0)

    def extended(self, phrases: Sequence[str]) -> "Vocabulary":
        """A copy with one more class for each phrase. Its text embeddings do not have their rows yet."""
        ids = np.concatenate([self.ids, len(self.names) + np.arange(len(phrases))])
        examples = {model: np.pad(each, ((0, len(phrases)), (0, 0))) for model, each in self.example_embeddings.items()}
        more = tuple((each,) for each in phrases)
        names = (*self.names, *phrases)
        return Vocabulary(names, ids, self.phrases + more, dict(self.text_embeddings), examples, self.heads)

    @classmethod
    def joined(cls, parts: Sequence["Vocabulary"]) -> "Vocabulary":
        """All the parts' names, in order. Where several parts have a name, the first with a head gives the class."""
        starts = np.cumsum([0, *map(len, parts)])
        names = tuple(name for part in parts for name in part.names)
        rows = [(number, row) for number, part in enumerate(parts) for row in range(len(part.ids))]
        fitted = {(number, row) for number, part in enumerate(parts) if part.heads for row in part.heads.rows.tolist()}
        keys = {(number, row): clean(parts[number].names[parts[number].ids[row]]) for number, row in rows}
        owners = {keys[each]: each[0] for each in sorted(rows, key=lambda each: (each in fitted, -each[0]))}
        kept = {each: place for place, each in enumerate(each for each in rows if owners[keys[each]] == each[0])}
        examples: dict[str, np.ndarray] = {}
        for (number, row), place in kept.items():
            for model, each in parts[number].example_embeddings.items():
                examples.setdefault(model, np.zeros((len(kept), each.shape[1]), np.float32))[place] = each[row]
        heads = []
        for number, own in enumerate(part.heads for part in parts):
            if own:
                places = np.array([kept.get((number, row), -1) for row in own.rows.tolist()])
                heads.append(own._replace(rows=places).take(places >= 0))
        if len({each.weights.shape[2] for each in heads}) > 1:
            raise PromptError("These vocabularies were fitted for different models. Fit them with one bundle.")
        ids = np.array([starts[number] + parts[number].ids[row] for number, row in kept])
        phrases = tuple(parts[number].phrases[row] for number, row in kept)
        return cls(names, ids, phrases, {}, examples, Heads.concatenate(heads))

    def named(self, name: str, complaint: str) -> np.ndarray:
        """Which of `names` (N,) are `name`, however it is spelled. With none, the error starts with `complaint`."""
        chosen = self.derived("names", lambda: np.array(list(map(clean, self.names)))) == clean(name)
        if not chosen.any():
            raise PromptError(f"{complaint} {name!r}, which is not one of the prompts.")
        return chosen

    def derived(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """What a stage computes from this vocabulary, made once for each key."""
        if key not in self._derived:
            self._derived.setdefault(key, make())
        return self._derived[key]

    def save(self, path: str | os.PathLike[str]) -> None:
        header = {"format": VOCABULARY_FORMAT, "names": self.names, "phrases": self.phrases}
        arrays = {f"{kind}.{model}": each for kind in _EMBEDDINGS for model, each in getattr(self, kind).copy().items()}
        arrays |= {f"heads.{name}": each for name, each in (self.heads._asdict() if self.heads else {}).items()}
        partial = Path(f"{os.fspath(path)}.partial")
        with partial.open("wb") as file:
            np.savez(file, header=json.dumps(header).encode(), ids=self.ids, **arrays)
        partial.replace(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Vocabulary":
        try:
            with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
                header = json.loads(stored["header"].item())
                if header["format"] <= VOCABULARY_FORMAT:
                    arrays = _from_format_1(header, stored) if header["format"] == 1 else dict(stored)
                    embeddings = [_by_model(arrays, kind) for kind in _EMBEDDINGS]
                    heads = (
                        Heads(*(arrays[f"heads.{name}"] for name in Heads._fields)) if "heads.rows" in arrays else None
                    )
                    phrases = tuple(map(tuple, header["phrases"]))
                    return cls(tuple(header["names"]), stored["ids"], phrases, embeddings[0], embeddings[1], heads)
        except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
            raise PromptError(f"Cannot load {path} as a vocabulary ({error}). Save it again.") from error
        raise PromptError(f"{path} was saved by a newer ovdet. Upgrade ovdet to load it.")


def _by_model(arrays: Mapping[str, np.ndarray], kind: str) -> dict[str, np.ndarray]:
    return {name.partition(".")[2]: each for name, each in arrays.items() if name.startswith(kind) and len(each)}


def _from_format_1(header: dict[str, Any], stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Format 1 held the embeddings of one model."""
    return {f"{kind}.{header['model']}": stored[old] for kind, old in zip(_EMBEDDINGS, ("words", "looks"), strict=True)}
