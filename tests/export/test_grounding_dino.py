"""Parity with transformers, on a shrunken model with seeded random weights. This says nothing about accuracy."""

import numpy as np
import pytest
import transformers
from PIL import Image

from benchmarks.grounding_baseline import ground
from benchmarks.random_models import save_grounding_dino
from export.spec import stretched
from runtime import Engine, PromptError
from runtime.bundle import Bundle
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.presets import Preset
from runtime.pipeline.stage import Stage
from runtime.pipeline.stages.grounding import Grounding
from runtime.vocabulary.captions import captions
from tests.support.bundles import with_part
from tests.support.checks import assert_rows_match, graphs_run
from tests.support.tensorrt_rules import faults

NAMES = ["red mug", "spoon", "table", "small round saucer", "cat", "space helmet", "flag", "bus", "tall tree", "cup"]
LIMIT = 16
SMALL = {
    "backbone_config": transformers.SwinConfig(embed_dim=24, depths=[1, 2, 1, 1], out_indices=[2, 3, 4]),
    "text_config": {"vocab_size": 1100, "hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 64},
    **{"d_model": 64, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "encoder_layers": 1, "decoder_layers": 2},
    **{"num_queries": 100, "max_text_len": LIMIT},
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    return save_grounding_dino(folder, NAMES, **SMALL), transformers.AutoTokenizer.from_pretrained(folder), folder


@pytest.fixture(scope="module")
def built(tiny_bundle, library, tmp_path_factory):
    options = {"target": "tensorrt-rtx", "precision": "fp32", "size": 256, "open_detector": str(library[2])}
    return with_part(tiny_bundle, tmp_path_factory.mktemp("bundle"), "grounding", **options)


def only(*stages):
    return Preset("only", stages, 512, threshold=0)


def small(photo):
    return stretched(Image.fromarray(photo), (256, 192)).numpy()


def test_captions_hold_every_class_once(library):
    tokenizer, names = library[1].backend_tokenizer, dict(enumerate(NAMES * 121))
    laid_out = captions(tokenizer, names, 256)
    assert [row for each in laid_out for row in each.spans] == list(names)
    for each in laid_out:
        text = "".join(f"{names[row]} . " for row in each.spans)
        assert each.inputs[0][each.inputs[2] >= 0].tolist() == tokenizer.encode(text).ids
    with pytest.raises(PromptError, match="past Grounding DINO's"):
        captions(tokenizer, {0: "cat " * LIMIT}, LIMIT)


def test_the_engine_matches_the_library(built, library, coffee, cat):
    best = []
    with Engine(built, only(Grounding(captions=None)), "cpu") as engine:
        for photo, groups in [(coffee, [NAMES[:5], NAMES[5:]]), (cat, [NAMES[:5], NAMES[5:]]), (cat, [NAMES[6:]])]:
            found = engine.detect(small(photo), [name for each in groups for name in each], 0, 300)
            expected = [each[:290] for each in ground(*library[:2], small(photo), groups)]
            assert_rows_match(found.boxes, found.scores, found.class_ids, *expected, pixels=0.1, score=1e-3)
            best.append(found.scores[:20])
    assert np.abs(np.diff(best, axis=0)).max(1).min() > 0.005, "the outputs must vary with the image and prompts"


def test_a_shortlist_reuses_the_text_features_and_runs_the_backbone_once(built, library, coffee):
    chosen = np.array([9, 1, 5, 0, 7])

    class Hint(Stage, frozen=True):
        def __call__(self, frame):
            return Candidates.of(np.float32([[0, 0, 9, 9]] * 5), np.linspace(1e-6, 1e-7, 5), chosen, False)

    with Engine(built, only(Hint(writes="hint"), Grounding(reads=("hint",), captions=1)), "cpu") as engine:
        found = engine.detect(small(coffee), NAMES, 0, 300)
        graphs = graphs_run(lambda: engine.detect(small(coffee), NAMES))
    assert graphs == ["grounding_image_landscape", "grounding_landscape"]
    boxes, scores, numbers = (each[:290] for each in ground(*library[:2], small(coffee), [[NAMES[n] for n in chosen]]))
    assert_rows_match(found.boxes, found.scores, found.class_ids, boxes, scores, chosen[numbers], 0.1, 1e-3)


def test_accurate_uses_it_and_tensorrt_builds_it(built, coffee):
    with Engine(built, "accurate", "cpu") as engine:
        assert "grounding_landscape" in graphs_run(lambda: engine.detect(coffee, NAMES))
    opened = Bundle.open(built)
    assert [opened.graph_file(name, ".engine").exists() for name in opened.part("grounding").graphs] == [True] * 5
    assert not any(faults(opened.graph_file(name)) for name in opened.part("grounding").graphs)
