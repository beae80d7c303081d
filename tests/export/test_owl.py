"""The open detector against transformers: OWL-ViT with its real weights, and OWLv2 on small seeded random ones."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torchvision.ops import box_convert

from box_kernels import pairwise_iou
from export.checkpoints import fetch, load_pretrained, pixel_statistics
from export.models.adapters import merge
from export.models.owl import OwlImage, OwlText, load_image_tower
from export.options import ADAPTERS, OWL
from runtime import Engine
from runtime.bundle import Bundle
from runtime.bundle.settings import OwlSettings
from runtime.media.images import read_image
from runtime.media.resampling import resample
from runtime.pipeline.patches import choose_grid, cut_patches
from runtime.pipeline.presets import Preset
from runtime.pipeline.stages import Owl
from runtime.vocabulary.packing import pack
from runtime.vocabulary.text import unit
from tests.support.bundles import with_part
from tests.support.checks import assert_rows_match
from tests.support.small_owl import small_owlv2

NAMES = ["face", "flag", "space helmet", "rocket", "space shuttle model", "giraffe"]
RAW = Preset("raw", (Owl(graph="owl_large"),), 2000, threshold=0)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def sentences(folder, settings):
    """The tokens of NAMES in the part's template."""
    (template,) = settings.text.templates
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer(
        [template.format(each) for each in NAMES], padding="max_length", max_length=16, return_tensors="pt"
    )


@torch.no_grad()
def library(model, folder, settings, photo):
    """transformers' outputs for NAMES, with the photo stretched over the whole square."""
    (mean, std), side = map(torch.tensor, pixel_statistics(folder)), settings.side * settings.patch
    pixels = (torch.tensor(resample(photo, (side, side))) / 255 - mean) / std
    output = model(**sentences(folder, settings), pixel_values=pixels.permute(2, 0, 1)[None])
    return box_convert(output.pred_boxes[0], "cxcywh", "xyxy"), output.logits[0], output.text_embeds[0]


@pytest.fixture(scope="module")
def model():
    return load_pretrained(transformers.AutoModelForZeroShotObjectDetection, fetch(OWL))


@pytest.fixture(scope="module")
def settings(bundle):
    return Bundle.open(bundle).settings("owl", OwlSettings)


@pytest.fixture(scope="module")
def expected(model, settings, astronaut):
    return library(model, fetch(OWL), settings, astronaut)


def test_the_image_tower_and_heads_equal_the_librarys(model, settings, expected, astronaut):
    patches = cut_patches(read_image(astronaut), settings, settings.side**2)
    image = OwlImage(model, *pixel_statistics(fetch(OWL)))
    boxes, embeddings, biases = image(torch.from_numpy(patches.pixels), torch.from_numpy(patches.places))
    torch.testing.assert_close(boxes, expected[0], atol=1e-3, rtol=0)
    torch.testing.assert_close(embeddings @ expected[2].T + biases, expected[1], atol=0.01, rtol=0)


def test_packed_text_equals_the_librarys(model, settings, expected, engine):
    tokens = sentences(fetch(OWL), settings)
    (packed,) = pack(
        [ids[mask > 0].tolist() for ids, mask in zip(tokens.input_ids, tokens.attention_mask, strict=True)]
    )
    states = OwlText(model.owlvit)(*map(torch.from_numpy, packed.inputs)).numpy()
    np.testing.assert_allclose(unit(states[packed.ends]), expected[2][packed.sentences], atol=1e-5)
    stored_in_16_bits = engine.vocabulary(NAMES).text_embeddings[settings.text.model]
    assert (stored_in_16_bits * expected[2].numpy()).sum(1).min() > 0.999


@pytest.mark.parametrize(("built", "iou", "score"), [("bundle", 0.85, 0.08), ("rtx_bundle", 0.98, 0.04)])
def test_the_int8_and_fp16_graphs_find_pytorchs_boxes(request, built, iou, score, settings, expected, astronaut):
    merge(image := load_image_tower(fetch(OWL)), load_file(ADAPTERS))
    cut = cut_patches(read_image(astronaut), settings, settings.side**2)
    boxes, embeddings, biases = image(torch.from_numpy(cut.pixels), torch.from_numpy(cut.places))
    with Engine(request.getfixturevalue(built), RAW, "auto" if built == "bundle" else "cpu") as engine:
        found = engine.detect(astronaut, NAMES)
    scores, patches = (embeddings @ expected[2].T + biases).sigmoid().max(0)
    gaps = []
    for row in np.flatnonzero(scores > 0.1):
        best = found[found.class_ids == row][:1]
        assert pairwise_iou(best.boxes, 512 * boxes[patches[row], None].clamp(0, 1).numpy())[0, 0] > iou
        gaps.append(abs(best.scores[0] - float(scores[row])))
    # About one patch in a hundred swings with any rounding, even FP16's, so one score may be further off.
    assert len(gaps) >= 4 and sorted(gaps)[-2] < score and max(gaps) < 0.25


@pytest.mark.parametrize("size", [(640, 480), (300, 500), (500, 500), (3000, 200), (1, 1)])
@pytest.mark.parametrize("mirrored", [False, True])
def test_a_cropped_grid_keeps_the_top_left_places(tiny_bundle, size, mirrored):
    settings, count = Bundle.open(tiny_bundle).settings("owl", OwlSettings), 30
    side, patch = settings.side, settings.patch
    picture = read_image(np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8))
    (columns, rows), patches = choose_grid(size, side, count), cut_patches(picture, settings, count, mirrored)
    assert patches.used == columns * rows <= count == len(set(patches.places))
    square, wanted = np.full((2, side * patch, side * patch, 3), 128, np.uint8)
    for pixels, (down, across) in zip(
        patches.pixels, patch * np.transpose(np.divmod(patches.places, side)), strict=True
    ):
        square[down : down + patch, across : across + patch] = pixels.reshape(patch, patch, 3)
    shown = resample(picture.array, (columns * patch, rows * patch))
    wanted[: rows * patch, : columns * patch] = shown[:, ::-1] if mirrored else shown
    np.testing.assert_array_equal(square, wanted)
    np.testing.assert_allclose(patches.extent[:2] * [columns, rows] / side, size, 1e-6)


def test_owlv2_through_the_build_matches_the_library_and_tensorrt_builds_it(tiny_bundle, tmp_path, astronaut, coffee):
    """The weights are random, so this says nothing about accuracy."""
    pytest.importorskip("tensorrt_rtx")
    model, options = small_owlv2(folder := tmp_path / "owlv2"), {"target": "tensorrt-rtx", "precision": "fp32"}
    built = with_part(tiny_bundle, tmp_path, "owl", graphs=RAW.graphs, open_detector=str(folder), **options)
    with Engine(built, RAW, "cpu") as engine:
        assert all(
            engine.bundle.graph_file(name, ".engine").stat().st_size for name in engine.bundle.part("owl").graphs
        )
        for photo in (astronaut, coffee[:, :400]):
            boxes, logits, _ = library(model, folder, engine.bundle.settings("owl", OwlSettings), photo)
            scores, pairs = logits.sigmoid().flatten().topk(50)
            assert scores[0] - scores[-1] > 0.02, "the outputs must vary"
            found = engine.detect(photo, NAMES)
            wanted = len(photo) * boxes[pairs // len(NAMES)].clamp(0, 1), scores, pairs % len(NAMES)
            assert_rows_match(found.boxes, found.scores, found.class_ids, *wanted, pixels=0.1, score=1e-3)
