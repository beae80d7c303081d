from dataclasses import replace

import numpy as np
import pytest

from runtime import Engine, Example, PromptError, Vocabulary
from runtime.vocabulary.text import TextEncoder
from tests.support.checks import CAT, assert_finds, assert_same


def test_spelling_does_not_matter(engine):
    plain = engine.vocabulary(["tabby cat", "café table"]).words
    for written in (["  Tabby_CAT ", "cafe\u0301  table"], ["a tabby\u00a0cat", "\ufeffThe CAFÉ table"]):
        np.testing.assert_array_equal(engine.vocabulary(written).words, plain)
    assert len(engine.vocabulary(["猫", "кошка", "قطة", "🐈", "<|endoftext|>", "{}"]).words) == 6


def test_a_bare_string_is_one_prompt_and_a_duplicate_is_reported_once(engine, cat):
    assert engine.vocabulary("cat").names == ("cat",)
    found = engine.detect(cat, ["dog", "Cat", "cat "])
    assert found.labels == ["Cat"] * len(engine.detect(cat, "cat")) and found.class_ids[0] == 1


def test_synonyms_are_averaged_as_in_saeg(engine):
    mean = engine.vocabulary(["sofa", "couch"]).words.mean(0)
    np.testing.assert_allclose(
        engine.vocabulary({"seat": ["sofa", "couch"]}).words[0], mean / np.linalg.norm(mean), 1e-4
    )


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
def test_bad_prompts_name_the_cause(engine, prompts, cause):
    with pytest.raises(PromptError, match=cause):
        engine.vocabulary(prompts)


def test_a_saved_vocabulary(engine, cat, coffee, tmp_path):
    vocabulary = engine.vocabulary({"cat": ["cat", "kitten"], "mine": Example(coffee)})
    vocabulary.save(tmp_path / "classes")
    assert_same(engine.detect(cat, Vocabulary.load(tmp_path / "classes"), 0), engine.detect(cat, vocabulary, 0))
    with pytest.raises(PromptError, match="another model"):
        engine.detect(cat, replace(vocabulary, model="other"))
    (tmp_path / "classes").write_text("cat")
    with pytest.raises(PromptError, match="Cannot load"):
        Vocabulary.load(tmp_path / "classes")


def test_a_second_engine_reads_prompts_from_the_disk_cache(bundle, engine, monkeypatch):
    expected = engine.vocabulary(["brass doorknob"]).words
    monkeypatch.delattr(TextEncoder, "encode")
    with Engine(bundle, "fast") as second:
        np.testing.assert_array_equal(second.vocabulary(["brass doorknob"]).words, expected)


def test_ten_thousand_classes(engine, cat):
    two = engine.vocabulary(["tractor", "tabby cat"])
    rows = np.arange(10_000)
    is_cat = (rows == 9_876).astype(int)
    names = tuple("tabby cat" if each else f"tractor {row}" for row, each in enumerate(is_cat))
    many = Vocabulary(names, rows, tuple((name,) for name in names), two.words[is_cat], two.looks, two.model)
    found = engine.detect(cat, many)
    assert_finds(found, "tabby cat", CAT)
    assert set(found.class_ids) == {9_876}
