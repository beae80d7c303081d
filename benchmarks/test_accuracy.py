"""Accuracy on each `--data` set, through `runtime.datasets.evaluation` as `ovdet eval` uses it."""

from collections import defaultdict
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from faster_coco_eval import mask as mask_tools
from msgspec.structs import replace as replace_fields
from PIL import Image

from benchmarks.peers import OwlVit
from benchmarks.sweep import Sweep
from benchmarks.variants import changed, compare, without
from export.build import build
from runtime.cache import cache_folder
from runtime.datasets import evaluation
from runtime.datasets.coco import CocoSet, xywh
from runtime.media.images import read_image
from runtime.pipeline import stages

NAMES = ("fast", "balanced", "accurate")


class OneAtATime:
    """Asks for each class alone, at the default threshold.

    With federated labels it asks for the untrained classes that an image was checked for, and counts smaller objects.
    """

    def __init__(self, engine, dataset):
        self.engine, self.fired, self.found, self.side = engine, [], [], 32 if dataset.federated else 96
        self.classes = [{name: synonyms} for name, synonyms in dataset.classes.items()]
        self.vocabulary = cache(lambda number: engine.vocabulary(self.classes[number]))
        self.asked = {image.id: range(len(self.classes)) for image in dataset.images}
        if dataset.federated:
            trained, categories = engine.trained_classes(dataset.classes), dataset.labels["categories"]
            numbers = {each["id"]: n for n, each in enumerate(categories) if trained.isdisjoint(self.classes[n])}
            absent = {each["id"]: each["neg_category_ids"] for each in dataset.labels["images"]}
            for image in dataset.images:
                checked = {*absent[image.id], *(categories[each]["id"] for each in image.class_ids)}
                self.asked[image.id] = [numbers[each] for each in checked if each in numbers]

    def __call__(self, image, picture):
        large = ((image.boxes[:, 2:] - image.boxes[:, :2]).prod(1) > self.side**2) & ~image.crowd
        for number in self.asked[image.id]:
            found, own = self.engine.detect(picture, self.vocabulary(number)), image.class_ids == number
            if not own.any():
                self.fired.append(len(found) > 0)
            elif (own & large).any():
                self.found.append((evaluation.match(image, found.boxes, found.class_ids + number, 0.5) >= 0).any())

    def figures(self):
        return {
            "absent classes": len(self.fired),
            "that fire, %": 100 * np.mean(self.fired),
            f"classes with an object over {self.side} px": len(self.found),
            "that are found, %": 100 * np.mean(self.found),
        }


class MaskOverlap:
    """The IoU of the masks of detections that match a true box at IoU 0.75."""

    def __init__(self, engine, dataset):
        self.engine, self.classes, self.overlaps = engine, engine.vocabulary(dataset.classes), []
        self.truth = defaultdict(list)
        for each in dataset.labels["annotations"]:
            self.truth[each["image_id"]].append(each.get("segmentation"))

    def __call__(self, image, picture):
        if not any(truth := self.truth[image.id]):
            return
        found = self.engine.detect(picture, self.classes, masks=True)
        for index, claimed in enumerate(evaluation.match(image, found.boxes, found.class_ids, 0.75)):
            if claimed >= 0 and truth[claimed]:
                true = mask_tools.segmToRle(truth[claimed], *picture.size)
                self.overlaps.append(mask_tools.iou([found.masks.rle(index)], [true], [0])[0, 0])


def test_presets(bundle, backend, presets, dataset, pytestconfig, report):
    sweep, accurate = Sweep(bundle, backend), presets["accurate"]
    ablations = {
        "balanced, its open detector alone": replace_fields(
            presets["balanced"], stages=(presets["balanced"].stages[0], stages.Consolidate(reads=("owl",)))
        ),
        "accurate without the mirror": changed(
            changed(accurate, stages.Owl, mirrored=False), stages.Detector, mirrored=False
        ),
        "accurate without SAM": without(accurate, stages.Refine),
        "accurate without SAM or SigLIP": without(without(accurate, stages.Refine), stages.Relabel),
    }
    variants = {name: name for name in NAMES} | (ablations if pytestconfig.getoption("long") else {})
    masks = MaskOverlap(sweep.engine("balanced"), dataset)
    asks = dataset.federated or len(dataset.classes) == 80  # only these label every class, or say which are absent
    single = {name: OneAtATime(sweep.engine(name), dataset) for name in NAMES[:2] if asks}
    report("Accuracy", compare(sweep, dataset, variants, masks, *single.values()))
    others = {name: each.figures() for name, each in single.items()}
    if masks.overlaps:
        others.setdefault("balanced", {}).update({"mask IoU": np.mean(masks.overlaps), "masks": len(masks.overlaps)})
    if others:
        report("One class at a time, and masks", others)


