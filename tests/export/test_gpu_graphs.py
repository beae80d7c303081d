"""The graphs that a GPU gets: what TensorRT can read, what stays in fp32, and how a build fails."""

import onnx
import pytest
import torch
from huggingface_hub.utils import httpx
from onnx import TensorProto

from benchmarks.random_models import save_owl_vit
from export.build import build
from export.checkpoints import fetch
from runtime import InputError
from runtime.bundle import Bundle
from tests.support.tensorrt_rules import faults


def test_tensorrt_10_3_reads_every_graph(rtx_bundle):
    built = Bundle.open(rtx_bundle)
    found = {
        name: faults(rtx_bundle / part.folder / f"{name}.onnx") for part in built.parts.values() for name in part.graphs
    }
    assert "rpn_landscape" in found and not any(found.values()), found


def test_the_rules_catch_pytorchs_own_export(tmp_path):
    class Sampler(torch.nn.Module):
        def forward(self, pixels, grid):
            return torch.nn.functional.grid_sample(pixels.transpose(2, 3).float(), grid, align_corners=False).det()

    inputs = torch.zeros(1, 1, 2, 2, dtype=torch.uint8), torch.zeros(1, 2, 2, 2)
    torch.onnx.export(Sampler().eval(), inputs, tmp_path / "graph.onnx", opset_version=20, verbose=False)
    assert faults(tmp_path / "graph.onnx") == ["Det", "GridSample with mode=linear", "Transpose on uint8"]


@pytest.mark.parametrize("name", ["owl_text", "owl_small", "owl_medium", "owl_large"])
def test_owl_is_fp16_with_norms_softmax_and_boxes_in_fp32(rtx_bundle, name):
    built = Bundle.open(rtx_bundle)
    assert built.graph(name).precision == "fp16" and built.graph_file(name, ".engine").stat().st_size
    graph = onnx.shape_inference.infer_shapes(onnx.load(built.graph_file(name), load_external_data=False)).graph
    types = {each.name: each.type.tensor_type.elem_type for each in (*graph.value_info, *graph.output)}

    def computed_in(*operators):
        return {types[node.output[0]] for node in graph.node if node.op_type in operators}

    assert computed_in("MatMul", "Gemm") == {TensorProto.FLOAT16}
    assert computed_in("LayerNormalization", "Softmax", "ReduceL2", "Sigmoid", "Mul", "Sub") == {TensorProto.FLOAT}
    makers = {output: node for node in graph.node for output in node.output}
    waiting = ["owl_boxes"] * (name != "owl_text")
    while waiting:  # back from the boxes, FP16 first appears as the result of the head's last layer
        if (node := makers.get(value := waiting.pop())) and types[value] == TensorProto.FLOAT16:
            assert node.op_type in ("Gemm", "Gather")
        elif node:
            waiting += node.input


def test_a_proxy_that_refuses_is_a_message(monkeypatch):
    def refuse(*_, **__):
        raise httpx.ProxyError("403 Forbidden")

    monkeypatch.setattr("export.checkpoints.snapshot_download", refuse)
    with pytest.raises(InputError, match=r"(?s)403 Forbidden.*proxy"):
        fetch("some/checkpoint")


def test_tensorrt_rtx_builds_owls_batches_in_fp16(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    save_owl_vit(tmp_path / "owl", [], text_config=tower, vision_config=tower | {"image_size": 256}, projection_dim=32)
    options = {"preset": "fast", "masks": False, "open_detector": str(tmp_path / "owl")}
    built = build(tmp_path / "out", target="tensorrt-rtx", batch=3, **options)
    twin = built.graph("owl_small_batch")
    assert (twin.frames, twin.precision) == (3, "fp16") and built.graph_file("owl_small_batch", ".engine").exists()
    file = built.graph_file("owl_small_batch")
    assert not faults(file)
    nodes = onnx.load(file, load_external_data=False).graph.node
    assert sum(node.op_type == "Softmax" for node in nodes) == 1  # for all the frames together
