"""The bundle format: one manifest, and a folder of graphs for each part. `export` writes it."""

import hashlib
import json
import math
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runtime.cache import default_bundle
from runtime.errors import BundleError

BUNDLE_FORMAT = 1
MANIFEST = "manifest.json"

# How to add each part that a bundle may lack.
_BUILD_OPTIONS = {"detector": "--preset balanced", "crops": "--preset accurate", "sam": "--masks"}


class Port(NamedTuple):
    """An input or output of a graph."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Graph:
    """A network with fixed shapes. Its files are `<name>.onnx`, `.weights`, `.probe.npz` and `.engine`."""

    precision: str  # fp32, fp16, int8, or bf16: an fp32 file that may run in bf16
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    ranked: tuple[tuple[str, ...], ...]  # groups of outputs with a row per box, in an order that rounding can change
    tolerance: float  # the largest probe error that counts as right


@dataclass(frozen=True)
class Part:
    """What was exported from one checkpoint."""

    folder: str
    recipe: str  # a digest of everything that went into the part
    checkpoint: str
    revision: str
    info: dict[str, Any]
    graphs: dict[str, Graph]
    checksums: dict[str, str]  # file name -> SHA-256
    versions: dict[str, str]  # of the libraries, and for engines the GPU, that it was built with

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "Part":
        def ports(records: dict[str, Any]) -> dict[str, Port]:
            return {name: Port(tuple(shape), dtype) for name, (shape, dtype) in records.items()}

        graphs = {
            name: Graph(
                each["precision"],
                ports(each["inputs"]),
                ports(each["outputs"]),
                tuple(map(tuple, each["ranked"])),
                each["tolerance"],
            )
            for name, each in record["graphs"].items()
        }
        return replace(cls(**record), graphs=graphs)


@dataclass(frozen=True)
class Bundle:
    """An opened bundle. Files are checked against their checksums when they are first asked for."""

    folder: Path
    target: str
    parts: dict[str, Part]
    _verified: set[Path] = field(default_factory=set, compare=False, repr=False)

    @classmethod
    def open(cls, folder: str | os.PathLike[str] | None = None) -> "Bundle":
        folder = Path(folder).absolute() if folder else default_bundle()
        path = folder / MANIFEST
        if not path.is_file():
            raise BundleError(f"There is no bundle at {folder}. Build one with: {_command(folder)}")
        try:
            record = json.loads(path.read_bytes())
            if record["format"] > BUNDLE_FORMAT:
                raise BundleError(f"The bundle at {folder} was built by a newer ovdet. Upgrade ovdet.")
            parts = {name: Part.from_json(each) for name, each in record["parts"].items()}
            return cls(folder, record["target"], parts)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise BundleError(f"{path} is damaged ({error!r}). Rebuild with: {_command(folder)}") from error

    def save(self) -> None:
        """Replace the manifest in one step, so that a reader sees the old bundle or the new one."""
        parts = {name: asdict(part) for name, part in self.parts.items()}
        partial = self.folder / f"{MANIFEST}.partial"
        partial.write_text(json.dumps({"format": BUNDLE_FORMAT, "target": self.target, "parts": parts}))
        partial.replace(self.folder / MANIFEST)

    def build_command(self, options: str = "") -> str:
        """The command that rebuilds this bundle, for error messages."""
        return f"{_command(self.folder)} {options}".rstrip()

    def part(self, name: str) -> Part:
        if name not in self.parts:
            raise BundleError(
                f"The bundle at {self.folder} has no {name!r} part, which this preset or option needs. "
                f"Add it with: {self.build_command(_BUILD_OPTIONS.get(name, ''))}"
            )
        return self.parts[name]

    def part_of(self, graph: str) -> Part:
        for part in self.parts.values():
            if graph in part.graphs:
                return part
        raise BundleError(f"The bundle has no graph {graph!r}. Rebuild with: {self.build_command()}")

    def graph(self, name: str) -> Graph:
        return self.part_of(name).graphs[name]

    def file(self, part: Part, name: str) -> Path:
        """The path of one of a part's files, which is known to be whole."""
        path = self.folder / part.folder / name
        if path not in self._verified:
            try:
                problem = "" if checksum(path) == part.checksums.get(name) else "its checksum is wrong"
            except OSError as error:
                problem = str(error.strerror)
            if problem:
                raise BundleError(f"{path} is damaged: {problem}. Rebuild with: {self.build_command()}")
            self._verified.add(path)
        return path

    def graph_file(self, graph: str, suffix: str = ".onnx") -> Path:
        part = self.part_of(graph)
        if suffix == ".onnx":
            self.file(part, f"{graph}.weights")
        return self.file(part, graph + suffix)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*values: object) -> str:
    """A short stable name for `values`, by their reprs."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def _command(folder: Path) -> str:
    return "ovdet build" if folder == default_bundle() else f'ovdet build --out "{folder}"'
