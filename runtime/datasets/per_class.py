"""Each class's precision and recall at every threshold, and the mistakes behind them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from runtime.datasets.coco import CocoSet, LabelledImage
from runtime.datasets.evaluation import match, mean_precision, precision_table
from runtime.results.detections import Detections

IOU = 0.5
_THRESHOLDS = np.arange(1, 1001) / 1000


@dataclass(frozen=True)
class Judged:
    """An image's detections, set against its labels."""

    image: LabelledImage
    found: Detections
    claimed: np.ndarray  # (N,) the true box that each detection found, or -1
    false: np.ndarray  # (N,) bool; a detection of which the labels cannot tell is neither right nor false


@dataclass(frozen=True)
class ClassResult:
    name: str
    boxes: int  # how many the labels have
    ap: float
    ap50: float
    threshold: float
    right: np.ndarray  # the scores of its right detections, rising
    false: np.ndarray  # and those of its false ones

    def at(self, thresholds: np.ndarray | float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Precision, recall and F1."""
        right, false = (len(scores) - np.searchsorted(scores, thresholds) for scores in (self.right, self.false))
        kept = right + false
        return right / np.maximum(kept, 1), right / max(self.boxes, 1), 2 * right / np.maximum(kept + self.boxes, 1)

    def curve(self) -> np.ndarray:
        """Recall and precision (N, 2) as the threshold falls."""
        scores = np.concatenate([self.right, self.false])
        precision, recall, _ = self.at(np.unique(np.concatenate([self.right, np.floor(scores * 200) / 200]))[::-1])
        return np.stack([recall, precision], 1)

    @property
    def best_threshold(self) -> float | None:
        """The middle of the highest range of thresholds that gives the best F1. None if none finds anything."""
        f1 = self.at(_THRESHOLDS)[2]
        best = np.flatnonzero(f1 == f1.max())
        best = np.split(best, np.flatnonzero(np.diff(best) > 1) + 1)[-1]
        return float(_THRESHOLDS[best[len(best) // 2]]) if f1.max() else None

    def figures(self) -> dict[str, float | None]:
        """Its row of the table. A figure that the labels cannot give is None."""
        best, (precision, recall, f1) = self.best_threshold, self.at(self.threshold)
        kept = max(self.right.max(initial=-1), self.false.max(initial=-1)) >= self.threshold
        figures = {
            "boxes": self.boxes,
            "AP": self.ap if self.boxes else None,
            "AP50": self.ap50 if self.boxes else None,
            "threshold": self.threshold,
            "precision": float(precision) if kept else None,
            "recall": float(recall) if self.boxes else None,
            "F1": float(f1) if self.boxes else None,
            "best threshold": best,
            "best F1": None if best is None else float(self.at(best)[2]),
        }
        return {name: None if value is None else round(value, 3) for name, value in figures.items()}


def judge(dataset: CocoSet, results: Sequence[Detections]) -> list[Judged]:
    judged = []
    for image, found, checked in zip(dataset.images, results, _checked_classes(dataset), strict=True):
        claimed = match(image, found.boxes, found.class_ids, IOU)
        false = (claimed < 0) & checked[found.class_ids] & ~_in_crowd(image, found)
        judged.append(Judged(image, found, claimed, false))
    return judged


def by_class(dataset: CocoSet, judged: Sequence[Judged], thresholds: np.ndarray) -> list[ClassResult]:
    """The classes that have a true box, or a false one that passes the threshold."""
    table = precision_table(dataset, [each.found for each in judged])
    scores = np.concatenate([each.found.scores for each in judged]).astype(float)
    class_ids = np.concatenate([each.found.class_ids for each in judged])
    right = np.concatenate([each.claimed >= 0 for each in judged])
    false = np.concatenate([each.false for each in judged])
    true_ids = np.concatenate([image.class_ids[~image.crowd] for image in dataset.images])
    classes = []
    for index, name in enumerate(dataset.classes):
        own, boxes, threshold = class_ids == index, int((true_ids == index).sum()), float(thresholds[index])
        if boxes or (scores[own & false] >= threshold).any():
            ap, ap50 = mean_precision(table[:, :, index, 0]), mean_precision(table[0, :, index, 0])
            sorted_scores = np.sort(scores[own & right]), np.sort(scores[own & false])
            classes.append(ClassResult(name, boxes, ap, ap50, threshold, *sorted_scores))
    return classes


def table_rows(classes: Sequence[ClassResult]) -> list[list[str]]:
    """A header and a row for each class, as text."""

    def cell(column: str, value: float | None) -> str:
        digits = {"boxes": 0, "AP": 1, "AP50": 1, "threshold": 3, "best threshold": 3}.get(column, 2)
        return "-" if value is None else f"{value:.{digits}f}"

    rows = [[each.name, *(cell(*figure) for figure in each.figures().items())] for each in classes]
    return [["class", *classes[0].figures()], *rows]


def _checked_classes(dataset: CocoSet) -> Iterator[np.ndarray]:
    """For each image, the classes whose objects all have a box. Only LVIS's labels leave some out."""
    ids, federated = np.array([str(each["id"]) for each in dataset.labels["categories"]]), dataset.federated
    records = {record["id"]: record for record in dataset.labels["images"]}
    for image in dataset.images:
        checked = np.ones(len(ids), bool)
        if federated:
            absent, partly = (
                np.isin(ids, [str(each) for each in records[image.id].get(key) or ()])
                for key in ("neg_category_ids", "not_exhaustive_category_ids")
            )
            checked = (absent | np.isin(np.arange(len(ids)), image.class_ids)) & ~partly
        yield checked


def _in_crowd(image: LabelledImage, found: Detections) -> np.ndarray:
    """Which detections lie mostly within a crowd of their class."""
    boxes, crowds = found.boxes[:, None], image.boxes[image.crowd]
    shared = (np.minimum(boxes[..., 2:], crowds[:, 2:]) - np.maximum(boxes[..., :2], crowds[:, :2])).clip(0).prod(2)
    inside = shared > IOU * (boxes[..., 2:] - boxes[..., :2]).prod(2)
    return (inside & (found.class_ids[:, None] == image.class_ids[image.crowd])).any(1)
