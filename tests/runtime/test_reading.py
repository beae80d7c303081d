import json

import numpy as np
import pytest
from PIL import Image

from runtime import InputError
from runtime.datasets.reading import read_dataset

BOX = [20, 10, 60, 40]
YOLO = "1 0.4 0.5 0.4 0.6\n"
NAMES = "names: [cat, hard hat]\n"
VOC = """<annotation><filename>elsewhere.jpg</filename><size><width>100</width><height>50</height></size>
<object><name>hard hat</name><bndbox><xmin>21</xmin><ymin>11</ymin><xmax>60</xmax><ymax>40.0</ymax></bndbox>
<part><name>brim</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>
</object></annotation>"""


def coco(bbox=(20, 10, 40, 30)):
    boxes = [{"image_id": 1, "category_id": 3, "bbox": bbox}] if bbox else []
    images = [{"id": 1, "file_name": "a.jpg"}]
    return json.dumps({"images": images, "categories": [{"id": 3, "name": "hard hat"}], "annotations": boxes})


@pytest.fixture
def lay_out(tmp_path):
    """Writes each text, and a 100x50 photo for None."""

    def lay_out(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (100, 50)).save(tmp_path / name) if text is None else (tmp_path / name).write_text(text)
        return tmp_path

    return lay_out


def assert_one_hat(dataset, photo="a.jpg"):
    (image,) = dataset.images
    assert str(image.path).endswith(photo) and list(dataset.classes)[image.class_ids[0]] == "hard hat"
    np.testing.assert_allclose(image.boxes, [BOX], atol=0.01)


@pytest.mark.parametrize(
    "files",
    [
        {"images/a.jpg": None, "result.json": coco(), "notes.json": "{}"},
        {"images/a.jpg": None, "labels/a.txt": YOLO, "data.yaml": NAMES, "README.txt": "Exported on Monday"},
        {"images/a.jpg": None, "labels/a.txt": "1 .2 .2 .6 .2 .4 .8", "data.yaml": "names:\n  0: cat\n  1: hard hat"},
        {"a.jpg": None, "a.txt": f"\ufeff{YOLO}\r\n\r\n", "classes.txt": "cat\nhard hat\n"},
        {"obj_train_data/a.jpg": None, "obj_train_data/a.txt": YOLO, "obj.names": "cat\nhard hat"},
        {"JPEGImages/a.jpg": None, "Annotations/a.xml": VOC, "SegmentationClass/a.png": None},
        {"a.jpg": None, "a.xml": VOC, "unlabelled.jpg": None},
    ],
)
def test_the_usual_layouts(lay_out, files):
    assert_one_hat(read_dataset(lay_out(files)))


@pytest.mark.parametrize(
    ("photo", "label", "text"),
    [
        ("images/{}/a.jpg", "labels/{}/a.txt", YOLO),
        ("{}/images/a.jpg", "{}/labels/a.txt", YOLO),
        ("{}/a.jpg", "{}/a.xml", VOC),
        ("{}/a.jpg", "{}/_annotations.coco.json", coco()),
    ],
)
def test_splits_are_never_mixed(lay_out, photo, label, text):
    files = {name.format(split): each for split in ("train", "valid") for name, each in [(photo, None), (label, text)]}
    folder = lay_out(files | {"data.yaml": NAMES})
    with pytest.raises(InputError, match=r"2 sets of labels.*train.*valid"):
        read_dataset(folder)
    assert_one_hat(read_dataset(folder, split="val"), photo.format("valid"))
    assert_one_hat(read_dataset(folder, label.format("train").rpartition("/")[0], split="val"), photo.format("train"))


def test_a_split_that_is_a_list(lay_out):
    files = {f"JPEGImages/{stem}.jpg": None for stem in "ab"} | {f"Annotations/{stem}.xml": VOC for stem in "ab"}
    folder = lay_out(files | {"ImageSets/Main/val.txt": "a\n", "ImageSets/Main/train.txt": "b\n"})
    assert_one_hat(read_dataset(folder, split="val"))
    assert_one_hat(read_dataset(folder, "ImageSets/Main/train.txt"), "b.jpg")


@pytest.mark.parametrize(("others", "expected"), [("b", 2), ("bcd", 1)])
def test_yolo_photos_without_a_file_are_empty_unless_most_have_none(lay_out, others, expected):
    folder = lay_out({f"{stem}.jpg": None for stem in "a" + others} | {"a.txt": YOLO, "data.yaml": NAMES})
    assert len(read_dataset(folder).images) == expected


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "Found no labels"),
        ({"x.json": coco(None)}, r"x\.json has no boxes"),
        ({"x.json": coco([90, 10, 60, 20])}, r"x\.json has a box outside.*a\.jpg is 100x50"),
        ({"x.json": coco(), "a.jpg": "not a photo"}, r"Cannot read .*a\.jpg"),
        ({"a.txt": YOLO}, "need their class names"),
        ({"a.txt": "", "data.yaml": NAMES}, "has no boxes"),
        ({"a.txt": "1 40 25 40 30", "data.yaml": NAMES}, r"a\.txt has a box outside"),
        ({"a.txt": YOLO + "2 .5 .5 .1 .1", "data.yaml": NAMES}, r"line 2 of .*a\.txt: it has the class 2"),
        ({"a.txt": "1 .5 .5 .1", "data.yaml": NAMES}, r"line 1 of .*a\.txt"),
        ({"b.xml": VOC}, r"b\.xml labels a photo that is not in"),
        ({"a.xml": VOC[:-5]}, r"Cannot read .*a\.xml"),
        ({"a.xml": VOC, "a.png": None}, r"a\.xml could label"),
        ({"a.xml": VOC, "x.json": coco()}, r"\(VOC\).*x\.json \(COCO\)"),
    ],
)
def test_a_fault_is_named_with_its_file(lay_out, files, cause):
    with pytest.raises(InputError, match=cause):
        read_dataset(lay_out({"a.jpg": None} | files))
