"""The TensorRT engines of a part: those that its build made, and a set for each GPU that it was compiled on.

A compiled set has a record of its own in the part's folder, so the manifest never changes, and copies of one bundle
that were compiled on different machines can be copied over each other.
"""

from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from runtime.bundle.bundle import Bundle
from runtime.bundle.digests import digest
from runtime.bundle.manifest import Part


class _Record(Struct):
    versions: dict[str, str]
    checksums: dict[str, str]


def engine_sets(bundle: Bundle, part: Part) -> list[Part]:
    """The part as it is with each set of its engines. Its `versions` say what the set was made for."""
    found = []
    for file in sorted((bundle.folder / part.folder).glob("engines.*.json")):
        with suppress(OSError, ValueError):  # compiling again replaces a damaged record
            record = msgspec.json.decode(file.read_bytes(), type=_Record)
            found.append(replace(part, versions=record.versions, checksums=part.checksums | record.checksums))
    return found + [part] * any(name.endswith(".engine") for name in part.checksums)


def fitting_set(bundle: Bundle, part: Part, target: str, version: str, gpu: str) -> Part | None:
    """The set that this library can load on this GPU. TensorRT-RTX's engines are portable, and name none."""
    for each in engine_sets(bundle, part):
        if each.versions.get(target) == version and each.versions.get("gpu", gpu) == gpu:
            return each
    return None


def new_set(part: Part, versions: dict[str, str]) -> Part:
    """A set for `versions` that has no engines yet."""
    return replace(part, versions=versions | {"set": digest(versions)[:8]}, checksums=dict(part.checksums))


def engine_name(engines: Part, graph: str) -> str:
    return f"{graph}.{engines.versions['set']}.engine" if "set" in engines.versions else f"{graph}.engine"


def record_file(bundle: Bundle, engines: Part) -> Path:
    return bundle.folder / engines.folder / f"engines.{engines.versions['set']}.json"


def save_set(bundle: Bundle, engines: Part) -> None:
    """Make a compiled set part of the bundle."""
    names = [engine_name(engines, graph) for graph in engines.graphs]
    record = _Record(engines.versions, {name: engines.checksums[name] for name in names})
    record_file(bundle, engines).write_bytes(msgspec.json.encode(record))
