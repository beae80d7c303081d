import json
import subprocess
import sys
from importlib.metadata import version

import pytest
from PIL import Image

from runtime import InputError
from tests.support.bundles import keep_parts, linked_copy
from tests.support.commands import lines


def test_one_photo(ovdet, cat_file, tmp_path):
    result = ovdet("detect", cat_file, "--prompt", "cat", "--prompt", "red mug", "--save", "out.jpg")
    assert " found" in result.stdout and " cat " in result.stdout
    assert Image.open(tmp_path / "out.jpg").size == (451, 300)


def test_version(ovdet):
    assert ovdet("--version").stdout == f"ovdet {version('ovdet')}\n"


def test_a_folder_with_a_bad_file(ovdet, photos, tmp_path, caplog):
    (photos / "0 broken.jpg").write_bytes(b"\xff\xd8\xff")
    (tmp_path / "classes.txt").write_bytes(b"\xef\xbb\xbfcat, kitten\r\n\r\ncup\r\n")
    options = ["--prompts", "classes.txt", "--masks", "--jsonl", "a.jsonl", "--coco", "a.json", "--save", "drawn"]
    result = ovdet("detect", photos, "--preset", "fast", *options, status=1)
    assert "0 broken.jpg" in result.stderr and "notes.txt" in caplog.text
    assert [each["detections"][0]["label"] for each in lines(tmp_path / "a.jsonl")] == ["cat", "cup"]
    first = json.loads((tmp_path / "a.json").read_text())[0]
    assert (first["image_id"], first["category_id"], first["segmentation"]["size"]) == (
        str(photos / "1.jpg"),
        0,
        [300, 451],
    )
    assert (tmp_path / "drawn/1.jpg").exists() and (tmp_path / "drawn/deep/2.PNG").exists()


def test_thresholds_and_examples(ovdet, photos):
    options = ["-p", "cat", "--example", f"mine={photos}/deep/2.PNG@170,15,412,310", "--threshold", "cat=1"]
    result = ovdet("detect", photos, "--preset", "fast", *options, "--jsonl", "-")
    found = [{each["label"] for each in json.loads(line)["detections"]} for line in result.stdout.splitlines()]
    assert found == [set(), {"mine"}]


def test_exclusive_and_inside(ovdet, astronaut, tmp_path):
    def found(*options):
        common = ["a.png", "--preset", "fast", "--threshold", 0.05, "--tile", 0, "--jsonl", "a.jsonl"]
        ovdet("detect", *common, *options)
        return lines(tmp_path / "a.jsonl")[0]["detections"]

    Image.fromarray(astronaut).save("a.png")
    rivals = ["-p", "woman", "-p", "astronaut", "--overwrite"]
    assert 0 < len(found(*rivals, "--exclusive")) < len(found(*rivals))
    classes = ["-p", "person", "-p", "face"]
    nested = found(*classes, "--inside", "face=person", "--overwrite")
    assert {nested[each["parent"]]["label"] for each in nested if each["label"] == "face"} == {"person"}
    for options, cause in [
        ([], "cannot be resumed"),
        (["--inside", "face=person", "--exclusive"], "cannot be resumed"),
        (["--inside", "face"], "PART=PARENT"),
        (["--inside", "face=person", "--inside", "face=car"], "two parents"),
    ]:
        with pytest.raises(InputError, match=cause):
            found(*classes, *options, "--resume")


def test_a_saved_vocabulary_gives_what_its_prompts_give(ovdet, engine, photos, tmp_path):
    engine.vocabulary(["cup", "cat"]).save(tmp_path / "classes.npz")
    options = ["detect", photos, "--preset", "fast"]
    saved = ovdet(*options, "--vocabulary", "classes.npz").stdout
    assert " cat " in saved and saved == ovdet(*options, "-p", "cup", "-p", "cat").stdout
    joined = ovdet(*options, "--vocabulary", "classes.npz", "-p", "face").stdout
    assert joined == ovdet(*options, "-p", "cup", "-p", "cat", "-p", "face").stdout
    with pytest.raises(InputError, match="--labels names the classes"):
        ovdet(*options, "--vocabulary", "classes.npz", "--labels", "instances.json")


def test_doctor(ovdet, bundle, tmp_path):
    light = linked_copy(bundle, tmp_path, keep_parts("text"))
    assert "text (compact, timm/resnet50_clip.openai): ok" in ovdet("doctor", "--bundle", light).stdout
    manifest = light / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"background.npy": "', '"background.npy": "0'))
    assert "background.npy is damaged" in ovdet("doctor", "--bundle", light, status=1).stdout


def test_an_error_is_one_line(tmp_path, cat_file):
    command = [sys.executable, "-m", "runtime", "detect", cat_file, "--bundle", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("ovdet: There is no bundle") and done.stderr.count("\n") == 1