def test_owl_vit(fast, dataset, tmp_path, report):
    peer = OwlVit(tmp_path, dataset.classes)
    results = [peer.detect(read_image(each.path).image, evaluation.most(dataset)) for each in dataset.images]
    figures = evaluation.score(fast, dataset, results)
    assert figures["AP"] > 0
    report("The peer", {"OWL-ViT B/32": {name: each for name, each in figures.items() if "AP" in name}})


def test_the_rpn_head(bundle, backend, presets, dataset, report):
    """The `rpn` preset, and DUCE's recipe on the same head."""
    variants = {"rpn": "rpn", "rpn, no person penalty": changed(presets["rpn"], stages.Regions, person_penalty=0)}
    if len(dataset.classes) == 80:
        variants["DUCE without BCC"] = without(presets["duce"], stages.CentreClusters)
        variants |= {f"DUCE, eps {eps}": changed(presets["duce"], stages.CentreClusters, eps=eps) for eps in (15, 35)}
    rows = compare(Sweep(bundle, backend), dataset, variants)
    report("The RPN head", rows | (papers_figures() if len(rows) > 2 else {}))


def papers_figures():
    """As published in the DUCE paper, for its known / unknown classes, on other images."""
    columns = "recall@0.1", "precision@0.1", "recall@0.5", "precision@0.5"
    published = {
        "the paper's, without BCC": ("0.77 / 0.77", "0.02 / 0.05", "0.56 / 0.48", "0.02 / 0.03"),
        "the paper's, eps 35": ("0.61 / 0.62", "0.21 / 0.23", "0.25 / 0.24", "0.08 / 0.08"),
    }
    return {name: dict(zip(columns, row, strict=True)) for name, row in published.items()}


def test_tiles_on_mosaics(fast, dataset, report):
    mosaics, annotations, results = [], [], defaultdict(list)
    for number in range(min(len(dataset.images) // 9, 12)):
        wall = Image.new("RGB", (1920, 1440))
        for place, image in enumerate(dataset.images[9 * number : 9 * number + 9]):
            corner, photo = (640 * (place % 3), 480 * (place // 3)), Image.open(image.path)
            wall.paste(photo.resize((640, 480)), corner)
            boxes = image.boxes * np.tile(np.divide((640, 480), photo.size), 2) + corner * 2
            for box, class_id, crowd in zip(boxes.tolist(), image.class_ids, image.crowd.tolist(), strict=True):
                category = dataset.labels["categories"][class_id]["id"]
                annotations.append({"image_id": number, "category_id": category, "bbox": xywh(box), "iscrowd": crowd})
        mosaics.append(replace(image, id=number))
        for tile in (0, 1024, 768):
            results[f"tile={tile}"].append(fast.detect(wall, dataset.classes, 0, tile=tile))
    labels = dataset.labels | {"images": [{"id": each.id} for each in mosaics], "annotations": annotations}
    walls = CocoSet(mosaics, dataset.classes, labels)
    rows = {name: evaluation.average_precision(walls, found) for name, found in results.items()}
    assert rows["tile=768"]["AP"] > 0
    report(f"fast on {len(mosaics)} mosaics of 3x3 images, 1920x1440", rows)


@pytest.mark.long
def test_full_precision(backend, dataset, report):
    built = build(cache_folder() / "benchmarks/fp32", precision="fp32", masks=False)
    report("Every graph in fp32", compare(Sweep(built.folder, backend), dataset, {f"{n}, fp32": n for n in NAMES[:2]}))
