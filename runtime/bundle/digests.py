"""Names that change when the content does."""

import hashlib
from pathlib import Path


def checksum(path: Path) -> str:
    """The SHA-256 of a file."""
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hashed.update(block)
    return hashed.hexdigest()


def digest(*values: object) -> str:
    """A short stable name for `values`, by their reprs."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
