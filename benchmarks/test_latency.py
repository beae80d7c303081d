"""Whole `detect` calls against the baseline and the peers, and the parts of a call."""

import io
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from skimage import data
from sklearn.cluster import DBSCAN

from benchmarks import peers
from benchmarks.baseline import Baseline
from benchmarks.grounding_baseline import ground
from benchmarks.random_models import save_grounding_dino
from benchmarks.timing import MEDIAN, against, race
from box_kernels import dbscan
from export.build import build
from export.checkpoints import fetch, load_pretrained
from export.options import OWL
from runtime import Engine, Vocabulary
from runtime.media.images import read_image
from runtime.pipeline.presets import Preset
from runtime.pipeline.stages import Grounding, Owl
from runtime.vocabulary.captions import captions

NAMES = ["fast", "balanced", "accurate"]
# No model was trained on these, so `accurate` has to label crops.
NOVEL = ["espresso", "saucer", "teaspoon", "tabletop", "sugar cube"]


def test_against_the_peers(bundle, backend, photo, coco_classes, many_classes, tmp_path, report):
    engines = {name: Engine(bundle, name, backend) for name in [*NAMES, "rpn"]}
    trained = engines["balanced"].trained_classes(many_classes)
    others = [name for name in many_classes[::12] if name not in trained][:75] + NOVEL
    lists = {"COCO's 80": coco_classes, "80 others": others, "75 and 5 others": coco_classes[:75] + NOVEL}
    asked = [("fast", "COCO's 80"), *product(NAMES[1:], lists), ("rpn", "COCO's 80")]
    calls = {f"{name}, {kind}": partial(engines[name].detect, photo, lists[kind]) for name, kind in asked}
    assert all({"cup", "saucer"} & set(call().labels) for call in calls.values())
    calls["fast on ONNX Runtime"] = partial(Engine(bundle, "fast", "cpu").detect, photo, coco_classes)
    ours = list(calls)
    owl_vit = peers.OwlVit(tmp_path, {name: [name] for name in coco_classes})
    rows = race(calls | {"OWL-ViT B/32": owl_vit.network(Image.fromarray(photo))}, rounds=6, seconds=0.6)
    report(f"640x480, {engines['fast'].backend}", against(rows, "OWL-ViT B/32", *ours))
    rivals = {
        "the baseline": partial(Baseline(coco_classes), photo),
        "OWLv2 B/16": peers.owl_v2(len(coco_classes)),
        "Grounding DINO-T": peers.grounding_dino(tmp_path, coco_classes),
    }
    ours = [name for name in ours if name.startswith(("accurate", "rpn"))]
    rows = race({name: calls[name] for name in ours} | rivals, rounds=2, seconds=1)
    for rival in rivals:
        against(rows, rival, *ours)
    report("The slower rivals; OWLv2 and Grounding DINO have random weights", rows)


def stage_times(engine, photo, prompts):
    times, vocabulary = defaultdict(list), engine.vocabulary(prompts)
    for _ in range(6):
        with engine.frame(read_image(photo), vocabulary) as frame:
            written = {}
            for stage in engine.preset.stages:
                start = time.perf_counter()
                written[stage.writes] = stage(frame, *(written[name] for name in stage.reads))
                times[f"the stage {stage.writes!r}, with 5 other classes"].append(1e3 * (time.perf_counter() - start))
    return {stage: {MEDIAN: float(np.median(each))} for stage, each in times.items()}


