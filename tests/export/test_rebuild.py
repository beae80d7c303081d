"""What a second build of a folder keeps and replaces, on tiny models."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from export import recipes
from export.build import build
from export.parts import PARTS
from runtime import Engine, InputError, PromptError
from runtime.cli import app
from tests.support import tiny_parts
from tests.support.bundles import linked_copy
from tests.support.checks import assert_same, graphs_run
from tests.support.samples import unpack

SMALL = {"target": "cpu", "size": 256, "sam_size": 256}


def folders(bundle):
    return {each.name for each in bundle.folder.iterdir() if each.is_dir()}


def found_by(bundle, preset, photo):
    with Engine(bundle.folder, preset) as engine:
        return engine.detect(photo, ["nut", "cat", "brass drum"], 0)


def test_a_rebuild_keeps_options_and_parts_and_says_so(built, build_tiny, caplog):
    caplog.clear()
    again = build_tiny(masks=True)
    assert "Keeping the earlier options --target cpu --size 256 --sam-size 256." in caplog.text
    assert caplog.text.count("kept, since it is up to date") == len(built.parts) == 5
    assert again.parts == built.parts | {"sam": again.part("sam")}
    assert build_tiny(preset="fast").parts == again.parts, "a lighter preset drops nothing"
    assert build_tiny(masks=False).parts == built.parts and folders(built) == {n.folder for n in built.parts.values()}


def test_an_option_replaces_only_the_parts_that_it_shapes(built, build_tiny):
    again = build_tiny(detector="mine/detr")
    assert [name for name, part in again.parts.items() if part != built.part(name)] == ["detector"]


def test_only_accurate_on_the_default_detector_gets_a_second_canvas(built, build_tiny, cat):
    def detectors(bundle):
        return {each for each in graphs_run(lambda: found_by(bundle, "accurate", cat)) if each.startswith("detector")}

    assert len(built.part("detector").graphs) == 2
    assert detectors(build_tiny(preset="accurate")) == {"detector_landscape", "detector_large_landscape"}
    assert detectors(own := build_tiny(detector="mine/detr")) == {"detector_landscape"}
    assert len(own.part("detector").graphs) == 2


def test_a_part_that_is_linked_from_another_bundle_is_left_whole_there(built, tmp_path):
    files = sorted(built.folder.rglob("*"))
    copy = build(linked_copy(built.folder, tmp_path), detector="mine/detr")
    assert sorted(built.folder.rglob("*")) == files and built.part("detector").folder not in folders(copy)


def test_reset_forgets_options_and_parts(built, build_tiny, cat):
    light = build_tiny(reset=True, preset="fast", target="cpu", masks=False)
    assert light.manifest.options == {"preset": "fast", "target": "cpu", "masks": False}
    assert list(light.manifest.presets) == ["fast"] and folders(light) == {light.part("owl").folder}
    assert set(light.part("owl").graphs) == {"owl_text", "owl_small", "owl_small_match"}
    with Engine(light.folder) as engine, pytest.raises(PromptError, match="--preset balanced"):
        assert len(engine.detect(cat, "cat", 0))
        engine.vocabulary("猫")
    with Engine(build_tiny(preset="balanced", size=256).folder, "fast") as engine:
        assert set(engine.detect(cat, "猫", 0).labels) == {"猫"}


def test_build_head_makes_fast_use_it(built, head, cat, monkeypatch):
    monkeypatch.chdir(head.parent)
    result = CliRunner().invoke(app, ["build", "--out", "out", "--head", head.name], catch_exceptions=False)
    assert result.exit_code == 0
    with Engine(built.folder, "fast") as engine:
        assert engine.trained_classes(["bolt", "cat"]) == {"bolt"}
        graphs = graphs_run(lambda: engine.detect(cat, "bolt"))
        assert "rpn_landscape" in graphs and not any(each.startswith("owl") for each in graphs)
        assert engine.bundle.manifest.options["head"] == str(head), "the path must work from any folder"
    with Engine(built.folder, "balanced") as engine:
        assert engine.trained_classes(["bolt", "cat", "drum"]) == {"bolt", "cat"}


@pytest.mark.parametrize("deleted", [False, True])
def test_a_users_head_survives_adding_masks(built, build_tiny, head, cat, caplog, deleted):
    own = build_tiny(head=head)
    expected = found_by(own, "fast", cat)
    if deleted:
        head.unlink()
    again = build_tiny(masks=True)
    assert f"--head {head}" in caplog.text and ("rpn: kept as it is" in caplog.text) == deleted
    assert again.parts == own.parts | {"sam": again.part("sam")}
    assert_same(found_by(again, "fast", cat), expected)


def test_a_deleted_head_is_asked_for_when_its_part_must_change(built, build_tiny, head):
    own = build_tiny(head=head)
    head.unlink()
    with pytest.raises(InputError, match=r"(?s)no head at.*earlier build had --head.*--reset"):
        build_tiny(size=320)
    assert build_tiny().manifest == own.manifest


def test_a_head_that_cannot_be_made_again_keeps_the_words_that_it_fits(built, build_tiny, head, cat, monkeypatch):
    own = build_tiny(head=head)
    expected = found_by(own, "fast", cat)
    head.unlink()
    for name, entry in {"groups": ["sky"], "kinds": [], "things": False}.items():  # as an upgrade might
        monkeypatch.setitem(tiny_parts.BACKGROUND, name, [*tiny_parts.BACKGROUND[name], entry])
    again = build_tiny(force=True)
    assert len(again.part("owl").settings.background.groups) > len(own.part("owl").settings.background.groups)
    assert_same(found_by(again, "fast", cat), expected)
    assert len(found_by(again, "balanced", cat))


@pytest.fixture
def format_1(tmp_path):
    """Unpacks the stored bundle where `build_tiny` builds, with other names for some of its facts."""

    def unpacked(edit=lambda parts: None):
        path = unpack(1, tmp_path / "out") / "manifest.json"
        manifest = json.loads(path.read_text())
        edit(manifest["parts"])
        path.write_text(json.dumps(manifest))
        return Engine(path.parent, "fast")

    return unpacked


def test_rebuilding_format_1_adds_the_open_detector(format_1, build_tiny, cat):
    format_1().close()
    new = build_tiny()
    assert json.loads((new.folder / "manifest.json").read_text())["format"] > 1
    assert list(new.parts) == list(PARTS) and folders(new) == {part.folder for part in new.parts.values()}
    assert new.manifest.options.items() >= SMALL.items() and not new.manifest.unbuilt
    assert "owl_small" in graphs_run(lambda: found_by(new, "fast", cat))


def test_rebuilding_format_1_keeps_what_came_from_the_users_own_files(format_1, build_tiny, cat):
    def own_files(parts):
        parts["rpn"]["info"]["classes"][0] = "nut"
        parts["detector"]["checkpoint"], parts["open_detector"]["checkpoint"] = "my-detr", "my-dino"

    with format_1(own_files) as engine:
        old, expected = engine.bundle, engine.detect(cat, ["nut", "cat", "brass drum"], 0)
    for _ in range(2):
        new = build_tiny(masks=True)
        assert all(new.part(name) == old.part(name) for name in ("rpn", "detector", "grounding"))
        assert_same(found_by(new, "fast", cat), expected)
    assert {"owl_large", "grounding_landscape"} <= set(graphs_run(lambda: found_by(new, "accurate", cat)))


def test_a_running_engine_works_through_a_rebuild(built, build_tiny, cat, caplog):
    tall = cat[:, :200]
    expected = found_by(built, "balanced", tall)
    with Engine(built.folder) as engine:
        new = build_tiny(force=True)
        assert "A running Engine still uses" in caplog.text and len(folders(new)) == 2 * len(new.parts)
        assert_same(engine.detect(tall, ["nut", "cat", "brass drum"], 0), expected)
        assert len(engine.detect(cat, "a new prompt", 0))
    assert build_tiny().parts == new.parts and folders(new) == {part.folder for part in new.parts.values()}


def test_an_engine_in_another_process_works_through_a_rebuild(built, build_tiny):
    script = f"""
