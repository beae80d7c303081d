"""The stored form of the models: the manifest, its migrations and the probes. `export` writes it."""

from runtime.bundle.bundle import MANIFEST, Bundle
from runtime.bundle.digests import checksum, digest
from runtime.bundle.manifest import Graph, Manifest, Part, Port, ScoreWeights

__all__ = ["MANIFEST", "Bundle", "Graph", "Manifest", "Part", "Port", "ScoreWeights", "checksum", "digest"]
