"""Which score weights a bundle gets, and fitting them."""

import json

import msgspec
import numpy as np
import pytest
from PIL import Image

from box_kernels import sigmoid
from export import calibrate, fit_scores, score_weights
from export.checkpoints import fetch, weights_digest
from export.options import OWL
from export.scoring.regression import Aims, Sample, fit_stage
from runtime import Engine, InputError
from runtime.bundle import Bundle, ScoreWeights
from runtime.datasets.coco import LabelledImage, xywh
from runtime.pipeline.candidates import Candidates
from runtime.pipeline.presets import THRESHOLD, choose_preset
from runtime.pipeline.stage import Evidence, Formula


def origins(weights):
    return {name: each.origin for name, each in weights.items()}


def test_the_default_models_have_shipped_weights_and_another_detector_does_not_get_detrs(bundle, caplog):
    built = Bundle.open(bundle)
    presets = [choose_preset(built, name) for name in built.manifest.presets]
    assert set(origins(score_weights.choose_score_weights(presets, built.parts, {}, {})).values()) == {"shipped"}
    parts = built.parts | {"detector": msgspec.structs.replace(built.part("detector"), weights="mine")}
    chosen = origins(score_weights.choose_score_weights(presets, parts, {}, built.manifest.score_weights))
    assert chosen["balanced.trained"] == chosen["balanced.trained.detector"] == "unfitted"
    assert chosen["fast.trained"] == chosen["rpn.trained"] == "shipped" and "fit_scores.py" in caplog.text


def test_the_open_detector_without_its_adapters_has_shipped_weights_of_its_own(bundle):
    built = Bundle.open(bundle)
    presets, plain = [choose_preset(built, name) for name in built.manifest.presets], weights_digest([fetch(OWL)])
    parts = built.parts | {"owl": msgspec.structs.replace(built.part("owl"), weights=plain)}
    chosen = score_weights.choose_score_weights(presets, parts, {}, built.manifest.score_weights)
    assert set(origins(chosen).values()) == {"shipped"} and plain in json.loads(calibrate.SHIPPED.read_text())
    assert all(chosen[name].named != built.score_weights(name).named for name in ("fast.untrained", "crops"))


def test_a_users_weights_stay_until_their_model_is_replaced(built, build_tiny, tmp_path):
    file, own = tmp_path / "scores.json", ScoreWeights({"detector": built.part("detector").weights}, {"detector": 2.0})
    file.write_bytes(msgspec.json.encode({"balanced.trained": own}))
    assert build_tiny(scores=file).score_weights("balanced.trained").named == own.named
    file.rename(kept := tmp_path / "moved.json")
    assert build_tiny().score_weights("balanced.trained") == msgspec.structs.replace(own, origin="user")
    assert build_tiny(detector="mine/detr").score_weights("balanced.trained").origin == "unfitted"
    with pytest.raises(InputError, match="fitted for other models"):
        build_tiny(scores=kept)
    kept.write_text("[]")
    with pytest.raises(InputError, match="Cannot read"):
        build_tiny(scores=kept)


def test_fit_scores_writes_what_a_build_takes_and_a_preset_uses(built, build_tiny, tmp_path, cat, coffee, astronaut):
    """The tiny models know nothing, so each class's best box is called right, and the fit must learn that much."""
    names, photos, annotations = ["cat", "cup", "drum", "kettle"], [cat, coffee, astronaut], []
    (tmp_path / "set/images").mkdir(parents=True)
    with Engine(built.folder, "balanced") as engine:
        for number, photo in enumerate(photos):
            Image.fromarray(photo).save(tmp_path / f"set/images/{number}.png")
            for category, name in enumerate(names):
                boxes = engine.detect(photo, name, 0, 2 * (category != number) + 1).boxes.tolist()
                annotations += [{"image_id": number, "category_id": category, "bbox": xywh(box)} for box in boxes]
    labels = {
        "images": [{"id": number, "file_name": f"{number}.png"} for number in range(len(photos))],
        "categories": [{"id": number, "name": name} for number, name in enumerate(names)],
        "annotations": annotations,
    }
    (tmp_path / "set/instances.json").write_text(json.dumps(labels))
    out = tmp_path / "scores.json"
    built = build_tiny(preset="accurate")
    fit_scores.main(tmp_path / "set", out, preset=["balanced", "accurate"], bundle=built.folder)
    fit_scores.main(tmp_path / "set", out, preset=["rpn"], bundle=built.folder)
    fitted = score_weights.read_score_weights(out)
    assert {"balanced.trained", "balanced.untrained", "clip.people", "clip.typical_region"} <= fitted.keys()
    assert fitted["balanced.trained"].fitted_for == {name: built.part(name).weights for name in ("owl", "detector")}
    assert fitted["crops"].fitted_for.keys() == {"crops", "owl", "clip"}, "the labeller rescores what these two gave"
    assert fitted["balanced.trained"].named["detector"] > 0 and len(fitted["clip.people"].vector) == 1024
    with Engine(built.folder) as before, Engine(build_tiny(scores=out).folder) as after:
        assert {after.bundle.score_weights(name).origin for name in fitted} == {"user"}
        assert after.detect(cat, names, 0).scores[0] != before.detect(cat, names, 0).scores[0]


