"""What `detect` does around a preset: one label each, parts within objects, and closer views."""

import numpy as np
import pytest
from PIL import Image
from skimage import data

from box_kernels import pairwise_iou
from runtime import PromptError
from runtime.pipeline.windows import close_ups, strip_tiles
from tests.support.checks import CUP, SPOON


def test_exclusive_gives_an_object_its_best_label(engine, coffee):
    every, one = (engine.detect(coffee, ["cup", "mug", "spoon"], exclusive=each) for each in (False, True))
    assert {"cup", "mug"} <= set(every.labels)
    assert sorted(one.labels) == [next(each for each in every.labels if each != "spoon"), "spoon"]


def test_without_prompts_an_object_has_one_label(engine, coffee):
    found = engine.detect(coffee)
    assert len(found) > 1 and np.triu(pairwise_iou(found.boxes, found.boxes), 1).max() <= 0.7


def test_parts_nest_within_their_parents(engines, astronaut):
    prompts, inside = ["eye", "face", "person", "flag"], {"eye": "face", "Face": "person"}
    found = engines["balanced"].detect(astronaut, prompts, inside=inside)
    pairs = {(each.label, found.labels[n] if n >= 0 else None) for each, n in zip(found, found.parents, strict=True)}
    assert pairs - {("flag", None)} == {("eye", "face"), ("face", "person"), ("person", None)}
    assert [each.get("parent", -1) for each in found.to_dict()["detections"]] == found.parents.tolist()
    without_people = found[found.class_ids != 2]
    assert {without_people.labels[each] for each in without_people.parents if each >= 0} == {"face"}
    assert "face" not in engines["balanced"].detect(astronaut, prompts, inside={"face": "flag"}).labels


def test_a_small_parent_gets_a_close_up(engines, astronaut):
    wall = Image.new("RGB", (2400, 1800), "grey")
    wall.paste(Image.fromarray(astronaut).resize((300, 300)), (1500, 600))
    assert "eye" not in engines["balanced"].detect(wall, ["person", "eye"], 0.12).labels
    assert "eye" in engines["balanced"].detect(wall, ["person", "eye"], 0.12, inside={"eye": "person"}).labels


@pytest.mark.parametrize(
    ("inside", "cause"),
    [({"cup": "table"}, "not one of the prompts"), ({"cup": "tea", "tea": "cup"}, "within itself"), (["cup"], "dict")],
)
def test_a_wrong_inside_names_the_cause(engine, coffee, inside, cause):
    with pytest.raises(PromptError, match=cause):
        engine.detect(coffee, ["cup", "tea"], inside=inside)


def test_a_long_picture_is_tiled_unless_the_caller_says_no(engines, cat, coffee):
    tall = np.concatenate([coffee[:300, 100:551], cat] * 5)
    spoons = [np.add(SPOON, [-100, 600 * number] * 2) for number in range(5)]
    tiled, whole = (engines["balanced"].detect(tall, "spoon", tile=each).boxes for each in (None, 0))
    assert (pairwise_iou(spoons, tiled) > 0.6).any(1).sum() >= 4 > (pairwise_iou(spoons, whole) > 0.6).any(1).sum()


def test_a_crowd_is_found_past_what_one_pass_can_hold(engines, coffee):
    cup = np.asarray(Image.fromarray(coffee).crop(CUP).resize((70, 80)))
    wall = np.tile(np.pad(cup, ((10, 10), (15, 15), (0, 0)), constant_values=200), (10, 13, 1))
    assert 0.9 * 130 <= len(engines["balanced"].detect(wall, "cup", max_detections=1000)) <= 130


def test_an_ordinary_photo_is_searched_once(engine, cat, coffee, astronaut, monkeypatch):
    monkeypatch.setattr("runtime.pipeline.search.window_frame", None)
    monkeypatch.setattr("runtime.pipeline.search.search_tiles", None)
    counts = [len(engine.detect(each, ["cup", "zebra"])) for each in (cat, coffee, astronaut, data.rocket())]
    assert counts == [0, 1, 0, 0]


def test_the_number_of_views_is_bounded():
    assert [len(strip_tiles(size)) for size in ((640, 480), (1280, 720), (1, 1))] == [1, 1, 1]
    assert all(2 < len(strip_tiles(size)) <= 17 for size in ((640, 3840), (60_000, 300), (2, 5000)))
    corners = np.random.default_rng(0).uniform(0, 3000, (200, 2))
    windows = close_ups((3100, 3100), np.concatenate([corners, corners + 100], 1))
    assert len(windows) == 16 and windows.min() >= 0 and windows.max() <= 3100


@pytest.mark.parametrize("preset", ["fast", "balanced"])
def test_each_coin_and_no_box_around_them_all(engines, preset):
    found = engines[preset].detect(data.coins(), "coins")
    assert len(found) == 24 and (found.boxes[:, 2:] - found.boxes[:, :2]).max() < 100
