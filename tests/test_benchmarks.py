"""The benchmarks' own machinery."""

from contextlib import nullcontext

import pytest
import torch

from benchmarks.baseline import Baseline
from benchmarks.soak import soak
from benchmarks.sweep import Sweep
from benchmarks.torch_runner import TorchBackend, torch_bundle
from export.options import BuildOptions
from runtime import Engine
from tests.support import gpu_doubles
from tests.support.checks import CAT, assert_finds, assert_same


def test_a_short_soak(engine):
    memory = soak(engine, 80)
    assert max(memory[40:]) < 1.05 * max(memory[:40])


def test_the_baseline_finds_the_cat(cat):
    assert Baseline(["truck", "cat"])(cat)[0][1] == "cat"


def test_a_sweep_gives_the_engines_own_results(bundle, engines, cat, coffee):
    with Sweep(bundle).engine("accurate") as remembering:
        for photo, prompts in ((coffee, ["cup"]), (cat, ["kitten"]), (coffee, ["spoon"])):
            assert_same(remembering.detect(photo, prompts, 0), engines["accurate"].detect(photo, prompts, 0))


def test_the_pytorch_runner_on_the_driver_double(tmp_path, monkeypatch, cat):
    pytest.importorskip("tensorrt_rtx")
    gpu = gpu_doubles.install(monkeypatch, tmp_path)

    class OnHost(TorchBackend):
        preload = False

        def _load(self, graph):
            return self.modules[graph]

        def view(self, address, port):
            return torch.from_numpy(gpu.array(address, *port))

        def on_stream(self, lane):
            return nullcontext()

        def bind(self, lane, graph, addresses):
            launch = super().bind(lane, graph, addresses)
            return lambda: lane.stream.enqueue(launch)

    with Engine(tmp_path, "fast", torch_bundle(tmp_path, BuildOptions(size=256), OnHost)) as engine:
        assert_finds(engine.detect(cat, ["cat", "truck"]), "cat", CAT)
