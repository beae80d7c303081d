"""Rewrites a graph for FP16.

Convolutions and matrix products run in FP16, and simple operators follow them while all their inputs are
FP16. Everything else stays fp32: norms, softmax, the graph's inputs and outputs, and box arithmetic, which
always has an fp32 input.
"""

import numpy as np
import onnx_ir as ir

from export.convert import constant, initializer, insert_before

_HEAVY = {"Conv", "ConvTranspose", "MatMul", "Gemm"}
_FOLLOWERS = {
    *("Add", "Relu", "Gelu", "AveragePool", "MaxPool", "Resize", "Pad", "Concat", "Gather"),
    *("Reshape", "Transpose", "Slice", "Split", "Squeeze", "Unsqueeze", "Expand"),
}
_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def to_half(model: ir.Model) -> None:
    """Convert in place. Layers that are already INT8 are left alone."""
    graph = model.graph
    other_type: dict[ir.Value, ir.Value] = {}

    def converted(value: ir.Value, wanted: ir.DataType, node: ir.Node) -> ir.Value:
        if value not in other_type:
            array = constant(value)
            if array is None:
                other_type[value] = insert_before(node, "Cast", [value], to=wanted)
                other_type[value].dtype = wanted
            else:
                other_type[value] = initializer(graph, array.clip(-6e4, 6e4).astype(np.float16))
        return other_type[value]

    for node in list(graph):
        inputs = node.inputs[:1] if node.op_type == "Resize" else node.inputs  # its scales must stay fp32
        floats = {index: each for index, each in enumerate(inputs) if each and each.dtype in (_FLOAT, _HALF)}
        varying = [each for each in floats.values() if constant(each) is None]
        if node.op_type in _HEAVY:
            half = not any((made := each.producer()) and made.op_type == "DequantizeLinear" for each in varying)
        else:
            half = node.op_type in _FOLLOWERS and bool(varying) and all(each.dtype == _HALF for each in varying)
        wanted = _HALF if half else _FLOAT
        for index, value in floats.items():
            if value.dtype != wanted:
                node.replace_input_with(index, converted(value, wanted, node))
        if half:
            for output in node.outputs:
                output.type = ir.TensorType(_HALF)

    for index, output in enumerate(graph.outputs):
        if output.dtype == _HALF:
            name, output.name = output.name, f"{output.name}_half"
            result = ir.val(name, _FLOAT, output.shape)
            graph.append(ir.node("Cast", [output], {"to": _FLOAT}, outputs=[result]))
            graph.outputs[index] = result
