"""Reads a labelled image folder in COCO format."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runtime.datasets.layout import DEFAULT_LABELS, find_label_file, find_photos
from runtime.errors import InputError
from runtime.media.images import image_size

Record = dict[str, Any]
OVERHANG = 1.1  # how far past the stated size a carelessly drawn box may reach


@dataclass(frozen=True)
class LabelledImage:
    """One image and its true boxes."""

    id: int | str
    path: Path
    boxes: np.ndarray  # (N, 4) float32, x1 y1 x2 y2 in the image's pixels
    class_ids: np.ndarray  # (N,) int64, positions in CocoSet.classes
    crowd: np.ndarray  # (N,) bool
    source: str  # the optional `source` field of the image's record


@dataclass(frozen=True)
class CocoSet:
    """Photos and their COCO-format label file."""

    images: list[LabelledImage]
    classes: dict[str, list[str]]  # name -> synonyms, in the label file's order
    labels: Record  # the label file, with values of the right type and without placeholder categories

    @property
    def federated(self) -> bool:
        """Whether the labels are LVIS's kind, which say for each image which classes were checked."""
        return any("neg_category_ids" in record for record in self.labels["images"])

    @classmethod
    def read(cls, folder: Path, labels: str | Path = DEFAULT_LABELS, *, rescale: bool = True) -> "CocoSet":
        """Read `labels`, a path that is absolute or relative to `folder`.

        With `rescale`, boxes that were drawn on a photo of another size are scaled to the photo that is there.
        """
        path = find_label_file(folder, labels)
        try:
            content = _tidied(json.loads(path.read_bytes()))
            # LVIS v1 records have a URL in place of a file name.
            names = [each.get("file_name") or each["coco_url"].rsplit("/", 1)[-1] for each in content["images"]]
            return cls.of(content, find_photos(folder, path, names), rescale=rescale)
        except InputError as error:
            raise InputError(f"Cannot use {path}: {error}") from error
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"Cannot read {path} as COCO-format labels ({type(error).__name__}: {error}). "
                "Give a folder with the photos and a JSON file that lists images, annotations and categories."
            ) from error

    @classmethod
    def of(cls, labels: Record, photos: list[Path], *, rescale: bool = True) -> "CocoSet":
        """The set that tidy COCO labels describe. `photos` has a path for each of their images."""
        return cls(_images(labels, photos, rescale), _classes(labels), labels)


def _tidied(content: Record) -> Record:
    """Tools write numbers as text, and the same id both ways. Each annotation gets its image's and class's own id."""
    images, categories = _ids(content, "images"), _ids(content, "categories")
    listed = content.get("annotations") or []
    annotations = [each for each in listed if str(each["image_id"]) in images]
    if listed and not annotations:
        raise InputError("no annotation's image_id is the id of one of its images.")
    for each in annotations:
        if str(each["category_id"]) not in categories:
            raise InputError(f"an annotation has the category_id {each['category_id']!r}, which is not a category.")
        if len(each.get("bbox") or ()) != 4:
            raise InputError(f"an annotation of image {each['image_id']!r} has no bbox of four numbers.")
        each["image_id"], each["category_id"] = images[str(each["image_id"])], categories[str(each["category_id"])]
        each["bbox"] = [float(edge) for edge in each["bbox"]]
        each["area"] = float(each.get("area") or each["bbox"][2] * each["bbox"][3])
        each["iscrowd"] = int(str(each.get("iscrowd")).lower() in ("1", "1.0", "true"))
    return content | {"annotations": annotations, "categories": _real_categories(content["categories"], annotations)}


def _ids(content: Record, key: str) -> dict[str, int | str]:
    if not content[key]:
        raise InputError(f"it lists no {key}.")
    repeated, count = Counter(str(each["id"]) for each in content[key]).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} of its {key} have the id {repeated}. Give each its own.")
    return {str(each["id"]): each["id"] for each in content[key]}


def _real_categories(categories: list[Record], annotations: list[Record]) -> list[Record]:
    """Without those that have no box and only stand for others: Roboflow's parent of all classes, or a namesake."""
    used = {each["category_id"] for each in annotations}
    taken = {str(each["name"]).casefold() for each in categories if each["id"] in used}
    parents = {each.get("supercategory") for each in categories}

    def placeholder(category: Record) -> bool:
        is_parent = category.get("supercategory") == "none" and category["name"] in parents - {"none"}
        return is_parent or (str(category["name"]).casefold() in taken and not category.get("synonyms"))

    return [each for each in categories if each["id"] in used or not placeholder(each)]


def _classes(content: Record) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {}
    for category in content["categories"]:
        name = str(category["name"])
        key = f"{name} #{category['id']}" if name in classes else name  # ImageNet has two cranes
        classes[key] = category.get("synonyms") or [name]
    return classes


def _images(content: Record, paths: list[Path], rescale: bool) -> list[LabelledImage]:
    position = {category["id"]: index for index, category in enumerate(content["categories"])}
    by_image = defaultdict(list)
    for annotation in content["annotations"]:
        by_image[annotation["image_id"]].append(annotation)
    images, scaled = [], 0
    for record, path in zip(content["images"], paths, strict=True):
        found = by_image[record["id"]]
        scaled += bool(rescale and found and _fit_to_photo(record, found, path))
        boxes = np.array([each["bbox"] for each in found], np.float32).reshape(len(found), 4)
        boxes[:, 2:] += boxes[:, :2]
        class_ids = np.array([position[each["category_id"]] for each in found], np.int64)
        crowd = np.array([each["iscrowd"] for each in found], bool)
        images.append(LabelledImage(record["id"], path, boxes, class_ids, crowd, record.get("source", "")))
    if scaled:
        logging.getLogger("ovdet").warning("Scaling the boxes of %d photos whose size is not their label's.", scaled)
    return images


def stated_size(record: Record) -> tuple[float, float] | None:
    """The width and height in an image's record, if it has them."""
    width, height = (float(record.get(key) or 0) for key in ("width", "height"))
    return (width, height) if width > 0 and height > 0 else None


def _fit_to_photo(record: Record, annotations: list[Record], path: Path) -> bool:
    """Scale the annotations from the record's size to the photo's, and say whether that changed them."""
    try:
        stated = stated_size(record)
        if not stated or stated == (size := image_size(path)):
            return False
    except OSError:  # whoever needs the photo reports it
        return False
    turned = (stated[0] - stated[1]) * (size[0] - size[1]) < 0
    corners = np.array([each["bbox"] for each in annotations]).reshape(-1, 2, 2).sum(1)
    if turned or (corners > np.multiply(stated, OVERHANG)).any():
        raise InputError(
            f"it says that {path} is {stated[0]:g}x{stated[1]:g}, but the photo is {size[0]}x{size[1]} as displayed, "
            f"and {'is turned the other way' if turned else 'its boxes do not fit the stated size'}. "
            "Correct the size if the boxes are right, or export the set again with its photos."
        )
    scale = np.divide(size, stated)
    for each in annotations:
        each["bbox"], each["area"] = (each["bbox"] * np.tile(scale, 2)).tolist(), float(each["area"] * scale.prod())
    record["width"], record["height"] = size
    return True


def xywh(box: Sequence[float]) -> list[float]:
    """x1 y1 x2 y2 -> COCO's x, y, width, height."""
    return [round(each, 2) for each in (box[0], box[1], box[2] - box[0], box[3] - box[1])]
