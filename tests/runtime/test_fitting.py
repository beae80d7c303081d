"""Fitting to labelled photos, and classes by example. The photos are drawn here, from scikit-image's."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from skimage import data
from sklearn.linear_model import LogisticRegression

from box_kernels import pairwise_iou
from runtime import Example, InputError, PromptError, Vocabulary
from runtime.fitting import samples
from runtime.fitting.solvers import Basis, logistic
from runtime.fitting.views import View, views
from runtime.media.images import read_image
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.heads import blended, corrected, correction
from tests.support.checks import CAT, CUP, assert_finds, assert_same, graphs_run

NAMES = ["type one", "type two", "cat"]  # words say nothing of the first two, and the third has no box
MARGIN = 10  # by which the labels are looser than the objects


def scene(seed):
    """Two coins and two faces on gravel, their boxes, and their classes."""
    random, photo = np.random.default_rng(seed), Image.fromarray(data.gravel()[:384] // 3 + 100).convert("RGB")
    things = Image.fromarray(data.coins()[155:218, 312:380]), Image.fromarray(data.astronaut()[55:185, 165:285])
    boxes, classes = [], [0, 0, 1, 1]
    for cell, kind in zip(random.permutation(6)[:4], classes, strict=True):
        side = int(random.integers(70, 100))
        corner = random.integers(15, 55, 2) + np.array([cell % 3 * 165, cell // 3 * 185])
        photo.paste(things[kind].resize((side, side)), tuple(corner.tolist()))
        boxes.append([*(corner - MARGIN), *(corner + side + MARGIN)])
    return photo, np.array(boxes, float), np.array(classes)


def write_set(folder, count):
    labels = {"images": [], "annotations": [], "categories": [{"id": n, "name": each} for n, each in enumerate(NAMES)]}
    for number in range(count):
        photo, boxes, classes = scene(number)
        photo.save(folder / f"{number}.png")
        labels["images"].append({"id": number, "file_name": f"{number}.png"})
        labels["annotations"] += [
            {"image_id": number, "category_id": int(kind), "bbox": [*box[:2], *(box[2:] - box[:2])]}
            for box, kind in zip(boxes, classes, strict=True)
        ]
    (folder / "instances.json").write_text(json.dumps(labels))
    return folder


def overlaps(found, seed):
    """For each object of a scene, the IoU of the best detection of its class."""
    _, boxes, classes = scene(seed)
    return (pairwise_iou(boxes, found.boxes) * (classes[:, None] == found.class_ids)).max(1, initial=0)


@pytest.fixture(scope="module")
def fitted(engine, tmp_path_factory):
    return engine.fit(write_set(tmp_path_factory.mktemp("set"), 4), quiet=True)


@pytest.mark.parametrize("preset", ["fast", "balanced", "accurate"])
def test_fitted_classes_and_their_boxes_are_found_by_every_preset(engines, preset, fitted):
    photo = scene(100)[0]
    assert overlaps(engines[preset].detect(photo, NAMES), 100).max() < 0.75
    found = engines[preset].detect(photo, fitted, 0)
    assert overlaps(found[:4], 100).min() > 0.6 and np.median(overlaps(found[:4], 100)) > 0.8
    assert found.scores[2] > 0.3 > found.scores[4]  # from four photos, one object may fall just short of the threshold


def test_a_class_without_boxes_keeps_its_words_and_the_detector(engines, fitted, cat):
    found = engines["balanced"].detect(cat, fitted)
    assert_same(found[found.class_ids == 2], engines["balanced"].detect(cat, "cat"), pixels=1, score=0.01)


def test_heads_run_no_further_graph(engine, fitted, cat):
    engine.detect(cat, fitted)
    assert graphs_run(lambda: engine.detect(cat, fitted)) == ["owl_small", "owl_small_match"]


def test_saving_and_pickling_keep_the_heads(engine, fitted, tmp_path):
    fitted.save(tmp_path / "classes.npz")
    for copy in (Vocabulary.load(tmp_path / "classes.npz"), pickle.loads(pickle.dumps(fitted))):
        assert_same(engine.detect(scene(100)[0], copy), engine.detect(scene(100)[0], fitted))
        assert engine.fingerprint(copy) == engine.fingerprint(fitted)
    other = replace(fitted, heads=fitted.heads._replace(shifts=fitted.heads.shifts + 1))
    assert engine.fingerprint(other) != engine.fingerprint(fitted)


def test_joining_with_prompts(engine, fitted, coffee):
    prompts = ["Type One", "red cup", fitted, "animal", engine.vocabulary({"mug": Example(coffee, CUP)})]
    joined, photo = engine.vocabulary(prompts), scene(100)[0]
    assert joined.names == ("Type One", "red cup", *NAMES, "animal", "mug") and engine.vocabulary(prompts) is joined
    found = engine.detect(photo, joined)
    # The further prompts push the faintest scores of a class's words off the open detector's list.
    assert_same(found[np.isin(found.class_ids, [0, 2, 3])], engine.detect(photo, fitted), pixels=0.01, score=1e-3)
    assert_finds(engine.detect(coffee, joined), "mug", CUP)


def test_another_model_is_refused_by_name(engines, fitted):
    foreign = replace(fitted, heads=fitted.heads._replace(models=np.array(["0123abcd"] * 2)))
    with pytest.raises(PromptError, match=r"'type one' was fitted for another model.*0123abcd"):
        engines["fast"].vocabulary(foreign)
    with pytest.raises(PromptError, match=r"'rpn' cannot serve 'type one'.*balanced"):
        engines["rpn"].vocabulary(fitted)
    with pytest.raises(InputError, match="'rpn' cannot be fitted"):
        engines["rpn"].fit("anywhere")


def test_heads_without_a_share_leave_the_words_alone(engine, fitted, cat):
    heads = fitted.heads._replace(shares=np.zeros(2), shifts=np.zeros(2))
    idle = replace(engine.vocabulary(NAMES), heads=heads)
    assert_same(engine.detect(cat, idle, 0), engine.detect(cat, NAMES, 0))


def test_the_command_fits_one_photo_and_is_seeded(ovdet, engine, tmp_path):
    folder = write_set(tmp_path, 1)
    result = ovdet("fit", folder, "--out", "new/classes.npz", "--preset", "fast", "--seed", 3)
    assert "type one" in result.stderr and "AP expected" in result.stderr
    saved = Vocabulary.load("new/classes.npz")
    np.testing.assert_allclose(saved.heads.weights, engine.fit(folder, seed=3, quiet=True).heads.weights, atol=1e-5)
    assert (overlaps(engine.detect(scene(100)[0], saved), 100) > 0.5).sum() >= 3
    for out, cause in (("new/classes.npz", "--overwrite"), ("instances.json", "must end in .npz")):
        with pytest.raises(InputError, match=cause):
            ovdet("fit", folder, "--out", out)


def test_a_damaged_photo_is_named(engine, tmp_path):
    photo = write_set(tmp_path, 1) / "0.png"
    photo.write_bytes(photo.read_bytes()[:2000])
    with pytest.raises(InputError, match=r"0\.png"):
        engine.fit(tmp_path)


def test_one_example_finds_small_things_of_its_kind_and_nothing_elsewhere(engines, cat, astronaut):
    coins = engines["balanced"].vocabulary({"this": Example(data.coins(), (313, 156, 380, 217))})
    assert 20 <= len(engines["balanced"].detect(data.coins(), coins)) <= 26  # there are 24
    assert len(engines["balanced"].detect(cat, coins)) == len(engines["balanced"].detect(astronaut, coins)) == 0


def test_one_example_finds_a_part(engines, cat):
    left_eye, right_eye = (135, 85, 205, 148), (295, 110, 342, 160)
    found = engines["balanced"].detect(cat, {"this": Example(cat, left_eye)})
    assert (pairwise_iou([left_eye, right_eye], found.boxes).max(1) > 0.5).all()
    assert pairwise_iou([CAT], found.boxes).max() < 0.2


@pytest.mark.parametrize("box", [(0, 0, 1, 1), (0, 100, 451, 101), None])
def test_an_example_of_any_shape_gives_a_head(engine, cat, box):
    assert np.isfinite(engine.vocabulary({"this": Example(cat, box)}).heads.weights).all()


def test_views_keep_boxes_on_their_objects():
    pixels = np.zeros((300, 400, 3), np.uint8)
    pixels[50:90, 300:380] = 255
    photo = View(read_image(pixels), np.array([[300, 50, 380, 90]], np.float32), np.zeros(1, int), np.zeros(1, bool))
    for view in views(photo, [1, 1, 0.7, 0.7, 1.5, 3], np.random.default_rng(0)):
        white = view.picture.image.convert("L").point(lambda value: 255 * (value > 200))
        np.testing.assert_allclose(view.boxes[0], white.getbbox(), atol=1)


def test_a_correction_leads_to_the_wanted_box():
    boxes, wanted = np.array([[10, 20, 50, 80]], np.float32), np.array([[5, 30, 60, 75]], np.float32)
    np.testing.assert_allclose(corrected(boxes, correction(boxes, wanted), (100, 100)), wanted, atol=1e-4)


def test_the_blend_lets_neither_side_veto():
    here, there, rows = [0, 0, 10, 10], [50, 50, 60, 60], np.zeros(2, int)
    plain = Candidates.of(np.array([here, there], np.float32), np.array([0.4, 0.8]), rows, False)
    heads = Candidates.of(np.array([here, [20, 20, 30, 30]], np.float32), np.array([0.8, 0.6]), rows, False)
    found = blended(plain, heads, np.array([0.75], np.float32), np.zeros(1, np.float32)).best()
    assert found.boxes[:, 0].tolist() == [0, 20, 50] and found.scores == pytest.approx([0.7, 0.45, 0.2])


def test_the_logistic_solver_agrees_with_scikit_learn():
    random = np.random.default_rng(0)
    features = np.column_stack([random.normal(1, 2, (500, 8)), np.ones(500)]).astype(np.float32)
    targets = (features[:, 0] - features[:, 1] + random.normal(0, 2, 500) > 1).astype(np.float32)[None]
    basis = Basis(features, np.full(500, 0.2))
    (own,) = logistic(basis, 0 * targets, targets, np.ones_like(targets), np.array([1e-4]))
    other = LogisticRegression(C=1e6, tol=1e-8).fit(features[:, :-1], targets[0])
    np.testing.assert_allclose(own, [*other.coef_[0], *other.intercept_], atol=0.01)


def test_the_reservoir_is_bounded_and_unbiased(monkeypatch):
    monkeypatch.setattr(samples, "_MOST_SAMPLES", 2000)
    reservoir, importance = samples.Reservoir(np.random.default_rng(0)), np.repeat([16, 1 / 6], [5, 395])
    for photo in range(300):
        reservoir.add(samples.Samples(*[np.full(400, photo)] * 10)._replace(importance=importance))
    kept, weights = reservoir.drain()
    assert len(weights) <= 2500 and weights.sum() == pytest.approx(300 * 400, rel=0.1)
    assert np.average(kept.photos, weights=weights) == pytest.approx(150, rel=0.1)
