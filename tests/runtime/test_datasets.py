import json

import numpy as np
import pytest
from PIL import Image

from runtime import Detections, InputError
from runtime.datasets import evaluation
from runtime.datasets.coco import CocoSet, xywh
from tests.support.checks import CAT, CUP


@pytest.fixture
def labels():
    return {
        "images": [
            {"id": 5, "file_name": "cat.jpg", "width": 451, "height": 300},
            {"id": 6, "file_name": "cup.jpg", "width": 600, "height": 400},
        ],
        "categories": [{"id": 17, "name": "cat"}, {"id": 47, "name": "cup"}],
        "annotations": [
            {"image_id": 5, "category_id": 17, "bbox": xywh(CAT)},
            {"image_id": 6, "category_id": 47, "bbox": xywh(CUP)},
        ],
    }


@pytest.fixture
def save(tmp_path, cat, coffee, labels):
    def save(photos="images", file="instances.json"):
        for folder in (tmp_path / photos, (tmp_path / file).parent):
            folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(cat).save(tmp_path / photos / "cat.jpg")
        Image.fromarray(coffee).save(tmp_path / photos / "cup.jpg")
        (tmp_path / file).write_text(json.dumps(labels), "utf-8-sig")
        return tmp_path

    return save


def detections(*rows):
    boxes, scores, class_ids = zip(*rows, strict=True)
    return Detections(np.float32(boxes), np.float32(scores), np.array(class_ids), [""] * len(rows), (600, 400))


def assert_right(dataset):
    right = [detections((CAT, 0.9, 0)), detections((CUP, 0.9, 1))]
    assert list(dataset.classes) == ["cat", "cup"] and all(image.path.is_file() for image in dataset.images)
    assert evaluation.average_precision(dataset, right)["AP"] == pytest.approx(100)
    assert evaluation.recall_precision(dataset, right, 0.95) == (1, 1)


@pytest.mark.parametrize(
    ("photos", "file", "prefix"),
    [
        ("images", "instances.json", ""),
        (".", "_annotations.coco.json", ""),  # Roboflow
        ("images/default", "annotations/instances_default.json", ""),  # CVAT
        ("images", "result.json", "images\\"),  # Label Studio
        ("images", "result.json", "../../media/upload/1/"),
        ("val2017", "annotations/instances_val2017.json", ""),
    ],
)
def test_the_layouts_of_labelling_tools(save, labels, photos, file, prefix):
    for image in labels["images"]:
        image["file_name"] = prefix + image["file_name"]
    folder = save(photos, file)
    assert_right(CocoSet.read(folder))
    assert_right(CocoSet.read((folder / file).parent, (folder / file).name))


@pytest.mark.parametrize("name", ["cat", "things"])
def test_roboflows_placeholder_is_not_a_class(save, labels, name):
    for category in labels["categories"]:
        category["supercategory"] = name
    labels["categories"].insert(0, {"id": 0, "name": name, "supercategory": "none"})
    assert_right(CocoSet.read(save()))


@pytest.mark.parametrize("spell", [str, "id-{}".format])
def test_numbers_written_as_text(save, labels, spell):
    for each in labels["annotations"]:
        each |= {key: spell(each[key]) for key in ("image_id", "category_id")}
        each |= {"iscrowd": "0", "area": "100", "bbox": list(map(str, each["bbox"]))}
    if spell is not str:
        for each in labels["images"] + labels["categories"]:
            each["id"] = spell(each["id"])
    assert_right(CocoSet.read(save()))


def test_labels_that_were_drawn_at_another_size(save, labels):
    labels["images"][1] |= {"width": 1800, "height": 800}
    labels["annotations"][1]["bbox"] = np.multiply(xywh(CUP), [3, 2, 3, 2]).tolist()
    assert_right(CocoSet.read(save()))


@pytest.mark.parametrize(
    ("key", "change", "cause"),
    [
        ("images", {"width": 400, "height": 600}, "turned the other way"),
        ("images", {"width": 60, "height": 40}, "do not fit"),
        ("images", {"id": "5"}, "have the id 5"),
        ("annotations", {"category_id": 99}, "99, which is not a category"),
        ("annotations", {"bbox": []}, "no bbox"),
    ],
)
def test_labels_that_cannot_be_trusted_are_refused(save, labels, key, change, cause):
    labels[key][1] |= change
    with pytest.raises(InputError, match=cause):
        CocoSet.read(save())


@pytest.mark.parametrize(("checked", "expected"), [([], 100), ([17], 75)])
def test_lvis_counts_a_false_box_only_where_its_class_was_checked(save, labels, checked, expected):
    labels["images"][1]["neg_category_ids"] = checked
    found = [detections((CAT, 0.5, 0)), detections((CAT, 0.9, 0), (CUP, 0.8, 1))]
    assert evaluation.average_precision(CocoSet.read(save()), found)["AP"] == pytest.approx(expected)


def test_eval(ovdet, save, labels):
    def score():
        return json.loads(ovdet("eval", save(), "--preset", "fast").stdout)

    assert [score()[name] for name in ("AP50", "recall@0.5")] == [100, 1]
    labels["annotations"][0]["bbox"] = [0, 0, 2, 2]
    assert [score()[name] for name in ("AP50", "recall@0.5")] == [50, 0.5]


def test_eval_follows_the_lvis_protocol(ovdet, save, labels):
    labels["categories"][0]["name"] = "tabby"
    for image in labels["images"]:
        image |= {"coco_url": f"http://photos.example/val/{image.pop('file_name')}", "neg_category_ids": []}
    figures = json.loads(ovdet("eval", save(), "--preset", "balanced").stdout)
    assert figures["AP50"] > 50 and "recall@0.5" not in figures
    assert figures["AP"] == pytest.approx((figures["AP known"] + figures["AP novel"]) / 2, abs=0.01)
