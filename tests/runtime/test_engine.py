import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from faster_coco_eval import mask as mask_tools

from box_kernels import pairwise_iou
from runtime import Engine, Example, InputError, PromptError
from runtime.media.images import read_image
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.stages import Mirror
from tests.support.checks import CAT, CUP, FACE, PERSON, SPOON, assert_finds, assert_same, graphs_run

PRESETS = ["fast", "balanced", "accurate", "rpn"]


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
    assert engines[preset].trained_classes(["woman", "person"]) == {"person"}
    assert_finds(engines[preset].detect(astronaut, ["person", "woman"]), "woman", PERSON)
    if preset != "fast":  # the open detector alone takes the model of the shuttle for the astronaut
        assert_finds(engines[preset].detect(astronaut, ["person", "astronaut"]), "astronaut", PERSON)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("level", [0, 128, 255])
def test_a_blank_image_gives_nothing(engines, preset, level):
    blank = np.full((480, 640, 3), level, np.uint8)
    assert len(engines[preset].detect(blank)) == 0
    assert len(engines[preset].detect(blank, ["cat", "paper"], masks=True)) == 0


@pytest.mark.parametrize("prompt", ["cat", "tabby cat"])
def test_unrelated_prompts_barely_move_clips_score(engines, cat, prompt):
    engine = engines["rpn"]
    alone = engine.detect(cat, prompt)
    among = engine.detect(cat, ["tractor", "violin", prompt, *(f"part number {each}" for each in range(130))])
    assert among[0].label == prompt and among.scores[0] == pytest.approx(alone.scores[0], abs=0.02)


@pytest.mark.parametrize("preset", ["fast", "balanced"])
@pytest.mark.parametrize("prompt", ["cup", "saucer"])
def test_a_score_does_not_depend_on_the_other_prompts(engines, preset, coffee, prompt):
    alone = engines[preset].detect(coffee, prompt, 0, 1)
    others = ["spoon", "table", "mug", "plate", "teacup", "zebra", *(f"part number {each}" for each in range(130))]
    among = engines[preset].detect(coffee, [*others, prompt], 0)
    # The join takes CLIP's best view among the boxes around an object, and a short list leaves room for more of those.
    drift = 0.04 if (preset, prompt) == ("balanced", "saucer") else 0.005
    assert_same(among[among.class_ids == len(others)][:1], alone, pixels=2, score=drift)


@pytest.mark.parametrize("preset", PRESETS[:3])
def test_a_thing_that_coco_never_boxed_is_found(engines, preset, astronaut):
    assert_finds(engines[preset].detect(astronaut, "face"), "face", FACE)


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
    with engine.frame(read_image(coffee), engine.vocabulary("cup")) as frame:
        found = Mirror(writes="mirrored")(frame, Candidates.of(boxes, np.full(2, 0.6), np.zeros(2, int), True))
    assert found.scores[0] > 0.6 and found.scores[1] < 0.3
    assert np.abs(found.boxes[0] - CUP).sum() < np.abs(boxes[0] - CUP).sum()
    np.testing.assert_array_equal(found.boxes[1], boxes[1])


@pytest.mark.parametrize("preset", PRESETS)
def test_with_no_prompts_everything_is_labelled(engines, preset, cat):
    assert_finds(engines[preset].detect(cat), "cat", CAT)


def test_thresholds_and_limits(tiny_engine, coffee):
    engine, prompts = tiny_engine, ["cup", "spoon"]
    assert len(engine.detect(coffee, prompts, 0, max_detections=7)) == 7
    assert set(engine.detect(coffee, prompts, {"Cup": 1, "spoon": 0}).labels) == {"spoon"}
    with pytest.raises(PromptError, match="not one of the prompts"):
        engine.detect(coffee, prompts, {"fork": 0.5})
    for options in ({"threshold": 30}, {"threshold": np.nan}, {"max_detections": 0}, {"tile": 5}):
        with pytest.raises(InputError):
            engine.detect(coffee, prompts, **options)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_class_by_example(engines, preset, cat, coffee):
    engine = engines[preset]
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


def test_stream_keeps_order_and_reads_only_a_little_ahead(tiny_engine, cat, coffee):
    engine, read = tiny_engine, []

    def frames():
        buffer = np.empty_like(cat)  # refilled, as a camera's is
        for index in range(8):
            read.append(index)
            buffer[:] = [cat, coffee[:300, 100:551]][index % 2]
            yield buffer

    expected = [engine.detect(each, ["cat", "cup"], 0) for each in (cat, coffee[:300, 100:551])]
    for index, found in enumerate(engine.stream(frames(), ["cat", "cup"], threshold=0)):
        assert_same(found, expected[index % 2])
        assert len(read) <= index + 4
    assert index == 7 and expected[0].scores[0] != expected[1].scores[0]


def test_one_image_is_not_taken_for_a_stream_of_its_rows(tiny_engine, cat, cat_file):
    for image in (cat, cat[..., 0], cat_file, str(cat_file), cat_file.read_bytes()):
        for call in (tiny_engine.stream, tiny_engine.detect_batch):
            with pytest.raises(InputError, match="For one image, call detect"):
                call(image, "cat")
    assert [each.image_size for each in tiny_engine.stream(np.stack([cat, cat]), "cat")] == [(451, 300)] * 2


def test_an_engine_cannot_be_pickled_and_its_vocabulary_can(tiny_engine, cat):
    with pytest.raises(InputError, match="Make one in each process"):
        pickle.dumps(tiny_engine)
    vocabulary = tiny_engine.vocabulary(["cat", "drum"])
    expected = tiny_engine.detect(cat, vocabulary, 0)
    assert_same(tiny_engine.detect(cat, pickle.loads(pickle.dumps(vocabulary)), 0), expected)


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


def test_duces_recipe_runs(engines, cat):
    assert engines["duce"].detect(cat, ["cat", "truck"]).labels[0] == "cat"


def test_the_cooperative_recipe_labels_the_boxes_that_the_detector_cannot_name(engines, cat):
    engine = engines["cooperative"]
    with engine.frame(read_image(cat), engine.vocabulary(["truck", "tabby cat"])) as frame:
        labelled = engine.preset.stages[0](frame).best()
    whole = labelled.take(pairwise_iou(labelled.boxes, [CAT])[:, 0] > 0.8)
    assert set(whole.rows) == {1} and not whole.trained.any() and whole.scores[0] > 0.01


def test_the_cooperative_recipe_runs_with_all_its_models(tiny_bundle, cat):
    with Engine(tiny_bundle, "cooperative") as engine:
        graphs = graphs_run(lambda: engine.detect(cat, ["cat", "drum"]))
    assert {"detector_landscape", "crop_image", "grounding_landscape", "sam_decoder"} <= set(graphs)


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
