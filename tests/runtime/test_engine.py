import json
import os
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from faster_coco_eval import mask as mask_tools
from runtime.pipeline.stages.mirror import Mirror

from runtime import Engine, Example, InputError, PromptError
from runtime.media.images import read_image
from runtime.pipeline import presets
from runtime.pipeline.frame import Candidates, Frame
from tests.support.checks import CAT, CUP, PERSON, SPOON, assert_finds, assert_same

PRESETS = ["fast", "balanced", "accurate"]


@pytest.mark.parametrize("preset", PRESETS)
def test_finds_what_is_there_and_nothing_else(engines, preset, cat, coffee, astronaut):
    prompts = ["cat", "cup", "person", "zebra", "trombone"]
    for photo, label, box in ((cat, "cat", CAT), (coffee, "cup", CUP), (astronaut, "person", PERSON)):
        found = engines[preset].detect(photo, prompts)
        assert_finds(found, label, box)
        assert set(found.labels) == {label}
        assert found.boxes.dtype == np.float32 and (np.diff(found.scores) <= 0).all()
        assert [prompts[index] for index in found.class_ids] == found.labels


@pytest.mark.parametrize("preset", PRESETS)
def test_a_class_that_no_model_was_trained_on_is_not_buried(engines, preset, astronaut):
    assert engines[preset].trained_classes(["astronaut", "person"]) == {"person"}
    assert_finds(engines[preset].detect(astronaut, ["person", "astronaut"]), "astronaut", PERSON)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("level", [0, 128, 255])
def test_a_blank_image_gives_nothing(engines, preset, level):
    blank = np.full((480, 640, 3), level, np.uint8)
    assert len(engines[preset].detect(blank)) == 0
    assert len(engines[preset].detect(blank, ["cat", "paper"], masks=True)) == 0


@pytest.mark.parametrize("prompt", ["cat", "tabby cat"])
def test_unrelated_prompts_barely_move_a_score(engine, cat, prompt):
    alone = engine.detect(cat, prompt)
    among = engine.detect(cat, ["tractor", "violin", prompt, *(f"part number {each}" for each in range(130))])
    assert among[0].label == prompt and among.scores[0] == pytest.approx(alone.scores[0], abs=0.02)


def test_known_classes_match_by_name_or_exact_synonym(engines):
    prompts = ["Sofa", "red car", "car", "aeroplane", "animal"]
    assert engines["balanced"].trained_classes(prompts) == {"Sofa", "car", "aeroplane"}


def test_a_person_answers_to_words_for_people_and_not_to_the_things_nearby(engines, astronaut):
    assert_finds(engines["balanced"].detect(astronaut, "woman"), "woman", PERSON)
    assert_finds(engines["balanced"].detect(astronaut, "helmet", 0.1), "helmet", [275, 343, 510, 512])


def test_classes_that_coco_numbers_but_never_labelled_are_searched_as_untrained(engines, coffee):
    assert engines["balanced"].trained_classes(["hat", "plate", "door", "shoe", "cup"]) == {"cup"}
    assert engines["balanced"].detect(coffee, "plate", 0.02).labels[0] == "plate"


def test_the_mirror_confirms_a_real_box_and_doubts_a_made_up_one(engines, coffee):
    engine, boxes = engines["accurate"], np.float32([np.add(CUP, 20), [0, 300, 80, 400]])
    with engine._backend.lane() as lane:
        frame = Frame(read_image(coffee), engine.vocabulary("cup"), engine._models, lane)
        given = Candidates.none().with_source(boxes, np.full(2, 0.6), np.zeros(2, int), np.ones(2, bool))
        found = Mirror("detector")(frame, given)
    assert found.scores[0] > 0.6 and found.scores[1] < 0.3
    assert np.abs(found.boxes[0] - CUP).sum() < np.abs(boxes[0] - CUP).sum()
    np.testing.assert_array_equal(found.boxes[1], boxes[1])
    assert engine._models.lexicon.everyday(engine.vocabulary(["cup", "left arrow"])).tolist() == [True, False]


def test_with_no_prompts_everything_is_labelled(engine, cat):
    assert_finds(engine.detect(cat), "cat", CAT)


def test_thresholds_and_limits(engine, coffee):
    prompts = ["cup", "spoon"]
    assert len(engine.detect(coffee, prompts, 0, max_detections=7)) == 7
    assert set(engine.detect(coffee, prompts, {"Cup": 1, "spoon": 0}).labels) == {"spoon"}
    with pytest.raises(PromptError, match="not one of the prompts"):
        engine.detect(coffee, prompts, {"fork": 0.5})
    for options in ({"threshold": 30}, {"threshold": np.nan}, {"max_detections": 0}, {"tile": 5}):
        with pytest.raises(InputError):
            engine.detect(coffee, prompts, **options)


