"""Finds out which labels a folder holds, and in which format."""

import logging
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from runtime.datasets.layout import DEFAULT_LABELS
from runtime.errors import InputError
from runtime.media.folders import find_files

Split = Literal["train", "val"]
_SPLIT = re.compile(r"(?<![a-z])(train|val|test)(?:ing|id|idation)?(?![a-z])")
_FIRST_BYTES = 4096
_YOLO_START = re.compile(rb"\W*\d+(\.0*)?([ \t,;]+[-+\d.eE]+){2}|\W*\Z")
_NAMED_PLACES = 6


@dataclass(frozen=True)
class Labels:
    format: str  # COCO, YOLO or VOC
    root: Path  # the folder that holds the photos, at any depth
    place: Path  # the COCO file, or the folder that holds `files`
    files: list[Path] = field(default_factory=list)  # one for each photo
    class_file: Path | None = None  # if the caller named one
    listed: set[str] | None = None  # the stems of the only photos to take


def find_labels(folder: Path, labels: Path | None, split: Split | None) -> Labels:
    if labels is None and folder.is_file():
        folder, labels = folder.parent, Path(folder.name)
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the folder that holds the photos and their labels.")
    if labels is None:
        given = folder / DEFAULT_LABELS if (folder / DEFAULT_LABELS).is_file() else folder
    elif not (given := folder / labels).exists() and not (given := labels).exists():
        raise InputError(f"There is no {folder / labels}. Name the labels relative to {folder}.")
    suffix = given.suffix.lower() if given.is_file() else ""
    if given.is_file() and suffix not in (".yaml", ".yml", ".names", ".txt", ".xml"):
        return Labels("COCO", folder, given)
    files = [given] if suffix == ".xml" else find_files(given if given.is_dir() else folder)
    places = _places(files, folder)
    class_file = given if suffix in (".yaml", ".yml", ".names") or given.name == "classes.txt" else None
    photo_list = given if suffix == ".txt" and not class_file else None
    if class_file or photo_list:
        places = {key: own for key, own in places.items() if key[0] == "YOLO" or (photo_list and key[0] == "VOC")}
    if photo_list:
        split = _split_of(given.stem) or split  # type: ignore[assignment]
    (kind, part, _), own = _choose(places, folder, given, split)
    if kind == "COCO":
        return Labels(kind, folder, own[0])
    if split and not part and given == (class_file or folder):  # the splits may share folders, and be listed
        lists = [each for each in files if re.fullmatch(rf"{split}(id)?\.txt", each.name) and each not in own]
        photo_list = max(lists, key=lambda each: each.parent.name == "Main", default=None)
    return Labels(kind, folder, _common(own), own, class_file, _listed(photo_list) if photo_list else None)


def _places(files: list[Path], folder: Path) -> dict[tuple[str, str, str], list[Path]]:
    """The label files by format and split. Each COCO file stands alone."""
    places = defaultdict(list)
    for file in files:
        if kind := _format(file):
            relative = Path(os.path.relpath(file, folder))
            key = (_split_of(relative), str(file)) if kind == "COCO" else (_split_of(relative.parent), "")
            places[(kind, *key)].append(file)
    filled = {key: own for key, own in places.items() if any(file.stat().st_size for file in own)}
    return filled or places


def _format(file: Path) -> str | None:
    suffix = file.suffix.lower()
    if suffix == ".json":
        content = file.read_bytes()
        return "COCO" if b'"images"' in content and b'"categories"' in content else None
    if suffix not in (".txt", ".xml") or file.name == "classes.txt" or "ImageSets" in file.parts:
        return None
    with file.open("rb") as opened:
        start = opened.read(_FIRST_BYTES).replace(b"\0", b"")
    if suffix == ".xml":
        return "VOC" if re.search(rb"<annotation[\s>]", start) else None
    return "YOLO" if _YOLO_START.match(start) or file.parent.name == "labels" else None


def _split_of(path: Path | str) -> str:
    found = _SPLIT.search(str(path).lower())
    return found[1] if found else ""


def _choose(
    places: dict[tuple[str, str, str], list[Path]], folder: Path, given: Path, split: str | None
) -> tuple[tuple[str, str, str], list[Path]]:
    if not places:
        raise InputError(
            f"Found no labels for {given}. A set has a COCO JSON file, or a YOLO .txt or Pascal VOC .xml file "
            "for each photo. If they are elsewhere, name them with --labels."
        )
    wanted = [key for key in places if len(places) == 1 or key[1] == split]
    names = {key: os.path.relpath(own[0] if key[0] == "COCO" else _common(own), folder) for key, own in places.items()}
    if len(wanted) != 1:
        shown = ", ".join(f"{name} ({key[0]})" for key, name in list(names.items())[:_NAMED_PLACES])
        raise InputError(f"{folder} has {len(places)} sets of labels: {shown}. Name one with --labels.")
    if len(places) > 1:
        logging.getLogger("ovdet").info("Using the labels in %s. Name others with --labels.", names[wanted[0]])
    return wanted[0], places[wanted[0]]


def _common(files: list[Path]) -> Path:
    return Path(os.path.commonpath([file.parent for file in files]))


def _listed(photo_list: Path) -> set[str]:
    """A line is a photo's path (YOLO) or its stem (VOC)."""
    logging.getLogger("ovdet").info("Using the photos that %s lists.", photo_list)
    lines = photo_list.read_text("utf-8-sig", "replace").replace("\\", "/").splitlines()
    return {name for line in map(str.strip, lines) for name in (line, Path(line).stem)}
