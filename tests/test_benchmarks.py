"""The benchmarks' own machinery."""

from contextlib import nullcontext

import pytest
import torch

from benchmarks.baseline import Baseline
from benchmarks.random_models import save_owl_vit
from benchmarks.soak import soak
from benchmarks.sweep import Sweep
from benchmarks.test_gpu import parity, peer
from benchmarks.torch_runner import TorchBackend, runner, torch_bundle
from runtime import Engine
from tests.support import gpu_doubles
from tests.support.checks import assert_same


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
        def _load(self, graph):
            return self.modules[graph]

        def view(self, address, port):
            return torch.from_numpy(gpu.array(address, *port))

        def on_stream(self, lane):
            return nullcontext()

        def bind(self, lane, graph, addresses):
            launch = super().bind(lane, graph, addresses)
            return lambda: lane.stream.enqueue(launch)

    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    names, owl, out = ["cat", "truck"], tmp_path / "owl", tmp_path / "out"
    save_owl_vit(owl, names, text_config=tower, vision_config=tower | {"image_size": 256}, projection_dim=32)
    modules = torch_bundle(out, preset="fast", open_detector=str(owl), batch=2)
    monkeypatch.setattr("runtime.backends.batching._START", 20)
    with Engine(out, "fast", runner(OnHost, modules)) as engine:
        assert parity(engine)["box error, px"] < 0.01
        for found, photo in zip(
            engine.detect_batch([cat, cat[::-1]], names, threshold=0), (cat, cat[::-1]), strict=True
        ):
            assert found.scores[:5] == pytest.approx(engine.detect(photo, names, 0).scores[:5], abs=1e-4)
    assert peer(owl, names, cat, "cpu")().shape == (1, 64, 2 + 4)
