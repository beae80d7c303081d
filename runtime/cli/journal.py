"""The JSON Lines results of `ovdet detect`, which a run can resume from."""

import json
import logging
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from runtime.cli.sources import Source
from runtime.errors import InputError
from runtime.media.writing import replacing

STANDARD_OUTPUT = Path("-")
Record = dict[str, Any]


def has_results(path: Path | None) -> bool:
    return path is not None and path != STANDARD_OUTPUT and path.is_file() and path.stat().st_size > 0


class Journal:
    """One line for each image or frame, flushed as it is written. `run` names the settings that made it.

    What the file held before stays there until the first new result.
    """

    def __init__(self, path: Path, run: str) -> None:
        self.path, self._run = path, run
        self.done: defaultdict[str, set[int | None]] = defaultdict(set)  # by source, its frames or None for a photo
        self.started = False  # whether the file holds this run's results
        self._file: BinaryIO | None = sys.stdout.buffer if path == STANDARD_OUTPUT else None

    def resume(self, sources: list[Source]) -> None:
        """Keep the earlier results under their sources' present names, but not those of a file that has changed."""
        owners = _owners({record["input"]: record["source"] for record in self.records()}, sources)
        stale = {key for key, source in owners.items() if _key(source).split("-")[1] != key.split("-")[1]}
        with replacing(self.path) as file:
            for record in self.records():
                if record["input"] in stale:
                    continue
                if source := owners.get(record["input"]):
                    record |= {"source": source.name, "input": _key(source)}
                    self.done[source.name].add(record.get("frame"))
                file.write(_line(record))
        for key in stale:
            logging.getLogger("ovdet").warning("%r has changed, so it is searched again.", owners[key].name)
        self.started = True

    def records(self) -> Iterator[Record]:
        """What is in the file. A last line that was cut short is passed over."""
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n") and b'{"source"'.startswith(line[:9]):
                    return
                if f'"run": "{self._run}"'.encode() not in line:
                    raise InputError(
                        f"{self.path} was not written with this bundle, these classes and these settings, so it "
                        "cannot be resumed. Use the first run's options, or --overwrite."
                    )
                try:
                    yield json.loads(line)
                except ValueError as error:
                    raise InputError(f"Line {number} of {self.path} is damaged. Delete that line.") from error

    def write(self, source: Source, found: Record) -> None:
        if found.get("frame") in self.done[source.name]:
            return
        if self._file is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("ab" if self.started else "wb")
            self.started = True
        self._file.write(_line({"source": source.name} | found | {"input": _key(source), "run": self._run}))
        self._file.flush()

    def close(self) -> None:
        if self._file and self.path != STANDARD_OUTPUT:
            self._file.close()


def _line(record: Record) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _key(source: Source) -> str:
    return f"{source.place}-{source.content}"


def _owners(keys: dict[str, str], sources: list[Source]) -> dict[str, Source]:
    """The source that each earlier key stands for: the one in its place, or else a moved file with its content."""
    free = {source.place: source for source in sources if not source.problem}
    owners = {key: free.pop(place) for key in keys if (place := key.split("-")[0]) in free}
    if len(owners) < len(keys):
        by_content = defaultdict(list)
        for source in reversed(free.values()):
            by_content[source.content].append(source)
        for key, name in keys.items():
            if key not in owners and not Path(name).exists() and (same := by_content[key.split("-")[1]]):
                owners[key] = same.pop()
    return owners