import numpy, runtime
engine = runtime.Engine({str(built.folder)!r})
input("open\\n")
print(len(engine.detect(numpy.zeros((90, 60, 3), "uint8"), ["cat", "new prompt"], 0, 3)), flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        assert process.stdout.readline() == "open\n"
        new = build_tiny(detector="mine/detr")
        print(file=process.stdin)
        assert process.stdout.readline() == "3\n"
        process.kill()  # it never closes its Engine
    assert built.part("detector").folder in folders(new)
    assert folders(build_tiny()) == {part.folder for part in new.parts.values()}


@pytest.fixture
def digests_after(monkeypatch):
    """The digest of each real exporter's code, once `old` is replaced with `new` in one module's text."""
    exporters, read = ["owl", "clip_parts", "detr", "rcnn", "crops", "sam", "grounding"], recipes._read

    def digests(module="", old="", new=""):
        def edited(name):
            if name != module:
                return read(name)
            text = Path(recipes.find_spec(name).origin).read_text("utf-8")
            assert old in text
            return recipes.bare_code(text.replace(old, new, 1))

        monkeypatch.setattr(recipes, "_read", edited)
        return {name: recipes.code_digest(f"export.models.{name}", "export.graphs") for name in exporters}

    return digests


@pytest.mark.parametrize(
    ("module", "old", "new", "stale"),
    [
        ("export.models.sam", "\nimport", "\n# a comment\n\nimport", set()),
        ("export.graphs", '"""', '"""Another docstring. ', set()),
        ("export.training.losses", "\nimport", "\nx = 1\nimport", set()),
        ("export.train_rpn", "\nimport", "\nx = 1\nimport", set()),
        ("export.models.sam", "\nimport", "\nx = 1\nimport", {"sam"}),
        ("export.models.regions", "\nimport", "\nx = 1\nimport", {"clip_parts"}),
        ("runtime.pipeline.patches", "\nimport", "\nx = 1\nimport", {"owl"}),
        ("export.quantize", "\nimport", "\nx = 1\nimport", None),
    ],
)
def test_only_code_that_shapes_a_part_makes_it_stale(digests_after, module, old, new, stale):
    before, after = digests_after(), digests_after(module, old, new)
    assert {name for name in before if before[name] != after[name]} == (set(before) if stale is None else stale)


def test_a_part_is_rebuilt_when_its_code_changes(built, build_tiny, monkeypatch):
    monkeypatch.setattr(recipes, "code_digest", lambda *_: "edited")
    assert all(part.recipe != built.part(name).recipe for name, part in build_tiny().parts.items())
