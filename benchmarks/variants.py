"""Presets with one stage changed, scored side by side."""

from collections import defaultdict

from msgspec.structs import replace

from runtime.datasets import evaluation


def changed(preset, kind, **settings):
    """The preset with new settings in its stages of that kind."""
    return replace(preset, stages=tuple(replace(n, **settings) if type(n) is kind else n for n in preset.stages))


def swapped(preset, kind, other):
    """The preset with a stage of the `other` kind in place of its stage of that kind."""
    stages = (other(reads=n.reads, writes=n.writes) if type(n) is kind else n for n in preset.stages)
    return replace(preset, stages=tuple(stages))


def without(preset, kind):
    """The preset without its stage of that kind. Whatever read that stage gets the stage's own inputs."""
    (gone,) = (each for each in preset.stages if type(each) is kind)

    def rewired(stage):
        return replace(stage, reads=sum((gone.reads if name == gone.writes else (name,) for name in stage.reads), ()))

    return replace(preset, stages=tuple(rewired(each) for each in preset.stages if each is not gone))


def compare(sweep, dataset, presets, *watchers, classes=None):
    """Each preset's figures. A watcher is called with every image and its picture, while its tensors are known.

    `classes` gives some presets other prompts than the set's own.
    """
    engines = {name: sweep.engine(preset) for name, preset in presets.items()}
    vocabularies = {name: each.vocabulary((classes or {}).get(name, dataset.classes)) for name, each in engines.items()}
    results = defaultdict(list)
    for image, picture in sweep.pictures(dataset):
        for name, engine in engines.items():
            results[name].append(engine.detect(picture, vocabularies[name], 0, evaluation.most(dataset)))
        for watcher in watchers:
            watcher(image, picture)
    assert all(any(map(len, each)) for each in results.values())
    return {name: evaluation.score(engine, dataset, results[name]) for name, engine in engines.items()}
