import json
import signal
import subprocess
import sys
import time

import cv2
import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from runtime import OvdetError
from runtime.cli import app
from runtime.cli.sources import find_sources
from runtime.media.video import Video
from tests.support.bundles import keep_parts, linked_copy
from tests.support.checks import CAT, CUP


@pytest.fixture
def ovdet(bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def photos(tmp_path, cat, coffee):
    (tmp_path / "photos/deep").mkdir(parents=True)
    Image.fromarray(cat).save(tmp_path / "photos/1.jpg")
    Image.fromarray(coffee).save(tmp_path / "photos/deep/2.PNG")
    (tmp_path / "photos/notes.txt").write_text("not an image")
    return tmp_path / "photos"


@pytest.fixture
def clip(tmp_path, cat):
    writer = cv2.VideoWriter(str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, (450, 300))
    for _ in range(6):
        writer.write(np.ascontiguousarray(cat[:, :450, ::-1]))
    writer.release()
    return tmp_path / "clip.avi"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_one_photo(ovdet, cat_file, tmp_path):
    result = ovdet("detect", cat_file, "--prompt", "cat", "--prompt", "red mug", "--save", "out.jpg")
    assert "1 found" in result.stdout and " cat " in result.stdout
    assert Image.open(tmp_path / "out.jpg").size == (451, 300)


def test_a_folder_with_a_bad_file(ovdet, photos, tmp_path):
    (photos / "0 broken.jpg").write_bytes(b"\xff\xd8\xff")
    (tmp_path / "classes.txt").write_bytes(b"\xef\xbb\xbfcat, kitten\r\n\r\ncup\r\n")
    options = ["--prompts", "classes.txt", "--masks", "--jsonl", "a.jsonl", "--coco", "a.json", "--save", "drawn"]
    result = ovdet("detect", photos, "--preset", "fast", *options, status=1)
    assert "0 broken.jpg" in result.stderr
    assert [each["detections"][0]["label"] for each in lines(tmp_path / "a.jsonl")] == ["cat", "cup"]
    first = json.loads((tmp_path / "a.json").read_text())[0]
    assert (first["image_id"], first["category_id"], first["segmentation"]["size"]) == (1, 0, [300, 451])
    assert (tmp_path / "drawn/1.jpg").exists() and (tmp_path / "drawn/deep/2.PNG").exists()


def test_thresholds_and_examples(ovdet, photos):
    options = ["-p", "cat", "--example", f"mine={photos}/deep/2.PNG@170,15,412,310", "--threshold", "cat=1"]
    result = ovdet("detect", photos, "--preset", "fast", *options, "--jsonl", "-")
    found = [{each["label"] for each in json.loads(line)["detections"]} for line in result.stdout.splitlines()]
    assert found == [set(), {"mine"}]


def test_nothing_is_overwritten(ovdet, photos, tmp_path):
    photo, before = photos / "1.jpg", (photos / "1.jpg").read_bytes()
    (tmp_path / "link.jpg").symlink_to(photo)
    (tmp_path / "old.jsonl").write_text("mine\n")
    for arguments, cause in [
        ([photo, "--save", photo], "would overwrite"),
        ([photo, "--save", "link.jpg"], "would overwrite"),
        ([photos, "--save", photos], "would overwrite"),
        ([photo, "--jsonl", photo, "--overwrite"], "would overwrite"),
        ([photo, "--jsonl", "old.jsonl"], "already has results"),
        ([photo, "--jsonl", "old.jsonl", "--resume"], "cannot be resumed"),
    ]:
        with pytest.raises(OvdetError, match=cause):
            ovdet("detect", *arguments)
    assert photo.read_bytes() == before and (tmp_path / "old.jsonl").read_text() == "mine\n"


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


def test_a_video_is_annotated_and_resumes(ovdet, clip, tmp_path):
    arguments = ["detect", clip, "-p", "cat", "--preset", "fast", "--jsonl", "out.jsonl", "--save", "out.mp4"]
    ovdet(*arguments)
    out = tmp_path / "out.jsonl"
    whole = out.read_text()
    assert [(each["frame"], each["detections"][0]["label"]) for each in lines(out)] == [(n, "cat") for n in range(6)]
    assert len(list(Video(tmp_path / "out.mp4", "out").frames())) == 6
    out.write_text("".join(whole.splitlines(True)[:2]))
    ovdet(*arguments, "--resume")
    assert out.read_text() == whole


def test_a_cut_video_is_reported(ovdet, clip):
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 4])
    assert "damaged" in ovdet("detect", clip, "-p", "cat", "--preset", "fast", status=1).stderr


def test_a_live_source_gives_its_newest_frame(clip):
    frames = Video(str(clip), "stream").frames()  # an address, not a Path, counts as live
    next(frames)
    time.sleep(0.5)
    assert len(list(frames)) <= 1


def test_cameras_and_passwords():
    camera, stream = find_sources(["0", "rtsp://me:p@ss/word@127.0.0.1:8554/door?token=secret"], None)
    assert camera.address == 0 and stream.name == "rtsp://127.0.0.1:8554/door"


def test_eval(ovdet, photos, tmp_path):
    photos.rename(tmp_path / "images")

    def score(cat_box):
        boxes = [[*box[:2], box[2] - box[0], box[3] - box[1]] for box in (cat_box, CUP)]
        labels = {
            "images": [{"id": 5, "file_name": "1.jpg"}, {"id": 6, "file_name": "deep/2.PNG"}],
            "categories": [{"id": 17, "name": "cat"}, {"id": 47, "name": "cup"}],
            "annotations": [
                {"image_id": image, "category_id": category, "bbox": box}
                for image, category, box in zip((5, 6), (17, 47), boxes, strict=True)
            ],
        }
        (tmp_path / "instances.json").write_text(json.dumps(labels))
        figures = json.loads(ovdet("eval", tmp_path, "--preset", "fast").stdout)
        return figures["AP50"], figures["recall@0.5"]

    assert score(CAT) == (100, 1)
    assert score([0, 0, 2, 2]) == (50, 0.5)


def test_doctor(ovdet, bundle, tmp_path):
    light = linked_copy(bundle, tmp_path, keep_parts("text"))
    assert "text (fp32, timm/resnet50_clip.openai): ok" in ovdet("doctor", "--bundle", light).stdout
    manifest = light / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"background.npy": "', '"background.npy": "0'))
    assert "background.npy is damaged" in ovdet("doctor", "--bundle", light, status=1).stdout


def test_an_error_is_one_line(tmp_path, cat_file):
    command = [sys.executable, "-m", "runtime", "detect", cat_file, "--bundle", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("ovdet: There is no bundle") and done.stderr.count("\n") == 1
