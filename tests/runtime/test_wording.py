"""Prompts as people write them."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from runtime import PromptError
from runtime.media.images import read_image
from runtime.pipeline.colours import COLOURS, colour_shares
from runtime.vocabulary.prompts import clean, parse_prompts
from runtime.vocabulary.wording import bare
from tests.support.checks import CAT, CUP, PERSON, assert_finds

PRESETS = ["fast", "balanced"]
KNOWN = {"wine glass", "skis", "picture frame"}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        *((each, "cup") for each in ("A cup.", "a photo of a cup", "find all cups", "Cups", "show me every cup!")),
        ("where are the cows in this picture?", "cow"),
        ("please detect two buses", "bus"),
        ("an image of some traffic lights", "traffic light"),
        ("men wearing hats", "man wearing hats"),
        ("cups of coffee", "cup of coffee"),
        ("red running shoes", "red running shoe"),
        *{"knives": "knife", "leaves": "leaf", "gloves": "glove", "SUVs": "suv", "children": "child"}.items(),
        ("wine glasses", "wine glass"),
        *((each, each) for each in ("glasses", "safety glasses", "shorts", "skis", "bunch of grapes", "picture frame")),
        *((each, each) for each in ("cactus", "tennis", "lens", "ramen", "spot light", "photo", "...")),
    ],
)
def test_a_prompt_becomes_its_bare_name(written, meant):
    assert bare(clean(written), KNOWN) == meant


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("dog . cat . couch .", ["dog", "cat", "couch"]),
        ("a cat. a dog.", ["a cat", "a dog"]),
        ("dog,cat", ["dog", "cat"]),
        ("cat, dining table, and bird", ["cat", "dining table", "bird"]),
        ("hard hat, safety vest", ["hard hat", "safety vest"]),
        ("orange, apple", ["orange", "apple"]),
        ("pothole; crack", ["pothole", "crack"]),
    ],
)
def test_several_classes_in_one_string_are_refused_with_the_list(written, meant):
    with pytest.raises(PromptError) as refusal:
        parse_prompts(written)
    assert str(meant) in str(refusal.value)
    assert len(parse_prompts({"one": written})) == 1


@pytest.mark.parametrize(
    "phrase",
    ["a small, brown dog", "red, white and blue flag", "man, wearing a hat", "St. Bernard", "1,000 dollar bill"],
)
def test_a_phrase_with_punctuation_is_one_class(phrase):
    assert [each.name for each in parse_prompts(phrase)] == [phrase]


@pytest.mark.parametrize("preset", PRESETS)
def test_wording_changes_the_label_and_nothing_else(engines, preset, coffee):
    plain, worded = (engines[preset].detect(coffee, each) for each in ("cup", "Find all cups."))
    assert_finds(worded, "Find all cups.", CUP)
    np.testing.assert_array_equal(worded.scores, plain.scores)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_general_word_finds_its_kinds_and_only_reports_itself(engines, preset, cat):
    found = engines[preset].detect(cat, ["vehicle", "animal"])
    assert found.labels == ["animal"] and found.class_ids.tolist() == [1]
    assert_finds(found, "animal", CAT)


def test_what_is_searched_on_a_users_behalf(engine):
    def further(prompt):
        return {phrases[0] for phrases in engine._searched(engine.vocabulary(prompt)).phrases[1:]}

    assert further("bat") == {"baseball bat"}
    assert further("closed laptop") == {"open laptop", "laptop"}
    assert further("cat's ear") == {"cat"}
    assert len(further("man in a red shirt")) == len(COLOURS) - 1
    for plain in ("dog", "woman", "orange", "orange juice", "black and white cat", "red panda", "dog bed"):
        assert further(plain) == set()


@pytest.mark.parametrize("preset", PRESETS)
def test_a_wrong_colour_finds_nothing(engines, preset, astronaut):
    assert_finds(engines[preset].detect(astronaut, "orange space suit", 0.15), "orange space suit", PERSON, 0.4)
    for wrong in ("green space suit", "purple space suit"):
        assert len(engines[preset].detect(astronaut, wrong, 0.15)) == 0


def test_the_colours_of_pixels():
    chart, names = Image.new("RGB", (20 * len(COLOURS), 20)), {"brown": "saddlebrown", "orange": "darkorange"}
    boxes = np.float32([(20 * number, 0, 20 * number + 20, 20) for number in range(len(COLOURS))])
    for box, name in zip(boxes, COLOURS, strict=True):
        ImageDraw.Draw(chart).rectangle(box.tolist(), names.get(name, name))
    np.testing.assert_array_equal(colour_shares(read_image(chart), boxes), np.eye(len(COLOURS)))


@pytest.mark.parametrize("preset", PRESETS)
def test_the_name_of_a_limb_never_gives_the_whole_object(engines, preset, cat):
    found = engines[preset].detect(cat, ["cat eye", "cat tail", "paw of a cat"], 0.03)
    assert "cat eye" in found.labels
    assert ((found.boxes[:, 2:] - found.boxes[:, :2]).prod(1) < 0.6 * 451 * 300).all()
