"""Whole `detect` calls against the baseline and the peers, and the parts of a call."""

import io
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np
import open_clip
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
from export.build import BuildOptions, build
from export.checkpoints import fetch
from export.models.backbone import load_clip
from export.options import CLIP
from runtime import Engine
from runtime.pipeline.presets import PRESETS
from runtime.pipeline.stages.grounding import Grounding
from runtime.vocabulary.captions import captions

NAMES = ["fast", "balanced", "accurate"]
# No model was trained on these, so `accurate` has to label crops.
NOVEL = ["espresso", "saucer", "teaspoon", "tabletop", "sugar cube"]


def test_against_the_baseline_and_peers(bundle, backend, photo, coco_classes, tmp_path, report):
    engines = {name: Engine(bundle, name, backend) for name in NAMES}
    calls = {name: partial(engine.detect, photo, coco_classes) for name, engine in engines.items()}
    assert all("cup" in call().labels for call in calls.values())
    calls["accurate, 5 of the 80 novel"] = partial(engines["accurate"].detect, photo, coco_classes[:75] + NOVEL)
    calls["fast on ONNX Runtime"] = partial(Engine(bundle, "fast", "cpu").detect, photo, coco_classes)
    ours = list(calls)
    rivals = {
        "baseline": partial(Baseline(coco_classes), photo),
        "OWL-ViT B/32": peers.owl_vit_onnx(tmp_path, len(coco_classes)),
        "OWLv2 B/16": peers.owl_v2(len(coco_classes)),
        "Grounding DINO-T": peers.grounding_dino(tmp_path, coco_classes),
    }
    rows = race(calls | rivals, rounds=4, seconds=1)
    for rival in rivals:
        against(rows, rival, *ours)
    report(f"640x480, 80 classes, {engines['fast'].backend}; the peers have random weights", rows)


@pytest.mark.parametrize("name", NAMES)
def test_stages_sizes_and_memory(name, bundle, backend, photo, coco_classes, many_classes, tmp_path, report):
    times = defaultdict(list)

    class Timed:
        def __init__(self, stage):
            self.stage, self.parts = stage, stage.parts

        def __call__(self, frame, found):
            start = time.perf_counter()
            found = self.stage(frame, found)
            times[repr(self.stage)].append(1e3 * (time.perf_counter() - start))
            return found

    files = {"640x480 JPEG": io.BytesIO(), "12-megapixel JPEG": io.BytesIO()}
    large = np.array(Image.fromarray(photo).resize((4000, 3000)))
    large = (large + np.random.default_rng(0).normal(0, 3, (3000, 4000, 1))).clip(0, 255).astype(np.uint8)  # grain
    for pixels, file in zip((photo, large), files.values(), strict=True):
        Image.fromarray(pixels).save(file, "JPEG", quality=90)
    with Engine(bundle, replace(PRESETS[name], stages=tuple(map(Timed, PRESETS[name].stages))), backend) as engine:
        search = partial(engine.detect, prompts=coco_classes)
        calls = {"array": partial(search, photo)}
        race(calls, 1, 2)
        stages = {stage: {MEDIAN: float(np.median(each[1:]))} for stage, each in times.items()}
        calls |= {label: partial(search, file.getvalue()) for label, file in files.items()}
        calls["12-megapixel array"] = partial(search, large)
        calls["with masks"] = partial(search, photo, masks=True)
        calls["1,203 classes"] = partial(engine.detect, photo, many_classes)
        rows = race(calls)
        assert "cup" in calls["12-megapixel JPEG"]().labels
    for row in rows.values():
        row["of array's time"] = row[MEDIAN] / rows["array"][MEDIAN]
    script = f"""
from runtime import Engine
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
    clip, names = load_clip(str(fetch(CLIP))), many_classes[::15][:count]
    sentences = [template.format(name) for name in names for template in fast.bundle.part("text").info["templates"]]
    with fast._backend.lane() as lane, torch.inference_mode():
        calls = {
            "ovdet": partial(fast._models.text().encode, lane, names),
            "open_clip": lambda: clip.encode_text(open_clip.tokenize(sentences), normalize=True),
        }
        assert calls["ovdet"]().shape == (count, 1024)
        report(f"Encoding {count} prompts in every template, uncached", against(race(calls, 2), "open_clip"))


def test_time_grows_with_the_number_of_classes(fast, photo, report):
    one, calls = fast.vocabulary(), {}
    for count in (100, 1000, 10_000):
        rows = np.arange(count) % len(one)
        names, phrases = tuple(map(str, range(count))), tuple(one.phrases[row] for row in rows)
        vocabulary = replace(
            one, names=names, ids=np.arange(count), phrases=phrases, words=one.words[rows], _derived={}
        )
        calls[f"{count} classes"] = partial(fast.detect, photo, vocabulary)
        assert len(calls[f"{count} classes"](0))
    report("fast, by the vocabulary's size", race(calls, 3))


@pytest.mark.long
def test_grounding_dino(backend, photo, many_classes, tmp_path, report):
    model = save_grounding_dino(tmp_path / "checkpoint", many_classes)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "checkpoint")
    laid_out = captions(tokenizer.backend_tokenizer, dict(enumerate(many_classes)), 256)
    groups = [[many_classes[row] for row in each.spans] for each in laid_out]
    options = BuildOptions("fast", out=tmp_path / "bundle", masks=False, open_detector=str(tmp_path / "checkpoint"))
    folder, calls = build(options).folder, {"the authors' way": partial(ground, model, tokenizer, photo, groups)}
    for label, stage in (("CLIP's shortlist (accurate)", Grounding()), ("every class", Grounding(None))):
        engine = Engine(folder, replace(PRESETS["fast"], stages=(PRESETS["fast"].stages[0], stage)), backend)
        calls[label] = partial(engine.detect, photo, many_classes, 0)
    assert len(calls["CLIP's shortlist (accurate)"]()) == 100
    rows = against(race(calls, rounds=1), "the authors' way")
    report(f"Grounding DINO-T, random weights, 640x480, {len(many_classes)} classes in {len(groups)} captions", rows)
