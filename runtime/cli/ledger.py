"""Remembers which files of a folder ovdet wrote, since a label file has no place for a mark."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from runtime.media.writing import replacing


class Ledger:
    """A hidden file with a line for each file. The line is written first, so an interruption leaves none unknown."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.path = folder, folder / ".ovdet-files"
        self._entries: dict[tuple[str, str], str] = {}  # a file's name and checksum -> what it was made from
        self._checksums: dict[str, str] = {}
        for line in self.path.read_bytes().splitlines() if self.path.is_file() else ():
            with suppress(ValueError, TypeError):  # a line that was cut short
                name, checksum, origin = json.loads(line)
                self._entries[name, checksum] = origin

    def origin(self, name: str) -> str | None:
        """What the file was made from, or None if ovdet did not write it or it has been changed since."""
        if name not in self._checksums and self._entries and (self._folder / name).is_file():
            self._checksums[name] = _checksum((self._folder / name).read_bytes())
        return self._entries.get((name, self._checksums.get(name, "")))

    def write(self, name: str, content: bytes, origin: str = "") -> None:
        path, checksum = self._folder / name, _checksum(content)
        if self.origin(name) != origin or self._checksums[name] != checksum:
            self._folder.mkdir(parents=True, exist_ok=True)
            with self.path.open("a") as file:
                file.write(f"\n{json.dumps([name, checksum, origin])}")
            if path.is_symlink():  # the file that it leads to is not ours to replace
                path.unlink()
            with replacing(path) as written:
                written.write(content)
            self._entries[name, checksum], self._checksums[name] = origin, checksum


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
