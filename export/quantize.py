"""Rewrites a graph for INT8, as QuantizeLinear and DequantizeLinear pairs."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from export.convert import constant, initializer, insert_before, module_path
from export.rounding import round_weights
from runtime.backends.libraries import cpu_features

Ranges = dict[str, tuple[float, float]]  # a tensor's name -> its lowest and highest value

_SMOOTHING = 0.6  # the share of a channel's size, in logs, that moves into the weights
_PASSING = {"AveragePool", "MaxPool", "Resize", "Add"}


class Layout(NamedTuple):
    """Where a graph is quantized."""

    layers: list[ir.Node]  # convolutions and matrix products whose weights become INT8
    names: dict[ir.Value, str]  # the tensors that become INT8, named after the module beside them
    integer: set[ir.Node]  # the nodes that read those tensors as INT8

    @property
    def products(self) -> list[ir.Node]:
        return [node for node in self.layers if node.op_type != "Conv"]


def lay_out(model: ir.Model, unquantized: str) -> Layout:
    """Choose the layers, and the tensors that keep each run of convolutions in integers throughout."""
    layout = Layout([], {}, set())
    seen: Counter[str] = Counter()

    def mark(value: ir.Value, name: str) -> None:
        if value not in layout.names:
            seen[name] += 1
            layout.names[value] = name if seen[name] == 1 else f"{name}:{seen[name]}"

    for node in model.graph:
        path = module_path(node)
        if re.search(unquantized, path):
            continue
        first = node.inputs[0] if node.inputs else None
        weights = constant(node.inputs[1]) if node.op_type in ("Conv", "MatMul", "Gemm") else None
        if first and weights is not None and (weights.ndim == 2 or node.op_type == "Conv"):
            layout.layers.append(node)
            layout.integer.add(node)
            mark(first, f"{path}:in")
            if node.op_type != "Conv":
                continue
        elif node.op_type not in _PASSING or not all(
            each in layout.names for each in node.inputs[: 1 + (node.op_type == "Add")]
        ):
            continue
        layout.integer.add(node)
        result = node.outputs[0]
        if [user.op_type for user in result.consumers()] == ["Relu"]:
            result = result.consumers()[0].outputs[0]
            layout.integer.update(result.consumers())
        mark(result, f"{path}:{node.op_type}")
    return layout


def output_axis(layer: ir.Node) -> int:
    """The axis of a layer's weights that runs over its outputs."""
    return 0 if layer.op_type == "Conv" or layer.attributes.get_int("transB") else 1


def smooth(model: ir.Model, layout: Layout, peaks: dict[str, np.ndarray]) -> None:
    """Shrink the large channels of matrix products' inputs and grow their weights to match (SmoothQuant).

    A transformer's few huge channels would otherwise leave the rest a handful of integer steps.
    """
    for value, name in layout.names.items():
        if (peak := peaks.get(name)) is None:
            continue
        scale = np.maximum(peak, np.median(peak) + 1e-6) ** _SMOOTHING  # a quiet channel may be loud on other photos
        readers = [node for node in layout.products if node.inputs[0] is value]
        shrunk = insert_before(readers[0], "Mul", [value, initializer(model.graph, 1 / scale)])
        shrunk.dtype, shrunk.shape = ir.DataType.FLOAT, value.shape
        for node in readers:
            grown = constant(node.inputs[1]) * np.expand_dims(scale, output_axis(node))
            node.replace_input_with(0, shrunk)
            node.replace_input_with(1, initializer(model.graph, grown))


def _cpu_weight_limit() -> int:
    """Weights lose a bit on an x86 CPU without VNNI, whose 16-bit sums would overflow."""
    features = cpu_features()
    return 63 if "sse2" in features and not features & {"avx512vnni", "avxvnni"} else 127


def to_int8(model: ir.Model, layout: Layout, ranges: Ranges, moments: list[np.ndarray | None], *, signed: bool) -> None:
    """Convert in place. TensorRT needs `signed`, symmetric activations; CPUs are faster without."""
    graph = model.graph
    for value, name in layout.names.items():
        low, high = ranges[name]
        scale = max(max(-low, high) / 127 if signed else (high - low) / 255, 1e-8)
        zero = np.array(0, np.int8) if signed else np.array(round(-low / scale), np.uint8)
        readers = [use for use in value.uses() if use.node in layout.integer]
        if not readers:
            continue
        for node, index in readers:  # ONNX Runtime fuses a layer only with a pair that is its own
            settings = [initializer(graph, np.array(scale, np.float32)), initializer(graph, zero)]
            if (node, index) == readers[0]:
                integers = ir.node("QuantizeLinear", [value, *settings])
                (made.append if (made := value.producer()) else graph[0].prepend)(integers)
            restored = insert_before(node, "DequantizeLinear", [integers.outputs[0], *settings])
            restored.dtype = ir.DataType.FLOAT
            node.replace_input_with(index, restored)

    limit = 127 if signed else _cpu_weight_limit()
    for node, own_moments in zip(layout.layers, moments, strict=True):
        weights = constant(node.inputs[1])
        assert weights is not None
        axis = output_axis(node)
        rows = np.moveaxis(weights, axis, 0).reshape(weights.shape[axis], -1)
        steps = np.maximum(np.abs(rows).max(1), 1e-4) / limit
        rounded = round_weights(rows / steps[:, None], own_moments, limit)
        arrays = [
            np.ascontiguousarray(rounded.T if axis else rounded.reshape(weights.shape)),
            steps,
            np.zeros(len(steps), np.int8),
        ]
        restored = insert_before(node, "DequantizeLinear", [initializer(graph, each) for each in arrays], axis=axis)
        restored.dtype = ir.DataType.FLOAT
        node.replace_input_with(1, restored)