def test_the_adapters_photos_are_left_out_of_a_fit_only_if_the_bundle_has_the_adapters(bundle, built):
    assert "clothes_099" in fit_scores.adapted_on(Bundle.open(bundle))
    assert not fit_scores.adapted_on(built), "another open detector, built without --no-adapters"


def synthetic(seed, count, classes=6):
    """Boxes that lie apart, and are right with the probability sigmoid(2 * useful - 3). The last class is absent."""
    random, samples = np.random.default_rng(seed), []
    boxes = np.float32([[20 * n, 0, 20 * n + 10, 10] for n in range(30)])
    for number in range(count):
        features = {name: random.normal(0, 1.5, len(boxes)).astype(np.float32) for name in ("useful", "noise")}
        right = random.random(len(boxes)) < sigmoid(2 * features["useful"] - 3)
        rows = random.integers(classes - right)
        image = LabelledImage(number, None, boxes[right], rows[right], np.zeros(right.sum(), bool), "")
        evidence = Evidence(Candidates.of(boxes, np.zeros(len(boxes)), rows, True), features, {"it": rows >= 0})
        samples.append(Sample(image, evidence, 0, np.ones(classes, bool), False))
    return samples


def kept_by(weights, samples):
    """For each sample, the candidates that pass the default threshold."""
    scored = [each.evidence.scored(weights) for each in samples]
    return [found.take(found.scores >= THRESHOLD) for found in scored]


FORMULAS = {"it": Formula({"useful": 1, "noise": 1}, (), trained=True)}


@pytest.mark.parametrize("precision", [0.6, 0.85])
def test_the_regression_finds_the_true_weights_and_meets_the_aim_on_other_images(precision):
    weights, others = fit_stage(FORMULAS, synthetic(0, 150), {"trained": Aims(precision)}), synthetic(1, 150)
    assert weights["it"]["useful"] == pytest.approx(2, abs=0.25) and abs(weights["it"]["noise"]) < 0.1
    pairs = zip(kept_by(weights, others), others, strict=True)
    right = np.concatenate([np.isin(found.boxes[:, 0], each.image.boxes[:, 0]) for found, each in pairs])
    assert right.mean() == pytest.approx(precision, abs=0.05)


@pytest.mark.parametrize("aim", ["firing", "unboxed"])
def test_an_aim_for_absent_classes_can_be_the_strictest(aim):
    samples = [each._replace(partial=aim == "unboxed") for each in synthetic(0, 150)]
    kept = kept_by(fit_stage(FORMULAS, samples, {"trained": Aims(0.3, **{aim: 0.05})}), samples)
    absent = [np.setdiff1d(range(6), each.image.class_ids) for each in samples]
    fired = np.concatenate([np.isin(own, found.rows) for own, found in zip(absent, kept, strict=True)])
    assert fired.mean() == pytest.approx(0.05, abs=0.01)


def test_nothing_is_fitted_without_a_right_box():
    samples = [each for each in synthetic(0, 400) if len(each.image.boxes) == 0]
    assert samples and fit_stage(FORMULAS, samples, {"trained": Aims(0.6)}) == {}
