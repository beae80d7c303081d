"""The two vectors in CLIP's embedding space that the `rpn` preset and examples use."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from runtime.backends.contract import Lane
from runtime.datasets.coco import LabelledImage
from runtime.pipeline.frame import Frame
from runtime.pipeline.models import Models
from runtime.pipeline.stages.clip import embed, run_backbone
from runtime.vocabulary.class_files import read_lines

_PEOPLE = Path(__file__).parents[1] / "assets" / "people.txt"


def fit_people(models: Models, lane: Lane) -> tuple[float, np.ndarray]:
    """The bias and the weights that tell a description of a person from the background's other words."""
    lexicon = models.lexicon("text")
    people = models.text("text").classes(lane, [[phrase] for line in read_lines(_PEOPLE) for phrase in line])
    others = lexicon.embeddings[[group[0] != "person" for group in lexicon.background.groups]]
    model = LogisticRegression(C=10, class_weight="balanced")
    model.fit(lexicon.centred(np.concatenate([people, others])), np.repeat([1, 0], [len(people), len(others)]))
    return float(model.intercept_[0]), model.coef_[0]


def typical_region(frames: Iterable[tuple[LabelledImage, Frame]]) -> np.ndarray:
    """The mean embedding of the labelled boxes."""
    embeddings = []
    for image, frame in frames:
        if len(image.boxes):
            run_backbone(frame)
            embeddings.append(embed(frame, image.boxes))
    return np.concatenate(embeddings).mean(0)
