"""Classes -> a Vocabulary, through the text encoder and, for examples, the region head."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from runtime.backends.contract import Lane
from runtime.errors import PromptError
from runtime.media.images import read_image
from runtime.pipeline.frame import Frame, Models
from runtime.pipeline.stages.regions import embed, propose
from runtime.vocabulary.prompts import Example, Wanted
from runtime.vocabulary.vocabulary import Vocabulary


def encode_classes(models: Models, lane: Lane, classes: list[Wanted], templates: Sequence[str]) -> Vocabulary:
    first: dict[object, int] = {}
    for position, each in enumerate(classes):
        first.setdefault(position if each.examples else frozenset(each.phrases), position)
    distinct = [classes[position] for position in first.values()]
    words = np.zeros((len(distinct), models.lexicon.embeddings.shape[1]), np.float32)
    if written := [row for row, each in enumerate(distinct) if each.phrases]:
        words[written] = models.text("text", templates).classes(lane, [distinct[row].phrases for row in written])
    vocabulary = Vocabulary(
        names=tuple(str(each.name) for each in classes),
        ids=np.array(list(first.values())),
        phrases=tuple(each.phrases for each in distinct),
        words=words,
        looks=words[:0],
        model=models.bundle.part("text").info["model"],
    )
    if not any(each.examples for each in distinct):
        return vocabulary
    looks = np.zeros_like(words)
    for row, each in enumerate(distinct):
        for example in each.examples:
            frame = Frame(read_image(example.image), vocabulary, models, lane)
            looks[row] += _embed_example(frame, example, each.name) / len(each.examples)
    return replace(vocabulary, looks=looks)


def _embed_example(frame: Frame, example: Example, name: str) -> np.ndarray:
    size = frame.picture.size
    box = np.array((0, 0, *size) if example.box is None else example.box, np.float32)
    if box.shape != (4,) or not (np.diff(frame.clip(box).reshape(2, 2), axis=0) > 0).all():
        raise PromptError(
            f"The example of {name!r} has the box {box.tolist()}, which covers none of its {size[0]}x{size[1]} "
            "image. Give x1, y1, x2, y2 in pixels."
        )
    propose(frame)
    return embed(frame, frame.clip(box)[None])[0]


def built_in_vocabulary(models: Models) -> Vocabulary:
    """The background vocabulary's objects, whose embeddings the bundle already holds."""
    background = models.lexicon.background
    rows = np.flatnonzero(background.things)
    words = models.lexicon.embeddings[rows]
    names = tuple(background.groups[row][0] for row in rows)
    model = models.bundle.part("text").info["model"]
    return Vocabulary(names, np.arange(len(rows)), tuple((name,) for name in names), words, words[:0], model)
