"""The cooperative paper's own recipe. It takes many seconds an image, so give --images."""

import time
from collections import defaultdict
from functools import partial
from unittest import mock

import numpy as np
import pytest

from benchmarks.cooperative_baseline import CooperativeBaseline
from benchmarks.sweep import Sweep
from benchmarks.timing import MEDIAN, against
from benchmarks.variants import changed, compare, swapped, without
from runtime import Engine
from runtime.datasets import evaluation
from runtime.media.images import read_image
from runtime.pipeline import stages
from runtime.pipeline.stages import relabel

pytestmark = pytest.mark.long


def test_accurate_against_the_recipe_in_pytorch(bundle, backend, dataset, report):
    photos, baseline = [read_image(each.path).image for each in dataset.images], CooperativeBaseline(dataset.classes)
    results, times = defaultdict(list), defaultdict(list)
    with Engine(bundle, "accurate", backend) as engine:
        calls = {"accurate": partial(engine.detect, prompts=dataset.classes, threshold=0), "the recipe": baseline}
        with mock.patch.object(relabel, "crop_logits", wraps=relabel.crop_logits) as labelled:
            for photo in photos:  # this also loads the graphs and encodes the classes
                calls["accurate"](photo)
        for photo in photos:
            for name, call in calls.items():
                start = time.perf_counter()
                results[name].append(call(photo))
                times[name].append(1e3 * (time.perf_counter() - start))
    crops = {"accurate": sum(len(call.args[1]) for call in labelled.call_args_list), "the recipe": baseline.crops}
    rows = {
        name: {MEDIAN: float(np.median(times[name])), "crops an image": crops[name] / len(photos)}
        | evaluation.average_precision(dataset, results[name])
        for name in calls
    }
    assert all(row["AP"] > 0 for row in rows.values())
    report(f"The same checkpoints on {len(photos)} images", against(rows, "the recipe"))


def test_ablation(bundle, backend, presets, dataset, report):
    recipe = presets["cooperative"]
    (open_detector,) = (type(each) for each in recipe.stages if type(each) in (stages.Owl, stages.Grounding))
    variants = {
        "as published": recipe,
        "without SAM": swapped(recipe, stages.Refine, partial(stages.Suppress, iou=1)),
        "without SRM": changed(recipe, stages.Refine, srm="none"),
        "without SAEG": recipe,
        "without the labeller": changed(recipe, stages.KnownAndBackground, label=False),
        "without the open detector": without(recipe, open_detector),
    }
    first_names = {name: synonyms[:1] for name, synonyms in dataset.classes.items()}
    classes = {"without SAEG": first_names}
    report("The cooperative paper's recipe", compare(Sweep(bundle, backend), dataset, variants, classes=classes))


def test_why_synonyms_cost(bundle, backend, dataset, report):
    """The labeller on the true boxes, with each class's first name, its other names, and the mean of them all."""
    lists = {
        "first names": {name: own[:1] for name, own in dataset.classes.items()},
        "the other names": {name: own[1:] or own for name, own in dataset.classes.items()},
        "SAEG": dataset.classes,
    }
    several, sweep = np.array([len(own) > 1 for own in dataset.classes.values()]), Sweep(bundle, backend)
    labeller, answers = sweep.engine("accurate"), defaultdict(list)
    vocabularies = {name: labeller.vocabulary(classes) for name, classes in lists.items()}
    for image, picture in sweep.pictures(dataset):
        for name, vocabulary in vocabularies.items() if len(image.boxes) else ():
            with labeller.frame(picture, vocabulary) as frame:
                logits = relabel.crop_logits(frame, image.boxes, np.arange(len(vocabulary.ids)))
            answers[name] += zip(
                several[image.class_ids], vocabulary.ids[logits.argmax(1)] == image.class_ids, strict=True
            )
    rows = {}
    for name, each in answers.items():
        own, right = np.array(each).T
        rows[name] = {"with synonyms, % right": 100 * right[own].mean(), "without, % right": 100 * right[~own].mean()}
    assert rows["SAEG"]["without, % right"] > 0
    report(f"SigLIP on {len(own)} true boxes, {own.sum()} of them of classes with synonyms", rows)
