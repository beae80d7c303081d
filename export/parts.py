"""The table of parts: what each is made from, and how to make it. No model is loaded until it is needed."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from export.background import BACKGROUND
from export.checkpoints import fetch, model_type, weights_digest
from export.models.backbone import load_clip
from export.models.clip_parts import clip_part, rpn_part, text_part
from export.models.crops import crops_part
from export.models.detr import detr_part
from export.models.grounding import grounding_part
from export.models.owl import OWL_TYPES, owl_part
from export.models.rcnn import RCNN_NAMES, published_weights, rcnn_part
from export.models.sam import sam_part
from export.options import ADAPTERS, HEAD, OWL, SIZE, BuildOptions
from export.records import ADAPTERS_FILE, HEAD_FILE
from export.spec import PartSpec
from runtime.bundle import Bundle, checksum
from runtime.errors import InputError
from runtime.vocabulary.class_files import read_lines


class Source(NamedTuple):
    checkpoint: str  # as the user named it
    files: list[Path]  # the checkpoint's folder or file, then any other weights
    exporter: Callable[..., PartSpec]
    arguments: Callable[[Bundle], tuple]  # for the exporter, given the parts that were built before this one
    settings: object = None  # whatever else changes the part


class Row(NamedTuple):
    options: tuple[str, ...]  # the build options that shape the part
    source: Callable[[BuildOptions, set[str]], Source]  # takes the graphs that presets name; may download
    needs: tuple[str, ...] = ()  # the earlier parts that it is made to fit


_clip = cache(load_clip)


def wants_grounding(options: BuildOptions) -> bool:
    """Whether --open-detector names a Grounding DINO, which is built beside the default OWL."""
    if options.open_detector == OWL:
        return False
    kind = model_type(fetch(options.open_detector))
    if kind not in (*OWL_TYPES, "grounding-dino"):
        raise InputError(f"--open-detector needs OWL-ViT, OWLv2 or Grounding DINO, and this checkpoint is {kind!r}.")
    return kind not in OWL_TYPES


def open_detector_files(options: BuildOptions) -> list[Path]:
    """OWL's folder, and then its adapters if it has any. The shipped ones are for one checkpoint only."""
    folder = fetch(OWL if wants_grounding(options) else options.open_detector)
    if options.adapters and ADAPTERS_FILE.record(options.adapters)["checkpoint"] == weights_digest([folder]):
        return [folder, options.adapters]
    if options.adapters not in (False, ADAPTERS):
        raise InputError(f"{options.adapters} was trained for another open detector than {options.open_detector}.")
    return [folder]


def _owl(options: BuildOptions, graphs: set[str]) -> Source:
    checkpoint, files = OWL if wants_grounding(options) else options.open_detector, open_detector_files(options)
    own_graphs = sorted(each for each in graphs if each.startswith("owl_"))
    # The head's record lists the photos from COCO and VOC, whose names no photo of a user's would have.
    public, adapted_on = (
        HEAD_FILE.record(HEAD),
        {n for each in files[1:] for n in ADAPTERS_FILE.record(each)["trained_on"]},
    )
    settings = own_graphs, options.size / SIZE, public["held_out"] + sorted(adapted_on & {*public["trained_on"]})
    return Source(checkpoint, files, owl_part, lambda _: (files, *settings), (settings, checksum(BACKGROUND)))


def _text(options: BuildOptions, _: set[str]) -> Source:
    clip = fetch(options.clip)
    return Source(options.clip, [clip], text_part, lambda _: (_clip(str(clip)), clip), checksum(BACKGROUND))


def _background(built: Bundle) -> np.ndarray:
    return np.load(built.file(built.part("text"), "background.npy")).astype(np.float32)


def _regions(options: BuildOptions, _: set[str]) -> Source:
    clip = fetch(options.clip)
    return Source(options.clip, [clip], clip_part, lambda built: (_clip(str(clip)), _background(built)))


def _rpn(options: BuildOptions, _: set[str]) -> Source:
    if not options.head.is_file():
        raise InputError(f"There is no head at {options.head}.")
    clip = fetch(options.clip)

    def arguments(built: Bundle) -> tuple:
        return _clip(str(clip)), options.head, options.size, _background(built)

    return Source(options.clip, [clip, options.head], rpn_part, arguments, options.size)


def _detector(options: BuildOptions, graphs: set[str]) -> Source:
    name, _equals, given = options.detector.partition("=")
    if name not in RCNN_NAMES:
        if options.detector_classes:
            raise InputError(f"--detector-classes is for an R-CNN: one of {', '.join(RCNN_NAMES)}.")
        return _checkpoint(options.detector, detr_part, options.size, "detector_large_landscape" in graphs)
    file = Path(given).expanduser() if given else None
    if options.detector_classes and not file:
        raise InputError(f"--detector-classes names the classes of your own weights: --detector {name}=FILE.")
    if file and not file.is_file():
        raise InputError(f"There are no weights at {file}.")
    classes = [cells[0] for cells in read_lines(options.detector_classes)] if options.detector_classes else None
    settings = classes, options.size
    return Source(
        name, [file or published_weights(name)], rcnn_part, lambda _: (name, file, *settings), (name, settings)
    )


def _grounding(options: BuildOptions, _: set[str]) -> Source:
    if not wants_grounding(options):
        raise InputError("No --open-detector names the checkpoint of this bundle's Grounding DINO.")
    return _checkpoint(options.open_detector, grounding_part, options.size)


def _checkpoint(checkpoint: str, exporter: Callable[..., PartSpec], *settings: object) -> Source:
    """The source of an exporter that takes a checkpoint's folder and then `settings`."""
    folder = fetch(checkpoint)
    return Source(checkpoint, [folder], exporter, lambda _: (folder, *settings), settings)


PARTS = {  # in build order
    "owl": Row(("open_detector", "adapters", "size", "calibration"), _owl),
    "text": Row(("clip",), _text),
    "clip": Row(("clip", "calibration"), _regions, ("text",)),
    "rpn": Row(("clip", "head", "size", "calibration"), _rpn, ("text",)),
    "detector": Row(("detector", "detector_classes", "size", "calibration"), _detector),
    "crops": Row(("labeller", "calibration"), lambda own, _: _checkpoint(own.labeller, crops_part)),
    "sam": Row(("sam", "sam_size"), lambda own, _: _checkpoint(own.sam, sam_part, own.sam_size)),
    "grounding": Row(("open_detector", "size"), _grounding),
}
