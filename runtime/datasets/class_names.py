"""Matches a vocabulary's classes to a labelled set's, by name."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from runtime.datasets.coco import CocoSet
from runtime.errors import InputError
from runtime.results.detections import Detections
from runtime.vocabulary.prompts import clean

_NAMED = 5


def shared_classes(dataset: CocoSet, names: Sequence[str]) -> tuple[CocoSet, np.ndarray]:
    """The set with only the classes that `names` has, and each name's position in that set, or -1."""
    classes = list(dataset.classes)
    places: dict[str, int] = {}
    for spellings in ([[name] for name in classes], dataset.classes.values()):  # a name counts before a synonym
        for index, own in enumerate(spellings):
            for name in own:
                places.setdefault(clean(name), index)
    matched = [places.get(clean(name), -1) for name in names]
    kept = sorted(set(matched) - {-1})
    if not kept:
        raise InputError(
            f"The vocabulary ({_some(names)}) and the labels ({_some(classes)}) have no class in common. "
            "Classes are matched by name, so rename them in the labels."
        )
    log = logging.getLogger("ovdet")
    if lacking := [name for index, name in enumerate(classes) if index not in kept]:
        log.warning("Not scoring the classes that the vocabulary lacks: %s.", _some(lacking))
    if further := [name for name, index in zip(names, matched, strict=True) if index < 0]:
        log.warning("Not scoring the classes that the labels lack: %s.", _some(further))
    categories = [dataset.labels["categories"][index] for index in kept]
    ids = {each["id"] for each in categories}
    annotations = [each for each in dataset.labels["annotations"] if each["category_id"] in ids]
    labels = dataset.labels | {"categories": categories, "annotations": annotations}
    shared = CocoSet.of(labels, [image.path for image in dataset.images], rescale=False)
    return shared, np.array([kept.index(index) if index >= 0 else -1 for index in matched])


def renumbered(found: Detections, positions: np.ndarray) -> Detections:
    """The detections of the set's classes, under the set's class ids."""
    found = found[positions[found.class_ids] >= 0]
    return replace(found, class_ids=positions[found.class_ids])


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:_NAMED])) + (f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else "")