@pytest.mark.parametrize("name", NAMES)
def test_stages_sizes_and_memory(name, bundle, backend, photo, coco_classes, many_classes, tmp_path, report):
    files = {"640x480 JPEG": io.BytesIO(), "12-megapixel JPEG": io.BytesIO()}
    large = np.array(Image.fromarray(photo).resize((4000, 3000)))
    large = (large + np.random.default_rng(0).normal(0, 3, (3000, 4000, 1))).clip(0, 255).astype(np.uint8)  # grain
    for pixels, file in zip((photo, large), files.values(), strict=True):
        Image.fromarray(pixels).save(file, "JPEG", quality=90)
    with Engine(bundle, name, backend) as engine:
        search = partial(engine.detect, prompts=coco_classes)
        calls, stages = {"array": partial(search, photo)}, stage_times(engine, photo, coco_classes[:75] + NOVEL)
        calls |= {label: partial(search, file.getvalue()) for label, file in files.items()}
        calls["12-megapixel array"] = partial(search, large)
        calls["1920x1080 array"] = partial(search, np.array(Image.fromarray(photo).resize((1920, 1080))))
        calls["with masks"] = partial(search, photo, masks=True)
        calls["1,203 classes"] = partial(engine.detect, photo, many_classes)
        rows = race(calls)
        assert "cup" in calls["12-megapixel JPEG"]().labels
    for row in rows.values():
        row["of array's time"] = row[MEDIAN] / rows["array"][MEDIAN]
    script = f"""
from runtime import Engine, Vocabulary
engine = Engine({str(bundle)!r}, {name!r}, {backend!r})
for image in __import__("sys").argv[1:]:
    engine.detect(image, {coco_classes + NOVEL}, masks={name == "accurate"})
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))"""
    paths = [tmp_path / "landscape.png", tmp_path / "portrait.png"]
    for path, pixels in zip(paths, (photo, data.astronaut()[:, :400]), strict=True):
        Image.fromarray(pixels).save(path)
    peak = int(subprocess.check_output([sys.executable, "-c", script, *paths * 2])) / 2**20
    report(f"{name}; peak memory of a process that used both canvases: {peak:.2f} GiB", rows | stages)


@pytest.mark.parametrize("count", [250, 2000, 50_000])
def test_dbscan(count, report):
    random = np.random.default_rng(0)
    points = random.uniform(0, 640, (count // 50, 2)).repeat(50, 0) + random.normal(0, 12, (count, 2))
    eps = 35 if count <= 2000 else 3
    calls = {"ovdet": partial(dbscan, points, eps, 5), "scikit-learn": lambda: DBSCAN(eps).fit_predict(points)}
    np.testing.assert_array_equal(*(call() for call in calls.values()))
    report(f"DBSCAN, {count} points, eps {eps}", against(race(calls, seconds=0.1), "scikit-learn"))


@pytest.mark.parametrize("count", [1, 80])
def test_new_prompts(count, fast, many_classes, report):
    model, names = load_pretrained(transformers.OwlViTForObjectDetection, fetch(OWL)).owlvit, many_classes[::15][:count]
    tokenizer, sentences = transformers.AutoTokenizer.from_pretrained(fetch(OWL)), [f"a photo of a {n}" for n in names]
    with fast._backend.lane() as lane, torch.inference_mode():
        calls = {
            "ovdet": partial(fast._models.text("owl").encode, lane, names),
            "transformers": lambda: model.get_text_features(**tokenizer(sentences, padding=True, return_tensors="pt")),
        }
        assert calls["ovdet"]().shape == (count, 512)
        report(f"Encoding {count} prompts for OWL-ViT, uncached", against(race(calls, 2), "transformers"))


def test_time_grows_with_the_number_of_classes(fast, photo, report):
    one, calls = fast.vocabulary(), {}
    for count in (100, 1000, 10_000):
        rows = np.arange(count) % len(one)
        names, phrases = tuple(map(str, range(count))), tuple(one.phrases[row] for row in rows)
        embeddings = {model: each[rows] for model, each in one.text_embeddings.items()}
        vocabulary = Vocabulary(names, np.arange(count), phrases, embeddings)
        calls[f"{count} classes"] = partial(fast.detect, photo, vocabulary)
        assert len(calls[f"{count} classes"](0))
    report("fast, by the vocabulary's size", race(calls, 3))


@pytest.mark.long
def test_grounding_dino(backend, photo, many_classes, tmp_path, report):
    model = save_grounding_dino(tmp_path / "checkpoint", many_classes)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "checkpoint")
    laid_out = captions(tokenizer.backend_tokenizer, dict(enumerate(many_classes)), 256)
    groups = [[many_classes[row] for row in each.spans] for each in laid_out]
    built = build(tmp_path / "bundle", preset="fast", masks=False, open_detector=str(tmp_path / "checkpoint"))
    calls = {"the authors' way": partial(ground, model, tokenizer, photo, groups)}
    shortlisted = Owl(graph="owl_small"), Grounding(reads=("owl",))
    for label, stages in (("a shortlist (accurate)", shortlisted), ("every class", (Grounding(captions=None),))):
        engine = Engine(built.folder, Preset(label, stages, 640), backend)
        calls[label] = partial(engine.detect, photo, many_classes, 0)
    assert len(calls["a shortlist (accurate)"]()) == 100
    rows = against(race(calls, rounds=1), "the authors' way")
    report(f"Grounding DINO-T, random weights, 640x480, {len(many_classes)} classes in {len(groups)} captions", rows)
