"""Reads the formats that have a label file for each photo: YOLO and Pascal VOC."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from runtime.datasets.coco import CocoSet, Record, xywh
from runtime.datasets.discovery import Labels
from runtime.errors import BackendError, ImageError, InputError
from runtime.media.images import find_images, image_size
from runtime.vocabulary.class_files import read_lines

_CLASS_FILES = ("data.yaml", "*.yaml", "*.yml", "classes.txt", "*.names", "*.labels")
_ROLES = {"images", "jpegimages", "labels", "annotations"}  # folders that tell photos from labels


class _Box(NamedTuple):
    class_id: int
    corners: list[float]
    difficult: bool = False  # scored like one of COCO's crowds: finding it is neither right nor wrong


class _Photo(NamedTuple):
    path: Path
    label_file: Path | None
    size: tuple[float, float]  # that the boxes were drawn at
    boxes: list[_Box]


def photo_size(path: Path) -> tuple[int, int]:
    try:
        return image_size(path)
    except (OSError, ValueError, SyntaxError, BackendError, Image.DecompressionBombError) as error:
        cause = "it is not a whole image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise ImageError(f"Cannot read {path}: {getattr(error, 'strerror', None) or cause}.") from error


def read_yolo(labels: Labels) -> CocoSet:
    class_file = labels.class_file or _find_class_file(labels)
    classes, (pairs, unlabelled) = read_lines(class_file), _pairs(labels)
    photos = []
    for file, path in pairs.items():
        size, boxes = photo_size(path), []
        for number, line in enumerate(file.read_text("utf-8-sig", "replace").splitlines(), 1):
            with _naming(f"line {number} of {file}"):
                boxes += [_yolo_box(line, size, len(classes), class_file)] if line.strip() else []
        photos.append(_Photo(path, file, size, boxes))
    # YOLO lets a photo of nothing go without a file. When most have none, the labelling is simply not finished.
    if len(unlabelled) > len(photos):
        logging.getLogger("ovdet").warning("Leaving out %d photos that have no label file.", len(unlabelled))
    elif unlabelled:
        logging.getLogger("ovdet").warning("Taking %d photos that have no label file as empty.", len(unlabelled))
        photos += [_Photo(path, None, photo_size(path), []) for path in unlabelled]
    return _as_coco(photos, classes)


def _yolo_box(line: str, size: tuple[int, int], classes: int, class_file: Path) -> _Box:
    """A line is a class, then a centre and size with perhaps a score, or a polygon's corners."""
    class_id, *values = map(float, line.split())
    if not class_id.is_integer() or not 0 <= class_id < classes:
        raise ValueError(f"it has the class {class_id:g}, and {class_file} names classes 0 to {classes - 1}")
    if len(values) in (4, 5):
        points = values[:2] + np.outer([-0.5, 0.5], values[2:4])
    elif len(values) >= 6 and len(values) % 2 == 0:
        polygon = np.reshape(values, (-1, 2))
        points = np.array([polygon.min(0), polygon.max(0)])
    else:
        raise ValueError("it is neither `class x y width height` nor a class and a polygon")
    return _Box(int(class_id), (points * size).ravel().tolist())


def _find_class_file(labels: Labels) -> Path:
    """The nearest one, from the labels' folder up to the one above the set."""
    place, top = labels.place.absolute(), labels.root.absolute().parent
    for folder in (each for each in (place, *place.parents) if each == place or each.is_relative_to(top)):
        for pattern in _CLASS_FILES:
            found = sorted(folder.glob(pattern))
            found = [each for each in found if "ml" not in each.suffix or b"names" in each.read_bytes()]
            if len(found) > 1:
                raise InputError(f"Both {found[0]} and {found[1]} list classes. Name one with --labels.")
            if found:
                return found[0]
    raise InputError(f"The YOLO labels in {labels.place} need their class names, in a data.yaml or classes.txt.")


def read_voc(labels: Labels) -> CocoSet:
    """VOC has no list of classes, so they are the names that occur, sorted."""
    ids: dict[str, int] = {}
    photos = []
    for file, path in _pairs(labels)[0].items():
        with _naming(str(file)):
            root = ElementTree.fromstring(file.read_bytes())
            width, height = (float((root.findtext(f"size/{side}") or "").strip() or 0) for side in ("width", "height"))
            boxes = []
            for each in root.findall("object"):
                x1, y1, x2, y2 = (float(_text(each, f"bndbox/{edge}")) for edge in ("xmin", "ymin", "xmax", "ymax"))
                corners = [x1 - (x1 >= 1), y1 - (y1 >= 1), x2, y2]  # VOC counts pixels from 1, though some tools do not
                difficult = (each.findtext("difficult") or "").strip() == "1"
                boxes.append(_Box(ids.setdefault(_text(each, "name"), len(ids)), corners, difficult))
        photos.append(_Photo(path, file, (width, height), boxes))
    position = {ids[name]: index for index, name in enumerate(sorted(ids))}
    for photo in photos:
        photo.boxes[:] = [box._replace(class_id=position[box.class_id]) for box in photo.boxes]
    try:
        return _as_coco(photos, [[name] for name in sorted(ids)])
    except InputError as error:
        raise InputError(f"Cannot use a file in {labels.place}: {error}") from error


def _text(element: ElementTree.Element, tag: str) -> str:
    if not (text := (element.findtext(tag) or "").strip()):
        raise ValueError(f"an object has no {tag}")
    return text


@contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, ElementTree.ParseError) as error:
        raise InputError(f"Cannot read {place}: {error}.") from error


def _pairs(labels: Labels) -> tuple[dict[Path, Path], list[Path]]:
    """Each label file's photo, which has its stem, and the other photos in the same folders."""
    photos = [each for each in find_images(labels.root) if labels.listed is None or each.stem in labels.listed]
    by_stem = defaultdict(list)
    for photo in photos:
        by_stem[photo.stem].append(photo)
    pairs = {}
    for file in labels.files:
        if labels.listed is None or file.stem in labels.listed:
            if by_stem[file.stem]:
                pairs[file] = _nearest(file, by_stem[file.stem])
            elif file.stat().st_size:
                raise InputError(f"{file} labels a photo that is not in {labels.root}. Add it, or delete the file.")
    folders, taken = {each.parent for each in pairs.values()}, set(pairs.values())
    return pairs, [each for each in photos if each.parent in folders and each not in taken]


def _nearest(file: Path, photos: list[Path]) -> Path:
    """Of the photos with its stem, the one whose folders are named most like the label file's."""

    def distance(photo: Path) -> int:
        return len({part.lower() for part in set(photo.parent.parts) ^ set(file.parent.parts)} - _ROLES)

    best, *others = sorted(photos, key=distance)
    if others and distance(others[0]) == distance(best):
        raise InputError(f"{file} could label {best} or {others[0]}. Rename one of the photos.")
    return best


def _as_coco(photos: list[_Photo], classes: list[list[str]]) -> CocoSet:
    images, annotations = list[Record](), list[Record]()
    for number, (path, label_file, (width, height), boxes) in enumerate(photos, 1):
        images.append(
            {"id": number, "file_name": path.name, "width": width, "height": height, "label_file": str(label_file)}
        )
        for box in boxes:
            bbox = xywh(box.corners)
            annotations.append(
                {"image_id": number, "category_id": box.class_id, "bbox": bbox}
                | {"area": bbox[2] * bbox[3], "iscrowd": int(box.difficult)}
            )
    categories = [{"id": index, "name": names[0], "synonyms": names} for index, names in enumerate(classes)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    return CocoSet.of(content, [photo.path for photo in photos])