def test_a_class_by_example(engine, cat, coffee):
    classes = {"this": Example(cat[:, ::-1]), "that": [Example(coffee[:, ::-1], (188, 15, 430, 310))]}
    assert_finds(engine.detect(coffee, classes), "that", CUP)
    assert set(engine.detect(cat, classes).labels) == {"this"}
    with pytest.raises(PromptError, match="covers none"):
        engine.vocabulary({"this": Example(cat, (900, 900, 950, 950))})


@pytest.mark.parametrize("preset", PRESETS)
def test_masks(engines, preset, coffee):
    found = engines[preset].detect(coffee, ["cup"], masks=True)
    mask = found.masks[0]
    assert (mask.shape, mask.dtype, len(found.masks)) == (coffee.shape[:2], bool, len(found))
    assert mask[225, 290] and not mask[380, 20]
    assert_finds(found, "cup", CUP)


def test_masks_of_a_large_photo_stay_compact(engine, coffee):
    found = engine.detect(coffee.repeat(10, 0).repeat(10, 1), ["cup", "spoon", "plate"], 0, 30, masks=True)
    assert len(found) == 30 and len(pickle.dumps(found)) < 2e6
    assert found.masks[0].shape == (4000, 6000)


def test_tiles_find_small_objects_once(engines, coffee):
    wall = np.full((2400, 3200, 3), 200, np.uint8)
    small = coffee[::2, ::2]
    corners = [(100, 100), (1150, 820), (2700, 2100)]  # the second lies across seams
    for x, y in corners:
        wall[y : y + 200, x : x + 300] = small
    found = engines["balanced"].detect(wall, ["cup"], 0.5, tile=1280, masks=True)
    assert len(found) == 3
    for index, (x, y) in zip(np.argsort(found.boxes[:, 0]), corners, strict=True):
        assert_finds(found[[index]], "cup", np.array(CUP) / 2 + [x, y, x, y])
        assert found.masks[index][y + 112, x + 145]


def test_stream_keeps_order_and_reads_only_a_little_ahead(engine, cat, coffee):
    read = []

    def frames():
        buffer = np.empty_like(cat)  # refilled, as a camera's is
        for index in range(8):
            read.append(index)
            buffer[:] = [cat, coffee[:300, 100:551]][index % 2]
            yield buffer

    expected = [engine.detect(each, ["cat", "cup"]) for each in (cat, coffee[:300, 100:551])]
    for index, found in enumerate(engine.stream(frames(), ["cat", "cup"])):
        assert_same(found, expected[index % 2])
        assert len(read) <= index + 4
    assert index == 7


def test_detections_are_a_sequence_that_converts(engines, coffee):
    found = engines["balanced"].detect(coffee, ["cup", "spoon"], masks=True)
    assert_finds(found, "spoon", SPOON)
    assert list(found)[-1] == found[-1] and len(found[:1].masks) == 1 and "'spoon'" in repr(found)
    record = json.loads(found.to_json())["detections"][0]
    assert record["label"] == found.labels[0]
    np.testing.assert_array_equal(mask_tools.decode(record["mask"]), found.masks[0])
    converted = found.to_supervision()
    np.testing.assert_array_equal(converted.xyxy, found.boxes)
    assert converted.mask.shape == (len(found), 400, 600) and list(converted["class_name"]) == found.labels
    assert len(found[:0].to_supervision()) == 0
    assert (np.asarray(found.draw(coffee)) != coffee).any()


@pytest.mark.parametrize("preset", ["duce", "cooperative"])
def test_the_papers_recipes_run(engines, preset, cat):
    recipe = presets.PRESETS[preset]
    if preset == "cooperative":  # labelling 100 crops takes long
        recipe = replace(recipe, stages=(replace(recipe.stages[0], label=False), *recipe.stages[1:]))
    with Engine(engines["fast"].bundle.folder, recipe) as engine:
        assert engine.detect(cat, ["cat", "truck"]).labels[0] == "cat"


def test_defaults_need_no_torch_no_network_and_no_writable_cache(bundle, cat_file):
    script = f"""
import sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and sys.exit(event))
from runtime import Engine
engine = Engine({str(bundle)!r})
print(engine.preset.name, engine.detect({str(cat_file)!r}, "cat").labels[0])
assert not {{"torch", "transformers", "export", "openvino_telemetry"}} & set(sys.modules)
"""
    environment = os.environ | {"OVDET_CACHE": str(cat_file / "cannot exist")}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stdout, done.stderr) == (0, "balanced cat\n", "")
