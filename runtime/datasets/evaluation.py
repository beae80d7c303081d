"""Accuracy on a labelled set. `ovdet eval` and the benchmarks both use this."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from tqdm import tqdm

from box_kernels import pairwise_iou
from runtime.bundle import Bundle
from runtime.datasets.coco import CocoSet, LabelledImage, xywh
from runtime.engine import Engine
from runtime.errors import InputError
from runtime.results.detections import Detections
from runtime.vocabulary.vocabulary import Vocabulary


def unseen(dataset: CocoSet, bundle: Bundle) -> CocoSet:
    """The set without the images that the bundle's models were trained or fitted on."""
    seen = {stem for part in bundle.parts.values() for stem in getattr(part.settings, "seen", ())}
    images = [image for image in dataset.images if image.path.stem not in seen]
    if not images:
        raise InputError("The set has no image that the models were not trained on, so there is nothing to score.")
    if left_out := len(dataset.images) - len(images):
        logging.getLogger("ovdet").warning("Leaving out %d images that the models were trained on.", left_out)
    return replace(dataset, images=images)


def evaluate(engine: Engine, dataset: CocoSet, **options: Any) -> dict[str, float]:
    """Every image's best detections, with no threshold, scored by `score`."""
    dataset = unseen(dataset, engine.bundle)
    return score(engine, dataset, search(engine, dataset, engine.vocabulary(dataset.classes), **options))


def search(engine: Engine, dataset: CocoSet, vocabulary: Vocabulary, **options: Any) -> list[Detections]:
    """Every image's best detections, with no threshold."""
    if all(image.crowd.all() for image in dataset.images):
        raise InputError("The labels have no boxes of these classes, so there is nothing to score.")
    paths = [image.path for image in dataset.images]
    results = engine.stream(paths, vocabulary, threshold=0.0, max_detections=most(dataset), **options)
    return list(tqdm(results, total=len(paths), unit="image", leave=False, disable=None))


def score(
    engine: Engine, dataset: CocoSet, results: Sequence[Detections], thresholds: np.ndarray | None = None
) -> dict[str, float]:
    """AP over all detections; recall and precision over those that pass their class's threshold, or the default."""
    figures = {"images": len(results)} | average_precision(dataset, results)
    if dataset.federated:
        trained = engine.trained_classes(dataset.classes)
        for group, inside in (("known", True), ("novel", False)):
            if ids := [index for index, name in enumerate(dataset.classes) if (name in trained) == inside]:
                figures[f"AP {group}"] = average_precision(dataset, results, ids)["AP"]
    else:
        floors = engine.thresholds(engine.vocabulary(dataset.classes)) if thresholds is None else thresholds
        kept = [found[found.scores >= floors[found.class_ids]] for found in results]
        for iou in (0.1, 0.5):
            figures[f"recall@{iou}"], figures[f"precision@{iou}"] = recall_precision(dataset, kept, iou)
    figures["class-agnostic recall@0.5"] = box_recall(dataset, [found.boxes for found in results], 0.5)
    return {name: round(value, 3) for name, value in figures.items()}


def average_precision(
    dataset: CocoSet, results: Sequence[Detections], class_ids: Sequence[int] | None = None
) -> dict[str, float]:
    """COCO's box AP, AP50 and small-object AP, in percent, over all classes or the given ones."""
    table = precision_table(dataset, results, class_ids)
    parts = {"AP": table[..., 0], "AP50": table[0, ..., 0], "AP small": table[..., 1]}
    return {name: mean_precision(part) for name, part in parts.items()}


def mean_precision(values: np.ndarray) -> float:
    """A part of `precision_table` as AP, in percent."""
    return 100 * float(values[values >= 0].mean()) if (values >= 0).any() else 0.0


def precision_table(
    dataset: CocoSet, results: Sequence[Detections], class_ids: Sequence[int] | None = None
) -> np.ndarray:
    """Precision by IoU, recall, class and area (all, then small), or -1 where there is no true box."""
    records = [
        {"image_id": number, "category_id": each.class_id + 1, "bbox": xywh(each.box), "score": each.score}
        for number, (_, found) in enumerate(zip(dataset.images, results, strict=True), 1)
        for each in found
    ]
    if not records:
        return np.zeros((1, 1, len(dataset.classes), 2))
    truth = _truth(dataset)
    scorer = COCOeval_faster(truth, truth.loadRes(records), "bbox", lvis_style=dataset.federated)
    scorer.params.maxDets = [most(dataset)]
    if class_ids is not None:
        scorer.params.catIds = [index + 1 for index in class_ids]
    scorer.evaluate()
    scorer.accumulate()
    return scorer.eval["precision"][..., -1]


def _truth(dataset: CocoSet) -> COCO:
    """The labels as the scorer needs them: images and classes numbered from 1, and every field of LVIS present."""
    images = {image.id: number for number, image in enumerate(dataset.images, 1)}
    classes = {str(each["id"]): number for number, each in enumerate(dataset.labels["categories"], 1)}
    records = [
        {"id": images[each["id"]]}
        | {
            key: [classes[name] for name in map(str, each.get(key) or ()) if name in classes]
            for key in ("neg_category_ids", "not_exhaustive_category_ids")
        }
        for each in dataset.labels["images"]
        if each["id"] in images
    ]
    boxes = [
        {"id": number, "image_id": images[each["image_id"]], "category_id": classes[str(each["category_id"])]}
        | {"bbox": each["bbox"], "area": each.get("area", np.prod(each["bbox"][2:])), "iscrowd": each["iscrowd"]}
        for number, each in enumerate(dataset.labels["annotations"], 1)
        if each["image_id"] in images
    ]
    categories = [{"id": number, "frequency": "f"} for number in classes.values()]  # no figure here uses frequency
    return COCO({"images": records, "categories": categories, "annotations": boxes})


def match(image: LabelledImage, boxes: np.ndarray, class_ids: np.ndarray, iou: float) -> np.ndarray:
    """For detections in order of score, the true box that each one claims, or -1. Crowds are not matched."""
    overlap = pairwise_iou(boxes, image.boxes) * ((class_ids[:, None] == image.class_ids) & ~image.crowd)
    claimed = np.full(len(boxes), -1)
    for index in np.flatnonzero((overlap >= iou).any(1)):
        if overlap[index].max() >= iou:
            claimed[index] = overlap[index].argmax()
            overlap[:, claimed[index]] = 0
    return claimed


def recall_precision(dataset: CocoSet, results: Sequence[Detections], iou: float) -> tuple[float, float]:
    pairs = zip(dataset.images, results, strict=True)
    right = sum(int((match(image, found.boxes, found.class_ids, iou) >= 0).sum()) for image, found in pairs)
    wanted = sum(int((~image.crowd).sum()) for image in dataset.images)
    return right / max(wanted, 1), right / max(sum(map(len, results)), 1)


def box_recall(dataset: CocoSet, boxes: Sequence[np.ndarray], iou: float) -> float:
    """The share of true boxes that some box overlaps by `iou`, whatever its class."""
    pairs = zip(dataset.images, boxes, strict=True)
    covered = np.concatenate([(pairwise_iou(image.boxes[~image.crowd], own) >= iou).any(1) for image, own in pairs])
    return float(covered.sum() / max(len(covered), 1))


def most(dataset: CocoSet) -> int:
    """How many detections of an image its set's protocol counts."""
    return 300 if dataset.federated else 100
