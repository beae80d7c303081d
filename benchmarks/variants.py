"""Presets with one stage changed, scored side by side."""

from collections import defaultdict
from dataclasses import replace

from runtime.datasets import evaluation
from runtime.pipeline.presets import PRESETS


def swapped(name, kind, *stages):
    """The preset with `stages` in place of its stage of that kind."""
    old = PRESETS[name].stages
    return replace(
        PRESETS[name], stages=tuple(new for each in old for new in (stages if type(each) is kind else [each]))
    )


def compare(sweep, dataset, presets, *watchers):
    """Each preset's figures. A watcher is called with every image and its picture, while its tensors are known."""
    engines = {name: sweep.engine(preset) for name, preset in presets.items()}
    vocabularies = {name: engine.vocabulary(dataset.classes) for name, engine in engines.items()}
    results = defaultdict(list)
    for image, picture in sweep.pictures(dataset):
        for name, engine in engines.items():
            results[name].append(engine.detect(picture, vocabularies[name], 0, evaluation.most(dataset)))
        for watcher in watchers:
            watcher(image, picture)
    rows = {name: evaluation.score(engine, dataset, results[name]) for name, engine in engines.items()}
    assert all(any(map(len, each)) for each in results.values())
    return rows
