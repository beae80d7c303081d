"""What holds for the stages of every preset: their order, their inputs, which models run, and the join."""

import numpy as np
import pytest

from runtime import Engine, Example, InputError
from runtime.media.images import read_image
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.presets import THRESHOLD, Preset
from runtime.pipeline.stages import Consolidate, Join, Owl, Refine, Regions, Relabel
from tests.support.checks import CAT, graphs_run
from tests.support.samples import unpack

OWL = Owl(graph="owl_small")


def parts_run(engine, photo, prompts):
    graphs = graphs_run(lambda: engine.detect(photo, prompts))
    return {name for name, part in engine.bundle.parts.items() if part.graphs.keys() & graphs}


@pytest.mark.parametrize(
    ("stages", "cause"),
    [
        ((Consolidate(reads=("owl",)), OWL), "reads 'owl' before it is written"),
        ((OWL, Refine(reads=("objects",)), Consolidate(reads=("owl",))), "reads 'objects' before it is written"),
        ((OWL, OWL), "two stages write 'owl'"),
        ((OWL, Regions(), Consolidate(reads=("owl",))), "no stage reads 'rpn'"),
        ((), "no stages"),
    ],
)
def test_a_preset_that_cannot_work_is_refused_when_it_is_made(stages, cause):
    with pytest.raises(InputError, match=cause):
        Preset("mine", stages, 640)


@pytest.mark.parametrize("version", [1, 2])
def test_no_stage_edits_its_input(version, tmp_path, coffee):
    for name in Engine(unpack(version, tmp_path)).bundle.manifest.presets:
        with Engine(tmp_path, name) as engine:
            vocabulary, written = engine.vocabulary(["cat", "toothbrush", "brass drum", "sofa"]), {}
            with engine.frame(read_image(coffee), vocabulary) as frame:
                for stage in engine.preset.stages:
                    inputs = [written[each] for each in stage.reads]
                    before = [array.copy() for found in inputs for array in found]
                    written[stage.writes] = stage(frame, *inputs)
                    assert len(written[stage.writes].rows), f"{stage} gave the next stage nothing to edit"
                    np.testing.assert_equal([array for found in inputs for array in found], before, str(stage))


@pytest.mark.parametrize(
    ("preset", "prompts", "parts"),
    [
        ("fast", ["cat", "drum"], {"owl"}),
        ("fast", ["猫"], {"text", "rpn"}),
        ("fast", ["cat", "猫"], {"owl", "text", "rpn"}),
        ("balanced", ["cat", "sofa"], {"owl", "detector"}),
        ("balanced", ["drum"], {"owl", "text", "clip"}),
        ("balanced", ["cat", "drum"], {"owl", "detector", "text", "clip"}),
        ("balanced", {"mine": Example(np.zeros((40, 40, 3), np.uint8))}, {"owl"}),
        ("accurate", ["drum"], {"owl", "text", "clip", "grounding", "crops", "sam"}),
    ],
    ids=range(8),
)
def test_a_model_that_no_class_needs_does_not_run(tiny_bundle, preset, prompts, parts, coffee, tmp_path, monkeypatch):
    monkeypatch.setenv("OVDET_CACHE", str(tmp_path))
    with Engine(tiny_bundle, preset) as engine:
        assert parts_run(engine, coffee, prompts) == parts


def test_accurate_asks_neither_clip_nor_the_labeller_about_trained_classes(engines, coffee):
    assert parts_run(engines["accurate"], coffee, ["cup", "zebra"]) == {"owl", "detector", "sam"}


def one_box(score, box=CAT):
    return Candidates.of(np.float32([box]), np.array([score]), np.zeros(1, int), False)


@pytest.mark.parametrize("preset", ["balanced", "accurate"])
@pytest.mark.parametrize(
    ("prompt", "sure", "score"), [("cat", "owl", 0.8), ("cat", "detector", 0.999), ("lynx", "owl", 0.8)]
)
def test_no_source_vetoes_one_that_is_sure(engines, preset, prompt, sure, score, cat):
    engine = engines[preset]
    (join,) = (stage for stage in engine.preset.stages if isinstance(stage, Join))
    with engine.frame(read_image(cat), engine.vocabulary(prompt)) as frame:
        for others in (Candidates.none(), one_box(1e-6)):
            joined = join(frame, *(one_box(score) if name == sure else others for name in join.reads))
            assert joined.scores.max() >= THRESHOLD


def test_the_labeller_does_not_veto_a_sure_box(engines, cat):
    engine = engines["accurate"]
    (relabel,) = (stage for stage in engine.preset.stages if isinstance(stage, Relabel))
    with engine.frame(read_image(cat), engine.vocabulary("fire engine")) as frame:
        assert "crop_image" in graphs_run(lambda: relabel(frame, one_box(0.99)))
        assert relabel(frame, one_box(0.99)).scores[0] >= THRESHOLD
