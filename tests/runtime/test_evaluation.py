import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from runtime import Detections, InputError
from runtime.datasets import mistakes, per_class
from runtime.datasets.coco import CocoSet, xywh
from tests.support.checks import CAT, CUP

HOSTILE = "cup <script>alert(1)</script>"


def square(left):
    return [left, 0, left + 10, 10]


@pytest.fixture
def judged():
    """Three cats, a crowd of them and a dog."""
    truth = [(0, 0, 0), (20, 0, 0), (40, 0, 0), (60, 0, 1), (80, 1, 0)]
    labels = {
        "images": [{"id": 1}],
        "categories": [{"id": index, "name": name} for index, name in enumerate(["cat", "dog", "cow"])],
        "annotations": [
            {"image_id": 1, "category_id": class_id, "bbox": xywh(square(left)), "iscrowd": crowd}
            for left, class_id, crowd in truth
        ],
    }
    lefts, scores = [0, 60, 80, 20, 100, 0], np.float32([0.9, 0.8, 0.6, 0.25, 0.125, 0.1])
    found = Detections(np.float32(list(map(square, lefts))), scores, np.zeros(6, int), ["cat"] * 6, (120, 10))
    dataset = CocoSet.of(labels, [Path("a.jpg")], rescale=False)
    return dataset, per_class.judge(dataset, [found])


def test_the_figures_of_each_class(judged):
    cat, dog = (each.figures() for each in per_class.by_class(*judged, np.full(3, 0.3)))
    ap = pytest.approx((34 + 33 * 2 / 3) / 1.01, abs=0.001)  # of COCO's 101 recalls, 34 are up to a third
    assert cat == {"boxes": 3, "AP": ap, "AP50": ap, "threshold": 0.3, "precision": 0.5, "recall": 0.333} | {
        "F1": 0.4,
        "best threshold": 0.188,
        "best F1": 0.667,
    }
    assert (dog["AP"], dog["precision"], dog["recall"], dog["best threshold"]) == (0, None, 0, None)


def test_mistakes_have_their_causes(judged):
    arguments = judged[1][0], ["cat", "dog", "cow"], np.full(3, 0.3)
    assert [(each.name, each.cause) for each in mistakes.worst(list(mistakes.misses(*arguments)), 9)] == [
        ("cat", "not found"),
        ("dog", "not found, taken for cat"),
        ("cat", "scored only 0.250"),
    ]
    assert [each.cause for each in mistakes.false_boxes(*arguments)] == ["scored 0.60, labelled dog"]


@pytest.fixture
def evaluate(ovdet, tmp_path, cat, coffee):
    """`ovdet eval` on a YOLO set of a cat and a cup."""
    (tmp_path / "set").mkdir()
    (tmp_path / "set/data.yaml").write_text(json.dumps({"names": ["Cat", HOSTILE]}))
    for class_id, (photo, box) in enumerate([(cat, CAT), (coffee, CUP)]):
        Image.fromarray(photo).save(tmp_path / f"set/{class_id}.jpg")
        corners = np.reshape(box, (2, 2)) / photo.shape[1::-1]
        line = [class_id, *corners.mean(0), *np.ptp(corners, axis=0)]
        (tmp_path / f"set/{class_id}.txt").write_text(" ".join(map(str, line)))
    return lambda *options: ovdet("eval", "set", "--preset", "fast", *options)


def test_a_vocabulary_is_matched_by_name(evaluate, engine, caplog):
    engine.vocabulary({"spoon": ["spoon"], HOSTILE: ["cup"], "cat": ["cat"]}).save("all.npz")
    result = evaluate("--vocabulary", "all.npz", "--threshold", "cat=1")
    figures = json.loads(result.stdout)
    assert (figures["AP50"], figures["recall@0.5"]) == (100, 0.5) and "lack: 'spoon'" in caplog.text
    assert [(each["threshold"], each["recall"]) for each in figures["classes"].values()] == [(1, 0), (0.3, 1)]
    assert result.stderr.splitlines()[-2].split()[:2] == ["Cat", "1"]
    best = figures["classes"]["Cat"]["best threshold"]
    assert json.loads(evaluate("--vocabulary", "all.npz", "--threshold", best).stdout)["classes"]["Cat"]["F1"] == 1

    engine.vocabulary(["cat"]).save("some.npz")
    figures = json.loads(evaluate("--vocabulary", "some.npz").stdout)
    assert list(figures["classes"]) == ["Cat"] and figures["AP50"] == 100 and "lacks: 'cup" in caplog.text
    engine.vocabulary(["dog"]).save("none.npz")
    with pytest.raises(InputError, match="no class in common"):
        evaluate("--vocabulary", "none.npz")


def test_the_report(evaluate, tmp_path):
    report = tmp_path / "report"
    evaluate("--report", report, "--threshold", "Cat=0", "--threshold", "1")
    page = (report / "index.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "//" not in page and page.count("<polyline") == 2
    pictures = {path.name for path in report.glob("*.jpg")}
    assert {"miss-1.jpg", "false-1.jpg"} <= pictures and all(f'src="{name}"' in page for name in pictures)
    evaluate("--report", report, "--threshold", "1")
    assert sorted(path.name for path in report.iterdir()) == ["index.html", "miss-1.jpg", "miss-2.jpg"]
    (report / "index.html").write_text("mine")
    with pytest.raises(InputError, match="already there"):
        evaluate("--report", report)
    assert (report / "index.html").read_text() == "mine"
