"""Detections -> the label files of a COCO, YOLO or Pascal VOC set. supervision writes each format."""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runtime.datasets.coco import Record
from runtime.datasets.layout import DEFAULT_LABELS
from runtime.optional import require

PHOTOS = "images"
Photos = Iterable[tuple[str, Record]]  # each photo's file name, and its detections as `to_dict` gives them
Files = Iterator[tuple[str, str]]  # each label file's path in the set, and its text
_SIMPLIFIED = 0.5  # the share of an outline's points that are left out


@dataclass(frozen=True)
class Format:
    files: Callable[[Photos, Sequence[str]], Files]
    places: tuple[str, ...]  # the files and folders that hold its labels


def library(module: str = "") -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "OpenCV")  # it asks for OpenCV, which these formats do not need
        return require(f"supervision.dataset.formats.{module}" if module else "supervision", "supervision")


def _coco(photos: Photos, classes: Sequence[str]) -> Files:
    images, annotations = list[Record](), list[Record]()
    for number, (name, record) in enumerate(photos, 1):
        images.append({"id": number, "file_name": name, "width": record["width"], "height": record["height"]})
        found = _detections(record)
        found.data["iscrowd"] = np.zeros(len(found), int)  # or else a mask in several pieces would become a crowd
        own, _ = library("coco").detections_to_coco_annotations(
            found, number, len(annotations) + 1, approximation_percentage=_SIMPLIFIED
        )
        for each, detection in zip(own, record["detections"], strict=True):
            each["bbox"] = [round(edge, 2) for edge in each["bbox"]]
            if "mask" in detection and not each["segmentation"]:  # pycocotools fails on a mask with no polygon
                x1, y1, x2, y2 = detection["box"]
                each |= {"segmentation": [[x1, y1, x2, y1, x2, y2, x1, y2]], "iscrowd": 0}
        annotations += own
    content = {"info": {"description": "Model-labelled by ovdet"}, "licenses": [], "images": images}
    content |= {"categories": library("coco").classes_to_coco_categories(classes), "annotations": annotations}
    yield DEFAULT_LABELS, json.dumps(content, default=np.generic.item)


def _yolo(photos: Photos, classes: Sequence[str]) -> Files:
    import yaml  # slow to import

    for name, record in photos:
        lines = library("yolo").detections_to_yolo_annotations(
            _detections(record), _shape(record), approximation_percentage=_SIMPLIFIED
        )
        yield f"labels/{Path(name).stem}.txt", "".join(f"{line}\n" for line in lines)
    content = {"train": PHOTOS, "val": PHOTOS, "nc": len(classes), "names": list(classes)}
    yield "data.yaml", yaml.safe_dump(content, allow_unicode=True, sort_keys=False)


def _voc(photos: Photos, classes: Sequence[str]) -> Files:
    for name, record in photos:
        text = library("pascal_voc").detections_to_pascal_voc(
            _detections(record), list(classes), name, _shape(record), approximation_percentage=_SIMPLIFIED
        )
        yield f"annotations/{Path(name).stem}.xml", text


def _shape(record: Record) -> tuple[int, int, int]:
    return record["height"], record["width"], 3


def _detections(record: Record) -> Any:
    """The masks stay run-length encoded, so only one at a time is ever at full size."""
    found = record["detections"]
    masks = [each["mask"] for each in found if "mask" in each]
    return library().Detections(
        xyxy=np.array([each["box"] for each in found], float).reshape(-1, 4),
        mask=library().CompactMask.from_coco_rle(masks, image_shape=_shape(record)[:2]) if masks else None,
        class_id=np.array([each["class_id"] for each in found], int),
    )


FORMATS = {
    "coco": Format(_coco, (DEFAULT_LABELS,)),
    "yolo": Format(_yolo, ("labels", "data.yaml")),
    "voc": Format(_voc, ("annotations",)),
}
