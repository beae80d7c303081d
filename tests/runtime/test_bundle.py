import os
import shutil

import pytest

from runtime import BundleError, Engine, InputError
from runtime.bundle import Bundle
from tests.support.bundles import keep_parts, linked_copy


def test_a_missing_bundle_or_preset_says_the_fix(bundle, tmp_path):
    with pytest.raises(BundleError, match=r"no bundle.*ovdet build --out"):
        Engine(tmp_path)
    with pytest.raises(InputError, match="Choose from: fast"):
        Engine(bundle, "quick")


def test_a_light_bundle_serves_fast_and_names_what_it_lacks(bundle, tmp_path, cat):
    light = linked_copy(bundle, tmp_path, keep_parts("text", "rpn"))
    with pytest.raises(BundleError, match="--preset balanced"):
        Engine(light, "balanced")
    with Engine(light) as engine, pytest.raises(BundleError, match="--masks"):
        assert engine.preset.name == "fast"
        engine.detect(cat, "cat", masks=True)


@pytest.mark.parametrize("content", [b"", b"\0" * 1000, None])
def test_a_damaged_graph_is_named(bundle, tmp_path, cat, content):
    copy = linked_copy(bundle, tmp_path)
    (part,) = copy.glob("rpn-*")
    part.unlink()
    weights = shutil.copytree(bundle / part.name, part, copy_function=os.symlink) / "rpn_landscape.weights"
    weights.unlink()
    if content is not None:
        weights.write_bytes(content)
    with pytest.raises(BundleError, match=r"rpn_landscape.weights is damaged.*ovdet build"):
        Engine(copy, "fast").detect(cat)


@pytest.mark.parametrize(("change", "cause"), [({"format": 99}, "newer ovdet"), ({"parts": 1}, "damaged")])
def test_a_newer_or_damaged_manifest(bundle, tmp_path, change, cause):
    with pytest.raises(BundleError, match=cause):
        Bundle.open(linked_copy(bundle, tmp_path, lambda manifest: manifest.update(change)))


def test_graphs_load_only_when_they_are_needed(bundle, cat):
    with Engine(bundle, "fast") as engine:
        engine.detect(cat)
        assert set(engine._backend._models) == {"rpn_landscape", "regions_landscape", "match"}
