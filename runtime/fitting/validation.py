"""Chooses the penalty, and each class's share and threshold, by the answers on photos that were left out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from box_kernels import logit, sigmoid
from runtime.datasets.coco import CocoSet, LabelledImage
from runtime.datasets.evaluation import mean_precision, precision_table
from runtime.datasets.per_class import judge
from runtime.fitting.learning import OWN_LOGIT
from runtime.fitting.samples import Seen
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.heads import best_objects, blended, corrected
from runtime.results.detections import Detections

_SHARES = np.array([0, 0.2, 0.45, 0.75, 1], np.float32)
_DOUBT = 2.0  # AP that is taken from the words alone, since a fold learns from fewer photos than the final head
_PEERS = 6  # what holds for all classes counts for one class as much as so many photos of its own
_SHIFTS = np.linspace(-3, 3, 61)
_BLUR = 0.3  # in logits: scores are blurred, so that the best threshold does not hang on one box


class Trial(NamedTuple):
    """A photo that is searched by heads that did not learn from it."""

    image: LabelledImage
    fold: int
    seen: Seen
    plain: Candidates  # what the words found


class Choice(NamedTuple):
    """The arrays have a value for each of K classes. An AP is NaN where the photos cannot give it."""

    penalty: int
    shares: np.ndarray
    shifts: np.ndarray
    before: np.ndarray  # AP from words
    after: np.ndarray  # AP with the heads


def choose(
    dataset: CocoSet,
    trials: Sequence[Trial],
    rows: np.ndarray,
    scores: np.ndarray,
    corrections: np.ndarray,
    threshold: float,
) -> Choice:
    """`scores` (K, F, penalties, D + 2) and `corrections` (F, 4, D + 2) are what each fold learned."""
    dataset, classes = replace(dataset, images=[each.image for each in trials]), len(dataset.classes)
    # For each class: the photos that have it, and whether some fold had it both to learn from and to test on.
    has = np.array([np.isin(rows, each.image.class_ids[~each.image.crowd]) for each in trials])
    photos, folds = has.sum(0), np.array([each.fold for each in trials])
    tested = np.array([len(set(folds[own])) > 1 for own in has.T])

    def answers(found: Sequence[Candidates], shares: np.ndarray | float) -> list[Detections]:
        by_row = np.zeros((2, classes), np.float32)
        by_row[0, rows] = shares
        mixed = [blended(each.plain, own, *by_row).best(100) for each, own in zip(trials, found, strict=True)]
        return [
            Detections(*own[:3], [""] * len(own.rows), each.seen.size) for each, own in zip(trials, mixed, strict=True)
        ]

    def precision(results: list[Detections]) -> np.ndarray:
        table = precision_table(dataset, results)
        return np.array([mean_precision(table[:, :, row, 0]) for row in rows])

    before = precision(answers([Candidates.none()] * len(trials), 0))
    # A class that cannot be tested leans on its head as far as its words fail.
    shares, unknown = (0.75 * (1 - before / 100) ** 2).astype(np.float32), np.full(len(rows), np.nan)
    penalty, shifts, after = 0, np.zeros_like(shares), unknown
    if tested.any():
        found = [[_search(each, rows, own, corrections) for each in trials] for own in np.moveaxis(scores, 2, 0)]
        table = np.array([[before - _DOUBT, *(precision(answers(own, n)) for n in _SHARES[1:])] for own in found])
        overall = np.average(table, 2, np.sqrt(photos) * tested)  # (penalties, shares)
        penalty, evidence = int(overall[:, 1:].max(1).argmax()), photos * tested
        best = _SHARES[_smoothed(evidence * table[penalty] + _PEERS * overall[penalty, :, None]).argmax(0)]
        shares = np.where(tested, best, np.minimum(shares, best))
        results = answers(found[penalty], shares)
        shifts, after = _shifts(dataset, results, rows, evidence, shares, threshold), precision(results)
    if not tested.all():
        own = [_search(each._replace(fold=-1), rows, scores[:, :, penalty], corrections) for each in trials]
        shifts = np.where(tested, shifts, _lifts(dataset, answers(own, shares), rows, shares))
    return Choice(penalty, shares, shifts, np.where(photos > 0, before, unknown), np.where(tested, after, unknown))


def _lifts(dataset: CocoSet, results: list[Detections], rows: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The shifts (K,) of classes that cannot be tested, from the answers on the photos that they learned from.

    Few boxes make a head timid, even about those boxes.
    """
    right = [each.found[each.claimed >= 0] for each in judge(dataset, results)]
    odds, classes = logit(np.concatenate([n.scores for n in right])), np.concatenate([n.class_ids for n in right])
    own = np.array([np.median(odds[classes == row]) if row in classes else np.inf for row in rows])
    return (shares * OWN_LOGIT - own).clip(0, _SHIFTS[-1]).astype(np.float32)


def _search(trial: Trial, rows: np.ndarray, scores: np.ndarray, corrections: np.ndarray) -> Candidates:
    features, boxes, size = trial.seen
    return best_objects(
        corrected(boxes, features @ corrections[trial.fold].T, size), features @ scores[:, trial.fold].T, rows
    )


def _smoothed(merits: np.ndarray) -> np.ndarray:
    """Each share's merit (shares, K), mixed with its neighbours', since a few photos make it noisy."""
    padded = np.pad(merits, ((1, 1), (0, 0)), "edge")
    return padded[:-2] + 4 * merits + padded[2:]


def _shifts(
    dataset: CocoSet,
    results: list[Detections],
    rows: np.ndarray,
    photos: np.ndarray,
    shares: np.ndarray,
    threshold: float,
) -> np.ndarray:
    """The logits (K,) that move the threshold of each class's best F1 to `threshold`."""
    judged = judge(dataset, results)
    odds = logit(np.concatenate([each.scores for each in results])) - logit(np.array(threshold))
    classes, right = (
        np.concatenate([each.class_ids for each in results]),
        np.concatenate([each.claimed >= 0 for each in judged]),
    )
    false, kept = np.concatenate([each.false for each in judged]), sigmoid((odds + _SHIFTS[:, None]) / _BLUR)
    boxes = np.concatenate([each.class_ids[~each.crowd] for each in dataset.images])
    hits, misses = (np.array([kept[:, own & (classes == row)].sum(1) for row in rows]) for own in (right, false))
    f1 = 2 * hits / (hits + misses + np.maximum((boxes == rows[:, None]).sum(1, keepdims=True), 1))
    f1 -= 0.01 * _SHIFTS**2  # where the photos say little, the scores stay as they are
    common = _SHIFTS[np.average(f1, 0, photos).argmax()] * shares  # words need no shift, since they are calibrated
    return ((photos * _SHIFTS[f1.argmax(1)] + _PEERS * common) / (photos + _PEERS)).astype(np.float32)
