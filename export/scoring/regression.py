"""Fits one stage's score weights to labelled images, and moves each bias to where the default threshold works."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression

from box_kernels import logit, nms
from runtime.datasets.coco import LabelledImage
from runtime.datasets.evaluation import match
from runtime.pipeline.presets import THRESHOLD
from runtime.pipeline.stage import Evidence, Formula
from runtime.pipeline.stages.relabel import LEAD

Weights = dict[str, dict[str, float]]

_OVERLAPS = (0.5, 0.6, 0.7, 0.8)  # a box is as right as the share of these IoUs at which it matches a label
_NMS = 0.65
_PER_IMAGE = 200
_ROUNDS = 8


class Aims(NamedTuple):
    """What the default threshold must give on the fitting images. The strictest aim decides."""

    precision: float  # at IoU 0.5; for untrained classes, among the classes that an image holds
    firing: float = 1.0  # the share of absent classes that give a box
    unboxed: float = 1.0  # the same, of the classes that have no box in a partly labelled image


class Sample(NamedTuple):
    """One stage's evidence on one image."""

    image: LabelledImage
    evidence: Evidence
    group: int  # the set that the image is from, of which the first is the main one
    classes: np.ndarray  # (C,) bool: the set's classes that a model was trained on
    partial: bool  # whether a class that has no box may still be in the image


class _Judged(NamedTuple):
    kept: np.ndarray  # the candidates that NMS leaves, best first
    odds: np.ndarray
    right: np.ndarray  # (len(_OVERLAPS), N) bool
    present: np.ndarray  # the image has a box of the candidate's class


def fit_stage(formulas: Mapping[str, Formula], samples: Sequence[Sample], aims: Mapping[str, Aims]) -> Weights:
    """Weights for each formula that the samples have right and wrong boxes for.

    `aims` has the keys "trained" and "untrained", and the same with " alone" for a source that overrules the others.
    """
    weights: Weights = {}
    for name, formula in sorted(formulas.items(), key=lambda each: not each[1].alone):
        # The further sets box few of the trained classes that their images show.
        own = [n for n in samples if np.any(n.evidence.applies.get(name)) and not (formula.trained and n.group)]
        if not own or (fitted := _regress(name, formula, own)) is None:
            continue
        sure = {n: each for n, each in weights.items() if formulas[n].trained == formula.trained and not formula.alone}
        aim = aims[("trained" if formula.trained else "untrained") + " alone" * formula.alone]
        for _ in range(_ROUNDS):  # the sources that are sure by themselves do not move, so one shift falls short
            fitted["bias"] += (shift := _shift(own, sure | {name: fitted}, formula.trained, aim))
            if abs(shift) < 0.01:
                break
        weights[name] = {feature: round(weight, 4) for feature, weight in fitted.items()}
    return weights


def _judge(sample: Sample, weights: Weights) -> _Judged:
    applies = {name: sample.evidence.applies[name] for name in weights}
    found, chosen = (
        sample.evidence._replace(applies=applies).scored(weights),
        np.flatnonzero(np.any([*applies.values()], 0)),
    )
    kept = chosen[nms(found.boxes[chosen], found.scores[chosen], _NMS, found.rows[chosen])]
    found, image = found.take(kept), sample.image
    right = np.array([match(image, found.boxes, found.rows, iou) >= 0 for iou in _OVERLAPS])
    return _Judged(kept, logit(found.scores), right, np.isin(found.rows, image.class_ids))


def _regress(name: str, formula: Formula, samples: Sequence[Sample]) -> dict[str, float] | None:
    """Logistic regression, twice over, on what NMS leaves under the weights so far."""
    weights = formula.unfitted | {"bias": 0.0}
    for _ in range(2):
        rows, rightness, groups = [], [], []
        for sample in samples:
            judged = _judge(sample, {name: weights})
            crowded = np.isin(sample.evidence.found.rows[judged.kept], sample.image.class_ids[sample.image.crowd])
            usable = np.flatnonzero((judged.present | (not sample.partial)) & ~crowded)[:_PER_IMAGE]
            rows.append(np.stack([sample.evidence.features[n][judged.kept[usable]] for n in formula.unfitted], 1))
            rightness.append(judged.right[:, usable].mean(0))
            groups.append(np.full(len(usable), sample.group))
        features, right, group = map(np.concatenate, (rows, rightness, groups))
        if not 0 < right.mean() < 1:
            return None
        # A set counts by the root of its number of classes, however many boxes it has.
        classes = {each.group: len(each.classes) for each in samples}
        share = np.array([classes.get(number, 0) for number in range(group.max() + 1)]) ** 0.5
        counts = (share / np.maximum(np.bincount(group, right), 1))[group] * 100
        outcomes, counts = np.repeat([1, 0], len(right)), np.concatenate([counts * right, counts * (1 - right)])
        model = LogisticRegression(solver="newton-cholesky").fit(np.tile(features, (2, 1)), outcomes, counts)
        weights = dict(zip(weights, np.append(model.coef_, model.intercept_).tolist(), strict=True))
    return weights


def _shift(samples: Sequence[Sample], weights: Weights, trained: bool, aims: Aims) -> float:
    """What to add to the logits so that the default threshold just meets the aims."""
    odds, right = [], []
    asked: dict[bool, list[float]] = {False: [], True: []}  # each unboxed class's best logit, by `partial`
    for sample in samples:
        judged = _judge(sample, weights)
        counted = judged.present | (trained and not sample.partial)
        odds.append(judged.odds[counted])
        right.append(judged.right[0, counted])
        if LEAD in sample.evidence.features:  # absent classes are asked one at a time, when each is in the lead
            features = sample.evidence.features | {LEAD: np.zeros_like(sample.evidence.features[LEAD])}
            judged = _judge(sample._replace(evidence=sample.evidence._replace(features=features)), weights)
        best = np.full(len(sample.classes), -30.0)
        np.maximum.at(best, sample.evidence.found.rows[judged.kept], judged.odds)
        unboxed = (sample.classes == trained) & ~np.isin(np.arange(len(best)), sample.image.class_ids)
        asked[sample.partial] += best[unboxed].tolist()
    ranked = np.concatenate(odds)
    order = np.argsort(-ranked)
    precision = np.cumsum(np.concatenate(right)[order]) / np.arange(1, len(order) + 1)
    lowest = ranked[order[np.flatnonzero(precision >= aims.precision).max(initial=0)]]
    for partial, share in ((False, aims.firing), (True, aims.unboxed)):
        if asked[partial]:
            lowest = max(lowest, np.quantile(asked[partial], 1 - share))
    return float(logit(np.array(THRESHOLD)) - lowest)
