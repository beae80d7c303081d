"""What classes gain from labelled photos and from examples, and what that costs."""

import time
from collections import defaultdict
from itertools import cycle

import numpy as np
import pytest

from benchmarks.timing import MEDIAN, race
from runtime import Engine, Example
from runtime.datasets import evaluation
from runtime.datasets.coco import CocoSet

SHOTS = "shots.json"


@pytest.fixture(scope="module")
def balanced(bundle, backend):
    with Engine(bundle, "balanced", backend) as engine:
        yield engine


def test_fitting(balanced, dataset, request, report):
    folder = request.node.callspec.params["dataset"]
    if not (folder / SHOTS).exists():
        pytest.skip(f"needs a {SHOTS} in the set's folder")
    plain, paths = balanced.vocabulary(dataset.classes), [each.path for each in dataset.images]
    results = {"words": evaluation.search(balanced, dataset, plain)}  # which also loads the models
    start = time.perf_counter()
    fitted = balanced.fit(folder, SHOTS, quiet=True)
    seconds = time.perf_counter() - start
    assert fitted.names == plain.names
    results["fitted"] = evaluation.search(balanced, dataset, fitted)

    def on_each_photo(vocabulary):
        photos = cycle(paths)
        return lambda: balanced.detect(next(photos), vocabulary)

    times = race({"words": on_each_photo(plain), "fitted": on_each_photo(fitted)}, rounds=3, seconds=0.7)
    rows = {}
    for name, found in results.items():
        figures = evaluation.score(balanced, dataset, found)
        rows[name] = {each: figures[each] for each in ("AP", "AP50", "precision@0.5", "recall@0.5")} | times[name]
    rows["fitted"] |= {
        "time over words": times["fitted"][MEDIAN] / times["words"][MEDIAN],
        "fit, s": seconds,
        "fit, calls of detect": 1e3 * seconds / times["words"][MEDIAN],
    }
    report(f"balanced, fitted on {SHOTS}", rows)


def test_prompts_by_example(fast, dataset, pytestconfig, report):
    if not (folder := pytestconfig.getoption("examples")):
        pytest.skip("needs --examples")
    source, examples = CocoSet.read(folder), defaultdict(list)
    for image in source.images:
        for class_id in np.unique(image.class_ids[~image.crowd]):
            boxes = image.boxes[(image.class_ids == class_id) & ~image.crowd]
            if (sizes := (boxes[:, 2:] - boxes[:, :2]).prod(1)).max() > 48**2:
                examples[list(source.classes)[class_id]].append(Example(image.path, boxes[sizes.argmax()]))
    shown = [number for number, name in enumerate(dataset.classes) if examples[name]]
    if len(shown) < len(dataset.classes) / 2:
        pytest.skip("--examples has too few of this set's classes")
    absent, rows = ~np.array([np.isin(shown, each.class_ids) for each in dataset.images]), {}
    for count, text in ((1, False), (5, False), (5, True)):
        classes = {name: examples[name][:count] + words * text for name, words in dataset.classes.items()}
        results = evaluation.search(fast, dataset, fast.vocabulary(classes))
        fired = np.array([np.isin(shown, each.class_ids[each.scores >= fast.preset.threshold]) for each in results])
        row = evaluation.average_precision(dataset, results, shown)
        row |= {"present classes found": fired[~absent].mean(), "absent classes that fire": fired[absent].mean()}
        rows[f"{count} example(s){' and text' * text}"] = row
    assert all(row["AP"] > 0 for row in rows.values())
    report(f"fast with example prompts, {len(shown)} classes", rows)
