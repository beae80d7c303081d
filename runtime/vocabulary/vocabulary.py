"""Encoded classes, ready to be looked for, and their file format."""

import json
import os
import zipfile
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from runtime.errors import PromptError

VOCABULARY_FORMAT = 1
_T = TypeVar("_T")


@dataclass(frozen=True, eq=False, repr=False)
class Vocabulary:
    """Made by `Engine.vocabulary`. Any Engine with the same CLIP weights can use it, from any thread.

    `names` is the caller's list, which class ids index. The other fields have a row for each of the C
    distinct classes: a repeated class is reported under its first name.
    """

    names: tuple[str, ...]
    ids: np.ndarray  # (C,) each row's position in `names`
    phrases: tuple[tuple[str, ...], ...]
    words: np.ndarray  # (C, D) the phrases' embedding; zero for a class without text
    looks: np.ndarray  # (C, D) the examples' mean region embedding, or (0, D) if no class has examples
    model: str  # a digest of the CLIP weights
    _derived: dict[Hashable, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        shown = ", ".join(map(repr, self.names[:5])) + (", ..." if len(self) > 5 else "")
        return f"Vocabulary({len(self)} classes: {shown})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_derived": {}}

    def derived(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """What a stage computes from this vocabulary, made once for each key."""
        if key not in self._derived:
            self._derived.setdefault(key, make())
        return self._derived[key]

    def save(self, path: str | os.PathLike[str]) -> None:
        header = {"format": VOCABULARY_FORMAT, "model": self.model, "names": self.names, "phrases": self.phrases}
        partial = Path(f"{os.fspath(path)}.partial")
        with partial.open("wb") as file:
            np.savez(file, header=json.dumps(header).encode(), ids=self.ids, words=self.words, looks=self.looks)
        partial.replace(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Vocabulary":
        try:
            with Path(path).open("rb") as file, np.lib.npyio.NpzFile(file) as stored:
                header = json.loads(stored["header"].item())
                if header["format"] <= VOCABULARY_FORMAT:
                    phrases = tuple(map(tuple, header["phrases"]))
                    names, model = tuple(header["names"]), header["model"]
                    return cls(names, stored["ids"], phrases, stored["words"], stored["looks"], model)
        except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
            raise PromptError(f"Cannot load {path} as a vocabulary ({error}). Save it again.") from error
        raise PromptError(f"{path} was saved by a newer ovdet. Upgrade ovdet to load it.")
