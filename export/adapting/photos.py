"""Gathers the photos to learn from, the ones to hold out, and the words to teach."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

from export.background import read_background
from runtime.datasets.coco import CocoSet, LabelledImage
from runtime.datasets.reading import read_dataset
from runtime.errors import InputError
from runtime.media.images import find_images

_CAPTION_PHRASES = 2000


class Photo(NamedTuple):
    image: LabelledImage  # its class ids are places in `Course.classes`
    complete: frozenset[int]  # the classes whose objects all have a box


class Course(NamedTuple):
    photos: list[Photo]
    classes: dict[str, list[str]]  # of all sets, with their synonyms
    held_out: dict[str, CocoSet]


def gather(
    labelled: Sequence[Path], unlabelled: Sequence[Path], checks: Sequence[Path], holdout: int, seen: Collection[str]
) -> Course:
    """Holds out all of `checks`, and from each labelled set `holdout` photos or half, whichever is fewer.

    The photos whose stems are in `seen` have trained another model, so they are the last to be held out.
    """
    course = Course([], {}, {str(path): read_dataset(path, split="val") for path in checks})
    for path in labelled:
        whole = read_dataset(path, split="train")
        fresh = sorted(whole.images, key=lambda image: image.path.stem in seen)[: min(holdout, len(whole.images) // 2)]
        if fresh:
            course.held_out[str(path)] = replace(whole, images=fresh)
        course.classes.update({name: each for name, each in whole.classes.items() if name not in course.classes})
        ids = np.array([list(course.classes).index(name) for name in whole.classes])
        boxed = defaultdict(set)  # a set may join several sources, each with its own classes
        for image in whole.images:
            boxed[image.source].update(ids[image.class_ids].tolist())
        complete = {source: frozenset(each) for source, each in boxed.items()}
        course.photos.extend(Photo(replace(n, class_ids=ids[n.class_ids]), complete[n.source]) for n in whole.images)
    nothing = np.empty((0, 4), np.float32), np.empty(0, np.int64), np.empty(0, bool)
    for folder in unlabelled:
        if not (paths := find_images(folder)):
            raise InputError(f"There are no photos in {folder}.")
        course.photos.extend(Photo(LabelledImage(path.name, path, *nothing, ""), frozenset()) for path in paths)
    held = {image.path.resolve() for each in course.held_out.values() for image in each.images}
    photos = [each for each in course.photos if each.image.path.resolve() not in held]
    if not photos:
        raise InputError("There is no photo to learn from. Give a labelled set, or a folder with --unlabelled.")
    return course._replace(photos=photos)


def teaching_words(classes: dict[str, list[str]], captions: Path | None) -> list[list[str]]:
    """The phrases of each class, then the background words, then the captions' commonest words and pairs of words."""
    phrases = [group[0] for group in read_background().groups]
    if captions:
        counter = CountVectorizer(stop_words="english", ngram_range=(1, 2), max_features=_CAPTION_PHRASES)
        try:
            phrases += counter.fit(captions.read_text("utf-8").splitlines()).get_feature_names_out().tolist()
        except ValueError as error:
            raise InputError(f"{captions} must be UTF-8 text with one sentence a line: {error}") from error
    taken = {phrase for own in classes.values() for phrase in own}
    return [*classes.values(), *([phrase] for phrase in dict.fromkeys(phrases) if phrase not in taken)]
