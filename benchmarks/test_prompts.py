"""Prompts as people write them, and pictures that need closer views. Counts are true boxes found at the defaults."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageOps

from benchmarks.sweep import Sweep
from box_kernels import pairwise_iou
from runtime import Engine
from runtime.datasets import evaluation
from runtime.media.images import read_image

NAMES = ("fast", "balanced")
WORDINGS = ("a {}.", "a photo of a {}", "find all {}s", "{}s")
REGULAR = ("car", "chair", "cup", "cow", "dog", "bottle", "horse", "umbrella")  # their plurals end in a plain s
KINDS = {
    "animal": ("bird", "cat", "dog", "horse", "sheep", "cow", "elephant", "bear", "zebra", "giraffe"),
    "vehicle": ("bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat"),
    "furniture": ("chair", "couch", "bench", "bed", "dining table"),
    "fruit": ("banana", "apple", "orange"),
    "bat": ("baseball bat",),
}


def hits(found, boxes, image):
    """How many of `boxes` the detections find, whatever their labels."""
    truth = replace(image, boxes=boxes, class_ids=np.zeros(len(boxes), int), crowd=np.zeros(len(boxes), bool))
    return int((evaluation.match(truth, found.boxes, np.zeros(len(found), int), 0.5) >= 0).sum())


def boxes_of(dataset, image, names):
    ids = [list(dataset.classes).index(name) for name in names]
    return image.boxes[np.isin(image.class_ids, ids) & ~image.crowd]


@pytest.fixture
def coco(dataset):
    if dataset.federated or not dataset.classes.keys() >= {name for kinds in KINDS.values() for name in kinds}:
        pytest.skip("needs COCO's classes")
    return replace(dataset, images=dataset.images[:120])


@pytest.mark.parametrize("name", NAMES)
def test_wordings_and_general_words(name, bundle, backend, coco, report):
    sweep = Sweep(bundle, backend)
    engine, worded = sweep.engine(name), dict.fromkeys(("{}", *WORDINGS), 0)
    general = {
        word: {"its kinds find": 0, "it finds": 0, "photos without one": 0, "that give a box": 0} for word in KINDS
    }
    for image, picture in sweep.pictures(coco):
        for noun in (each for each in REGULAR if len(boxes_of(coco, image, [each]))):
            for wording in worded:
                worded[wording] += hits(
                    engine.detect(picture, wording.format(noun)), boxes_of(coco, image, [noun]), image
                )
        for word, kinds in KINDS.items():
            found, row = engine.detect(picture, word), general[word]
            if len(boxes := boxes_of(coco, image, kinds)):
                row["its kinds find"] += hits(engine.detect(picture, kinds), boxes, image)
                row["it finds"] += hits(found, boxes, image)
            else:
                row["photos without one"] += 1
                row["that give a box"] += len(found) > 0
    assert worded["{}"] > 0
    report(f"{name}: wordings", {wording.format("cup"): {"found": count} for wording, count in worded.items()})
    report(f"{name}: general words", general)


def stack(dataset, images):
    """Photos at 640x480, one below the other. Returns the picture, the photos and each one's true boxes."""
    photos = [read_image(each.path).image for each in images]
    boxes = [
        boxes_of(dataset, image, dataset.classes) * np.tile(np.divide((640, 480), photo.size), 2)
        for image, photo in zip(images, photos, strict=True)
    ]
    photos = [np.asarray(each.resize((640, 480))) for each in photos]
    return np.concatenate(photos), photos, boxes


def crowd(engine, dataset, name, columns, rows):
    """The clearest of a set's largest objects of a class, pasted over a grey picture. Returns that and the boxes."""
    options = [(image, box) for image in dataset.images for box in boxes_of(dataset, image, [name])]
    largest = sorted(options, key=lambda each: -(each[1][2:] - each[1][:2]).min())[:6]
    cutouts = [read_image(image.path).image.crop(box.tolist()).resize((80, 80)) for image, box in largest]

    def clearness(cutout):  # a label may hold a whole pile of oranges, whose best box is one of them
        best = engine.detect(ImageOps.expand(cutout, 80, "grey"), name, 0, 1)
        return best.scores[0] * pairwise_iou(best.boxes, [(80, 80, 160, 160)]).item()

    cutout, wall = max(cutouts, key=clearness), Image.new("RGB", (100 * columns, 100 * rows), "grey")
    corners = [(100 * x + 10, 100 * y + 10) for x in range(columns) for y in range(rows)]
    for corner in corners:
        wall.paste(cutout, corner)
    return wall, np.array([(x, y, x + 80, y + 80) for x, y in corners], np.float32)


