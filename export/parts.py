"""Which parts a build needs, what each is made from, and how to make it. No model is loaded until it is needed."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from export.checkpoints import fetch
from export.models.backbone import load_clip
from export.models.clip_parts import rpn_part, text_part
from export.models.crops import crops_part
from export.models.detr import detr_part
from export.models.grounding import grounding_part
from export.models.rcnn import RCNN_NAMES, published_weights, rcnn_part
from export.models.sam import sam_part
from export.options import BuildOptions
from export.spec import PartSpec
from runtime.bundle import Bundle
from runtime.errors import InputError
from runtime.pipeline.presets import PRESETS
from runtime.vocabulary.class_files import read_lines


class Source(NamedTuple):
    checkpoint: str  # as the user named it
    files: list[Path]  # the checkpoint's folder or file, then any other weights
    settings: object  # whatever else changes the part
    make: Callable[[Bundle], PartSpec]  # takes the parts that were built before it


def wanted_parts(options: BuildOptions) -> list[str]:
    """In build order."""
    names = [*PRESETS[options.preset].parts]
    names += ["sam"] * options.masks + ["open_detector"] * bool(options.open_detector)
    return list(dict.fromkeys(names))


_clip = cache(load_clip)


def part_source(name: str, options: BuildOptions) -> Source:
    """Downloads the part's checkpoint if it is not yet on this machine."""
    size = options.size
    if name in ("text", "rpn"):
        clip = fetch(options.clip)
        if name == "text":
            return Source(options.clip, [clip], None, lambda _: text_part(_clip(str(clip)), clip))

        def make(built: Bundle) -> PartSpec:
            background = np.load(built.file(built.part("text"), "background.npy"))
            return rpn_part(_clip(str(clip)), options.head, size, background)

        return Source(options.clip, [clip, options.head], size, make)
    if name == "detector" and options.detector.partition("=")[0] in RCNN_NAMES:
        return _rcnn_source(options)
    if name == "open_detector":
        folder = fetch(options.open_detector)
        return Source(options.open_detector, [folder], size, lambda _: grounding_part(folder, size))
    if name == "detector":
        if options.detector_classes:
            raise InputError(f"--detector-classes is for an R-CNN: one of {', '.join(RCNN_NAMES)}.")
        folder = fetch(options.detector)
        return Source(options.detector, [folder], size, lambda _: detr_part(folder, size))
    if name == "sam":
        folder = fetch(options.sam)
        return Source(options.sam, [folder], options.sam_size, lambda _: sam_part(folder, options.sam_size))
    folder = fetch(options.labeller)
    return Source(options.labeller, [folder], None, lambda _: crops_part(folder))


def _rcnn_source(options: BuildOptions) -> Source:
    name, _, given = options.detector.partition("=")
    file = Path(given).expanduser() if given else None
    if options.detector_classes and not file:
        raise InputError(f"--detector-classes names the classes of your own weights: --detector {name}=FILE.")
    if file and not file.is_file():
        raise InputError(f"There are no weights at {file}.")
    classes = options.detector_classes and [cells[0] for cells in read_lines(options.detector_classes)]
    settings = name, file, classes or None, options.size
    return Source(name, [file or published_weights(name)], (name, settings[2:]), lambda _: rcnn_part(*settings))
