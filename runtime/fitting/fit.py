"""`Engine.fit`: a labelled set -> a vocabulary with heads."""

import sys
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from tqdm import tqdm

from runtime.datasets.coco import CocoSet
from runtime.errors import InputError
from runtime.fitting.learning import learn_corrections, learn_scores
from runtime.fitting.samples import PHOTO_WEIGHT, Reservoir, Samples, see, word_weights
from runtime.fitting.validation import Choice, Trial, choose
from runtime.fitting.views import View, usual_zooms, views
from runtime.media.images import Picture, read_image
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.encoding import BorrowLane
from runtime.pipeline.models import Models
from runtime.pipeline.presets import Preset
from runtime.results.detections import Detections
from runtime.vocabulary.heads import Heads
from runtime.vocabulary.vocabulary import Vocabulary

_MOST_VIEWS, _VIEWS_IN_ALL = 12, 300  # of one photo, and of a set that has enough photos to share them
_FOLDS = 5
_MOST_TRIALS = 80


def fit(
    models: Models,
    preset: Preset,
    borrow_lane: BorrowLane,
    detect: Callable[[Picture], Detections],
    dataset: CocoSet,
    plain: Vocabulary,
    seed: int,
    quiet: bool,
) -> Vocabulary:
    """`plain` has a row for each of the set's classes, and `detect` gives its answer for a photo."""
    model, random = models.bundle.part("owl").weights, np.random.default_rng(seed)
    with borrow_lane() as lane:
        words = word_weights(models.text("owl").classes(lane, models.readable(plain, "owl")))
    images = [dataset.images[index] for index in random.permutation(len(dataset.images))]
    count, folds = int(np.clip(_VIEWS_IN_ALL // len(images), 1, _MOST_VIEWS)), min(len(images), _FOLDS)
    reservoir, trials = Reservoir(random), []
    for number, image in enumerate(tqdm(images, "Fitting", unit="photo", leave=False, disable=quiet or None)):
        picture = read_image(image.path, at_least=2 * preset.decode_size)
        boxes = image.boxes.clip(0, np.array(picture.size * 2, np.float32))
        photo = View(picture, boxes, image.class_ids, image.crowd)
        for view in views(photo, usual_zooms(photo, count), random):
            with borrow_lane() as lane:
                seen = see(models, lane, str(preset.head_graph), view.picture)
            reservoir.add(Samples.of(seen, view, words, number))
            if view.picture is picture and number < _MOST_TRIALS:
                found = detect(picture)
                trials.append(
                    Trial(image, number % folds, seen, Candidates.of(found.boxes, found.scores, found.class_ids, False))
                )
    samples, weights = reservoir.drain()
    weights *= PHOTO_WEIGHT / max(count, PHOTO_WEIGHT / 2)
    rows = np.unique(samples.rows[samples.chosen])
    if len(rows) == 0:
        raise InputError("The open detector proposes nothing near any of the boxes. Crop the photos closer to them.")
    learns_from = samples.photos % folds != np.arange(folds + 1)[:, None]  # the last leaves nothing out
    corrections = learn_corrections(samples, weights, learns_from)
    scores = learn_scores(samples, weights, learns_from, corrections[-1], words, rows)
    choice = choose(dataset, trials, rows, scores, corrections, preset.threshold)
    if not quiet:
        print(_table(dataset, rows, choice), file=sys.stderr)
    outputs = np.concatenate([scores[:, -1, choice.penalty, None], np.tile(corrections[-1], (len(rows), 1, 1))], 1)
    heads = Heads(rows, np.full(len(rows), model), outputs, choice.shares, choice.shifts)
    wordless = rows[choice.shares == 1]  # no model need run for their words
    phrases = tuple(() if row in wordless else own for row, own in enumerate(plain.phrases))
    return replace(plain, phrases=phrases, text_embeddings={}, heads=heads)


def _table(dataset: CocoSet, rows: np.ndarray, choice: Choice) -> str:
    """What each class is expected to gain."""
    boxes = np.concatenate([each.class_ids[~each.crowd] for each in dataset.images])
    width = max(len("class"), *map(len, dataset.classes))
    lines = [f"{'class':{width}}  boxes  AP from words  AP expected  gain  relies on"]
    for row, name in enumerate(dataset.classes):
        own = np.flatnonzero(rows == row)
        before, after, share = (
            each[own[0]] if len(own) else np.nan for each in (choice.before, choice.after, choice.shares)
        )
        cells = [
            f"{each:{form}}" if each == each else "-"
            for each, form in ((before, ".0f"), (after, ".0f"), (after - before, "+.0f"))
        ]
        source = "photos" if share == 1 else "words and photos" if share > 0 else "words"
        lines.append(
            f"{name:{width}}  {(boxes == row).sum():5}  {cells[0]:>13}  {cells[1]:>11}  {cells[2]:>4}  {source}"
        )
    return "\n".join(
        [*lines, "Expected AP is cross-validated, and needs a class in two photos. Check it with ovdet eval."]
    )