@pytest.mark.parametrize("name", NAMES)
def test_crowds_and_long_pictures(name, bundle, backend, dataset, coco, report):
    rows, any_image = {}, coco.images[0]
    with Engine(bundle, name, backend) as engine:
        for noun, columns, lines in (("stop sign", 16, 12), ("orange", 14, 10), ("clock", 10, 8)):
            wall, boxes = crowd(engine, dataset, noun, columns, lines)
            found = {tile: engine.detect(wall, noun, max_detections=1000, tile=tile) for tile in (0, None)}
            rows[f"{noun} crowd"] = {"wanted": len(boxes), "tile=0": hits(found[0], boxes, any_image)}
            rows[f"{noun} crowd"] |= {"default": hits(found[None], boxes, any_image), "boxes": len(found[None])}
        row = rows["3 stacks of 8 photos, against one by one"] = dict.fromkeys(
            ("wanted", "tile=0", "default", "boxes"), 0
        )
        for start in range(0, min(len(coco.images), 24), 8):
            tall, photos, boxes = stack(coco, coco.images[start : start + 8])
            for photo, own in zip(photos, boxes, strict=True):
                row["wanted"] += hits(engine.detect(photo, coco.classes), own, any_image)
            shifted = np.concatenate([own + np.array([0, 480 * n] * 2) for n, own in enumerate(boxes)])
            for column, tile in (("tile=0", 0), ("default", None)):
                row[column] += hits(found := engine.detect(tall, coco.classes, tile=tile), shifted, any_image)
            row["boxes"] += len(found)
    assert row["wanted"] > 0
    report(f"{name}: crowds and long pictures", rows)


@pytest.mark.parametrize("name", NAMES)
def test_who_has_no_hard_hat(name, bundle, backend, dataset, report):
    if not dataset.classes.keys() >= {"person", "hard hat"}:
        pytest.skip("needs people and hard hats")
    answers = {True: [], False: []}  # by whether the person wears one: the answer, or None if the person was missed
    with Engine(bundle, name, backend) as engine:
        for image in dataset.images:
            found = engine.detect(image.path, ["person", "hard hat"], inside={"hard hat": "person"})
            people, hats = boxes_of(dataset, image, ["person"]), boxes_of(dataset, image, ["hard hat"])
            truth = replace(
                image, boxes=people, class_ids=np.zeros(len(people), int), crowd=np.zeros(len(people), bool)
            )
            claimed = evaluation.match(truth, found.boxes, found.class_ids, 0.5).tolist()
            # A true hat belongs to the person whose box holds its centre and has the nearest top middle.
            centres, heads = (hats[:, :2] + hats[:, 2:]) / 2, np.stack([people[:, ::2].mean(1), people[:, 1]], 1)
            within = ((centres[:, None] >= people[:, :2]) & (centres[:, None] <= people[:, 2:])).all(2)
            distances = np.where(within, np.linalg.norm(centres[:, None] - heads, axis=2), np.inf)
            wearers = {each.argmin() for each in distances if np.isfinite(each).any()}
            for number in np.flatnonzero(people[:, 3] - people[:, 1] > 100):
                answers[number in wearers].append(claimed.index(number) in found.parents if number in claimed else None)
    rows = {
        label: {"people": len(own), "found": len(own) - own.count(None), "answered rightly": own.count(wears)}
        for label, wears in (("wearers", True), ("the rest", False))
        for own in [answers[wears]]
    }
    assert rows["wearers"]["found"] > 0
    report(f"{name}: hard hats on people over 100 px tall", rows)
