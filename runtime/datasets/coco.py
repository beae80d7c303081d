"""Reads a labelled image folder in COCO format."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runtime.errors import InputError


@dataclass(frozen=True)
class LabelledImage:
    """One image and its true boxes."""

    id: int
    path: Path
    boxes: np.ndarray  # (N, 4) float32, x1 y1 x2 y2 in the image's pixels
    class_ids: np.ndarray  # (N,) int64, positions in CocoSet.classes
    crowd: np.ndarray  # (N,) bool
    source: str  # the optional `source` field of the image's record


@dataclass(frozen=True)
class CocoSet:
    """A folder that holds `images/` and a COCO-format label file."""

    images: list[LabelledImage]
    classes: dict[str, list[str]]  # name -> synonyms, in the label file's order
    labels: dict[str, Any]  # the label file as read

    @property
    def federated(self) -> bool:
        """Whether the labels are LVIS's kind, which say for each image which classes were checked."""
        return "neg_category_ids" in self.labels["images"][0]

    @classmethod
    def read(cls, folder: Path, labels: str | Path = "instances.json") -> "CocoSet":
        """Read `labels`, a path that is absolute or relative to `folder`."""
        path = folder / labels
        try:
            content = json.loads(path.read_bytes())
            return cls(_images(folder, content), _classes(content), content)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"Cannot read {path} as COCO-format labels ({type(error).__name__}: {error}). "
                "Give a folder with images/ and a JSON file that lists images, annotations and categories."
            ) from error


def _classes(content: dict[str, Any]) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {}
    for category in content["categories"]:
        name = category["name"]
        key = f"{name} #{category['id']}" if name in classes else name  # ImageNet has two cranes
        classes[key] = category.get("synonyms") or [name]
    return classes


def _images(folder: Path, content: dict[str, Any]) -> list[LabelledImage]:
    position = {category["id"]: index for index, category in enumerate(content["categories"])}
    by_image = defaultdict(list)
    for annotation in content["annotations"]:
        by_image[annotation["image_id"]].append(annotation)
    images = []
    for record in content["images"]:
        found = by_image[record["id"]]
        boxes = np.array([each["bbox"] for each in found], np.float32).reshape(len(found), 4)
        boxes[:, 2:] += boxes[:, :2]
        # LVIS v1 records have a URL in place of a file name.
        name = record["file_name"] if "file_name" in record else record["coco_url"].rsplit("/", 1)[-1]
        images.append(
            LabelledImage(
                id=record["id"],
                path=folder / "images" / name,
                boxes=boxes,
                class_ids=np.array([position[each["category_id"]] for each in found], np.int64),
                crowd=np.array([each.get("iscrowd", 0) for each in found], bool),
                source=record.get("source", ""),
            )
        )
    return images


def xywh(box: Sequence[float]) -> list[float]:
    """x1 y1 x2 y2 -> COCO's x, y, width, height."""
    return [round(each, 2) for each in (box[0], box[1], box[2] - box[0], box[3] - box[1])]
