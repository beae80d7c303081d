"""The result files of `ovdet detect`: JSON Lines, which a run can resume from, and COCO results made from them."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from runtime.datasets.coco import CocoSet, xywh
from runtime.errors import InputError

STANDARD_OUTPUT = Path("-")


class Journal:
    """One line for each image or frame, flushed as it is written. `run` names the settings that made it."""

    def __init__(self, path: Path, run: str, *, resume: bool, overwrite: bool) -> None:
        self.path, self._run = path, run
        self.done: set[tuple[str, int | None]] = set()
        self._file: BinaryIO = sys.stdout.buffer
        if path == STANDARD_OUTPUT:
            return
        kept = 0
        if path.is_file() and path.stat().st_size and not overwrite:
            if not resume:
                raise InputError(f"{path} already has results. Add --resume to go on, or --overwrite to start again.")
            for record, kept in self._read():  # noqa: B007
                self.done.add((record["source"], record.get("frame")))
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("ab")
        if path.is_file():
            self._file.truncate(kept)

    def _read(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Each record and where it ends. A last line that was cut short is passed over."""
        with self.path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n") and b'{"source"'.startswith(line[:9]):
                    return
                if f'"run": "{self._run}"'.encode() not in line:
                    raise InputError(
                        f"{self.path} was not written with these prompts and settings, so it cannot be resumed. "
                        "Use the first run's options, or --overwrite."
                    )
                yield json.loads(line), file.tell()

    def write(self, source: str, frame: int | None, found: dict[str, Any]) -> None:
        if (source, frame) not in self.done:
            record = {"source": source} | ({} if frame is None else {"frame": frame}) | found | {"run": self._run}
            self._file.write(json.dumps(record).encode() + b"\n")
            self._file.flush()

    def close(self) -> None:
        if self.path != STANDARD_OUTPUT:
            self._file.close()

    def write_coco(self, path: Path, labels: CocoSet | None) -> None:
        """Ids come from `labels`. Without it, an image's is its numeric name or its path, and a class's its index."""
        image_ids = {image.path.name: image.id for image in labels.images} if labels else {}
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w") as file:
            separator = ""
            file.write("[")
            for record, _ in self._read():
                source = Path(record["source"])
                image_id = image_ids.get(source.name, int(source.stem) if source.stem.isdecimal() else str(source))
                if "frame" in record:
                    image_id = f"{record['source']}#{record['frame']}"
                for each in record["detections"]:
                    category = labels.labels["categories"][each["class_id"]]["id"] if labels else each["class_id"]
                    result = {"image_id": image_id, "category_id": category, "label": each["label"]}
                    result |= {"bbox": xywh(each["box"]), "score": each["score"]}
                    file.write(
                        separator + json.dumps(result | ({"segmentation": each["mask"]} if "mask" in each else {}))
                    )
                    separator = ",\n"
            file.write("]\n")
