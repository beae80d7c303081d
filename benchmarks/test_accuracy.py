"""Accuracy on each `--data` set, through `runtime.datasets.evaluation` as `ovdet eval` uses it."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from faster_coco_eval import mask as mask_tools
from PIL import Image

from benchmarks.plots import plot_sizes
from benchmarks.sweep import Sweep
from benchmarks.timing import MEDIAN, race
from benchmarks.variants import compare, swapped
from box_kernels import srm_minmax
from export.build import BuildOptions, build
from runtime import Engine, Example
from runtime.cache import cache_folder
from runtime.datasets import evaluation
from runtime.datasets.coco import CocoSet, xywh
from runtime.pipeline.frame import Frame
from runtime.pipeline.stages import papers
from runtime.pipeline.stages.consolidate import Consolidate
from runtime.pipeline.stages.mirror import Mirror
from runtime.pipeline.stages.regions import propose
from runtime.pipeline.stages.segment import Refine


class OneAtATime:
    """Asks for each class alone, at the default threshold."""

    def __init__(self, engine, dataset):
        self.engine, self.fired, self.found = engine, [], []
        self.classes = [engine.vocabulary({name: synonyms}) for name, synonyms in dataset.classes.items()]

    def __call__(self, image, picture):
        large = ((image.boxes[:, 2:] - image.boxes[:, :2]).prod(1) > 96**2) & ~image.crowd
        for number, vocabulary in enumerate(self.classes):
            found, own = self.engine.detect(picture, vocabulary), image.class_ids == number
            if not own.any():
                self.fired.append(len(found) > 0)
            elif (own & large).any():
                self.found.append((evaluation.match(image, found.boxes, found.class_ids + number, 0.5) >= 0).any())

    def figures(self):
        return {"absent classes that fire, %": 100 * np.mean(self.fired), "large found, %": 100 * np.mean(self.found)}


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


def test_presets(bundle, backend, dataset, report):
    sweep, proposals = Sweep(bundle, backend), []
    presets = {name: name for name in ("fast", "balanced", "accurate")}
    presets |= {f"{name}, NMS for BCC": swapped(name, Consolidate, papers.Suppress()) for name in ("fast", "balanced")}
    presets["accurate without the mirror"] = swapped("accurate", Mirror)
    presets["accurate without SAM"] = swapped("accurate", Refine)
    presets["accurate without SRM"] = swapped("accurate", Refine, Refine(srm=None))
    presets["accurate, min-max SRM"] = swapped("accurate", Refine, Refine(srm=srm_minmax))
    if not dataset.federated:
        presets["DUCE without BCC"] = swapped("duce", papers.CentreClusters)
        for eps in (5, 15, 25, 35, 50):
            presets[f"DUCE, eps {eps}"] = swapped("duce", papers.CentreClusters, papers.CentreClusters(eps))
    fast, masks = sweep.engine("fast"), MaskOverlap(sweep.engine("balanced"), dataset)
    single = {
        name: OneAtATime(sweep.engine(name), dataset) for name in ("fast", "balanced") if len(dataset.classes) <= 100
    }

    def watch_proposals(_, picture):
        with fast._backend.lane() as lane:
            proposals.append(propose(Frame(picture, fast.vocabulary(), fast._models, lane)))

    rows = compare(sweep, dataset, presets, watch_proposals, masks, *single.values())
    if not dataset.federated:
        rows |= papers_figures()
    report("Accuracy", rows)
    others = {name: each.figures() for name, each in single.items()}
    others.setdefault("fast", {})["recall of 300 proposals"] = evaluation.box_recall(dataset, proposals, 0.5)
    if masks.overlaps:
        others.setdefault("balanced", {}).update({"mask IoU": np.mean(masks.overlaps), "masks": len(masks.overlaps)})
    report("One class at a time, proposals and masks", others)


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
        for tile in (None, 1024, 768):
            results[f"tile={tile}"].append(fast.detect(wall, dataset.classes, 0, tile=tile))
    labels = dataset.labels | {"images": [{"id": each.id} for each in mosaics], "annotations": annotations}
    walls = CocoSet(mosaics, dataset.classes, labels)
    rows = {name: evaluation.average_precision(walls, found) for name, found in results.items()}
    assert rows["tile=768"]["AP"] > 0
    report(f"fast on {len(mosaics)} mosaics of 3x3 images, 1920x1440", rows)


def test_prompts_by_example(bundle, backend, dataset, pytestconfig, report):
    if not (folder := pytestconfig.getoption("examples")):
        pytest.skip("needs --examples")
    source, examples = CocoSet.read(folder), defaultdict(list)
    for image in source.images:
        for class_id in np.unique(image.class_ids[~image.crowd]):
            boxes = image.boxes[(image.class_ids == class_id) & ~image.crowd]
            if (sizes := (boxes[:, 2:] - boxes[:, :2]).prod(1)).max() > 48**2:
                examples[list(source.classes)[class_id]].append(Example(image.path, boxes[sizes.argmax()]))
    shown = [number for number, name in enumerate(dataset.classes) if examples[name]]
    if len(shown) < len(dataset.classes) / 2:
        pytest.skip("--examples has too few of this set's classes")
    sweep, rows = Sweep(bundle, backend), defaultdict(list)
    engine = sweep.engine("fast")
    vocabularies = {
        f"{count} example(s){' and text' * text}": engine.vocabulary(
            {name: examples[name][:count] + words * text for name, words in dataset.classes.items()}
        )
        for count, text in ((1, False), (5, False), (5, True))
    }
    for _, picture in sweep.pictures(dataset):
        for name, vocabulary in vocabularies.items():
            rows[name].append(engine.detect(picture, vocabulary, 0))
    rows = {name: evaluation.average_precision(dataset, found, shown) for name, found in rows.items()}
    assert all(row["AP"] > 0 for row in rows.values())
    report(f"fast with example prompts, {len(shown)} classes", rows)


@pytest.mark.long
def test_full_precision(backend, dataset, report):
    built = build(BuildOptions("accurate", out=cache_folder() / "benchmarks/fp32", precision="fp32"))
    presets = {name: name for name in ("fast", "balanced", "accurate")}
    report("Every graph in fp32", compare(Sweep(built.folder, backend), dataset, presets))


@pytest.mark.long
def test_canvas_sizes(bundle, backend, dataset, photo, report):
    engines = {"640": Engine(bundle, "fast", backend)}
    for size in (320, 480, 800):
        built = build(BuildOptions("fast", out=cache_folder() / f"benchmarks/{size}", size=size, masks=False))
        engines[str(size)] = Engine(built.folder, "fast", backend)
    rows = race({size: partial(engines[size].detect, photo, dataset.classes) for size in sorted(engines)})
    for size, row in rows.items():
        row["AP"] = evaluation.evaluate(engines[size], dataset)["AP"]
        assert row["AP"] > 0
    path = plot_sizes({size: (row[MEDIAN], row["AP"]) for size, row in rows.items()})
    report(f"fast by --size, plotted in {path}", rows)
