from dataclasses import replace

import numpy as np
import pytest

from runtime import Engine, Example, PromptError, Vocabulary
from runtime.vocabulary.text import TextEncoder
from tests.support.bundles import keep_parts, linked_copy
from tests.support.checks import CAT, CUP, assert_finds, assert_same

PRESETS = ["fast", "balanced", "accurate", "rpn"]
SENTENCE = "small striped brown and orange cat with big green eyes and long white whiskers that looks at the camera"


def words(engine, prompts):
    """The embeddings, where the preset has one text tower to ask."""
    (embeddings,) = engine.vocabulary(prompts).text_embeddings.values()
    return embeddings


@pytest.mark.parametrize("preset", ["fast", "rpn"])
def test_spelling_does_not_matter(engines, preset):
    engine = engines[preset]
    plain = words(engine, ["tabby cat", "café table"])
    for written in (["  Tabby_CAT ", "cafe\u0301  table"], ["a tabby\u00a0cat", "\ufeffThe CAFÉ table"]):
        np.testing.assert_array_equal(words(engine, written), plain)
    odd = {f"class {number}": [each] for number, each in enumerate(["猫", "кошка", "قطة", "🐈", "<|endoftext|>", "{}"])}
    assert len(engine.vocabulary(odd).ids) == 6


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("prompt", [SENTENCE, "gato", "猫", "🐈"], ids=["long", "spanish", "chinese", "emoji"])
def test_what_the_open_detector_cannot_read_is_found_all_the_same(engines, preset, prompt, cat):
    found = engines[preset].detect(cat, ["tractor", prompt], 0)
    assert found.labels[0] == prompt
    assert_finds(found, prompt, CAT)


def test_a_prompt_that_only_clip_has_room_for(engines, cat, coffee):
    prompt = "big " * 60 + "brown bear"
    for photo in (cat, coffee):
        assert set(engines["accurate"].detect(photo, prompt, 0).labels) == {prompt}


@pytest.mark.parametrize(
    ("description", "cause"),
    [(SENTENCE, "too many tokens"), ("猫", "Latin script")],
    ids=["long", "script"],
)
def test_a_bundle_of_fast_alone_refuses_what_it_cannot_serve_at_once(tiny_bundle, tmp_path, cat, description, cause):
    def fast_alone(manifest):
        fast = manifest["presets"]["fast"]
        stages = [each for each in fast["stages"] if each["writes"] != "rpn"]
        fast["stages"] = [each | {"reads": [name for name in each["reads"] if name != "rpn"]} for each in stages]
        keep_parts("owl")(manifest)

    with Engine(linked_copy(tiny_bundle, tmp_path, fast_alone)) as engine:
        assert len(engine.detect(cat, "cat", 0)) and len(engine.detect(cat, None, 0))
        assert len(engine.detect(cat, {"mine": Example(cat, CAT)}, 0))
        with pytest.raises(PromptError, match=rf"'mine'.*{cause}.*ovdet build .*--preset balanced"):
            engine.vocabulary({"cat": "cat", "mine": description})


@pytest.mark.parametrize("preset", ["duce", "cooperative"])
def test_the_papers_recipes_refuse_an_example_at_once(tiny_bundle, tiny_engine, preset, coffee):
    classes = {"cat": "cat", "mine": Example(coffee, CUP)}
    with Engine(tiny_bundle, preset) as engine:
        for prompts in (classes, tiny_engine.vocabulary(classes)):
            with pytest.raises(PromptError, match="cannot serve 'mine', which has examples"):
                engine.vocabulary(prompts)


def test_a_bare_string_is_one_prompt_and_a_duplicate_is_reported_once(engine, cat):
    assert engine.vocabulary("cat").names == ("cat",)
    found = engine.detect(cat, ["dog", "Cat", "cat "])
    assert found.labels == ["Cat"] * len(engine.detect(cat, "cat")) and found.class_ids[0] == 1


def test_synonyms_are_averaged_as_in_saeg(engines):
    mean = words(engines["rpn"], ["sofa", "couch"]).mean(0)
    np.testing.assert_allclose(words(engines["rpn"], {"seat": ["sofa", "couch"]})[0], mean / np.linalg.norm(mean), 1e-4)


@pytest.mark.parametrize(
    ("prompts", "cause"),
    [
        ([], "empty"),
        ({}, "empty"),
        ([" "], "empty"),
        (["very " * 90], "limit is 77"),
        ("x" * 10**6, "token limit"),
        ([3], "must be text"),
        (b"cat", "not bytes"),
        (list(map(str, range(50_001))), "past the limit"),
    ],
    ids=range(8),
)
def test_bad_prompts_name_the_cause(tiny_engine, prompts, cause):
    with pytest.raises(PromptError, match=cause):
        tiny_engine.vocabulary(prompts)


def test_a_saved_vocabulary(tiny_bundle, cat, coffee, tmp_path):
    engine = Engine(tiny_bundle, "rpn")
    vocabulary = engine.vocabulary({"cat": ["cat", "kitten"], "mine": Example(coffee)})
    vocabulary.save(tmp_path / "classes")
    assert_same(engine.detect(cat, Vocabulary.load(tmp_path / "classes"), 0), engine.detect(cat, vocabulary, 0))
    (examples,) = vocabulary.example_embeddings.values()
    with pytest.raises(PromptError, match="another model"):
        engine.vocabulary(replace(vocabulary, example_embeddings={"other": examples}))
    (tmp_path / "classes").write_text("cat")
    with pytest.raises(PromptError, match="Cannot load"):
        Vocabulary.load(tmp_path / "classes")


def test_a_vocabulary_of_another_models_text_is_encoded_anew(tiny_engine, cat):
    vocabulary = tiny_engine.vocabulary(["cat", "brass drum"])
    foreign = replace(vocabulary, text_embeddings={"other": np.ones((2, 7), np.float32)})
    assert_same(tiny_engine.detect(cat, foreign, 0), tiny_engine.detect(cat, vocabulary, 0))


def test_a_second_engine_reads_prompts_from_the_disk_cache(tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("OVDET_CACHE", str(tmp_path))
    with Engine(tiny_bundle, "rpn") as first, Engine(tiny_bundle, "rpn") as second:
        expected = words(first, ["brass doorknob"])
        monkeypatch.delattr(TextEncoder, "encode")
        np.testing.assert_array_equal(words(second, ["brass doorknob"]), expected)


@pytest.mark.parametrize("preset", ["fast", "rpn"])
def test_ten_thousand_classes(engines, preset, cat):
    two = engines[preset].vocabulary(["tractor", "tabby cat"])
    rows = np.arange(10_000)
    is_cat = (rows == 9_876).astype(int)
    names = tuple("tabby cat" if each else f"tractor {row}" for row, each in enumerate(is_cat))
    embeddings = {model: each[is_cat] for model, each in two.text_embeddings.items()}
    found = engines[preset].detect(cat, Vocabulary(names, rows, tuple((name,) for name in names), embeddings))
    assert_finds(found, "tabby cat", CAT)
    assert set(found.class_ids) == {9_876}
