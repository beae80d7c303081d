import shutil
from pathlib import Path

import numpy as np
import pytest
import supervision as sv
from PIL import ExifTags, Image
from pycocotools import mask as mask_tools
from pycocotools.coco import COCO

from runtime import InputError
from runtime.datasets.reading import read_dataset
from tests.support.commands import contents, lines

NAMES = ["cat", 'cup: "<é>" & 猫, no']
LOADERS = {
    "coco": lambda masks: sv.DetectionDataset.from_coco(
        "set/images", "set/instances.json", force_masks=masks, mask_rasterizer="pycocotools"
    ),
    "yolo": lambda _: sv.DetectionDataset.from_yolo("set/images", "set/labels", "set/data.yaml"),
    "voc": lambda _: sv.DetectionDataset.from_pascal_voc("set/images", "set/annotations"),
}


@pytest.fixture
def awkward(tmp_path, engine, cat, coffee):
    """Namesakes, a photo that is stored on its side, a format that few tools read, and a photo of nothing."""
    for folder in "ab":
        (tmp_path / "photos" / folder).mkdir(parents=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(cat).save(tmp_path / "photos/a/1.jpg")
    Image.fromarray(np.rot90(coffee)).save(tmp_path / "photos/b/1.jpg", exif=exif)
    Image.fromarray(cat[:, ::-1]).save(tmp_path / "photos/b/1.gif")
    Image.new("RGB", (200, 100), "grey").save(tmp_path / "photos/classes.png")
    engine.vocabulary(dict(zip(NAMES, [["cat"], ["cup"]], strict=True))).save(tmp_path / "classes.npz")
    return {"a/1.jpg": "1.jpg", "b/1.gif": "b_1.png", "b/1.jpg": "b_1-2.jpg", "classes.png": "photos_classes.png"}


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_set_reads_back_as_it_was_found(ovdet, awkward, tmp_path, kind, masks):
    options = ["--vocabulary", "classes.npz", "--preset", "fast", "--dataset", "set", "--format", kind]
    ovdet("detect", "photos", *options, "--threshold", 0.1, *["--masks"] * masks)
    records = {
        awkward[each["source"].removeprefix("photos/")]: each for each in lines(tmp_path / "set/detections.jsonl")
    }
    assert [bool(each["detections"]) for each in records.values()] == [True, True, True, False]
    ours, theirs = read_dataset("set"), LOADERS[kind](masks)
    assert list(ours.classes) == theirs.classes == NAMES and len(ours.images) == len(theirs) == 4
    by_name = {Path(path).name: each for path, each in theirs.annotations.items()}
    for image in ours.images:
        record, loaded = records[image.path.name], by_name[image.path.name]
        expected = record["detections"]
        spans = [each["box"] for each in expected]
        if masks and kind != "coco":
            spans = [np.cumsum(mask_tools.toBbox(each["mask"]).reshape(2, 2), 0) for each in expected]
        with Image.open(image.path) as photo:
            assert photo.size == (record["width"], record["height"]) and not photo.getexif()
        for boxes, class_ids in ((image.boxes, image.class_ids), (loaded.xyxy, loaded.class_id)):
            assert class_ids.tolist() == [each["class_id"] for each in expected]
            np.testing.assert_allclose(boxes.ravel(), np.ravel(spans), atol=1 + 4 * masks)
        for index, each in enumerate(expected if masks else ()):
            assert_alike(loaded.mask[index], each["mask"])
    assert (tmp_path / "set/images/1.jpg").read_bytes() == (tmp_path / "photos/a/1.jpg").read_bytes()
    if kind == "coco":
        coco, found = COCO("set/instances.json"), [one for each in records.values() for one in each["detections"]]
        assert len(coco.imgs) == 4 and len(coco.anns) == len(found)
        for annotation, each in zip(coco.anns.values(), found if masks else (), strict=False):
            assert isinstance(annotation["segmentation"], list) and not annotation["iscrowd"]
            assert_alike(coco.annToMask(annotation) > 0, each["mask"])


def assert_alike(mask, rle):
    expected = mask_tools.decode(rle) > 0
    assert (mask & expected).sum() / (mask | expected).sum() > 0.9


def test_a_users_files_and_corrections_are_never_replaced(detect, photos, tmp_path):
    def refused(cause, *arguments):
        before = contents(tmp_path)
        with pytest.raises(InputError, match=cause):
            detect(*arguments)
        assert contents(tmp_path) == before

    shutil.copytree(photos, tmp_path / "mine/images")
    refused("not as ovdet wrote it", photos, "--dataset", "mine")
    refused("where the set in mine goes", "mine/images", "--dataset", "mine", "--overwrite")
    refused("where the set in set goes", photos, "--dataset", "set", "--save", "set/images")
    refused("Add --dataset", photos, "--format", "voc")
    arguments = [photos, "--dataset", "set", "--format", "yolo"]
    detect(*arguments)
    refused("already has results", *arguments)
    refused("where the set in set goes", "set/images", "--dataset", "set", "--overwrite")
    (tmp_path / "set/labels/1.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    refused(r"1\.txt is already there", *arguments, "--resume")
    detect(*arguments, "--overwrite")
    assert "0.2 0.2" not in (tmp_path / "set/labels/1.txt").read_text()


def test_a_set_grows_and_changes_format_without_leftovers(detect, photos, cat_file, tmp_path):
    def names():
        return sorted(str(path.relative_to(photos / "set")) for path in contents(photos / "set"))[1:]

    detect(photos, "--dataset", photos / "set", "--format", "voc")
    detect(photos, "--dataset", photos / "set", "--resume")
    detect(cat_file, "--dataset", photos / "set", "--resume")
    assert names() == ["detections.jsonl", "images/1.jpg", "images/2.png", "images/cat.png", "instances.json"]
    assert len(read_dataset(photos / "set").images) == 3
    detect(cat_file, "--dataset", photos / "set", "--overwrite")
    assert names() == ["detections.jsonl", "images/cat.png", "instances.json"]


def test_a_bad_photo_is_left_out_and_a_url_is_fetched(detect, photos, server):
    (photos / "0.jpg").write_bytes(b"\xff\xd8\xff")
    detect(photos, f"{server.url}/photos/1.jpg", "--dataset", "set", status=1)
    assert [image.path.name for image in read_dataset("set").images] == ["1.jpg", "2.png", "photos_1.jpg"]
