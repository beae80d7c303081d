"""The stored form of the models: the manifest, its migrations and the probes."""

from runtime.bundle.manifest import MANIFEST, Bundle, Graph, Part, Port, checksum, digest

__all__ = ["MANIFEST", "Bundle", "Graph", "Part", "Port", "checksum", "digest"]
