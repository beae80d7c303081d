"""Reads a labelled set in COCO, YOLO or Pascal VOC format, and checks it."""

import os
from pathlib import Path

import numpy as np

from runtime.datasets.coco import OVERHANG, CocoSet
from runtime.datasets.discovery import Split, find_labels
from runtime.datasets.per_photo import photo_size, read_voc, read_yolo
from runtime.errors import InputError


def read_dataset(
    folder: str | os.PathLike[str], labels: str | os.PathLike[str] | None = None, *, split: Split | None = None
) -> CocoSet:
    """The set in `folder`, which has at least one box and whose photos all open.

    `labels` is a COCO file, a YOLO data.yaml, a folder of YOLO or VOC files, or a text file that lists photos.
    Left out, the labels are found by the usual layouts. Of a set that has several splits, `split` is taken.
    """
    found = find_labels(Path(folder), None if labels is None else Path(labels), split)
    if found.format == "COCO":
        dataset = CocoSet.read(found.root, found.place.absolute())
    else:
        dataset = read_yolo(found) if found.format == "YOLO" else read_voc(found)
    if all(image.crowd.all() for image in dataset.images):
        raise InputError(f"{found.place} has no boxes. Label some photos first.")
    records = {record["id"]: record for record in dataset.labels["images"]}
    for image in dataset.images:
        size = photo_size(image.path)
        if (wrong := _outside(image.boxes, size)).any():
            raise InputError(
                f"{records[image.id].get('label_file', found.place)} has a box outside its photo, or turned inside "
                f"out: x1 y1 x2 y2 are {' '.join(f'{edge:g}' for edge in image.boxes[wrong][0])}, and {image.path} "
                f"is {size[0]}x{size[1]} as displayed. Correct the box."
            )
    return dataset


def _outside(boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Which boxes are wrong by more than a careless hand at the photo's edge."""
    low, high = boxes[:, :2] / size, boxes[:, 2:] / size
    return ~((low <= high) & (low <= 1) & (high >= 0) & (low >= 1 - OVERHANG) & (high <= OVERHANG)).all(1)
