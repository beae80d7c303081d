import json
import shutil
import signal
import subprocess
import sys
import time

import pytest
from PIL import Image

from runtime import Engine, OvdetError
from tests.support.commands import contents, lines


def test_nothing_is_overwritten(detect, photos, tmp_path):
    photo = photos / "1.jpg"
    (tmp_path / "link.jpg").symlink_to(photo)
    for name in ("old.jsonl", "old.json"):
        (tmp_path / name).write_text("mine\n")
    for name in ("a.jpg", "photos/2024/1.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(photo, tmp_path / name)
    before = contents(tmp_path)
    for arguments, cause in [
        ([photo, "--save", photo], "would overwrite"),
        ([photo, "--save", "link.jpg"], "would overwrite"),
        ([photos, "--save", photos], "would overwrite"),
        ([photos, "--save", photos / "2024", "--overwrite"], "would overwrite"),
        ([photo, "--save", photos / "2024"], "already there"),
        (["--save", "a.jpg", photo], "already there"),
        (["--save", "a.jpg", photo, "--jsonl", "new.jsonl", "--resume"], "already there"),
        ([photo, "--coco", "old.json"], "already there"),
        ([photo, "--jsonl", photo, "--overwrite"], "would overwrite"),
        ([photo, "--jsonl", "old.jsonl"], "already has results"),
        ([photo, "--jsonl", "old.jsonl", "--resume"], "cannot be resumed"),
        (["typo", "--coco", "old.json", "--jsonl", "old.jsonl", "--overwrite"], "No such file"),
        ([photo, "typo", "--coco", "old.json", "--overwrite"], "No such file"),
        ([photo, "--coco", "old.json", "--jsonl", "old.jsonl", "--overwrite", "--tile", "1"], "tile is"),
    ]:
        with pytest.raises(OvdetError, match=cause):
            detect(*arguments)
        assert contents(tmp_path) == before
    detect(photos / "notes.txt", "--coco", "old.json", "--jsonl", "old.jsonl", "--overwrite", status=1)
    assert contents(tmp_path) == before
    detect(photo, "--save", "a.jpg", "--overwrite")
    assert (tmp_path / "a.jpg").read_bytes() != photo.read_bytes()


def test_every_format_is_saved_and_known_again(detect, cat, tmp_path):
    (tmp_path / "photos").mkdir()
    for suffix in ("jpg", "jfif", "png", "webp", "bmp", "gif", "avif"):
        Image.fromarray(cat).save(tmp_path / f"photos/a.{suffix}")
    for compression, mode in (("tiff_lzw", "RGB"), ("tiff_adobe_deflate", "RGB"), ("group4", "1")):
        Image.fromarray(cat).convert(mode).save(tmp_path / f"photos/{compression}.tif", compression=compression)
    for _ in range(2):
        assert detect("photos", "--save", "photos/drawn").stdout.count("1 found") == 10
    assert [Image.open(path).convert("RGB").size for path in tmp_path.glob("photos/drawn/*")] == [(451, 300)] * 10


def test_an_interrupted_run_resumes(ovdet, cat_file, tmp_path):
    (tmp_path / "many").mkdir()
    for index in range(25):
        (tmp_path / f"many/{index}.png").write_bytes(cat_file.read_bytes())
    arguments, out = ["detect", "many", "-p", "cat", "--preset", "fast", "--jsonl", "out.jsonl"], tmp_path / "out.jsonl"
    with subprocess.Popen([sys.executable, "-m", "runtime", *arguments]) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size):
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
    assert process.returncode != 0 and 0 < len(lines(out)) < 25
    with out.open("a") as file:
        file.write('{"source": "many/cut sh')
    ovdet(*arguments, "--resume")
    assert sorted(each["source"] for each in lines(out)) == sorted(f"many/{index}.png" for index in range(25))


def test_resuming_knows_a_file_however_it_is_spelled(detect, photos, tmp_path, monkeypatch):
    out = tmp_path / "out.jsonl"
    detect("photos", "--jsonl", out)
    found = [each["detections"] for each in lines(out)]
    monkeypatch.setattr(Engine, "detect", lambda *_, **__: pytest.fail("searched again"))
    (tmp_path / "link").symlink_to(photos)
    for spelling in (photos, "link", "photos/../photos/"):
        detect(spelling, "--jsonl", out, "--resume")
    photos.rename(tmp_path / "moved")
    monkeypatch.chdir(tmp_path / "moved")
    detect(".", "--jsonl", out, "--resume")
    assert [(each["source"], each["detections"]) for each in lines(out)] == [
        ("1.jpg", found[0]),
        ("deep/2.PNG", found[1]),
    ]


def test_resuming_searches_a_changed_file_again(detect, photos, astronaut, tmp_path):
    detect("photos", "--jsonl", "out.jsonl")
    Image.fromarray(astronaut).save(photos / "1.jpg")
    detect("photos", "--jsonl", "out.jsonl", "--resume")
    assert [each["width"] for each in lines(tmp_path / "out.jsonl")] == [600, 512]


def test_resuming_refuses_a_changed_example(detect, photos, cat_file, astronaut):
    arguments = [photos, "--example", f"mine={cat_file}", "--jsonl", "out.jsonl"]
    detect(*arguments)
    detect(*arguments, "--resume")
    Image.fromarray(astronaut).save(cat_file)
    with pytest.raises(OvdetError, match="cannot be resumed"):
        detect(*arguments, "--resume")


@pytest.fixture
def namesakes(cat, tmp_path):
    for name in ("a/1.jpg", "b/1.jpg", "b/001.png", "c/2.jpg", "c/30.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(cat).save(tmp_path / name)


def results(tmp_path):
    return json.loads((tmp_path / "r.json").read_text())


@pytest.mark.parametrize(
    ("folders", "ids"), [("c", [2, 30]), ("ab", ["a/1.jpg", "b/001.png", "b/1.jpg"]), ("b", ["b/001.png", "b/1.jpg"])]
)
def test_image_ids_are_distinct_and_of_one_type(detect, namesakes, tmp_path, folders, ids):
    detect(*folders, "--coco", "r.json")
    assert [each["image_id"] for each in results(tmp_path)] == ids


@pytest.mark.parametrize("place", ["labels.json", "far/away/labels.json"])
def test_labels_give_the_classes_and_ids(ovdet, namesakes, tmp_path, place):
    def run(*images):
        (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
        categories = [{"id": 3, "name": "tractor"}, {"id": 17, "name": "cat"}]
        (tmp_path / place).write_text(json.dumps({"images": images, "categories": categories}))
        ovdet("detect", "a", "b", "--preset", "fast", "--labels", place, "--coco", "r.json", "--overwrite")
        return {each["file_name"]: each for each in reversed(results(tmp_path))}

    found = run({"id": 7, "file_name": "b/1.jpg", "width": 902, "height": 600}, {"id": 1, "file_name": "a\\1.jpg"})
    assert {name: each["image_id"] for name, each in found.items()} == {"a/1.jpg": 1, "b/1.jpg": 7, "b/001.png": 8}
    assert {each["category_id"] for each in found.values()} == {17}
    assert found["b/1.jpg"]["bbox"] == pytest.approx([2 * edge for edge in found["a/1.jpg"]["bbox"]], abs=0.1)
    with pytest.raises(OvdetError, match="not clear which image"):
        run({"id": 7, "file_name": "1.jpg"})
