"""`fast` on a GPU, against the PyTorch baseline in FP16 on the same card."""

from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.baseline import Baseline
from benchmarks.timing import against, race
from benchmarks.torch_runner import CompiledBackend, TorchBackend, torch_bundle
from box_kernels import pairwise_iou
from export.options import BuildOptions
from export.targets import best_target
from runtime import Engine
from runtime.backends.contract import Plan, Step
from runtime.bundle.probe import load_probe

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def parity(engine):
    """Against the fp32 answers that the bundle stores: the best ten boxes, and every region's embedding."""
    with engine._backend.lane() as lane:
        found = []
        for graph, output in (("rpn_landscape", "boxes"), ("regions_landscape", "embeddings")):
            inputs, expected = load_probe(engine.bundle.graph_file(graph, ".probe.npz"))
            found.append(
                (lane.run(Plan((Step(graph),), tuple(inputs), (output,)), *inputs.values())[0], expected[output])
            )
    (boxes, wanted), (embeddings, true) = found
    twins = boxes[pairwise_iou(wanted[:10], boxes).argmax(1)]
    error = float((np.abs(twins - wanted[:10]) * [640, 480, 640, 480]).max())
    return {"box error, px": error, "1 - least cosine": 1 - float((embeddings * true).sum(1).min())}


@pytest.mark.parametrize("runner", [None, TorchBackend, CompiledBackend], ids=["bundle", "pytorch", "compiled"])
def test_fast_on_a_gpu(runner, request, photo, coco_classes, tmp_path, report):
    clip = request.config.getoption("clip")
    if runner:
        pytest.importorskip("pycuda.driver")
        engine = Engine(tmp_path, "fast", torch_bundle(tmp_path, BuildOptions(clip=clip), runner))
    elif best_target() == "cpu":
        pytest.skip("needs TensorRT or onnxruntime-gpu")
    else:
        engine = request.getfixturevalue("fast")
    with engine:
        calls = {
            "detect": partial(engine.detect, photo, coco_classes),
            "stream, 100 frames": lambda: list(engine.stream([photo] * 100, coco_classes)),
            "baseline": partial(Baseline(coco_classes, clip, "cuda"), photo),
        }
        rows = against(race(calls), "baseline", "detect")
        rows["detect"] |= parity(engine)
        assert rows["detect"]["1 - least cosine"] < 0.01
        report(f"{torch.cuda.get_device_name()}, the {engine.backend} backend's kernels, weights from {clip}", rows)
