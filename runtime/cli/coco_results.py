"""COCO results, made from the JSON Lines ones."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

import numpy as np

from runtime.cli.journal import Journal, Record
from runtime.cli.sources import Source
from runtime.datasets.coco import CocoSet, LabelledImage, stated_size, xywh
from runtime.errors import InputError
from runtime.media.writing import replacing


class CocoResults:
    """With `labels`, ids are the label file's. Without, a class's is its position. No two images share an id."""

    def __init__(self, path: Path, sources: list[Source], labels: CocoSet | None) -> None:
        self._path, self._labels = path, labels
        self._names = [source.name for source in sources]
        self._listed = _match(self._names, labels) if labels else {}

    def write(self, journal: Journal) -> None:
        ids = self._image_ids(list(dict.fromkeys(map(_image_name, journal.records()))))
        sizes = {each["id"]: stated_size(each) for each in self._labels.labels["images"]} if self._labels else {}
        with replacing(self._path) as file:
            separator = b""
            file.write(b"[")
            for record in journal.records():
                image_id = ids[_image_name(record)]
                for result in self._results(record, image_id, sizes.get(image_id)):
                    file.write(separator + json.dumps(result).encode())
                    separator = b",\n"
            file.write(b"]\n")

    def _results(self, record: Record, image_id: int | str, size: tuple[float, float] | None) -> Iterator[Record]:
        """Boxes are scaled to the `size` that the labels state, since they will be compared with those labels."""
        scale = np.tile(np.divide(size, (record["width"], record["height"])), 2) if size else np.ones(4)
        for each in record["detections"]:
            category = self._labels.labels["categories"][each["class_id"]]["id"] if self._labels else each["class_id"]
            result = {"image_id": image_id, "file_name": _image_name(record), "category_id": category}
            result |= {"label": each["label"], "bbox": xywh((each["box"] * scale).tolist()), "score": each["score"]}
            yield result | ({"segmentation": each["mask"]} if "mask" in each else {})

    def _image_ids(self, names: list[str]) -> dict[str, int | str]:
        if not self._labels:
            stems = {name: "" if "#" in Path(name).suffix else Path(name).stem for name in [*self._names, *names]}
            numbers = {name: int(stem) for name, stem in stems.items() if stem.isdecimal()}
            return {name: numbers[name] if len(set(numbers.values())) == len(stems) else name for name in names}
        earlier = set(names) - set(self._names)  # a resumed file may hold other sources' results too
        listed = _match([*self._names, *sorted(earlier)], self._labels) if earlier else self._listed
        if unlisted := [name for name in names if name not in listed]:
            message = "%d images, such as %r, are not in the label file. They get ids that it does not use."
            logging.getLogger("ovdet").warning(message, len(unlisted), unlisted[0])
        numbered = [image.id for image in self._labels.images if isinstance(image.id, int)]
        ids = {name: image.id for name, image in listed.items()}
        for number, name in enumerate(unlisted, max(numbered, default=0) + 1):
            ids[name] = number if numbered else f"unlisted {name}"
        return ids


def _image_name(record: Record) -> str:
    return f"{record['source']}#{record['frame']}" if "frame" in record else record["source"]


def _match(names: list[str], labels: CocoSet) -> dict[str, LabelledImage]:
    """The labelled image that each file is: that very file, or else the one whose path ends most like its own."""
    by_path = {image.path.resolve(): image for image in labels.images}
    matched = {name: image for name in names if (image := by_path.pop(Path(name).resolve(), None))}
    namesakes = defaultdict(list)
    for image in by_path.values():
        namesakes[image.path.name].append(image)
    pairs = [
        (_shared_ending(Path(name).absolute(), image.path), name, image)
        for name in names
        if name not in matched and Path(name).is_file()
        for image in namesakes[Path(name).name]
        if not image.path.exists() or image.path.stat().st_size == Path(name).stat().st_size
    ]
    claims: dict[tuple[str, object], int] = {}  # for each name and image that is paired, how well
    for shared, name, image in sorted(pairs, key=lambda pair: -pair[0]):
        rivals = [claims[key] for key in (("name", name), ("image", image.id)) if key in claims]
        if not rivals:
            matched[name], claims["name", name], claims["image", image.id] = image, shared, shared
        elif max(rivals) == shared:
            raise InputError(
                f"It is not clear which image in the label file {name} is: several have that name. "
                "Put the label file beside the photos, or write their folders in its file names."
            )
    return matched


def _shared_ending(first: Path, second: Path) -> int:
    parts = zip(reversed(first.parts), reversed(second.parts), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], parts)))
