"""A bundle's folder: one manifest, and a subfolder of graphs for each part."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import msgspec

from runtime.bundle.digests import checksum
from runtime.bundle.manifest import BUNDLE_FORMAT, Graph, Manifest, Part, ScoreWeights
from runtime.bundle.migrations import migrated
from runtime.cache import default_bundle
from runtime.errors import BundleError

MANIFEST = "manifest.json"
_Settings = TypeVar("_Settings")


@dataclass(frozen=True)
class Bundle:
    """An opened bundle. Files are checked against their checksums when they are first asked for."""

    folder: Path
    manifest: Manifest
    _verified: set[Path] = field(default_factory=set, compare=False, repr=False)

    @classmethod
    def open(cls, folder: str | os.PathLike[str] | None = None) -> "Bundle":
        """Read a bundle of this format or an earlier one. The folder is left as it is."""
        folder = Path(folder).absolute() if folder else default_bundle()
        path = folder / MANIFEST
        if not path.is_file():
            raise BundleError(f"There is no bundle at {folder}. Build one with: {_command(folder)}")
        try:
            record = msgspec.json.decode(path.read_bytes())
            if record["format"] > BUNDLE_FORMAT:
                raise BundleError(f"The bundle at {folder} was built by a newer ovdet. Upgrade ovdet.")
            return cls(folder, msgspec.convert(migrated(record), Manifest))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise BundleError(f"{path} is damaged ({error!r}). Rebuild with: {_command(folder)}") from error

    def save(self) -> None:
        """Replace the manifest in one step, so that a reader sees the old bundle or the new one."""
        partial = self.folder / f"{MANIFEST}.partial"
        partial.write_bytes(msgspec.json.encode(self.manifest))
        partial.replace(self.folder / MANIFEST)

    @property
    def target(self) -> str:
        return self.manifest.target

    @property
    def parts(self) -> dict[str, Part]:
        return self.manifest.parts

    def build_command(self, options: str = "") -> str:
        """The command that rebuilds this bundle, for error messages."""
        return f"{_command(self.folder)} {options}".rstrip()

    def lacks(self, what: str, options: str = "") -> BundleError:
        """The error for something that a rebuild with `options` would add."""
        return BundleError(f"The bundle at {self.folder} has no {what}. Add it with: {self.build_command(options)}")

    def part(self, name: str) -> Part:
        if name not in self.parts:
            raise self.lacks(f"{name!r} part")
        return self.parts[name]

    def settings(self, part: str, kind: type[_Settings]) -> _Settings:
        if not isinstance(settings := self.part(part).settings, kind):
            raise self.lacks(f"{kind.__name__} in its {part!r} part", "--force")
        return settings

    def score_weights(self, name: str) -> ScoreWeights:
        if name not in self.manifest.score_weights:
            raise self.lacks(f"score weights named {name!r}")
        return self.manifest.score_weights[name]

    def part_of(self, graph: str) -> Part:
        for part in self.parts.values():
            if graph in part.graphs:
                return part
        raise self.lacks(f"graph {graph!r}")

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

    def is_whole(self, part: Part) -> bool:
        try:
            for name in part.checksums:
                self.file(part, name)
        except BundleError:
            return False
        return True

    def graph_file(self, graph: str, suffix: str = ".onnx") -> Path:
        part = self.part_of(graph)
        if suffix == ".onnx":
            for weights in part.graphs[graph].weights:
                self.file(part, weights)
        return self.file(part, graph + suffix)


def _command(folder: Path) -> str:
    return "ovdet build" if folder == default_bundle() else f'ovdet build --out "{folder}"'
