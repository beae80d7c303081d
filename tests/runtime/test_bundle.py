import shutil

import pytest

from box_kernels import logit
from runtime import BundleError, Engine, InputError
from runtime.bundle import Bundle
from tests.support.bundles import keep_parts, linked_copy


def test_a_missing_bundle_or_preset_says_the_fix(tiny_bundle, tmp_path):
    with pytest.raises(BundleError, match=r"no bundle.*ovdet build --out"):
        Engine(tmp_path)
    with pytest.raises(InputError, match="Choose from: fast"):
        Engine(tiny_bundle, "quick")


def test_a_light_bundle_serves_fast_and_names_what_it_lacks(tiny_bundle, tmp_path, cat):
    light = linked_copy(tiny_bundle, tmp_path, keep_parts("text", "rpn", "owl"))
    with pytest.raises(BundleError, match="--preset balanced"):
        Engine(light, "balanced")
    with Engine(light) as engine, pytest.raises(BundleError, match="--masks"):
        assert engine.preset.name == "fast"
        engine.detect(cat, "cat", masks=True)


@pytest.mark.parametrize("content", [b"", b"\0" * 1000, None])
def test_a_damaged_graph_is_named(tiny_bundle, tmp_path, cat, content):
    copy = shutil.copytree(tiny_bundle, tmp_path / "copy")
    (weights,) = copy.glob("rpn-*/rpn_landscape.weights")
    weights.unlink()
    if content is not None:
        weights.write_bytes(content)
    with pytest.raises(BundleError, match=r"rpn_landscape.weights is damaged.*ovdet build"):
        Engine(copy, "rpn").detect(cat)


@pytest.mark.parametrize(("change", "cause"), [({"format": 99}, "newer ovdet"), ({"parts": 1}, "damaged")])
def test_a_newer_or_damaged_manifest(tiny_bundle, tmp_path, change, cause):
    with pytest.raises(BundleError, match=cause):
        Bundle.open(linked_copy(tiny_bundle, tmp_path, lambda manifest: manifest.update(change)))


def test_graphs_load_only_when_they_are_needed(tiny_bundle, cat):
    with Engine(tiny_bundle, "rpn") as engine:
        engine.detect(cat)
        assert set(engine._backend._models) == {"rpn_landscape", "regions_landscape", "match"}


def test_a_damaged_preset_says_the_fix(tiny_bundle, tmp_path):
    copy = linked_copy(tiny_bundle, tmp_path, lambda manifest: manifest["presets"]["fast"]["stages"].reverse())
    with pytest.raises(BundleError, match=r"'fast' is damaged.*before it is written.*ovdet build"):
        Engine(copy, "fast")


def test_scores_come_from_the_bundle(tiny_bundle, tmp_path, cat):
    def raise_bias(manifest):
        manifest["score_weights"]["fast.untrained"]["named"]["bias"] += 1

    with Engine(tiny_bundle, "fast") as plain, Engine(linked_copy(tiny_bundle, tmp_path, raise_bias), "fast") as raised:
        before, after = (logit(each.detect(cat, "drum", 0, 1).scores) for each in (plain, raised))
        assert after == pytest.approx(before + 1, abs=1e-3)
        assert plain.fingerprint(plain.vocabulary("drum")) != raised.fingerprint(raised.vocabulary("drum"))
